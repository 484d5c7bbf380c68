"""Small unregistered phantoms, in memory and on disk."""

import csv
import functools
import os
import sys
import time
from pathlib import Path

import numpy as np

from atlasfuse.core.layers import label_map
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Grid, Volume, in_memory
from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.phantom import phantom, phantom_grid

EXAMPLES = Path(__file__).resolve().parents[2] / "docs" / "examples"
ON_PATH = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
AWKWARD = 'it\'s "b" $HOME `id`; é'


@functools.cache
def subject(seed, shape=(30, 32, 22)):
    return phantom(phantom_grid(shape), seed, 3)


def motion(shift=(0, 0, 0), degrees=0, scale=1):
    """A turn about the foot-head axis, then a shift."""
    cosine, sine = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    return np.array(
        [[cosine, -sine, 0, shift[0]], [sine, cosine, 0, shift[1]], [0, 0, scale, shift[2]], [0, 0, 0, 1]]
    )


def moved(volumes, matrix):
    """The same voxels, elsewhere in the world."""
    return [Volume(volume.array, Grid(volume.grid.shape, matrix @ volume.grid.affine)) for volume in volumes]


def restored(volume, order, flips):
    """The same scan with its axes stored otherwise, and its header in single precision."""
    reindex = np.eye(4)[:, [*order, 3]]
    for axis in flips:
        reindex[order[axis], [axis, 3]] = -1, volume.grid.shape[order[axis]] - 1
    array = np.flip(volume.array.transpose(order), flips)
    return Volume(array, Grid(array.shape, (volume.grid.affine @ reindex).astype(np.float32)))


def as_atlas(name, image, labels, *channels):
    segmentation = labels if isinstance(labels, Segmentation) else Segmentation(labels.grid, (labels,))
    return Atlas(name, in_memory(segmentation, name), tuple(in_memory(i, name) for i in (image, *channels)))


def dice(first, second):
    return np.mean(
        [
            2 * np.sum((first == k) & (second == k)) / (np.sum(first == k) + np.sum(second == k))
            for k in np.unique(second)[1:]
        ]
    )


def labels_of(atlas):
    return label_map(atlas.labels.read()).on(atlas.labels.grid).array


def write_set(folder, names, first_seed=1, shape=(20, 20, 14), shifted=True):
    """Subjects with an origin of their own each, as images/ and labels/."""
    for seed, name in enumerate(names, first_seed):
        volumes = moved(subject(seed, shape), motion((40 * seed * shifted, 0, -25 * seed * shifted)))
        for kind, volume in zip(("images", "labels"), volumes, strict=True):
            write_volume(folder / kind / f"{name}.nii.gz", volume)
    return folder


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def statuses(folder):
    return {row["case"]: row["status"] for row in rows(folder / "summary.csv")}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found
