"""How much volumes differ between a scan and a simulated rescan: moved, turned, shaded, with fresh noise.

usage: python benchmarks/rescans.py [--targets N] [--threads N] [COHORT ...] [-- OPTIONS OF batch]
"""

import argparse
import csv
import sys

import numpy as np
from harness import ATLASFUSE, DATA, OUT, THREADS, measure, table
from scipy import ndimage
from scipy.spatial.transform import Rotation

import atlasfuse
from atlasfuse.core.intensity import is_hounsfield

COHORTS = "hippocampus", "headneck", "heart", "abdomen", "brain"
DEGREES, MM, SHADING, NOISE = 5, 2, 0.1, 0.02  # the most about and along each axis; shares of the signal
SHADING_HU, NOISE_HU = 10, 15


def rescan(image, random):
    """On the same grid. Thick slices are tilted less, since they cannot be cut anew from the scan."""
    shape, spacing = np.array(image.array.shape), np.array(image.grid.spacing)
    evenness = [np.delete(spacing, axis).min() / np.delete(spacing, axis).max() for axis in range(3)]
    turn = Rotation.from_rotvec(random.uniform(-DEGREES, DEGREES, 3) * evenness, degrees=True).as_matrix()
    matrix, centre = turn * spacing / spacing[:, None], (shape - 1) / 2
    offset = centre - matrix @ centre + random.uniform(-MM, MM, 3) / spacing
    array = image.array.astype(np.float32)
    moved = ndimage.affine_transform(array, matrix, offset, order=3, mode="nearest")
    field = ndimage.zoom(random.normal(size=(3, 3, 3)), shape / 3, order=2, mode="nearest")
    field = 2 * (field - field.min()) / np.ptp(field) - 1
    noise = random.normal(size=shape)
    if is_hounsfield(image):
        moved += SHADING_HU * field + NOISE_HU * noise
    else:
        moved = np.abs(moved * (1 + SHADING * field) + NOISE * np.percentile(array, 99) * noise)
        moved *= ndimage.affine_transform(array != 0, matrix, offset, order=0, mode="nearest")  # stripped
    return atlasfuse.Volume(moved, image.grid)


def volumes(cohort, count, threads, options):
    """(targets, structures) the volumes of the scans and of the rescans."""
    folder = OUT / "rescans" / f"{cohort}-{count}"
    files = sorted((DATA / cohort / "targets" / "images").iterdir())[:count]
    for number, file in enumerate(files):
        image = atlasfuse.read_image(file)
        for session, each in enumerate((image, rescan(image, np.random.default_rng(number)))):
            atlasfuse.write(folder / "scans" / f"sub-{number:02}_ses-{session}.nii", each)
    batch = "batch", "--targets", folder / "scans", "--atlases", DATA / cohort / "atlases", *options
    measure([*ATLASFUSE, *batch, "--threads", threads, "-o", folder / "labels"], threads=threads)
    measure([*ATLASFUSE, "volumes", folder / "labels", "-o", folder / "volumes.csv"])
    with (folder / "volumes.csv").open(encoding="utf-8") as file:
        rows = [
            [float(v) for key, v in row.items() if key.startswith("label_")] for row in csv.DictReader(file)
        ]
    return np.array(rows[::2]), np.array(rows[1::2])


def percent(first, second):
    """Of the mean of the two, for the structures that either has."""
    present = first + second > 0
    return 200 * (second - first)[present] / (first + second)[present]


def main():
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="*", default=COHORTS[:3])
    parser.add_argument("--targets", type=int, default=4)
    parser.add_argument("--threads", type=int, default=THREADS)
    given, rows = parser.parse_args(sys.argv[1:end]), []
    for cohort in given.cohorts:
        first, second = volumes(cohort, given.targets, given.threads, sys.argv[end + 1 :])
        each, whole = np.abs(percent(first, second)), percent(first.sum(1), second.sum(1))
        figures = each.mean(), np.median(each), each.max(), np.abs(whole).mean(), whole.mean()
        rows.append([cohort, len(first), *(f"{figure:.2f}" for figure in figures)])
    header = ["Cohort", "Pairs", "Each structure: mean", "median", "worst", "All as one: mean", "signed mean"]
    table("Absolute difference of volume between scan and rescan, %", header, rows)


if __name__ == "__main__":
    main()
