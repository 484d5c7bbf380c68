"""The centres of the patches that are compared: every second voxel along each axis, near disputed voxels.

Neighbouring patches overlap almost wholly, so an eighth of them says nearly as much as all.
"""

from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import Triple, i32_2d, i32_3d, i64_1d

_THICK = 2.0  # times the finest edge


class Lattice(NamedTuple):
    """Point (k, j, i) lies on the voxel origin + stride * (k, j, i). There are spare points on all sides."""

    origin: Triple
    stride: Triple
    numbers: i32_3d  # of the points that are centres, in C order; -1 for the others


class Steps(NamedTuple):
    """From a voxel to some others, in an array of this shape."""

    shape: Triple
    reach: Triple
    along: i32_2d  # (3, n)
    flat: i64_1d


def per_axis(case: Case, fine: int, thick: int, flat: int = 0) -> Triple:
    """One number for axes of fine voxels, one across thick slices, and one for an axis of a single voxel."""
    axes = list(zip(case.spacing, case.shape, strict=True))
    finest = min((edge for edge, size in axes if size > 1), default=0)
    return tuple(flat if size == 1 else thick if edge > _THICK * finest else fine for edge, size in axes)


def lattice_around(case: Case) -> tuple[Lattice, int]:
    """And the number of its centres. It passes through the first disputed voxel, whatever the box."""
    stride, voxels = per_axis(case, 2, 1, 1), case.region.voxels
    origin = np.mod(np.unravel_index(voxels[0], case.shape), stride) - 2 * np.array(stride)
    numbers = np.zeros((case.shape - origin) // stride + 2, np.int32)
    lattice = Lattice(tuple(origin.tolist()), stride, numbers)
    case.workers.spans(lambda a, b: _mark(voxels[a:b], case.shape, lattice), voxels.size, 1 << 17)
    return lattice, _number(numbers)


def steps_in(shape: Triple, offsets: Array) -> Steps:
    """From (n, 3) offsets."""
    flat = offsets.astype(np.int64) @ [shape[1] * shape[2], shape[2], 1]
    return Steps(shape, tuple(np.abs(offsets).max(0).tolist()), offsets.T.astype(np.int32, order="C"), flat)


@step
def place_of(shape: Triple, voxel: int) -> tuple[Any, Any, Any]:
    row = np.uint64(voxel) // np.uint64(shape[2])
    plane = np.int64(row // np.uint64(shape[1]))
    return plane, np.int64(row) - plane * shape[1], voxel - np.int64(row) * shape[2]


@step
def within(index: int, size: int) -> int:
    return min(max(index, 0), size - 1)


@step
def take_steps(steps: Steps, voxel: int, out: Array) -> None:
    """The flat voxels that the steps lead to. They stop at the array's edge."""
    (z, y, x), (depth, height, width), (rz, ry, rx) = place_of(steps.shape, voxel), steps.shape, steps.reach
    if rz <= z < depth - rz and ry <= y < height - ry and rx <= x < width - rx:
        for k in range(steps.flat.size):
            out[k] = voxel + steps.flat[k]
    else:
        for k in range(steps.flat.size):
            row = within(z + steps.along[0, k], depth) * height + within(y + steps.along[1, k], height)
            out[k] = row * width + within(x + steps.along[2, k], width)


@step
def points_around(lattice: Lattice, axis: int, index: int) -> tuple[int, int]:
    """The last point at or before a voxel, and the first at or after it."""
    offset, halved = index - lattice.origin[axis], lattice.stride[axis] - 1
    return offset >> halved, (offset + halved) >> halved


@kernel
def _mark(voxels: i64_1d, shape: Triple, lattice: Lattice) -> None:
    for voxel in voxels:
        z, y, x = place_of(shape, voxel)
        for k in points_around(lattice, 0, z):
            for j in points_around(lattice, 1, y):
                for i in points_around(lattice, 2, x):
                    lattice.numbers[k, j, i] = 1


@kernel
def _number(marks: i32_3d) -> int:
    count = 0
    for k in range(marks.shape[0]):
        for j in range(marks.shape[1]):
            for i in range(marks.shape[2]):
                marked = marks[k, j, i]
                marks[k, j, i] = count if marked else -1
                count += marked
    return count
