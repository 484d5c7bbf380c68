"""Tries offsets on whole rows of a tile, and keeps each voxel's best.

For one offset, the covariance at every voxel is a box sum of one product image. In integers it is exact:

- along z, neighbouring planes lie in one lane, so that one instruction multiplies and adds both;
- along y, it is the difference of two running totals, whatever they started from and however they wrap;
- along x, a row is a vector of its even voxels and one of its odd, which share most of their sums.

A match is ranked by one int32: its shortfall from a perfect correlation, with the rank of its offset by
nearness in place of the last bits. The smallest is the best match and, of equals, the nearest.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.radius import MAX_RADIUS
from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.moments import INVERSE_NORM, MEAN
from atlasfuse.fusion.joint.tiles import ROW, TILE_DEPTH, TILE_HEIGHT, Sizes, Tile, flat, reach
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    aligned,
    alternate,
    bits,
    convert,
    fetch,
    held,
    if_greater,
    load,
    move,
    multiply_add,
    pair_products,
    rotate,
    splat,
    splat_like,
    store,
    weave,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i16_2d, i32_1d, i32_2d, u8_2d

_PAIRS = 2 * ROW  # a row of two planes
_MOST_PAIRS = (MAX_RADIUS + 1) * _PAIRS  # in the depth of a patch
_MOST_SUMS = (2 * MAX_RADIUS + 1) * ROW  # over the offsets along y
_SKIP, _SUM, _SCORE = range(3)  # what is done at a row: the last of a patch is where it is scored
_PERFECT = 1.03  # above any correlation, so that shortfalls are positive and their rounding makes ties
WORST = 2**31 - 1


class _Rows(NamedTuple):
    """An image at one offset along x, so that all offsets along z and y load whole cache lines."""

    pairs: i16_2d  # (C, rows of 2 parities, LANES voxels, 2 planes)
    moments: f32_2d  # (C, rows of 2 moments, 2 parities, LANES voxels)


class Sweeps(NamedTuple):
    """What the sweeps over one tile work on."""

    tasks: u8_2d  # (TILE_DEPTH, height)
    target: _Rows
    atlas: _Rows
    totals: i32_2d  # (C, rows of a patch, offsets along y, ROW) the running totals at the last few rows
    shortfalls: f32_1d  # (offsets along y, ROW) over the channels so far
    best: i32_1d  # (TILE_DEPTH, TILE_HEIGHT, 2 parities, LANES)

    @classmethod
    def of(cls, sizes: Sizes) -> "Sweeps":
        shape = sizes.channels, _row(sizes, TILE_DEPTH + 2 * (sizes.patch[0] + sizes.search[0]), 0) * 2 * ROW
        along_y = (2 * sizes.search[1] + 1) * ROW
        return cls(
            np.zeros((TILE_DEPTH, TILE_HEIGHT + 2 * sizes.patch[1]), np.uint8),
            _Rows(aligned(shape, np.int16), aligned(shape)),
            _Rows(aligned(shape, np.int16), aligned(shape)),
            aligned((sizes.channels, (2 * sizes.patch[1] + 1) * along_y), np.int32),
            aligned((along_y,)),
            aligned((TILE_DEPTH * TILE_HEIGHT * ROW,), np.int32),
        )


@step
def _row(sizes: Sizes, z: int, y: int) -> int:
    return z * (TILE_HEIGHT + 2 * (sizes.patch[1] + sizes.search[1])) + y


@step
def plan(sizes: Sizes, tile: Tile, tasks: Array) -> None:
    tasks[:] = _SKIP
    for v in range(tile.centres.shape[0]):
        z, y = tile.centres[v, 0], tile.centres[v, 1]
        if tasks[z, y + 2 * sizes.patch[1]] != _SCORE:
            for above in range(y, y + 2 * sizes.patch[1]):
                tasks[z, above] = max(tasks[z, above], _SUM)
            tasks[z, y + 2 * sizes.patch[1]] = _SCORE


@step
def align(sizes: Sizes, tile: Tile, image: Array, moments: Array, x: int, rows: _Rows) -> None:
    depth, height = reach(sizes, tile, 0)[1], reach(sizes, tile, 1)[1]
    for c in range(sizes.channels):
        for z in range(depth):
            for y in range(height):
                at, to = flat(sizes, z, y, x), _row(sizes, z, y) * _PAIRS
                below, above = fetch(image, (c, at), ROW), fetch(image, (c, at + sizes.plane), ROW)
                store(rows.pairs, (c, to), weave(below, above, 0))
                store(rows.pairs, (c, to + ROW), weave(below, above, 1))
        for z in range(depth - 2 * sizes.patch[0]):
            for y in range(height - 2 * sizes.patch[1]):
                for moment in range(2):
                    row, to = (
                        load(moments, (c, moment, flat(sizes, z, y, x)), ROW),
                        2 * _row(sizes, z, y) + moment,
                    )
                    store(rows.moments, (c, to * ROW), alternate(row, 0))
                    store(rows.moments, (c, to * ROW + LANES), alternate(row, 1))


@step
def sweep(sizes: Sizes, sweeps: Sweeps, z: int, oz: int, ranks: Array) -> None:
    """Try all offsets along y on one plane of the tile."""
    oldest, column = 0, held(sweeps.target.pairs, _MOST_PAIRS)
    for y in range(sweeps.tasks.shape[1]):
        task = sweeps.tasks[z, y]
        if task == _SKIP:
            continue
        turn = oldest, 0 if oldest == 2 * sizes.patch[1] else oldest + 1
        oldest = turn[1]
        for c in range(sizes.channels):
            own, other = _row(sizes, z + sizes.search[0], y + sizes.search[1]), _row(sizes, z + oz, y)
            _hold_column(sizes, sweeps.target.pairs[c], own, column)
            if task == _SCORE:
                place = (z * TILE_HEIGHT + y - 2 * sizes.patch[1]) * ROW
                _score(sizes, sweeps, c, column, own, other, turn, ranks, place)
                continue
            for oy in range(2 * sizes.search[1] + 1):
                for parity in range(2):
                    _advance(sizes, sweeps, c, column, other, turn, oy, parity)


@step
def _hold_column(sizes: Sizes, pairs: Array, row: int, column: Array) -> None:
    """A row of each of a patch's planes. They are odd in number, so the last is paired with zeros."""
    last = sizes.patch[0]
    for k in range(last):
        move(pairs, ((row + _row(sizes, 2 * k, 0)) * _PAIRS,), column, (k * _PAIRS,), ROW)
        move(pairs, ((row + _row(sizes, 2 * k, 0)) * _PAIRS + ROW,), column, (k * _PAIRS + ROW,), ROW)
    for half in range(0, _PAIRS, ROW):
        both = fetch(pairs, ((row + _row(sizes, 2 * last, 0)) * _PAIRS + half,), ROW)
        store(column, (last * _PAIRS + half,), weave(both, splat_like(both, 0), 0))


