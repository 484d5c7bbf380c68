"""Time and peak memory of whole processes, beside the peers: python speed.py [PART...]

Parts: start, methods, peers, ants, evaluate, commands.
"""

import functools
import sys
import tempfile

import numpy as np
from harness import (
    ATLASFUSE,
    DATA,
    OUT,
    ROOT,
    THREADS,
    ants_program,
    fresh,
    kept,
    mean_dice,
    measure,
    phantom_case,
    registered_cases,
    run_parts,
    table,
)

import atlasfuse
from atlasfuse.catalog import METHODS, Recipe

PEERS = ROOT / "benchmarks" / "peers"
PATIENCE = 30  # seconds; SimpleITK's STAPLE needs many minutes on brain
WORK = OUT / "speed"
RECIPES = [*METHODS, "lwv+smooth", "lwv+full", "lwv+gp", "lwv+spectral"]
API_SCRIPT = """
import sys, atlasfuse
case, method, mrf, refine, threads, output = sys.argv[1:]
options = dict(method=method, mrf=mrf, refine=refine, threads=int(threads))
result = atlasfuse.fuse(case + "/target.nii.gz", case, **options)
atlasfuse.write(output, result)
"""


def sizes():
    """Cases from small to large, and how often to run each."""
    return {
        "2D slice": (phantom_case("slice-3", (256, 256, 1), (0.8, 0.8, 2.5), seed=3), 3),
        "Hippocampus": (registered_cases("hippocampus")[-1], 3),
        "Brain": (registered_cases("brain")[0], 2),
        "Large phantom": (phantom_case("large", (512, 512, 200), (0.9, 0.9, 2.0), 30, 20), 1),
    }


def fuse_command(case, name, threads=THREADS):
    inputs = "--target", case / "target.nii.gz", "--atlases", case, "--threads", threads
    command = "fuse", *Recipe.parse(name).arguments()
    if name.endswith("+gp"):
        command = "refine", "--initial", name.split("+")[0]
    return [*ATLASFUSE, *command, *inputs, "-o", WORK / "ours.nii.gz"]


def api_command(case, name):
    recipe = Recipe.parse(name)
    stages = recipe.method, recipe.mrf, recipe.refine
    return [sys.executable, "-c", API_SCRIPT, case, *stages, THREADS, WORK / "api.nii.gz"]


def start():
    rows = [["atlasfuse --help", f"{measure([*ATLASFUSE, '--help'], 5).seconds:.2f}"]]
    for name in "jlf", "auto":
        with tempfile.TemporaryDirectory() as cache:
            cold = measure(fuse_command(ROOT / "sample_data", name), env={"ATLASFUSE_CACHE": cache})
        rows.append([f"First run of {name} on the sample, compiling", f"{cold.seconds:.1f}"])
    table("Start-up", ["What", "Seconds"], rows)


def methods():
    rows = []
    for name in RECIPES:
        runs = {size: measure(fuse_command(case, name), repeats) for size, (case, repeats) in sizes().items()}
        ratios = [
            measure(api_command(case, name), repeats).seconds / runs[size].seconds
            for size, (case, repeats) in list(sizes().items())[1:3]
        ]
        cells = [f"{run.seconds:.2f} ({run.gigabytes:.2f})" for run in runs.values()]
        rows.append([name, *cells, ", ".join(f"{ratio:.2f}" for ratio in ratios)])
    table("Seconds (GB)", ["Method", *sizes(), "Python API over command: hippocampus, brain"], rows)


def peers():
    def ratios(name, size, case):
        if (name, size) == ("staple", "Large phantom"):
            return "not run"
        repeats = 1 if size == "Large phantom" or (name, size) == ("staple", "Brain") else 7
        script = [sys.executable, PEERS / "simpleitk_script.py", name, case, WORK / "peer.nii.gz"]
        theirs, checked = measure(script, repeats, limit=PATIENCE).seconds, fuse_command(case, name)
        unchecked = [word for word in checked if word not in ("--target", case / "target.nii.gz")]
        ours = (measure(command, repeats).seconds for command in (checked, unchecked))
        return "over " * (theirs >= PATIENCE) + ", ".join(f"{theirs / seconds:.2f}" for seconds in ours)

    rows = [
        [name, *(ratios(name, size, case) for size, (case, _) in sizes().items())]
        for name in ("mv", "staple")
    ]
    title = "Times as fast as a SimpleITK script, which reads no target: with --target, and without"
    table(title, ["Method", *sizes()], rows)


