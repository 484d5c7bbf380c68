"""From a raw scan to its labels, beside antsJointLabelFusion.sh: python whole_job.py [COHORT...]

Each cohort's first target. ANTs needs 20 minutes for the brain, and its library an hour.
"""

import os
import sys
from pathlib import Path

from harness import ATLASFUSE, DATA, THREADS, ants_program, fresh, kept, mean_dice, measure, table
from library import trained

COUNTS = 1, 10, 100  # of targets, over which the training is spread


def ants(target, truth, atlases):
    """At its defaults, with a registration on each core and then fusion on all of them."""
    script = Path(ants_program("antsJointLabelFusion.sh"))
    env = {"PATH": os.pathsep.join([str(script.parent), os.environ["PATH"]]), "ANTSPATH": f"{script.parent}/"}
    out, images = fresh("whole-job/ants"), sorted((atlases / "images").iterdir())
    pairs = [word for image in images for word in ("-g", image, "-l", atlases / "labels" / image.name)]
    took = measure(
        [script, "-d", 3, "-t", target, "-o", out / "ants_", "-c", 2, "-j", THREADS, *pairs], env=env
    )
    return vars(took) | {"dice": mean_dice(out / "ants_Labels.nii.gz", truth)}


def ours(target, truth, atlases, *options):
    labels = fresh("whole-job/ours") / "labels.nii.gz"
    words = "segment", "--target", target, "--atlases", atlases, "-o", labels, "--threads", THREADS
    return vars(measure([*ATLASFUSE, *words, *options], repeats=2)) | {"dice": mean_dice(labels, truth)}


def compare(cohort):
    target, atlases = min((DATA / cohort / "targets/images").iterdir()), DATA / cohort / "atlases"
    case = target, DATA / cohort / "targets/labels" / target.name
    library, training = trained(cohort)
    peer = kept(f"ants-whole-{cohort}", lambda: ants(*case, atlases))
    runs = {
        "ANTs": peer,
        "`--method jlf`": ours(*case, atlases, "--method", "jlf"),
        "A plain set": ours(*case, atlases),
        "A library": ours(*case, library),
    }
    rows = [
        [
            name,
            f"{run['seconds']:.1f}",
            f"{run['cpu_seconds']:.1f}",
            f"{peer['seconds'] / run['seconds']:.0f}x",
            f"{run['gigabytes']:.2f}",
            f"{run['dice']:.3f}",
        ]
        for name, run in runs.items()
    ]
    table(f"{cohort}: the whole job", ["", "Seconds", "CPU seconds", "Speed-up", "GB", "Dice"], rows)
    ratios = [
        n * peer["seconds"] / (training["cpu_seconds"] + n * runs["A library"]["seconds"]) for n in COUNTS
    ]
    table(
        f"{cohort}: the speed-up with training on one core counted",
        ["Targets", *COUNTS],
        [["", *(f"{ratio:.1f}x" for ratio in ratios)]],
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("hippocampus", "headneck", "heart", "brain"):
        compare(name)
