"""A thousand tiny targets through Slurm, with `batch` killed and restarted; and how planning grows.

usage: python benchmarks/cohort.py [TARGETS]

It uses the Slurm that the environment points to, so set MaxArraySize there. Without one, targets run locally.
"""

import re
import shutil
import subprocess
import sys
import time
from collections import Counter

import numpy as np
from harness import OUT, table

from atlasfuse.catalog import Recipe
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.batch.plan import plan
from atlasfuse.jobs.batch.results import list_results, write_summary
from atlasfuse.jobs.batch.targets import Batch
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.runtime.workers import Workers

FOLDER = OUT / "cohort"


def write_cohort(count):
    shutil.rmtree(FOLDER, ignore_errors=True)
    grid, random = Grid((12, 12, 12), np.eye(4)), np.random.default_rng(0)
    distance = np.linalg.norm(np.indices(grid.shape) - 5.5, axis=0)
    for number, radius in enumerate((3.6, 4, 4.4)):
        write_volume(FOLDER / f"atlases/labels/{number}.nii", Volume(distance < radius, grid))
    for number in range(count):
        image = 100 * (distance < 4) + random.normal(50, 5, grid.shape)
        write_volume(FOLDER / f"scans/s{number:05}.nii", Volume(image.astype(np.int16), grid))


def run(count, slurm):
    """Kill `batch` when a quarter is done, and start it again at once."""
    out = FOLDER / "out"
    paths = "--targets", FOLDER / "scans", "--atlases", FOLDER / "atlases", "-o", out
    words = [sys.executable, "-m", "atlasfuse", "batch", *paths, "--registered", "--method", "mv"]
    words += ["--threads", "1", *["--executor", "slurm", "--memory", "1G"] * slurm]
    started = time.perf_counter()
    with subprocess.Popen(words) as process:
        while len(list(out.glob("s*.nii.gz"))) < count // 4 and process.poll() is None:
            time.sleep(1)
        process.kill()
    before = {file: file.stat().st_mtime_ns for file in out.glob("s*.nii.gz")}
    subprocess.run(words, check=True)
    seconds = time.perf_counter() - started
    logs = list(out.glob("slurm/*/*.log"))
    runs = Counter(name for log in logs for name in re.findall(r"^(s\d+): ", log.read_text(), re.MULTILINE))
    twice = {name for name in runs if runs[name] > 1}
    twice |= {file.name.split(".")[0] for file, stamp in before.items() if file.stat().st_mtime_ns != stamp}
    lost = count - sum(each.status == "done" for each in list_results(out))
    header = "Targets", "Done at the kill", "Slurm jobs", "Done twice", "Lost", "Seconds"
    table(
        "A killed and restarted batch",
        header,
        [(count, len(before), len(logs), len(twice), lost, round(seconds))],
    )
    return not twice and not lost


def growth(count):
    """On ever smaller copies of the finished folder."""
    rows = []
    for size in count, count // 2, count // 4, count // 8:
        for file in FOLDER.rglob("s[0-9]*.*"):
            if int(file.name[1:6]) >= size:
                file.unlink()
        row = [size]
        for out in f"new-{size}", "out":
            paths, outputs = Request(atlases=FOLDER / "atlases"), OutputPaths(FOLDER / out)
            batch = Batch(FOLDER / "scans", paths, Recipe("mv"), outputs, registered=True)
            started = time.process_time()
            cases = plan(batch, Workers(1), save=True)
            row.append(time.process_time() - started)
        assert all(case.done for case in cases)
        started = time.process_time()
        write_summary(list_results(batch.folder), batch.summary)
        row.append(time.process_time() - started)
        rows.append([size, *(f"{1000 * seconds / size:.2f}" for seconds in row[1:])])
    table("CPU milliseconds a target", ("Targets", "First plan", "Plan of a rerun", "Summary"), rows[::-1])


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    shown = shutil.which("scontrol") and subprocess.run(
        ["scontrol", "show", "config"], capture_output=True, text=True
    )
    limit = shown and re.search(r"MaxArraySize.*", shown.stdout)
    print(
        " ".join(limit[0].split()) if limit else "No Slurm answers, so the targets run locally.", flush=True
    )
    write_cohort(count)
    sound = run(count, bool(limit))
    growth(count)
    sys.exit(not sound)
