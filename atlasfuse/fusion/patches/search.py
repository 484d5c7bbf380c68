"""The nearest atlas patches to each of a tile's target patches, by the sum of squared differences.

For one displacement the distances of all patches are box sums of one image of squared differences. The
lanes of a vector are `LANES` sources: pairs of an atlas and a displacement along the last axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array, Box
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, aligned, less, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import Triple, f32_3d, f32_4d, f32_5d, i16_5d, i64_2d, u16_4d

TILE = (8, 16, 24)


class _Search(NamedTuple):
    corner: Triple  # of the tile
    patch: Triple  # radius
    first: Triple  # the first displacement
    low: Triple  # the box that matches are centred in
    high: Triple


class _Nearest(NamedTuple):
    distances: f32_4d  # (Z, Y, X, K) ascending
    codes: u16_4d
    limits: f32_3d  # the K-th distance so far; -1 where no match is wanted


def nearest_patches(
    target: Array,
    images: Array,
    labels: Array,
    tile: Box,
    wanted: Array,
    patch: Sequence[int],
    search: Sequence[int],
    within: Box,
    count: int,
) -> tuple[Array, Array]:
    """(V, count) ascending distances, and the codes at the matches' centres, for a tile's `wanted` voxels.

    Matches lie in the box `within`, at most `search` voxels away, where their atlas does not abstain. Images
    continue past their edges with their edge voxels. A match that is lacking has an infinite distance.
    """
    corner, end = np.array([(side.start, side.stop) for side in tile]).T
    low, high = np.array([(side.start, side.stop) for side in within]).T
    first, last = np.maximum(np.negative(search), low - end + 1), np.minimum(search, high - corner - 1)
    sides = zip(corner - patch, end + patch, target.shape[1:], strict=True)
    around = np.ix_(*(np.clip(np.arange(a, b), 0, size - 1) for a, b, size in sides))
    patches = np.ascontiguousarray(target[:, around[0], around[1], around[2]], np.float32)
    # Small displacements first: they tend to match best, and then few later ones have to be ranked.
    shifts = sorted(range(first[2], last[2] + 1), key=abs)
    sources = np.array([(atlas, shift) for shift in shifts for atlas in range(len(images))])
    steps = np.mgrid[first[0] : last[0] + 1, first[1] : last[1] + 1].reshape(2, -1).T
    steps = steps[np.argsort((steps**2).sum(1), kind="stable")]
    nearest = _Nearest(
        np.full((*wanted.shape, count), np.inf, np.float32),
        np.zeros((*wanted.shape, count), np.uint16),
        np.where(wanted, np.float32(np.inf), np.float32(-1)),
    )
    spans = np.array([_span(plane) for plane in wanted])
    channels, depth, height, width = patches.shape
    moved = aligned((channels, depth + last[0] - first[0], height + last[1] - first[1], width, LANES))
    scratch = aligned((height + 2, width, LANES))
    where = _Search(tuple(corner), tuple(patch), tuple(first), tuple(low), tuple(high))
    for start in range(0, len(sources), LANES):
        group = sources[start : start + LANES]
        _interleave(images, group, tuple(corner - patch + [*first[:2], 0]), moved)
        _compare(patches, moved, labels, group, steps, spans, where, scratch, nearest)
    return nearest.distances[wanted], nearest.codes[wanted]


def _span(plane: Array) -> tuple[int, ...]:
    y, x = np.nonzero(plane)
    return (y.min(), y.max() + 1, x.min(), x.max() + 1) if y.size else (0, 0, 0, 0)


@kernel
def _interleave(images: i16_5d, sources: i64_2d, corner: Triple, moved: f32_5d) -> None:
    channels, depth, height, width, _ = moved.shape
    for c in range(channels):
        for z in range(depth):
            at_z = min(max(corner[0] + z, 0), images.shape[2] - 1)
            for y in range(height):
                at_y = min(max(corner[1] + y, 0), images.shape[3] - 1)
                for lane in range(len(sources)):
                    row, start = images[sources[lane, 0], c, at_z, at_y], corner[2] + sources[lane, 1]
                    for x in range(width):
                        moved[c, z, y, x, lane] = row[np.uint64(min(max(start + x, 0), row.size - 1))]


@step
def _row_sums(
    patches: f32_4d, moved: f32_5d, at: Triple, to: Triple, count: int, patch: Triple, scratch: f32_3d
) -> None:
    """`count` sums of squared differences over one row of a patch, through its slices and channels."""
    z, y, x = at
    squares, width = len(scratch) - 1, 2 * patch[2]
    running = splat(0, LANES)
    for i in range(count + width):
        square = splat(0, LANES)
        for c in range(len(patches)):
            for dz in range(2 * patch[0] + 1):
                own = splat(patches[c, np.uint64(z + dz), np.uint64(y), np.uint64(x + i)], LANES)
                difference = own - load(moved, (c, to[0] + dz, to[1], x + i, 0), LANES)
                square = multiply_add(difference, difference, square)
        store(scratch, (squares, i, 0), square)
        running += square
        if i >= width:
            store(scratch, (y, i - width, 0), running)
            running -= load(scratch, (squares, i - width, 0), LANES)


@step
def _rank(nearest: _Nearest, at: Triple, distance: Any, code: int) -> None:
    distances, codes = nearest.distances[at], nearest.codes[at]
    place = distances.size - 1
    while place > 0 and distances[place - 1] > distance:
        distances[place], codes[place] = distances[place - 1], codes[place - 1]
        place -= 1
    distances[place], codes[place] = distance, code
    nearest.limits[at] = distances[-1]


@kernel
def _compare(
    patches: f32_4d,
    moved: f32_5d,
    labels: u16_4d,
    sources: i64_2d,
    steps: i64_2d,
    spans: i64_2d,
    where: _Search,
    scratch: f32_3d,
    nearest: _Nearest,
) -> None:
    corner, patch, first, low, high = where
    height, found = 2 * patch[1], len(scratch) - 2
    for z in range(len(spans)):
        for s in range(len(steps)):
            dz, dy = steps[s, 0], steps[s, 1]
            top, bottom = (
                max(spans[z, 0], low[1] - corner[1] - dy),
                min(spans[z, 1], high[1] - corner[1] - dy),
            )
            left, count = spans[z, 2], spans[z, 3] - spans[z, 2]
            if top >= bottom or not low[0] <= corner[0] + z + dz < high[0]:
                continue
            for y in range(top, bottom + height):
                to = (z + dz - first[0], y + dy - first[1], 0)
                _row_sums(patches, moved, (z, y, left), to, count, patch, scratch)
            for x in range(left, left + count):
                running = splat(0, LANES)
                for y in range(top, top + height):
                    running += load(scratch, (y, x - left, 0), LANES)
                for y in range(top, bottom):
                    running += load(scratch, (y + height, x - left, 0), LANES)
                    limit = splat(nearest.limits[z, np.uint64(y), np.uint64(x)], LANES)
                    nearer = less(running, limit)
                    if nearer:
                        store(scratch, (found, 0, 0), running)
                        for lane in range(len(sources)):
                            if nearer >> lane & 1:
                                distance = max(scratch[found, 0, lane], np.float32(0))
                                at_x = corner[2] + x + sources[lane, 1]
                                if distance < nearest.limits[z, y, x] and low[2] <= at_x < high[2]:
                                    code = labels[
                                        sources[lane, 0], corner[0] + z + dz, corner[1] + y + dy, at_x
                                    ]
                                    if code != ABSTAIN:
                                        _rank(nearest, (z, y, x), distance, code)
                    running -= load(scratch, (y, x - left, 0), LANES)
