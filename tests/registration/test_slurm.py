"""On a real one-node Slurm, which ../shared/tools/with-slurm starts on fixed ports."""

import os
import shutil
import subprocess
import sys

import pytest
from registration_cases import AWKWARD, EXAMPLES, ON_PATH, statuses, wait_for, write_set

pytestmark = pytest.mark.xdist_group("slurm")
NAMES = ["p", AWKWARD]


@pytest.fixture(scope="module")
def cluster():
    """The environment in which Slurm's commands reach it."""
    script = EXAMPLES.parents[2] / "shared" / "tools" / "with-slurm"
    if (
        not script.exists()
        or os.geteuid()
        or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch")))
    ):
        pytest.skip("needs root, Slurm's daemons, munge and ../shared/tools/with-slurm")
    pytest.importorskip("submitit")
    words = [script, "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        configuration = process.stdout.readline().strip()
        assert configuration, "Slurm did not start"
        yield os.environ | ON_PATH | {"SLURM_CONF": configuration}


@pytest.fixture(scope="module")
def cohort(cluster, tmp_path_factory, atlasfuse):
    """With the results of a local run."""
    folder = tmp_path_factory.mktemp("cohort")
    write_set(folder / "atlases", ["a", "b"])
    write_set(folder / "targets", NAMES, 5)
    atlasfuse(*arguments(folder, folder / "local"))
    return folder


def arguments(folder, out, *more):
    words = "batch", "--targets", folder / "targets", "--atlases", folder / "atlases", "-o", out, *more
    return list(map(str, words))


def slurm(cluster, *words, **keywords):
    return subprocess.run(words, env=cluster, check=True, capture_output=True, text=True, **keywords).stdout


def test_outputs_equal_the_local_ones_and_a_cancelled_job_is_completed_by_a_rerun(cluster, cohort, atlasfuse):
    out = cohort / f"out {AWKWARD}"
    resources = "--partition", "main", "--time", "0:10:00", "--memory", "1g", "--cpus", 1, "--jobs", 1
    words = arguments(cohort, out, "--executor", "slurm", *resources)
    command = [sys.executable, "-m", "atlasfuse", *words]
    with subprocess.Popen(command, env=cluster, stderr=subprocess.PIPE, text=True) as process:
        array = wait_for(lambda: slurm(cluster, "squeue", "-h", "-o", "%F").split())[0]
        asked = slurm(cluster, "scontrol", "show", "job", f"{array}_1")
        slurm(cluster, "scancel", f"{array}_1")
        assert f"p: Slurm job {array}_1 ended as CANCELLED" in process.communicate(timeout=240)[1]
    assert all(text in asked for text in ("TimeLimit=00:10:00", "MinMemoryNode=1G", "ArrayTaskThrottle=1"))
    assert process.returncode == 1
    assert statuses(out) == {"p": "failed", AWKWARD: "done"}
    assert "Submitted 1 target(s)" in atlasfuse(*words, env=cluster, timeout=240).stderr
    for name in ("summary.csv", *(name + end for name in NAMES for end in (".nii.gz", ".atlasfuse.json"))):
        assert (out / name).read_bytes() == (cohort / "local" / name).read_bytes()


@pytest.mark.parametrize(
    ("resources", "message"),
    [(("--partition", "absent"), "Slurm refused"), (("--cpus", 9999), "can never start")],
)
def test_what_slurm_cannot_run_is_not_waited_for(cluster, cohort, atlasfuse, tmp_path, resources, message):
    words = arguments(cohort, tmp_path, "--executor", "slurm", *resources)
    assert message in atlasfuse(*words, env=cluster, status=1, timeout=240).stderr


def test_stopping_batch_cancels_its_jobs(cluster, cohort, tmp_path):
    command = [
        sys.executable,
        "-m",
        "atlasfuse",
        *arguments(cohort, tmp_path, "--executor", "slurm", "--jobs", 1),
    ]
    with subprocess.Popen(command, env=cluster, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Submitted" in line)
        process.terminate()
    wait_for(lambda: not slurm(cluster, "squeue", "-h"))
    assert not (tmp_path / "p.nii.gz").exists()


def test_the_example_array(cluster, cohort, tmp_path):
    scans = [cohort / "targets/images" / f"{name}.nii.gz" for name in NAMES]
    (tmp_path / "scans.txt").write_text("".join(f"{scan}\n" for scan in scans))
    options = "--wait", "--array=1-2", "--cpus-per-task=1"
    slurm(
        cluster,
        "sbatch",
        *options,
        EXAMPLES / "array.sbatch",
        "scans.txt",
        cohort / "atlases",
        "out",
        cwd=tmp_path,
    )
    for scan in scans:
        assert (tmp_path / "out" / scan.name).read_bytes() == (cohort / "local" / scan.name).read_bytes()
