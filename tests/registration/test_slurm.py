"""On a real one-node Slurm, which ../shared/tools/with-slurm starts on fixed ports."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from registration_cases import AWKWARD, EXAMPLES, statuses, wait_for, write_set

from atlasfuse.jobs.batch.scheduler import Scheduler

pytestmark = pytest.mark.xdist_group("slurm")
NAMES = ["p", AWKWARD]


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
    rivals = {"PARTITION": "shut", "TIMELIMIT": "3", "MEM_PER_NODE": "2G", "EXPORT": "NONE", "WAIT": "1"}
    environment = cluster | {f"SBATCH_{name}": value for name, value in rivals.items()}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        array = wait_for(lambda: slurm(cluster, "squeue", "-h", "-o", "%F").split())[0]
        asked = slurm(cluster, "scontrol", "show", "job", f"{array}_1")
        slurm(cluster, "scancel", f"{array}_1")
        assert f"p: Slurm job {array}_1 ended as CANCELLED" in process.communicate(timeout=240)[1]
    assert all(text in asked for text in ("TimeLimit=00:10:00", "MinMemoryNode=1G", "ArrayTaskThrottle=1"))
    assert process.returncode == 1
    assert statuses(out) == {"p": "failed", AWKWARD: "done"}
    in_an_array = cluster | {
        "SLURM_ARRAY_JOB_ID": "77",
        "SLURM_ARRAY_TASK_ID": "5",
        "SLURM_MEM_PER_NODE": "1",
    }
    assert "Submitted 1 target(s)" in atlasfuse(*words, env=in_an_array, timeout=240).stderr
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


def quick(folder, count, *more):
    """Targets that take a moment each."""
    write_set(folder / "atlases", ["a", "b"], shifted=False)
    write_set(folder / "targets", ["t0"], 5, shifted=False)
    for number in range(1, count):
        shutil.copy(folder / "targets/images/t0.nii.gz", folder / f"targets/images/t{number}.nii.gz")
    options = "--registered", "--method", "mv", "--executor", "slurm", "--cpus", 1
    return arguments(folder, folder / "out", *options, *more)


def start(words, environment):
    command = [sys.executable, "-m", "atlasfuse", *words]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def until(process, text):
    return next(line for line in process.stderr if text in line)


def runs(folder):
    """The targets that the jobs worked on, by their logs."""
    logs = (folder / "out/slurm").glob("*/*.log")
    return sorted(line.split(":")[0] for log in logs for line in log.read_text().splitlines())


def wrapped(cluster, folder, **scripts):
    """An environment in which some shell lines run before each of these programs."""
    (folder / "bin").mkdir()
    for name, lines in scripts.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{lines}\nexec {shutil.which(name)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return cluster | {"PATH": f"{folder / 'bin'}:{cluster['PATH']}"}


def test_a_cohort_past_the_limits_goes_in_packed_portions(cluster, tmp_path, atlasfuse):
    limit = (
        """case "$*" in *--array=0-[2-9]*) echo "sbatch: error: AssocMaxSubmitJobLimit" >&2; exit 1; esac"""
    )
    words = quick(tmp_path, 30, "--partition", "brief,main", "--time", "UNLIMITED")
    atlasfuse(*words, env=wrapped(cluster, tmp_path, sbatch=limit), timeout=240)
    assert runs(tmp_path) == sorted(f"t{number}" for number in range(30))
    assert len(list(tmp_path.glob("out/slurm/*/*.log"))) < 10


def test_the_targets_of_a_packed_job_that_dies_are_submitted_again(cluster, tmp_path, atlasfuse):
    second_dies = f"""for script; do :; done; echo >> {tmp_path}/calls
        [ $(wc -l < {tmp_path}/calls) = 2 ] && sed -i 's/^exec/kill -9 $$; &/' "$script" """
    words = quick(tmp_path, 12, "--jobs", 2)
    done = atlasfuse(*words, env=wrapped(cluster, tmp_path, sbatch=second_dies), timeout=240)
    assert done.stderr.count("Submitted") >= 3 and runs(tmp_path) == sorted(f"t{n}" for n in range(12))


def test_a_rerun_joins_queued_jobs_through_an_outage_and_shows_why_they_wait(cluster, tmp_path):
    words = quick(tmp_path, 2, "--partition", "shut")
    with start(words, cluster) as process:
        array = until(process, "Submitted").split("job ")[1].split(";")[0]
        process.kill()
    slurm(cluster, "scontrol", "hold", array)
    outage = f"""if rm {tmp_path}/down; then echo "Unable to contact slurm controller" >&2; exit 1; fi"""
    with start(words, wrapped(cluster, tmp_path, squeue=outage)) as process:
        until(process, "Joining the queued jobs of 2")
        (tmp_path / "down").touch()
        until(process, "does not answer")
        assert "2 PENDING (JobHeld" in until(process, "No job runs")
        slurm(cluster, "scontrol", "update", f"JobId={array}", "Partition=main")
        slurm(cluster, "scontrol", "release", array)
        assert "Submitted" not in process.stderr.read()
    assert process.returncode == 0 and runs(tmp_path) == ["t0", "t1"]


def test_jobs_with_other_options_are_replaced(cluster, tmp_path, atlasfuse):
    with start(words := quick(tmp_path, 2, "--partition", "shut"), cluster) as process:
        until(process, "Submitted")
        process.kill()
    atlasfuse(*words, "--partition", "main", "--method", "lwv", env=cluster, timeout=240)
    assert not slurm(cluster, "squeue", "-h", "-p", "shut")


def test_jobs_that_leave_the_queue_before_their_files_appear_have_not_failed(cluster, tmp_path, atlasfuse):
    def reappear():
        Path(f"{labels}.late").rename(labels)

    labels = tmp_path / "out/t0.nii.gz"
    words = quick(tmp_path, 1)
    # Slurm forgets the job as soon as it has ended, and at that time its labels are not to be seen.
    forgetful = f"""{shutil.which("squeue")} -h | grep -q . || {{
        [ -e {tmp_path}/hidden ] || {{ mv {labels} {labels}.late && touch {tmp_path}/hidden; }}; exit 0; }}
        {shutil.which("squeue")} "$@" | sed s/COMPLETED/RUNNING/; exit"""
    with start(words, wrapped(cluster, tmp_path, squeue=forgetful)) as process:
        wait_for((tmp_path / "hidden").exists)
        threading.Timer(2, reappear).start()
        assert "All are labelled" in process.stderr.read()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 1800),
        ("2:30", 150),
        ("1:00:05", 3605),
        ("1-2", 93600),
        ("0", float("inf")),
        ("unlimited", float("inf")),
    ],
)
def test_time_limits(text, seconds, monkeypatch):
    monkeypatch.setattr(shutil, "which", str)
    assert Scheduler(Path("logs"), time=text).seconds == seconds


def test_the_example_array(cluster, cohort, tmp_path):
    scans = [Path(name, "ct.nii.gz") for name in NAMES]
    for name, scan in zip(NAMES, scans, strict=True):
        (tmp_path / name).mkdir()
        shutil.copy(cohort / f"targets/images/{name}.nii.gz", tmp_path / scan)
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
        assert (tmp_path / "out" / scan).read_bytes() == (cohort / f"local/{scan.parent}.nii.gz").read_bytes()