def time_ants(case):
    """antsJointFusion at its defaults, on the disputed voxels."""
    files = sorted((case / "labels").iterdir())
    maps = [atlasfuse.read_image(file) for file in files]
    disputed = np.any([labels.array != maps[0].array for labels in maps], 0)
    atlasfuse.write(WORK / "mask.nii.gz", atlasfuse.Volume(disputed.astype(np.uint8), maps[0].grid))
    pairs = [word for file in files for word in ("-g", case / "images" / file.name, "-l", file)]
    output = WORK / "ants.nii.gz"
    target = "-d", 3, "-t", case / "target.nii.gz", "-x", WORK / "mask.nii.gz", "-o", output
    took = measure([ants_program("antsJointFusion"), *target, *pairs])
    whole = np.where(disputed, atlasfuse.read_image(output).array, maps[0].array)
    atlasfuse.write(output, atlasfuse.Volume(whole.astype(np.uint16), maps[0].grid))
    return took.seconds, took.gigabytes, mean_dice(output, case / "truth.nii.gz")


def time_ours(case, name):
    took = measure(fuse_command(case, name), 3)
    return took.seconds, took.gigabytes, mean_dice(WORK / "ours.nii.gz", case / "truth.nii.gz")


def ants():
    rows = []
    for cohort in "hippocampus", "headneck", "brain":
        cases = registered_cases(cohort)[:3]
        runs = {"ANTs": [kept(f"ants-fusion-{c.name}", functools.partial(time_ants, c)) for c in cases]}
        runs |= {name: [time_ours(case, name) for case in cases] for name in ("jlf", "auto")}
        means = {name: np.mean(found, 0) for name, found in runs.items()}
        rows += [
            [
                cohort,
                name,
                f"{seconds:.2f}",
                f"{size:.2f}",
                f"{dice:.4f}",
                f"{means['ANTs'][0] / seconds:.1f}x",
            ]
            for name, (seconds, size, dice) in means.items()
        ]
    table("Beside antsJointFusion", ["Cohort", "Method", "Seconds", "GB", "Dice", "Speed-up"], rows)


def evaluate():
    case, rows = registered_cases("brain")[0], []
    pairs = {
        "raters": (DATA / "raters" / "radiographer", DATA / "raters" / "oncologist"),
        "brain": (case / "ants_jlf.nii.gz", case / "truth.nii.gz"),
    }
    for name, pair in pairs.items():
        ours = measure([*ATLASFUSE, "evaluate", *pair, "--threads", THREADS], 3).seconds
        peer = measure([sys.executable, PEERS / "surface_distance_script.py", *pair], 2).seconds
        rows.append([name, f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.1f}x"])
    table("evaluate", ["Input", "Seconds", "surface-distance, seconds", "Speed-up"], rows)


def commands():
    """Each command on hippocampus crops, and on brains where it takes no minutes."""
    rows = {}
    for cohort in "hippocampus", "brain":
        data, out, case = DATA / cohort, WORK / "commands", registered_cases(cohort)[0]
        atlases, targets = ("--atlases", data / "atlases"), data / "targets"
        raw = "--target", min((targets / "images").iterdir()), *atlases
        given = "--target", case / "target.nii.gz", "--probabilities", case / "ants_jlf.nii.gz"
        lines = [
            ("register", *raw, "-o", out / "set"),
            ("refine", *given, "-o", out / "refined.nii.gz"),
            ("inspect", *atlases, "-o", out / "atlases.html"),
            ("volumes", data / "atlases/labels", "-o", out / "volumes.csv"),
            ("convert", case / "truth.nii.gz", "-o", out / "truth.seg.nrrd"),
        ]
        if cohort != "brain":
            lines += [
                ("batch", "--targets", targets, *atlases, "-o", out / "batch"),
                ("crossval", "--atlases", data / "registered", "-o", out / "crossval"),
                ("demo", out / "demo"),
            ]
        for name, *words in lines:
            fresh(out)
            took = measure([*ATLASFUSE, name, *words, "--threads", THREADS])
            rows.setdefault(name, [name, "", ""])[1 + (cohort == "brain")] = (
                f"{took.seconds:.2f} ({took.gigabytes:.2f})"
            )
    table("Other commands: seconds (GB)", ["Command", "Hippocampus", "Brain"], rows.values())


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for recipe in RECIPES:  # compiles
        measure(fuse_command(ROOT / "sample_data", recipe))
    run_parts(start, methods, peers, ants, evaluate, commands)
