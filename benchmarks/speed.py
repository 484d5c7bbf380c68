"""Time and peak memory of whole processes, beside the peers: python speed.py [PART ...]

Parts: start, small, brain, ants-brain, threads, evaluate, large, scaling, commands, kernel.
"""

import functools
import shutil
import sys
import tempfile
import time

import numpy as np
from harness import (
    ATLASFUSE,
    DATA,
    OUT,
    ROOT,
    THREADS,
    ants_program,
    mean_dice,
    measure,
    phantom_case,
    registered_cases,
    table,
)

import atlasfuse
from atlasfuse.catalog import METHODS, Recipe

PEERS = ROOT / "benchmarks" / "peers"
PATIENCE = 30  # seconds; SimpleITK's STAPLE needs many minutes on brain
WORK = OUT / "speed"
RECIPES = [
    "jlf",
    *(name for name in METHODS if name != "jlf"),
    "lwv+smooth",
    "lwv+full",
    "lwv+gp",
    "lwv+spectral",
]
HEADER = ["Method", "Seconds", "GB", "Python API, seconds", "Peer", "Peer's seconds", "Ratio"]
API_SCRIPT = """
import sys, atlasfuse
case, method, mrf, refine, threads, output = sys.argv[1:]
options = dict(method=method, mrf=mrf, refine=refine, threads=int(threads))
result = atlasfuse.fuse(case + "/target.nii.gz", case, **options)
atlasfuse.write(output, result)
"""


def fuse_command(case, name, threads=THREADS):
    inputs = "--target", case / "target.nii.gz", "--atlases", case, "--threads", threads
    command = "fuse", *Recipe.parse(name).arguments()
    if name.endswith("+gp"):
        command = "refine", "--initial", name.split("+")[0]
    return [*ATLASFUSE, *command, *inputs, "-o", WORK / "ours.nii.gz"]


def api_command(case, name):
    recipe = Recipe.parse(name)
    return [
        sys.executable,
        "-c",
        API_SCRIPT,
        case,
        recipe.method,
        recipe.mrf,
        recipe.refine,
        THREADS,
        WORK / "api.nii.gz",
    ]


@functools.cache
def warm_up():
    """Compile every kernel."""
    for name in RECIPES:
        measure(fuse_command(ROOT / "sample_data", name))


@functools.cache
def time_ants(case):
    """antsJointFusion at its defaults, on the disputed voxels. Returns its timing and its mean Dice."""
    files = sorted((case / "labels").iterdir())
    maps = [atlasfuse.read_image(file) for file in files]
    disputed = np.any([labels.array != maps[0].array for labels in maps], 0)
    atlasfuse.write(WORK / "mask.nii.gz", atlasfuse.Volume(disputed.astype(np.uint8), maps[0].grid))
    pairs = [word for file in files for word in ("-g", case / "images" / file.name, "-l", file)]
    output = WORK / "ants.nii.gz"
    target = "-d", 3, "-t", case / "target.nii.gz", "-x", WORK / "mask.nii.gz", "-o", output
    timing = measure([ants_program("antsJointFusion"), *target, *pairs])
    whole = np.where(disputed, atlasfuse.read_image(output).array, maps[0].array)
    atlasfuse.write(output, atlasfuse.Volume(whole.astype(np.uint16), maps[0].grid))
    return timing, mean_dice(output, case / "truth.nii.gz")


