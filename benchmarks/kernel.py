"""The patch search against the processor's peak, and what threads gain: python kernel.py [PART...]

Parts: vectors, threads, commands. The first two are on brain.
"""

import json
import os
import subprocess
import sys
import time

from harness import ATLASFUSE, DATA, OUT, ROOT, fresh, mean_dice, measure, registered_cases, run_parts, table
from numpy._core._multiarray_umath import __cpu_features__
from peak import peak_operations_per_second
from serial import CORES
from speed import WORK, fuse_command

QUICK_JOBS = "jlf", "lwsba", "lwv+full", "lwv+gp"
JOBS = *QUICK_JOBS, "auto", "nlm", "rf", "register"
PROCESSORS = {
    "All its instructions": {},
    "AVX2 alone": {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR AVX512F AVX512_SKX",
    },
}
# A match needs a product, two for each of three running sums, two to normalise and one to compare.
OPERATIONS = 10


def search_rates():
    """Print the search's seconds on one thread, its needed operations a second, and the peak."""
    import atlasfuse
    from atlasfuse.fusion.joint import Matcher, Sizes, Window, cover

    folder = registered_cases("brain")[0]
    case = atlasfuse.fuse(folder / "target.nii.gz", folder, method="lwv").prepared.cases[0]
    sizes = Sizes.of((2, 2, 2), (3, 3, 3), 1)
    window = Window.of(sizes, len(case.names))
    match, seconds = Matcher(sizes, window), []
    tiles = cover(case.region.mask(), sizes.patch, case.workers)
    for tile in tiles[0], *tiles:
        window.move_to(tile, case, sizes)
        begun = time.thread_time()
        match(tile)
        seconds.append(time.thread_time() - begun)
    took = sum(seconds[1:])  # the first call loads the kernel
    print(took, OPERATIONS * 7**3 * case.region.votes.size / took, peak_operations_per_second())


def vectors():
    case, rows = registered_cases("brain")[0], []
    for name, settings in PROCESSORS.items():
        if settings and not __cpu_features__.get("AVX2"):
            continue
        measure(fuse_command(ROOT / "sample_data", "jlf"), env=settings)
        whole = measure(fuse_command(case, "jlf"), 5, env=settings)
        dice = mean_dice(WORK / "ours.nii.gz", case / "truth.nii.gz")
        script = [sys.executable, "-c", "import kernel; kernel.search_rates()"]
        printed = subprocess.check_output(script, cwd=ROOT / "benchmarks", env=os.environ | settings)
        seconds, rate, peak = map(float, printed.split())
        cells = f"{whole.seconds:.2f}", f"{whole.cpu_seconds:.2f}", f"{dice:.4f}", f"{seconds:.2f}"
        rows.append([name, *cells, f"{rate / 1e9:.0f}", f"{peak / 1e9:.0f}", f"{rate / peak:.0%}"])
    header = ["Processor", "Seconds", "CPU seconds", "Dice", "Search, CPU seconds"]
    table("`jlf` on brain", [*header, "Needed operations a ns", "Peak in float32", "Share"], rows)


def arguments(job, case, atlases):
    """Without the program and the thread count."""
    if job == "register":
        return (
            "register",
            "--target",
            case / "target.nii.gz",
            "--atlases",
            atlases,
            "-o",
            fresh("kernel") / "set",
        )
    words = fuse_command(case, job)[len(ATLASFUSE) :]
    at = words.index("--threads")
    return *words[:at], *words[at + 2 :]


def threads():
    """The serial share is the one by which Amdahl's law agrees with `serial.py`."""
    rows, brain = [], (registered_cases("brain")[0], DATA / "brain" / "atlases")
    for job in JOBS:
        measure([*ATLASFUSE, *arguments(job, ROOT / "sample_data", ROOT / "sample_data")])
        repeats = 2 if job in QUICK_JOBS else 1
        one, two = (
            measure([*ATLASFUSE, *arguments(job, *brain), "--threads", count], repeats).seconds
            for count in (1, 2)
        )
        measure(
            [sys.executable, ROOT / "benchmarks" / "serial.py", WORK / "serial.json", *arguments(job, *brain)]
        )
        found = json.loads((WORK / "serial.json").read_text())
        gain = found["seconds"] / found["on_many"]
        shares = [found[part] / found["seconds"] for part in ("outside", "locked", "largest")]
        shares.append((CORES / gain - 1) / (CORES - 1))
        rows.append(
            [
                job,
                f"{one:.2f}",
                f"{two:.2f}",
                f"{one / two:.2f}x",
                *(f"{share:.0%}" for share in shares),
                f"{gain:.1f}x",
            ]
        )
    header = ["Job", "One thread", "Two", "Gain", "Outside the pool", "In it, with the GIL", "Largest piece"]
    table("Threads on brain", [*header, "Serial share", f"Gain from {CORES} cores, on paper"], rows)


def commands():
    """Whole jobs, and those that go through a cohort."""
    output, rows = OUT / "kernel", []

    def segment(cohort, atlases):
        target = min((DATA / cohort / "targets/images").iterdir())
        return "segment", "--target", target, "--atlases", atlases, "-o", output / "labels.nii.gz"

    small, labels = DATA / "hippocampus", DATA / "brain/atlases/labels"
    jobs = {
        f"segment {name}": segment(name, DATA / name / "atlases") for name in ("headneck", "heart", "abdomen")
    }
    jobs |= {
        "segment brain": segment("brain", DATA / "brain/atlases"),
        "batch hippocampus": (
            "batch",
            "--targets",
            small / "targets",
            "--atlases",
            small / "atlases",
            "-o",
            output,
        ),
        "crossval hippocampus": ("crossval", "--atlases", small / "atlases", "--register", "-o", output),
        "evaluate 15 brains": ("evaluate", labels, labels),
    }
    for name, words in jobs.items():
        one, two = (fresh("kernel") and measure([*ATLASFUSE, *words, "--threads", n]).seconds for n in (1, 2))
        rows.append([name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x"])
    table("Threads in other commands", ["Job", "One thread", "Two", "Gain"], rows)


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    run_parts(vectors, threads, commands)
