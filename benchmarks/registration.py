"""From unregistered scans to labels: accuracy, speed beside ANTs, and how `batch` scales.

python benchmarks/registration.py [accuracy] [ants] [scaling] [large] [libraries]
"""

import csv
import itertools
import os
import shutil
import sys
from pathlib import Path
from statistics import mean

from harness import ATLASFUSE, DATA, OUT, THREADS, ants_program, mean_dice, measure, phantom_case, table

COHORTS = ("hippocampus", "headneck")
JLF = ("--method", "jlf", "--threads", THREADS)


def fresh(name):
    folder = OUT / "registration" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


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
        ours = {
            truth.name.split(".")[0]: mean_dice(out / truth.name, truth)
            for truth in (data / "targets/labels").iterdir()
        }
        with (data / "peers.csv").open() as file:
            peer = {
                row["case"]: float(row["mean_dice"])
                for row in csv.DictReader(file)
                if row["method"] == "ants-p2-s3"
            }
        means = mean(ours.values()), mean(peer.values())
        wins = sum(ours[case] > peer[case] for case in ours)
        figures = [f"{means[0]:.4f}", f"{means[1]:.4f}", f"{means[0] - means[1]:+.4f}"]
        rows.append([cohort, *figures, f"{wins} of {len(ours)}", f"{took.seconds / len(ours):.1f}"])
    header = ["Cohort", "Dice", "greedy + antsJointFusion", "Difference", "Better on", "Seconds a target"]
    table("`batch --method jlf` from unregistered atlases", header, rows)


def ants(cohorts=COHORTS):
    """The script at its defaults, with a registration on each core and then fusion on all of them."""
    script = ants_program("antsJointLabelFusion.sh")
    if not script:
        print("\nantsJointLabelFusion.sh is not installed. Run 'make peers'.")
        return
    env = {
        "PATH": os.pathsep.join([str(Path(script).parent), os.environ["PATH"]]),
        "ANTSPATH": f"{Path(script).parent}/",
    }
    rows = []
    for cohort in cohorts:
        data, out = DATA / cohort, fresh(f"ants-{cohort}")
        target = min((data / "targets/images").iterdir())
        command = [script, "-d", 3, "-t", target, "-o", out / "ants_", "-c", 2, "-j", THREADS]
        for image in sorted((data / "atlases/images").iterdir()):
            command += ["-g", image, "-l", data / "atlases/labels" / image.name]
        theirs = measure(command, env=env)
        truth, inputs = (
            data / "targets/labels" / target.name,
            ("--target", target, "--atlases", data / "atlases"),
        )
        runs = {"ANTs": (theirs, mean_dice(out / "ants_Labels.nii.gz", truth))}
        for method in "jlf", "auto":
            options = "--method", method, "--threads", THREADS, "-o", out / "ours.nii.gz"
            runs[method] = (
                measure([*ATLASFUSE, "segment", *inputs, *options]),
                mean_dice(out / "ours.nii.gz", truth),
            )
        for name, (run, dice) in runs.items():
            rows.append(
                [cohort, name, f"{run.seconds:.1f}", f"{theirs.seconds / run.seconds:.1f}x", f"{dice:.4f}"]
            )
    table(
        "`segment` and antsJointLabelFusion.sh, on one target",
        ["Cohort", "Method", "Seconds", "Speed-up", "Dice"],
        rows,
    )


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


def large(atlases=6):
    case, out = (
        phantom_case(f"unregistered-{atlases}", (512, 512, 150), (0.9, 0.9, 2.5), atlases),
        fresh("large"),
    )
    command = [
        *ATLASFUSE,
        "segment",
        "--target",
        case / "target.nii.gz",
        "--atlases",
        case,
        "-o",
        out / "labels.nii.gz",
    ]
    rows = []
    for name in ("First", "From the work folder"):
        took = measure([*command, "--work", out / "work", *JLF])
        dice = mean_dice(out / "labels.nii.gz", case / "truth.nii.gz")
        rows.append(
            [name, f"{took.seconds:.1f}", f"{took.cpu_seconds:.1f}", f"{took.gigabytes:.2f}", f"{dice:.4f}"]
        )
    header = ["Run", "Seconds", "CPU seconds", "GB, largest process", "Dice"]
    table(f"`segment --method jlf` on a 512 x 512 x 150 phantom with {atlases} atlases", header, rows)


def libraries():
    """Single atlases, so that fusion hides no difference. Timed in this process, on one thread."""
    import SimpleITK as sitk
    from peers.sitk_registration import METHODS, warped_labels

    from atlasfuse.io.atlas_sets import open_atlases
    from atlasfuse.io.segmentations import write_segmentation
    from atlasfuse.io.volumes import open_image
    from atlasfuse.pipeline.align import register, warped
    from atlasfuse.runtime.workers import Workers

    def cpu():
        return sum(os.times()[:4])

    result, rows = fresh("libraries") / "labels.nii.gz", []
    for cohort, method in itertools.product(COHORTS, ["greedy, as atlasfuse runs it", *METHODS]):
        atlases, dice, start = open_atlases(DATA / cohort / "atlases")[:3], [], cpu()
        for target in sorted((DATA / cohort / "targets/images").iterdir())[:2]:
            ours = method not in METHODS
            for atlas in (
                warped(register([open_image(target)], atlases, workers=Workers(1)), open_image(target).grid)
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
    parts = {part.__name__: part for part in (accuracy, ants, scaling, large, libraries)}
    for name in sys.argv[1:] or parts:
        parts[name]()
