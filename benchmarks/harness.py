"""What all benchmarks share: the data, the peers, timing a whole process, and Markdown tables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("ATLASFUSE_DATA", ROOT.parent / "shared" / "data"))
OUT = Path(os.environ.get("ATLASFUSE_BENCH_OUT", ROOT / "benchmarks" / "out"))
ATLASFUSE = [Path(sys.executable).with_name("atlasfuse")]
THREADS = 2


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    gigabytes: float  # peak resident memory of the largest process


def measure(command, repeats=1, threads=THREADS, env=None, limit=0):
    """The fastest of several runs of a process, which must succeed or be stopped after `limit` seconds."""
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(threads)} | (env or {})
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as log, tempfile.NamedTemporaryFile("r") as usage:
            # A child's peak memory starts at its parent's, so a small program in between does the measuring.
            words = ["time", "-o", usage.name, "-f", "%U %S %M", "timeout", *map(str, [limit, *command])]
            start = time.perf_counter()
            status = subprocess.run(words, stdout=log, stderr=log, env=environment).returncode
            seconds = time.perf_counter() - start
            if status and not 0 < limit <= seconds:
                log.seek(0)
                raise RuntimeError(f"{words[7:]} failed:\n{log.read()[-2000:]}")
            user, system, kilobytes = map(float, usage.read().split()[-3:])
        runs.append(Timing(seconds, user + system, kilobytes * 1024 / 1e9))
    return min(runs, key=lambda run: run.seconds)


def kept(name, compute):
    """The figures of a step of many minutes. With $REUSE set, those of the last run will do."""
    file = OUT / "kept" / f"{name}.json"
    if not (os.environ.get("REUSE") and file.exists()):
        figures = compute()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(figures))
    return json.loads(file.read_text())


def fresh(name):
    """An empty folder."""
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run_parts(*parts):
    """Those of a script's parts that its arguments name, or all."""
    named = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or named:
        named[name]()


def ants_program(name):
    """An ANTs program from `make peers` or the PATH, or None."""
    return shutil.which(name, path=os.pathsep.join([str(ROOT / ".peers" / "bin"), os.environ["PATH"]]))


def registered_cases(cohort):
    """Folders of a target, its truth and an atlas set on its grid. What the data lack is made once."""
    if (DATA / cohort / "registered").is_dir():
        return sorted((DATA / cohort / "registered").iterdir())
    folders = []
    for target in sorted((DATA / cohort / "targets" / "images").iterdir()):
        folder = OUT / "registered" / cohort / target.name.split(".")[0]
        if not (folder / "truth.nii.gz").exists():
            words = "--target", target, "--atlases", DATA / cohort / "atlases", "-o", folder, "--force"
            folder.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([*ATLASFUSE, "register", *words], check=True, stdout=subprocess.DEVNULL)
            shutil.copyfile(target, folder / "target.nii.gz")
            shutil.copyfile(target.parents[1] / "labels" / target.name, folder / "truth.nii.gz")
        folders.append(folder)
    return folders


def phantom_case(name, shape, spacing=None, atlases=12, structures=5, seed=0):
    """A folder laid out as a registered case, made once."""
    from atlasfuse.jobs.demo import write_phantom_case
    from atlasfuse.runtime.workers import Workers

    folder = OUT / "phantoms" / name
    if not (folder / "truth.nii.gz").exists():
        write_phantom_case(folder, shape, spacing, atlases, structures, seed, Workers())
    return folder


def dice_per_label(result, truth):
    """Of each non-zero label of either array, ascending; 0 where it was missed or invented."""
    from atlasfuse.core.layers import label_sizes

    found, true, common = (Counter(label_sizes(a)) for a in (result, truth, truth[result == truth]))
    return {label: 2 * common[label] / size for label, size in sorted((found + true).items())}


def mean_dice(result, truth):
    """Of two files, over the labels of either: an invented one counts as 0."""
    import numpy as np

    from atlasfuse.core.layers import label_map
    from atlasfuse.io.segmentations import open_segmentation

    segmentations = [open_segmentation(Path(path)).read() for path in (result, truth)]
    found, true = (label_map(s).on(segmentations[1].grid).array for s in segmentations)
    return float(np.mean([*dice_per_label(found, true).values()]))


def table(title, header, rows):
    """Print a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    print(
        f"\n### {title}\n",
        *("| " + " | ".join(map(str, line)) + " |" for line in lines),
        sep="\n",
        flush=True,
    )
