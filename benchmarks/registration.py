"""From unregistered scans to labels: time and memory beside release 0.1.0 and ANTs, accuracy, and scaling.

python benchmarks/registration.py [ratios] [accuracy] [left_out] [scaling] [libraries]

`ratios` takes ten minutes. It runs the source of release 0.1.0 from the folder $ATLASFUSE_RELEASE, with
picsl-greedy installed.
"""

import itertools
import math
import os
import shutil
import sys
from pathlib import Path
from statistics import mean

from harness import ATLASFUSE, DATA, OUT, THREADS, ants_program, mean_dice, measure, phantom_case, table

COHORTS = ("heart", "abdomen", "headneck", "hippocampus", "brain")
JLF = ("--method", "jlf", "--threads", THREADS)
TIMED_ATLASES = {"abdomen": 6, "brain": 6}  # release 0.1.0 is too slow for all


def fresh(name):
    folder = OUT / "registration" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def first_case(cohort, count=None):
    """A cohort's first target, its truth, and pairs of an image and its labels."""
    target, images = (
        min((DATA / cohort / "targets/images").iterdir()),
        sorted((DATA / cohort / "atlases/images").iterdir()),
    )
    pairs = [(image, DATA / cohort / "atlases/labels" / image.name) for image in images[:count]]
    return target, DATA / cohort / "targets/labels" / target.name, pairs


def inputs(target, pairs):
    return ["--target", target, *(word for pair in pairs for word in ("--atlas", *pair))]


def ratios():
    beside_release()
    large()
    beside_ants()


def beside_release():
    if not (source := os.environ.get("ATLASFUSE_RELEASE")):
        print("\nSet ATLASFUSE_RELEASE to a checkout of release 0.1.0.")
        return
    programs = [
        (
            [sys.executable, "-P", "-m", "atlasfuse"],
            {"PYTHONPATH": source, "ATLASFUSE_CACHE": str(OUT / "release-kernels")},
        ),
        (ATLASFUSE, {}),
    ]
    rows = []
    for number, cohort in enumerate(("hippocampus", *COHORTS)):  # the first run only compiles
        target, _, pairs = first_case(cohort, TIMED_ATLASES.get(cohort) if number else 3)
        words = ["register", *inputs(target, pairs), "--threads", 1, "-o"]
        old, new = (measure([*program, *words, fresh(cohort) / "set"], env=env) for program, env in programs)
        figures = (
            f"{old.cpu_seconds:.1f}",
            f"{new.cpu_seconds:.1f}",
            f"{old.cpu_seconds / new.cpu_seconds:.1f}x",
        )
        rows.append([cohort, len(pairs), *figures, f"{new.gigabytes:.2f}"])
    table(
        "`register` on one thread",
        ["Cohort", "Atlases", "CPU seconds, 0.1.0", "CPU seconds", "Ratio", "GB"],
        rows[1:],
    )


def large(atlases=3):
    case = phantom_case(f"unregistered-{atlases}", (512, 512, 150), (0.9, 0.9, 2.5), atlases)
    words = ["register", "--target", case / "target.nii.gz", "--atlases", case, "--threads", 1]
    took = measure([*ATLASFUSE, *words, "-o", (out := fresh("large") / "set")])
    dice = mean(mean_dice(labels, case / "truth.nii.gz") for labels in (out / "labels").iterdir())
    row = [f"{took.cpu_seconds / atlases:.1f}", f"{took.gigabytes:.2f}", f"{dice:.3f}"]
    table(
        "`register` on a 512 x 512 x 150 phantom, one thread",
        ["CPU seconds an atlas", "GB", "Dice of one atlas"],
        [row],
    )


def beside_ants():
    """The script at its defaults, with a registration on each core and then fusion on all of them.

    On brain only its first registrations are run, and scaled to all. Its fusion is left out there.
    """
    if not (script := ants_program("antsJointLabelFusion.sh")):
        print("\nantsJointLabelFusion.sh is not installed. Run 'make peers'.")
        return
    folder, rows = Path(script).parent, []
    env = {"PATH": os.pathsep.join([str(folder), os.environ["PATH"]]), "ANTSPATH": f"{folder}/"}
    for cohort in "heart", "brain":
        (target, truth, pairs), out = first_case(cohort), fresh(f"ants-{cohort}")
        if cohort == "heart":
            words = [word for image, labels in pairs for word in ("-g", image, "-l", labels)]
            seconds = measure(
                [script, "-d", 3, "-t", target, "-o", out / "ants_", "-c", 2, "-j", THREADS, *words], env=env
            ).seconds
            theirs = ["ANTs", f"{seconds:.0f}", "1x", f"{mean_dice(out / 'ants_Labels.nii.gz', truth):.3f}"]
        else:
            one = 'antsRegistrationSyNQuick.sh -d 3 -p f -j 1 -t s -f "$1" -m "$m" -o "$2/${m##*/}"'
            each = 'for m in "${@:3}"; do ' + one + " & done; wait"
            words = ["bash", "-c", each, "-", target, out, *(image for image, _ in pairs[:THREADS])]
            seconds = measure(words, threads=1, env=env).seconds * math.ceil(len(pairs) / THREADS)
            theirs = [f"ANTs, registrations alone, scaled from {THREADS}", f"{seconds:.0f}", "1x", ""]
        rows.append([cohort, *theirs])
        for method in "jlf", "auto":
            words = ["--method", method, "--threads", THREADS, "-o", (labels := out / f"{method}.nii.gz")]
            took = measure(
                [*ATLASFUSE, "segment", *inputs(target, pairs), *words], repeats=1 + (cohort == "heart")
            )
            rows.append(
                [
                    cohort,
                    method,
                    f"{took.seconds:.1f}",
                    f"{seconds / took.seconds:.0f}x",
                    f"{mean_dice(labels, truth):.3f}",
                ]
            )
    table(
        "`segment` and antsJointLabelFusion.sh, on one target",
        ["Cohort", "Method", "Seconds", "Speed-up", "Dice"],
        rows,
    )