@step
def _advance(
    sizes: Sizes, sweeps: Sweeps, c: int, column: Array, row: int, turn: tuple[int, int], oy: int, parity: int
) -> Vector:
    """Add a row's products to the running total, which replaces the oldest. Returns the sum since that."""
    stride, at = (2 * sizes.search[1] + 1) * ROW, oy * ROW + parity * LANES
    total = fetch(sweeps.totals, (c, turn[0] * stride + at), LANES)
    for k in range(sizes.patch[0] + 1):
        atlas = fetch(sweeps.atlas.pairs, (c, (row + _row(sizes, 2 * k, oy)) * _PAIRS + parity * ROW), ROW)
        total += pair_products(fetch(column, (k * _PAIRS + parity * ROW,), ROW), atlas)
    oldest = fetch(sweeps.totals, (c, turn[1] * stride + at), LANES)
    store(sweeps.totals, (c, turn[1] * stride + at), total)
    return total - oldest


@step
def _sum_along_x(even: Vector, odd: Vector, radius: int) -> tuple[Vector, Vector]:
    """The patches that start at an even voxel and at the next share all but one voxel each."""
    shared, pairs, last = splat_like(even, 0), odd + rotate(even), odd
    for _ in range(radius):
        shared, pairs, last = shared + pairs, rotate(pairs), rotate(last)
    return even + shared, shared + last


