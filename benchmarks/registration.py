"""`register` and `batch`: python registration.py [large] [libraries] [scaling] [left_out]"""

import itertools
import os
from statistics import mean

from harness import ATLASFUSE, DATA, THREADS, fresh, mean_dice, measure, phantom_case, run_parts, table

COHORTS = ("heart", "abdomen", "headneck", "hippocampus")
JLF = ("--method", "jlf", "--threads", THREADS)


def inputs(target, pairs):
    return ["--target", target, *(word for pair in pairs for word in ("--atlas", *pair))]


def large(atlases=3):
    case = phantom_case(f"unregistered-{atlases}", (512, 512, 150), (0.9, 0.9, 2.5), atlases)
    words = ["register", "--target", case / "target.nii.gz", "--atlases", case, "--threads", 1]
    took = measure([*ATLASFUSE, *words, "-o", (out := fresh("registered-large") / "set")])
    dice = mean(mean_dice(labels, case / "truth.nii.gz") for labels in (out / "labels").iterdir())
    row = [f"{took.cpu_seconds / atlases:.1f}", f"{took.gigabytes:.2f}", f"{dice:.3f}"]
    table(
        "`register` on a 512 x 512 x 150 phantom, one thread",
        ["CPU seconds an atlas", "GB", "Dice of one atlas"],
        [row],
    )


def left_out():
    """Each of a cohort's scans in turn, from all the others."""
    rows = []
    for cohort in COHORTS:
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
    run_parts(large, libraries, scaling, left_out)