def accuracy():
    rows = []
    for cohort in COHORTS:
        data, out = DATA / cohort, fresh(cohort)
        took = measure(
            [
                *ATLASFUSE,
                "batch",
                "--targets",
                data / "targets",
                "--atlases",
                data / "atlases",
                "-o",
                out,
                *JLF,
            ]
        )
        dice = [mean_dice(out / truth.name, truth) for truth in (data / "targets/labels").iterdir()]
        rows.append([cohort, f"{mean(dice):.4f}", f"{min(dice):.3f}", f"{took.cpu_seconds / len(dice):.1f}"])
    table(
        "`batch --method jlf` from unregistered atlases",
        ["Cohort", "Dice", "Worst target", "CPU seconds a target"],
        rows,
    )


def left_out():
    """Each of a cohort's scans in turn, from all the others."""
    rows = []
    for cohort in COHORTS[:4]:
        pairs = [
            (image, image.parents[1] / "labels" / image.name)
            for image in sorted((DATA / cohort).glob("*/images/*"))
        ]
        out, dice = fresh(f"left-out-{cohort}"), []
        for image, truth in pairs:
            others = [pair for pair in pairs if pair[0] != image]
            measure([*ATLASFUSE, "segment", *inputs(image, others), "-o", out / image.name, *JLF])
            dice.append(mean_dice(out / image.name, truth))
        rows.append([cohort, len(dice), f"{mean(dice):.4f}", f"{min(dice):.3f}"])
    table("`segment --method jlf`, leaving out each scan", ["Cohort", "Scans", "Dice", "Worst"], rows)


def scaling():
    """Distinct small targets, so that none finds another's registrations in the work folder."""
    from atlasfuse.io.volumes import write_volume
    from atlasfuse.jobs.phantom import phantom, phantom_grid

    shape, rows = (24, 24, 20), []
    atlases = phantom_case("batch", shape, atlases=3)
    for count in (20, 200):
        out = fresh(f"scaling-{count}")
        for seed in range(count):
            write_volume(out / "scans" / f"{seed}.nii.gz", phantom(phantom_grid(shape), 1000 + seed)[0])
        command = [
            *ATLASFUSE,
            "batch",
            "--targets",
            out / "scans",
            "--atlases",
            atlases,
            "-o",
            out / "labels",
            *JLF,
        ]
        first, again = measure(command), measure(command)
        rows.append(
            [
                count,
                f"{first.seconds:.1f}",
                f"{first.cpu_seconds:.1f}",
                f"{first.gigabytes:.2f}",
                f"{again.seconds:.2f}",
            ]
        )
    header = ["Targets", "Seconds", "CPU seconds", "GB, largest process", "Seconds for an idle rerun"]
    table("`batch` on phantoms of 24 x 24 x 20 voxels, registering 3 atlases to each", header, rows)


def libraries():
    """Single atlases, so that fusion hides no difference. Timed in this process, on one thread."""
    import SimpleITK as sitk
    from peers.sitk_registration import METHODS, warped_labels

    from atlasfuse.core.inputs import Inputs
    from atlasfuse.io.atlas_sets import open_atlases
    from atlasfuse.io.segmentations import write_segmentation
    from atlasfuse.io.volumes import open_image
    from atlasfuse.pipeline.align import align
    from atlasfuse.register.settings import Alignment
    from atlasfuse.runtime.workers import Workers

    def cpu():
        return sum(os.times()[:4])

    result, rows = fresh("libraries") / "labels.nii.gz", []
    for cohort, method in itertools.product(("hippocampus", "headneck"), ["atlasfuse", *METHODS]):
        atlases, dice, start = open_atlases(DATA / cohort / "atlases")[:3], [], cpu()
        for target in sorted((DATA / cohort / "targets/images").iterdir())[:2]:
            ours = method not in METHODS
            for atlas in (
                align(Inputs([open_image(target)], atlases), Alignment(), None, Workers(1))[0].atlases
                if ours
                else atlases
            ):
                if ours:
                    write_segmentation(result, atlas.labels.read())
                else:
                    sitk.WriteImage(
                        warped_labels(method, target, atlas.images[0].name, atlas.labels.name), result
                    )
                dice.append(mean_dice(result, DATA / cohort / "targets/labels" / target.name))
        rows.append([cohort, method, f"{mean(dice):.3f}", f"{(cpu() - start) / len(dice):.1f}"])
    table("One registered atlas, over 6 pairs", ["Cohort", "Method", "Dice", "CPU seconds a pair"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ratios, accuracy, left_out, scaling, libraries)}
    for name in sys.argv[1:] or parts:
        parts[name]()
