"""Small synthetic atlases for libraries."""

import numpy as np
from cases import dice_per_label

from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = phantom_grid((30, 32, 14))


def subject(seed):
    return phantom(GRID, seed, 3)


def write_set(folder, seeds):
    for seed in seeds:
        for role, volume in zip(("images", "labels"), subject(seed), strict=True):
            write_volume(folder / role / f"s{seed}.nii.gz", volume)
    return folder


def dice(result, truth):
    return np.mean([*dice_per_label(result.labels.array, truth.array).values()])


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
