"""Structures as runs of voxels, so that work and memory follow a structure's size and not the scan's.

Runs are an (R, 4) int64 array in scan order. Its columns are z, y, the first x and the x after the last.
"""

import numpy as np

from atlasfuse.core.changes import run_bounds
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Box, Grid
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import i64_1d, i64_2d, u8_3d

NO_RUNS = np.empty((0, 4), np.int64)


def runs_per_label(labels: Array) -> dict[int, Array]:
    """The runs of each non-zero label of a (Z, Y, X) array, in ascending order of label."""
    depth, height, width = labels.shape
    slab = max(1, (1 << 20) // (height * width))
    starts, stops, values = [], [], []
    for z in range(0, depth, slab):
        flat = np.ascontiguousarray(labels[z : z + slab]).ravel()
        edges = run_bounds(flat, width)
        labelled = np.flatnonzero(flat[edges[:-1]])
        values.append(flat[edges[labelled]])
        starts.append(edges[labelled] + z * height * width)
        stops.append(edges[labelled + 1] + z * height * width)
    value = np.concatenate(values)
    order = np.argsort(value, kind="stable")
    value, start, stop = value[order], np.concatenate(starts)[order], np.concatenate(stops)[order]
    row = start // width
    runs = np.stack([row // height, row % height, start - row * width, stop - row * width], 1)
    if not len(runs):
        return {}
    cuts = np.flatnonzero(value[1:] != value[:-1]) + 1
    return dict(zip(map(int, value[[0, *cuts]]), np.split(runs, cuts), strict=True))


def structure_runs(segmentation: Segmentation, grid: Grid) -> dict[int, Array]:
    """The runs of each structure in the indices of `grid`, past whose edges they may reach."""
    found = {}
    for layer in segmentation.layers:
        box = layer.grid.box_in(grid)
        corner = [side.start for side in box]
        for label, runs in runs_per_label(layer.on(grid.crop(box)).array).items():
            found[label] = runs + [*corner, corner[2]]  # noqa: RUF005
    return dict(sorted(found.items()))


def voxel_count(runs: Array) -> int:
    return int((runs[:, 3] - runs[:, 2]).sum())


def runs_box(runs: Array) -> Box:
    """The smallest box that holds these runs, of which there is at least one."""
    z, y, start, stop = runs.T
    sides = (z[0], z[-1] + 1), (y.min(), y.max() + 1), (start.min(), stop.max())
    return tuple(slice(int(low), int(high)) for low, high in sides)


def paint(runs: Array, box: Box) -> Array:
    """The part of a structure inside `box`, as uint8 zeros and ones."""
    mask = np.zeros([side.stop - side.start for side in box], np.uint8)
    _paint(runs, box[0].start, box[1].start, box[2].start, mask)
    return mask


def count_components(runs: Array) -> int:
    """The number of separate pieces. Voxels that share a face, an edge or a corner are connected."""
    return _count_components(runs, np.arange(len(runs)))


@kernel
def _paint(runs: i64_2d, z0: int, y0: int, x0: int, mask: u8_3d) -> None:
    for r in range(runs.shape[0]):
        z, y = runs[r, 0] - z0, runs[r, 1] - y0
        if 0 <= z < mask.shape[0] and 0 <= y < mask.shape[1]:
            mask[z, y, max(runs[r, 2] - x0, 0) : max(runs[r, 3] - x0, 0)] = 1


@step
def _root(parents: i64_1d, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel
def _count_components(runs: i64_2d, parents: i64_1d) -> int:
    pieces = runs.shape[0]
    for dz, dy in ((0, -1), (-1, -1), (-1, 0), (-1, 1)):  # the neighbouring rows that come earlier
        first = 0
        for r in range(runs.shape[0]):
            z, y, start, stop = runs[r, 0] + dz, runs[r, 1] + dy, runs[r, 2], runs[r, 3]
            while (runs[first, 0], runs[first, 1], runs[first, 3]) < (z, y, start):
                first += 1
            other = first
            while runs[other, 0] == z and runs[other, 1] == y and runs[other, 2] <= stop:
                mine, theirs = _root(parents, r), _root(parents, other)
                parents[mine] = theirs
                pieces -= mine != theirs
                other += 1
    return pieces
