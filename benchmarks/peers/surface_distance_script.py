"""What a user of DeepMind's surface-distance would write: surface_distance_script.py RESULT TRUTH

The two are label maps, or folders with one mask per structure. Prints CSV.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import surface_distance as sd


def read(path):
    image = sitk.ReadImage(str(path))
    return sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]


def masks(result, truth):
    if truth.is_dir():
        for file in sorted(truth.iterdir()):
            true, spacing = read(file)
            yield file.name.split(".")[0], read(result / file.name)[0] > 0, true > 0, spacing
    else:
        (found, _), (true, spacing) = read(result), read(truth)
        for label in np.flatnonzero(np.bincount(true.ravel())[1:]) + 1:
            yield label, found == label, true == label, spacing


def metrics(found, true, spacing):
    common, found_size, true_size = map(np.count_nonzero, (found & true, found, true))
    if not found_size or not true_size:  # the library fails on an empty mask under numpy 2
        return 0, 0, np.inf, np.inf, np.inf, 0
    distances = sd.compute_surface_distances(true, found, spacing)
    return (
        2 * common / (found_size + true_size),
        common / true_size,
        sd.compute_robust_hausdorff(distances, 100),
        sd.compute_robust_hausdorff(distances, 95),
        max(sd.compute_average_surface_distance(distances)),
        sd.compute_surface_dice_at_tolerance(distances, 2),
    )


if __name__ == "__main__":
    out = csv.writer(sys.stdout)
    out.writerow(
        ["structure", "dice", "sensitivity", "hausdorff", "hd95", "modified_hausdorff", "surface_dice"]
    )
    for name, *pair in masks(*map(Path, sys.argv[1:])):
        out.writerow([name, *metrics(*pair)])
