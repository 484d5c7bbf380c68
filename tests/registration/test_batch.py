import os
import queue
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from registration_cases import AWKWARD, dice, rows, statuses, wait_for, write_set

from atlasfuse.core.volume import Volume
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.jobs.batch.records import Record
from atlasfuse.jobs.batch.results import Outcome, write_summary
from atlasfuse.jobs.batch.task import Task
from atlasfuse.runtime import processes


@pytest.fixture
def cohort(tmp_path):
    """Targets and atlases in one space, which keeps most of these tests quick."""
    write_set(tmp_path / "atlases", ["a", "b", "c"], shifted=False)
    write_set(tmp_path / "targets", ["p", "q", "r"], 5, shifted=False)
    return tmp_path


def arguments(folder, *more):
    paths = "--targets", folder / "targets", "--atlases", folder / "atlases", "-o", folder / "out"
    return ["batch", *map(str, paths), "--registered", "--method", "mv", *map(str, more)]


def stamps(folder):
    return {file.name[0]: file.stat().st_mtime_ns for file in (folder / "out").glob("*.nii.gz")}


def test_unregistered_atlases_and_a_bad_patient(tmp_path, atlasfuse):
    atlases, targets = (
        write_set(tmp_path / "atlases", ["a", "b"]),
        write_set(tmp_path / "t", [AWKWARD, "cut"], 5),
    )
    cut = targets / "images/cut.nii.gz"
    whole = cut.read_bytes()
    cut.write_bytes(whole[: len(whole) // 2])
    (targets / "images/empty.nii.gz").touch()
    out, common = tmp_path / "out", ("--atlases", atlases, "--method", "lwv")
    done = atlasfuse("batch", "--targets", targets, *common, "-o", out, status=1)
    assert "2 of 3 target(s) failed" in done.stderr and done.stdout == ""
    assert statuses(out) == {"cut": "failed", "empty": "failed", AWKWARD: "done"}
    assert "cut.nii.gz" in rows(out / "summary.csv")[0]["message"]
    name = f"{AWKWARD}.nii.gz"
    atlasfuse("segment", "--target", targets / "images" / name, *common, "-o", tmp_path / name)
    assert (out / name).read_bytes() == (tmp_path / name).read_bytes()
    assert dice(*(open_image(folder / name).read().array for folder in (out, targets / "labels"))) > 0.5


def test_a_rerun_does_only_what_is_missing_or_changed(cohort, atlasfuse):
    def redone(*more):
        before = stamps(cohort)
        atlasfuse(*arguments(cohort, *more))
        return "".join(sorted(name for name, stamp in stamps(cohort).items() if stamp != before.get(name)))

    def planned(*more):
        lines = atlasfuse(*arguments(cohort, "--dry-run", *more)).stdout.splitlines()[1:]
        return "".join(line[0] for line in lines if line.split(",")[1] == "fuse")

    assert planned() == "pqr" and not (cohort / "out").exists()
    assert redone() == "pqr"
    summary = (cohort / "out/summary.csv").read_bytes()
    (cohort / "targets/images/p.nii.gz").touch()
    assert redone("--threads", 1) == ""
    assert (cohort / "out/summary.csv").read_bytes() == summary
    (cohort / "out/q.nii.gz").unlink()
    shutil.copy2(cohort / "targets/images/p.nii.gz", cohort / "targets/images/r.nii.gz")
    assert redone() == "qr"
    assert planned("--method", "lwv") == planned("--report", cohort / "reports") == "pqr"
    shutil.copy2(cohort / "atlases/labels/a.nii.gz", cohort / "atlases/labels/b.nii.gz")
    assert planned() == "pqr"


def start(cohort):
    words = [sys.executable, "-m", "atlasfuse", *arguments(cohort, "--jobs", 1)]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_batch_loses_no_finished_patient(cohort, atlasfuse, ending):
    for number in range(20):
        shutil.copy(cohort / "targets/images/q.nii.gz", cohort / f"targets/images/q{number}.nii.gz")
    with start(cohort) as process:
        wait_for(lambda: "files" in Record(cohort / "out", "p").read())
        os.killpg(process.pid, ending)
        assert "Traceback" not in process.communicate()[1] and process.returncode
    finished = stamps(cohort)
    assert "r" not in finished and statuses(cohort / "out")["r"] == "pending"
    atlasfuse(*arguments(cohort))
    assert stamps(cohort)["p"] == finished["p"]
    assert set(statuses(cohort / "out").values()) == {"done"}


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_a_killed_worker_fails_only_its_patient(cohort):
    def worker():
        for status in Path("/proc").glob("[0-9]*"):
            try:
                if (
                    os.getsid(int(status.name)) == process.pid
                    and b"serve()" in (status / "cmdline").read_bytes()
                ):
                    return int(status.name)
            except OSError:
                continue
        return None

    with start(cohort) as process:
        os.kill(wait_for(worker), signal.SIGKILL)
        assert "p: its process was killed" in process.communicate()[1]
    assert process.returncode == 1
    assert statuses(cohort / "out") == {"p": "failed", "q": "done", "r": "done"}


def test_a_csv_of_targets_with_a_mask_each_and_more_outputs(cohort, atlasfuse):
    (cohort / "list.csv").write_text(
        "Name;Image\nfirst;targets/images/p.nii.gz\nsecond;targets/images/q.nii.gz\n"
    )
    grid = open_image(cohort / "targets/images/p.nii.gz").grid
    write_volume(cohort / "masks/first.nrrd", Volume(np.indices(grid.shape)[0] < 10, grid))
    more = (
        "--targets",
        cohort / "list.csv",
        "--mask",
        cohort / "masks",
        "--save-probabilities",
        cohort / "odds",
    )
    assert "no mask named second" in atlasfuse(*arguments(cohort, *more, "--format", "nrrd"), status=1).stderr
    labels = open_image(cohort / "out/first.nrrd").read().array
    assert labels[:10].any() and not labels[10:].any()
    assert (cohort / "odds/first_probabilities/label_0.nrrd").exists()


def test_a_folder_of_registered_cases(cohort, atlasfuse):
    shutil.copytree(cohort / "atlases", cohort / "cases/one")
    shutil.copy(cohort / "targets/images/p.nii.gz", cohort / "cases/one/target.nii.gz")
    atlasfuse("batch", "--targets", cohort / "cases", "--method", "lwv", "-o", cohort / "out")
    inputs = "--target", cohort / "targets/images/p.nii.gz", "--atlases", cohort / "atlases"
    atlasfuse("fuse", *inputs, "--method", "lwv", "-o", cohort / "one.nii.gz")
    assert (cohort / "out/one.nii.gz").read_bytes() == (cohort / "one.nii.gz").read_bytes()


def test_a_shared_grid_is_not_taken_for_a_registration(cohort, atlasfuse):
    words = [word for word in arguments(cohort, "--dry-run") if word != "--registered"]
    assert atlasfuse(*words).stdout.count(",segment,") == 3
    shutil.rmtree(cohort / "atlases/images")
    assert "give --registered" in atlasfuse(*words, status=2).stderr


@pytest.mark.parametrize("folder", ["targets/images", "targets/labels", "atlases/labels"])
def test_outputs_may_not_replace_or_join_the_inputs(cohort, atlasfuse, folder):
    before = {path: path.stat().st_mtime_ns for path in cohort.rglob("*")}
    assert folder in atlasfuse(*arguments(cohort, "-o", cohort / folder), status=1).stderr
    assert before == {path: path.stat().st_mtime_ns for path in cohort.rglob("*")}


def test_slurm_is_never_silently_local(cohort, atlasfuse):
    done = atlasfuse(*arguments(cohort, "--executor", "slurm"), status=1, env=os.environ | {"PATH": ""})
    assert "sbatch is not on the PATH" in done.stderr and not (cohort / "out").exists()
    assert "--executor slurm" in atlasfuse(*arguments(cohort, "--memory", "4G"), status=2).stderr
    assert "--partition" in atlasfuse(*arguments(cohort, "--partition", "a\nid"), status=2).stderr
    assert "8G or 500M" in atlasfuse(*arguments(cohort, "--memory", "16"), status=2).stderr


def test_the_summary_puts_the_worst_first_and_keeps_text(tmp_path):
    def done(name, fits, *estimates):
        row = {"label": 1, "name": "=1+1", "reasons": ["it is small", "it is dark"]}
        structures = [row | {"estimated_dice": e, "review": e < 0.7} for e in estimates]
        return Outcome(name, "done", provenance={"fits": fits}, structures=structures)

    cases = [
        done("a", True, 0.9, 0.5),
        done("b", True, 0.8),
        done("c", False, 0.85),
        Outcome("d", "failed", "no"),
    ]
    write_summary(cases, tmp_path / "summary.csv")
    table = rows(tmp_path / "summary.csv")
    assert [row["case"] for row in table] == ["d", "c", "a", "b", "a"]
    assert table[1]["name"] == "'=1+1" and list(table[1].items())[-1] == (
        "reasons",
        "it is small; it is dark",
    )


def test_a_worker_that_ignores_the_signal_is_killed(monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.2)
    worker = processes._Worker(1, None)
    worker.process.send_signal(signal.SIGSTOP)
    os.waitpid(worker.process.pid, os.WUNTRACED)
    worker.stop()
    assert worker.process.returncode in (-signal.SIGKILL, -signal.SIGTERM)


def test_ctrl_c_does_not_break_into_a_worker(cohort):
    """Only `batch` stops it, and once."""
    ended = queue.SimpleQueue()
    worker = processes._Worker(1, ended)
    idle = Task(None, None, None, None, "", Record(cohort, "nobody"))
    for _ in range(2):
        worker.start(0, idle.run)
        ended.get()
        assert worker.process.poll() is None
        worker.process.send_signal(signal.SIGINT)
    worker.stop()
    assert worker.process.returncode == 1
