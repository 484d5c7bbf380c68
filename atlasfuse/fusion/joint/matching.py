"""For each voxel of a tile and each atlas, the patch in the search window that correlates best.

For one offset, the covariance at every voxel is a box sum of one product image. That sum is separable,
so a match costs a dozen operations whatever the patch's size, and a row of voxels is one vector.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.tiles import ROW, TILE_DEPTH, TILE_HEIGHT, Tile, Window, Windows, flat
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    aligned,
    if_greater,
    inverse_root,
    load,
    move,
    multiply_add,
    rotate,
    splat,
    store,
)
from atlasfuse.runtime.jit.types import f32_2d, f32_3d, f32_4d, f32_5d, i32_2d

# What is known at each place in a window: its intensity, and two facts about the patch with that corner.
VALUE, SUM, INVERSE_NORM = range(3)
_PLANE = TILE_HEIGHT * ROW
_OFFSET, _PARTIAL = _PLANE, 2 * _PLANE  # where these follow a plane's best scores
_ROUNDING = 1e-6  # of a sum of squares in float32; a variance below this share of it is noise
_NEARNESS = 3e-6  # share of a score lost per squared voxel of offset, so that the nearest wins a tie


class _Scratch(NamedTuple):
    described: f32_5d  # (C, 3, window)
    passes: f32_2d  # (3, flat window) partial box sums
    target: f32_5d  # (C, 3, depth, height, ROW) aligned with the tile
    atlas: f32_5d  # the same, for the present offset along x
    columns: f32_3d  # (patch depth, TILE_HEIGHT, ROW) products summed along y, for the last few planes
    scores: f32_4d  # (TILE_DEPTH, 3, TILE_HEIGHT, ROW) the best, its offset, and the sum over channels
    rows: i32_2d  # (depth, 4) the rows that a plane scores, and the rows whose products it supplies


class Matcher:
    def __init__(self, windows: Windows) -> None:
        self.window = window = windows.window
        channels, (depth, height, width) = window.images.shape[1], windows.shape
        self.scratch = _Scratch(
            aligned((channels, 3, depth, height, width)),
            aligned((3, depth * height * width)),
            aligned((channels, 3, depth, height, ROW)),
            aligned((channels, 3, depth, height, ROW)),
            aligned((2 * window.patch[0] + 1, TILE_HEIGHT, ROW)),
            aligned((TILE_DEPTH, 3, TILE_HEIGHT, ROW)),
            np.zeros((depth, 4), np.int32),
        )

    def __call__(self, tile: Tile) -> Array:
        """(n, N) the corners of the best matches."""
        corners = np.empty((len(tile.centres), len(self.window.slots)), np.int32)
        _match(self.window, tile, self.scratch, corners)
        return corners


@kernel
def _match(window: Window, tile: Tile, scratch: _Scratch, corners: i32_2d) -> None:
    (sz, sy, sx), atlases = window.search, corners.shape[1]
    _plan_rows(window, tile, scratch.rows)
    for image in range(atlases, -1, -1):  # the target first
        _describe(window, tile, image, scratch)
        for z in range(tile.shape[0]):
            scratch.scores[z, 0][:] = -np.inf
        for x in range(sx, sx + 1) if image == atlases else range(2 * sx + 1):
            _align(window, tile, scratch.described, x, scratch.target if image == atlases else scratch.atlas)
            if image < atlases:
                for z in range(2 * sz + 1):
                    for y in range(2 * sy + 1):
                        for channel in range(window.images.shape[1]):
                            _try_offset(window, tile, scratch, channel, (z, y, x))
        if image < atlases:
            for v in range(corners.shape[0]):
                z, y, x = tile.centres[v, 0], tile.centres[v, 1], tile.centres[v, 2]
                corners[v, image] = flat(window, z, y, x) + int(scratch.scores[z, 1, y, x])


@step
def _plan_rows(window: Window, tile: Tile, rows: Array) -> None:
    """Find the span of rows with centres in each plane, so that the empty parts of a tile are skipped."""
    for z in range(rows.shape[0]):
        rows[z, 0] = rows[z, 2] = TILE_HEIGHT
        rows[z, 1] = rows[z, 3] = 0
    for v in range(tile.centres.shape[0]):
        z, y = tile.centres[v, 0], tile.centres[v, 1]
        rows[z, 0], rows[z, 1] = min(rows[z, 0], y), max(rows[z, 1], y + 1)
    for z in range(tile.shape[0]):
        for plane in range(z, z + 2 * window.patch[0] + 1):
            rows[plane, 2], rows[plane, 3] = min(rows[plane, 2], rows[z, 0]), max(rows[plane, 3], rows[z, 1])


@step
def _describe(window: Window, tile: Tile, image: int, scratch: _Scratch) -> None:
    (rz, ry, rx), plane = window.patch, flat(window, 1, 0, 0)
    corners = (tile.shape[0] + 2 * window.search[0]) * plane
    size = (2 * rz + 1) * (2 * ry + 1) * (2 * rx + 1)
    squares = scratch.passes[2]
    for c in range(window.images.shape[1]):
        facts, intensities = scratch.described[c], window.images[image, c]
        # Near zero, float32 sums of products lose the least.
        level = splat(_typical(window, tile, intensities), LANES)
        for i in range(0, corners + 2 * rz * plane, LANES):
            value = load(intensities, (0, 0, i), LANES) - level
            store(facts, (VALUE, 0, 0, i), value)
            store(squares, (i,), value * value)
        _box_sums(window, facts[VALUE, 0, 0], corners, scratch.passes, facts[SUM, 0, 0])
        _box_sums(window, squares, corners, scratch.passes, squares)
        for i in range(0, corners, LANES):
            total = load(facts, (SUM, 0, 0, i), LANES) * splat(size**-0.5, LANES)
            spread = load(squares, (i,), LANES) * splat(1 + _ROUNDING, LANES) - total * total
            store(facts, (SUM, 0, 0, i), total)
            store(
                facts,
                (INVERSE_NORM, 0, 0, i),
                inverse_root(if_greater(spread, splat(0.5, LANES), spread, splat(np.inf, LANES))),
            )


@step
def _typical(window: Window, tile: Tile, intensities: Array) -> int:
    """The mean intensity of a sample of the centres."""
    (rz, ry, rx), (sz, sy, sx) = window.patch, window.search
    total = count = 0
    for v in range(0, tile.centres.shape[0], 8):
        at = tile.centres[v]
        total += intensities[at[0] + rz + sz, at[1] + ry + sy, at[2] + rx + sx]
        count += 1
    return total // count


@step
def _box_sums(window: Window, values: Array, count: int, passes: Array, out: Array) -> None:
    """Sums over the patches with the first `count` corners, of the flat window that starts at `values`."""
    source, strides = values, (flat(window, 1, 0, 0), flat(window, 0, 1, 0), 1)
    for axis in range(3):
        sums = out if axis == 2 else passes[axis]
        for i in range(0, count, LANES):
            total = load(source, (i,), LANES)
            for k in range(1, 2 * window.patch[axis] + 1):
                total += load(source, (i + k * strides[axis],), LANES)
            store(sums, (i,), total)
        source = sums


@step
def _align(window: Window, tile: Tile, described: Array, x: int, out: Array) -> None:
    """Shift along x once, so that all offsets along z and y then load whole cache lines."""
    for c in range(out.shape[0]):
        for fact in range(3):
            extra = 2 if fact == VALUE else 0
            for z in range(tile.shape[0] + 2 * window.search[0] + extra * window.patch[0]):
                for y in range(tile.shape[1] + 2 * window.search[1] + extra * window.patch[1]):
                    move(described, (c, fact, z, y, x), out, (c, fact, z, y, 0), ROW)


@step
def _try_offset(
    window: Window, tile: Tile, scratch: _Scratch, channel: int, offset: tuple[int, int, int]
) -> None:
    (rz, ry, rx), (sz, sy, sx), (oz, oy, ox) = window.patch, window.search, offset
    target, atlas, columns = scratch.target[channel], scratch.atlas[channel], scratch.columns
    nearness = splat(1 - _NEARNESS * ((oz - sz) ** 2 + (oy - sy) ** 2 + (ox - sx) ** 2), ROW)
    this_offset, channels, newest = splat(flat(window, oz, oy, ox), ROW), scratch.target.shape[0], 0
    for plane in range(tile.shape[0] + 2 * rz):
        rows = scratch.rows[plane]
        _sum_along_y(
            target[VALUE, plane + sz, sy],
            atlas[VALUE, plane + oz, oy],
            ry,
            rows[2],
            rows[3],
            columns[newest, 0],
        )
        newest = 0 if newest == 2 * rz else newest + 1
        z = plane - 2 * rz
        if z < 0:
            continue
        target_sum, target_norm = target[SUM, z + sz, sy], target[INVERSE_NORM, z + sz, sy]
        atlas_sum, atlas_norm = atlas[SUM, z + oz, oy], atlas[INVERSE_NORM, z + oz, oy]
        scores = scratch.scores[z, 0, 0]
        for i in range(scratch.rows[z, 0] * ROW, scratch.rows[z, 1] * ROW, ROW):
            products = _sum_along_x(_sum_along_z(columns[0, 0], i, rz), rx)
            covariance = products - load(target_sum, (i,), ROW) * load(atlas_sum, (i,), ROW)
            # With one channel the target's norm is the same for every offset, and can be left out.
            score = covariance * (load(atlas_norm, (i,), ROW) * nearness)
            if channels > 1:
                score *= load(target_norm, (i,), ROW)
                if channel > 0:
                    score += load(scores, (i + _PARTIAL,), ROW)
                if channel < channels - 1:
                    store(scores, (i + _PARTIAL,), score)
                    continue
            best = load(scores, (i,), ROW)
            store(
                scores,
                (i + _OFFSET,),
                if_greater(score, best, this_offset, load(scores, (i + _OFFSET,), ROW)),
            )
            store(scores, (i,), if_greater(score, best, score, best))


@step
def _sum_along_y(target: Array, atlas: Array, radius: int, first: int, stop: int, out: Array) -> None:
    """A running sum of the products of the rows that follow these two."""
    total = splat(0, ROW)
    for y in range(first, first + 2 * radius if first < stop else 0):
        total = multiply_add(load(target, (y * ROW,), ROW), load(atlas, (y * ROW,), ROW), total)
    for y in range(first, stop):
        entering = (y + 2 * radius) * ROW
        total = multiply_add(load(target, (entering,), ROW), load(atlas, (entering,), ROW), total)
        store(out, (y * ROW,), total)
        total -= load(target, (y * ROW,), ROW) * load(atlas, (y * ROW,), ROW)


@step
def _sum_along_z(columns: Array, i: int, radius: int) -> Vector:
    total = load(columns, (i,), ROW)
    for plane in range(1, 2 * radius + 1):
        total += load(columns, (i + plane * _PLANE,), ROW)
    return total


@step
def _sum_along_x(row: Vector, radius: int) -> Vector:
    total = row
    for _ in range(2 * radius):
        row = rotate(row)
        total += row
    return total
