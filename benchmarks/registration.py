"""`register` on a large scan, and beside SimpleITK's methods: python registration.py [large] [libraries]"""

import itertools
import os
from statistics import mean

from harness import ATLASFUSE, DATA, fresh, mean_dice, measure, phantom_case, run_parts, table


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
    run_parts(large, libraries)
