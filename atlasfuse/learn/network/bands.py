"""What both ways of listing a network's labels share: its slices, read at the scan's voxels."""

import math
from collections.abc import Callable
from typing import NamedTuple

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import LANES, Vector, load, multiply_add, splat
from atlasfuse.runtime.jit.types import f32_1d, f32_3d, u8_2d, u16_1d, u16_2d

LEAST = math.log(0.005)  # a candidate's probability, as a share of the winner's


class Between(NamedTuple):
    """A slice of the scan, between two framed ones of the network."""

    lower: f32_3d
    upper: f32_3d
    weight: float  # of the upper
    shape: tuple[int, int, int]  # without the frame


class Band(NamedTuple):
    """Some rows of that slice."""

    base: u16_2d  # the winners
    counts: u8_2d  # of each voxel's candidates, or 0 if there is only the winner
    codes: u16_1d  # of those candidates, voxel after voxel
    scores: f32_1d


# Fills a band, given the slice's number and the rows. Returns how many candidates it listed.
Lister = Callable[[Between, int, slice, Band], int]
_Place = tuple[int, int, float]


@step
def _between(a: Vector, b: Vector, weight: float) -> Vector:
    return multiply_add(b - a, splat(weight, LANES), a)


@step
def _bilinear(plane: Array, row: _Place, column: _Place, k: int) -> Vector:
    y0, y1, x0, x1 = row[0] + 1, row[1] + 1, column[0] + 1, column[1] + 1
    top = _between(load(plane, (y0, x0, k), LANES), load(plane, (y0, x1, k), LANES), column[2])
    bottom = _between(load(plane, (y1, x0, k), LANES), load(plane, (y1, x1, k), LANES), column[2])
    return _between(top, bottom, row[2])


@step
def interpolated(planes: Between, row: _Place, column: _Place, k: int) -> Vector:
    """The channels from `k` on, between the `neighbours` of a row and a column."""
    vector = _bilinear(planes.lower, row, column, k)
    if planes.weight > 0:
        vector = _between(vector, _bilinear(planes.upper, row, column, k), planes.weight)
    return vector