def every_method(title, case, repeats, ants=False, api=True, simpleitk=("mv", "staple")):
    rows = []
    for name in RECIPES:
        ours = measure(fuse_command(case, name), repeats)
        if name == "jlf":
            jlf = ours
        peer, theirs = "our jlf", jlf
        if name in simpleitk:
            script = [sys.executable, PEERS / "simpleitk_script.py", name, case, WORK / "peer.nii.gz"]
            peer, theirs = "SimpleITK", measure(script, repeats, limit=PATIENCE)
        elif ants and name in ("jlf", "auto"):
            peer, theirs = "ANTs", time_ants(case)[0]
        ratio = ours.seconds / theirs.seconds
        verdict = f"{ratio:.1f}x its time" if peer == "our jlf" else f"{1 / ratio:.1f}x faster"
        if peer == "SimpleITK" and theirs.seconds >= PATIENCE:
            peer, verdict = "SimpleITK, stopped", f"over {verdict}"
        through_api = f"{measure(api_command(case, name), repeats).seconds:.2f}" if api else ""
        rows.append(
            [
                name,
                f"{ours.seconds:.2f}",
                f"{ours.gigabytes:.2f}",
                through_api,
                peer,
                f"{theirs.seconds:.2f}",
                verdict,
            ]
        )
    table(title, HEADER, rows)


def start():
    rows = [["atlasfuse --help", f"{measure([*ATLASFUSE, '--help'], 5).seconds:.2f}"]]
    for name in "jlf", "auto":
        with tempfile.TemporaryDirectory() as cache:
            cold = measure(fuse_command(ROOT / "sample_data", name), env={"ATLASFUSE_CACHE": cache})
        rows.append([f"First run of {name} on the sample, compiling", f"{cold.seconds:.1f}"])
    table("Start-up", ["What", "Seconds"], rows)


def small():
    every_method(
        "A 2D slice, 256 x 256, 12 atlases", phantom_case("slice", (256, 256, 1), (0.8, 0.8, 2.5)), 2
    )
    every_method("A hippocampus crop", registered_cases("hippocampus")[-1], 2, ants=True)
    rows = []
    for cohort in "hippocampus", "headneck":
        rows += against_ants(cohort, registered_cases(cohort)[:3])
    table(
        "Beside antsJointFusion, mean of three cases",
        ["Cohort", "Method", "Seconds", "GB", "Dice", "Speed-up"],
        rows,
    )


def against_ants(cohort, cases):
    runs = {"ANTs": [time_ants(case) for case in cases]}
    for name in "jlf", "auto":
        runs[name] = [
            (measure(fuse_command(c, name)), mean_dice(WORK / "ours.nii.gz", c / "truth.nii.gz"))
            for c in cases
        ]
    means = {
        name: np.mean([(t.seconds, t.gigabytes, dice) for t, dice in found], 0)
        for name, found in runs.items()
    }
    return [
        [cohort, name, f"{seconds:.2f}", f"{size:.2f}", f"{dice:.4f}", f"{means['ANTs'][0] / seconds:.1f}x"]
        for name, (seconds, size, dice) in means.items()
    ]


def brain():
    every_method("Brain", registered_cases("brain")[0], 1)


def ants_brain():
    rows = against_ants("brain", registered_cases("brain"))
    table("Brain, beside antsJointFusion", ["Cohort", "Method", "Seconds", "GB", "Dice", "Speed-up"], rows)


