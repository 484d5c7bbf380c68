"""Small synthetic atlases for libraries."""

from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = phantom_grid((36, 40, 16))


def subject(seed):
    return phantom(GRID, seed, 3)


def write_set(folder, seeds):
    for seed in seeds:
        for role, volume in zip(("images", "labels"), subject(seed), strict=True):
            write_volume(folder / role / f"s{seed}.nii.gz", volume)
    return folder
