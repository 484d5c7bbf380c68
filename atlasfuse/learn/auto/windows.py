"""The intensities around a tile of centres, with one atlas in each lane of a vector.

A patch is known by its corner: the flat index, in the window, of its first voxel's first lane.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.lattice import within
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import LANES, if_greater, inverse_root, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import Triple, f32_2d, f32_3d

VALUE, SUM, SQUARES, INVERSE_NORM = range(4)  # of a voxel, and of the patch that has it as its corner
_ROUNDING = 1e-6  # of a sum of squares in float32; a variance below this share of it is noise


class Window(NamedTuple):
    shape: Triple
    patch: Triple  # its radius
    atlases: f32_3d  # (C, 4, voxels * LANES); SUM is over the root of the patch's size
    target: f32_2d  # (C, voxels)


@step
def flat(window: Window, z: int, y: int, x: int) -> int:
    return ((z * window.shape[1] + y) * window.shape[2] + x) * LANES


@step
def fill(window: Window, images: Array, target: Array, start: Triple, used: Triple) -> None:
    """From a box of up to LANES atlases. Intensities repeat beyond the edge of the case."""
    channels, depth, height, width = images.shape[1:]
    for c in range(channels):
        values, own, image = window.atlases[c, VALUE], window.target[c], target[0, c]
        # Near zero, float32 sums of products lose the least.
        plane, row = within(start[0] + used[0] // 2, depth), within(start[1] + used[1] // 2, height)
        level = image[plane, row, within(start[2] + used[2] // 2, width)]
        for z in range(used[0]):
            for y in range(used[1]):
                plane, row = within(start[0] + z, depth), within(start[1] + y, height)
                for x in range(used[2]):
                    column, at = np.uint64(within(start[2] + x, width)), flat(window, z, y, x)
                    own[np.uint64(at // LANES)] = image[plane, row, column] - level
                    for atlas in range(images.shape[0]):
                        values[np.uint64(at + atlas)] = images[atlas, c, plane, row, column] - level
        _describe(window, used, window.atlases[c])


@step
def _describe(window: Window, used: Triple, facts: Array) -> None:
    """Box sums along x, then y, then z."""
    (pz, py, px), (depth, height, width) = window.patch, used
    share = splat(((2 * pz + 1) * (2 * py + 1) * (2 * px + 1)) ** -0.5, LANES)
    for z in range(depth):
        for y in range(height):
            for at in range(flat(window, z, y, 0), flat(window, z, y, width - 2 * px), LANES):
                sums = squares = splat(0, LANES)
                for x in range(2 * px + 1):
                    value = load(facts, (VALUE, at + x * LANES), LANES)
                    sums, squares = sums + value, multiply_add(value, value, squares)
                store(facts, (SUM, at), sums * share)
                store(facts, (SQUARES, at), squares)
        for y in range(height - 2 * py):
            for at in range(flat(window, z, y, 0), flat(window, z, y, width - 2 * px), LANES):
                _add_following(facts, at, flat(window, 0, 1, 0), 2 * py)
    for z in range(depth - 2 * pz):
        for y in range(height - 2 * py):
            for at in range(flat(window, z, y, 0), flat(window, z, y, width - 2 * px), LANES):
                _add_following(facts, at, flat(window, 1, 0, 0), 2 * pz)
                sums, squares = load(facts, (SUM, at), LANES), load(facts, (SQUARES, at), LANES)
                spread = squares * splat(1 + _ROUNDING, LANES) - sums * sums
                spread = if_greater(spread, splat(0.5, LANES), spread, splat(np.inf, LANES))
                store(facts, (INVERSE_NORM, at), inverse_root(spread))


@step
def _add_following(facts: Array, at: int, stride: int, count: int) -> None:
    sums, squares = load(facts, (SUM, at), LANES), load(facts, (SQUARES, at), LANES)
    for k in range(1, count + 1):
        sums += load(facts, (SUM, at + k * stride), LANES)
        squares += load(facts, (SQUARES, at + k * stride), LANES)
    store(facts, (SUM, at), sums)
    store(facts, (SQUARES, at), squares)