@step
def _score(
    sizes: Sizes,
    sweeps: Sweeps,
    c: int,
    column: Array,
    own: int,
    other: int,
    turn: tuple[int, int],
    ranks: Array,
    place: int,
) -> None:
    """In three passes over the offsets, since one long chain of steps for each would stall the processor."""
    behind = 2 * sizes.patch[1]  # the patches' corners
    even_target, odd_target = (
        _target_terms(sizes, sweeps, c, own - behind, 0),
        _target_terms(sizes, sweeps, c, own - behind, 1),
    )
    even_best, odd_best = fetch(sweeps.best, (place,), LANES), fetch(sweeps.best, (place + LANES,), LANES)
    sums = held(sweeps.best, _MOST_SUMS)
    for oy in range(2 * sizes.search[1] + 1):
        store(sums, (oy * ROW,), _advance(sizes, sweeps, c, column, other, turn, oy, 0))
        store(sums, (oy * ROW + LANES,), _advance(sizes, sweeps, c, column, other, turn, oy, 1))
    for oy in range(2 * sizes.search[1] + 1):
        even, odd = _sum_along_x(
            fetch(sums, (oy * ROW,), LANES), fetch(sums, (oy * ROW + LANES,), LANES), sizes.patch[2]
        )
        store(sums, (oy * ROW,), even)
        store(sums, (oy * ROW + LANES,), odd)
    for oy in range(2 * sizes.search[1] + 1):
        even, odd = fetch(sums, (oy * ROW,), LANES), fetch(sums, (oy * ROW + LANES,), LANES)
        even = _shortfall(sizes, sweeps, c, even, even_target, other - behind, oy, 0)
        odd = _shortfall(sizes, sweeps, c, odd, odd_target, other - behind, oy, 1)
        if c == sizes.channels - 1:
            rank = ranks[np.uint64(oy)]
            even_best, odd_best = _better(sizes, even, rank, even_best), _better(sizes, odd, rank, odd_best)
    store(sweeps.best, (place,), even_best)
    store(sweeps.best, (place + LANES,), odd_best)


@step
def _target_terms(sizes: Sizes, sweeps: Sweeps, c: int, row: int, parity: int) -> tuple[Vector, Vector]:
    """Minus the patches' sums; and their inverse norms or, with one channel, a perfect score."""
    at, moments = 2 * row * ROW + parity * LANES, sweeps.target.moments
    total = load(moments, (c, at + MEAN * ROW), LANES) * splat(-sizes.voxels, LANES)
    inverse_norm = load(moments, (c, at + INVERSE_NORM * ROW), LANES)
    return total, splat(_PERFECT, LANES) / inverse_norm if sizes.channels == 1 else inverse_norm


@step
def _shortfall(
    sizes: Sizes,
    sweeps: Sweeps,
    c: int,
    products: Vector,
    target: tuple[Vector, Vector],
    row: int,
    oy: int,
    parity: int,
) -> Vector:
    """Summed over the channels up to this one."""
    at, moments = 2 * (row + oy) * ROW + parity * LANES, sweeps.atlas.moments
    mean, inverse_norm = (
        load(moments, (c, at + MEAN * ROW), LANES),
        load(moments, (c, at + INVERSE_NORM * ROW), LANES),
    )
    covariance = multiply_add(target[0], mean, convert(products, np.float32))
    if sizes.channels == 1:  # all offsets may as well be scaled by the target's norm, which spares a product
        return multiply_add(-covariance, inverse_norm, target[1])
    so_far = (oy * ROW + parity * LANES,)
    before = load(sweeps.shortfalls, so_far, LANES) if c else splat(_PERFECT * sizes.channels, LANES)
    shortfall = multiply_add(-covariance, inverse_norm * target[1], before)
    store(sweeps.shortfalls, so_far, shortfall)
    return shortfall


@step
def _better(sizes: Sizes, shortfall: Vector, rank: int, best: Vector) -> Vector:
    key = bits(shortfall) & splat_like(best, -sizes.ranks) | splat_like(best, rank)
    return if_greater(best, key, key, best)


@step
def best_rank(sizes: Sizes, sweeps: Sweeps, z: int, y: int, x: int) -> int:
    """That of the offset which has matched best at a voxel of the tile."""
    return int(
        sweeps.best[np.uint64((z * TILE_HEIGHT + y) * ROW + (x & 1) * LANES + (x >> 1))] & (sizes.ranks - 1)
    )
