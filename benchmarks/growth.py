"""How time and memory grow with voxels, labels and atlases: python growth.py [PART ...]

Parts: phantoms, atlases, fine.
"""

import functools
import os

from harness import ATLASFUSE, OUT, THREADS, fresh, measure, phantom_case, registered_cases, run_parts, table

from atlasfuse.catalog import Recipe

WORK = OUT / "growth"
RECIPES = "mv", "staple", "lwv", "lwsba", "lwv+full", "lwv+gp", "jlf", "auto"
BASE = {"shape": (136, 150, 98), "atlases": 10, "structures": 5}
FOURFOLD = {"voxels": {"shape": (216, 238, 156)}, "labels": {"structures": 20}}


def fuse(case, name, threads=1, repeats=1):
    words = "fuse", *Recipe.parse(name).arguments()
    if name.endswith("+gp"):
        words = "refine", "--initial", name.split("+")[0]
    inputs = "--target", case / "target.nii.gz", "--atlases", case, "--threads", threads
    return measure([*ATLASFUSE, *words, *inputs, "--force", "-o", WORK / "labels.nii.gz"], repeats, threads)


@functools.cache
def start_up(name):
    """A run on next to nothing. The first also compiles."""
    return fuse(phantom_case("tiny", (32, 36, 24), atlases=4, structures=2), name, repeats=2)


def net(case, name):
    """CPU seconds and GB on one thread, less those of start-up."""
    idle, timing = start_up(name), fuse(case, name)
    return timing.cpu_seconds - idle.cpu_seconds, timing.gigabytes - idle.gigabytes


def relisted(case, count):
    """A case whose atlases are listed in turn until there are so many."""
    folder, files = fresh(f"growth/{case.name}-{count}"), sorted((case / "labels").iterdir())
    for kind in "images", "labels":
        (folder / kind).mkdir()
        for n in range(count):
            (folder / kind / f"{n:03}.nii.gz").symlink_to(
                (case / kind / files[n % len(files)].name).resolve()
            )
    (folder / "target.nii.gz").symlink_to((case / "target.nii.gz").resolve())
    return folder


def phantoms():
    cases = [phantom_case(f"growth-{name}", **BASE | more) for name, more in {"base": {}, **FOURFOLD}.items()]
    cases.append(relisted(cases[0], 4 * BASE["atlases"]))
    rows = []
    for name in RECIPES:
        (seconds, size), *larger = (net(case, name) for case in cases)
        growth = (f"{time / seconds:.1f}x, {memory / size:.1f}x" for time, memory in larger)
        rows.append([name, f"{seconds:.2f}, {size:.2f}", *growth])
    title = "CPU time and memory beyond start-up, with four times the input"
    table(title, ["Method", "Base: seconds, GB", *FOURFOLD, "atlases"], rows)


def atlases():
    counts = 6, 15, 30, 60, 150
    cases = [relisted(registered_cases("hippocampus")[0], count) for count in counts]
    rows = [[name, *(f"{net(case, name)[0]:.2f}" for case in cases)] for name in ("jlf", "auto")]
    table("CPU seconds beyond start-up, by the atlases of a hippocampus", ["Method", *counts], rows)


def fine():
    case = relisted(phantom_case("fine", (512, 512, 200), (0.45, 0.45, 1.2), 6, 20), 30)
    rows = []
    for name in "mv", "jlf", "auto":
        start_up(name)
        timing = fuse(case, name, THREADS)
        rows.append([name, f"{timing.seconds:.1f}", f"{timing.gigabytes:.2f}"])
    title = (
        "512 x 512 x 200 voxels of 0.45 x 0.45 x 1.2 mm, 20 structures, six atlases listed five times each"
    )
    table(title, ["Method", "Seconds", "GB"], rows)


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the phantoms are made side by side already
    WORK.mkdir(parents=True, exist_ok=True)
    run_parts(phantoms, atlases, fine)