def threads():
    rows = []
    for name in "jlf", "lwv", "lwsba":
        one, two = (measure(fuse_command(registered_cases("brain")[0], name, n), 3).seconds for n in (1, 2))
        rows.append([name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x"])
    table("Brain, one thread against two", ["Method", "One", "Two", "Gain"], rows)


def evaluate():
    case, rows = registered_cases("brain")[0], []
    pairs = {
        "raters": (DATA / "raters" / "radiographer", DATA / "raters" / "oncologist"),
        "brain": (case / "ants_jlf.nii.gz", case / "truth.nii.gz"),
    }
    for name, pair in pairs.items():
        ours = measure([*ATLASFUSE, "evaluate", *pair, "--threads", THREADS], 3)
        peer = measure([sys.executable, PEERS / "surface_distance_script.py", *pair], 2)
        rows.append(
            [
                name,
                f"{ours.seconds:.2f}",
                f"{ours.gigabytes:.2f}",
                f"{peer.seconds:.2f}",
                f"{peer.seconds / ours.seconds:.1f}x",
            ]
        )
    table("evaluate", ["Input", "Seconds", "GB", "surface-distance, seconds", "Speed-up"], rows)


def large():
    case = phantom_case("large", (512, 512, 200), (0.9, 0.9, 2.0), 30, 20)
    every_method(
        "The 512 x 512 x 200 phantom, 20 structures, 30 atlases", case, 1, api=False, simpleitk=["mv"]
    )


def scaling():
    base = {"shape": (72, 80, 52), "atlases": 4, "structures": 2}
    tenfold = {"voxels": {"shape": (155, 172, 112)}, "labels": {"structures": 20}, "atlases": {"atlases": 40}}
    cases = {
        name: phantom_case(f"scaling-{name}", **base | more) for name, more in {"base": {}, **tenfold}.items()
    }
    rows = []
    for name in "mv", "lwv", "lwsba", "staple", "jlf", "lwv+full", "lwv+gp":
        first, *rest = (measure(fuse_command(case, name)) for case in cases.values())
        rows.append(
            [name, *(f"{t.seconds / first.seconds:.1f}x, {t.gigabytes / first.gigabytes:.1f}x" for t in rest)]
        )
    table("Growth of time and memory with ten times the input", ["Method", *tenfold], rows)


def commands():
    cohort, case = DATA / "hippocampus", registered_cases("hippocampus")[0]
    raw = "--target", sorted((cohort / "targets" / "images").iterdir())[0], "--atlases", cohort / "atlases"
    jlf = measure(fuse_command(case, "jlf"), 2).seconds
    rows = []
    for name, *words in [
        ("register", *raw, "-o", WORK / "new" / "set"),
        ("segment", *raw, "--method", "jlf", "-o", WORK / "new" / "x.nii.gz"),
        ("batch", "--targets", cohort / "registered", "--method", "jlf", "-o", WORK / "new" / "batch"),
        (
            "crossval",
            "--atlases",
            cohort / "registered",
            "--methods",
            "mv,lwv,jlf",
            "-o",
            WORK / "new" / "crossval",
        ),
        (
            "convert",
            DATA / "formats" / "ibsi-ct-rtstruct" / "dicom" / "image",
            "-o",
            WORK / "new" / "ct.nii.gz",
        ),
        ("demo", WORK / "new" / "demo"),
    ]:
        shutil.rmtree(WORK / "new", ignore_errors=True)
        timing = measure([*ATLASFUSE, name, *words, "--threads", THREADS])
        rows.append(
            [name, f"{timing.seconds:.2f}", f"{timing.gigabytes:.2f}", f"{timing.seconds / jlf:.1f}x"]
        )
    table("Other commands", ["Command", "Seconds", "GB", "Times one jlf"], rows)


def kernel():
    """The patch search's rate of arithmetic, against the rate of a loop of nothing but multiply-adds."""
    from peak import peak_operations_per_second

    from atlasfuse.fusion.joint import Matcher, Windows, cover

    folder = registered_cases("brain")[0]
    case = atlasfuse.fuse(folder / "target.nii.gz", folder, method="lwv").prepared.cases[0]
    windows = Windows(case, (2, 2, 2), (3, 3, 3))
    match, seconds = Matcher(windows), 0
    for tile in cover(case.region.mask(), (2, 2, 2)):
        windows.move_to(tile)
        begun = time.thread_time()
        match(tile)
        seconds += time.thread_time() - begun
    # A match needs a product, two for each of three running sums, two to normalise, one to compare.
    rate, peak = 10 * 7**3 * case.region.votes.size / seconds, peak_operations_per_second()
    row = [f"{seconds:.2f}", f"{rate / 1e9:.0f}", f"{peak / 1e9:.0f}", f"{rate / peak:.0%}"]
    table(
        "jlf's patch search on brain, one thread",
        ["Seconds", "Needed operations per ns", "Peak", "Share"],
        [row],
    )


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (start, small, brain, ants_brain, threads, evaluate, large, scaling, commands, kernel)
}

if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    warm_up()
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
