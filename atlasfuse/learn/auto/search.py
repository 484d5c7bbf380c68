"""For each centre and atlas: the nearby patch that is most like the target's, and the weight that it earns.

Each lane of a vector is an atlas, so that scattered centres waste nothing. Unlike in `jlf`, an atlas is
weighed by its own error alone, which keeps the time linear in atlases.
"""

import itertools
import math
import threading
from typing import NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.lattice import Lattice, per_axis, within
from atlasfuse.learn.auto.windows import INVERSE_NORM, SQUARES, SUM, VALUE, Window, fill, flat
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    aligned,
    if_greater,
    largest,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
)
from atlasfuse.runtime.jit.types import (
    Triple,
    f32_1d,
    f32_2d,
    f32_3d,
    i16_5d,
    i64_1d,
    i64_2d,
    u8_2d,
    u8_3d,
    u16_4d,
)

# An atlas has two weights: 1 / (1 - correlation)^2 of its best match, and 1 / (mean squared difference) of
# its patch as it lies, which unlike the first sees brightness and contrast.
MOVED, UNMOVED = range(2)
_FLOORS = 0.02, 100.0  # added to those errors, so that a perfect match does not take all
_MOST_MOVES, _FARTHEST = 84, 3
_PENALTY = 0.005  # share of its error that a match pays for each squared voxel that it moves
_TILE = 8  # centres along each axis
_AT_ONCE = 7  # moves; their sums just fit the registers of AVX2


class Matches(NamedTuple):
    """For each centre, and each atlas of whole vectors."""

    moves: u8_2d  # places in `moves_for`
    weights: u8_3d  # first by MOVED or UNMOVED; 255 for the best atlas


class _Search(NamedTuple):
    margin: Triple  # around the centres that their patches can reach
    voxels: i64_1d  # of a patch, from its corner in the window
    moves: i64_1d  # of that corner; padded to whole groups
    penalties: f32_1d


class _Scratch(NamedTuple):
    window: Window
    centres: i64_2d  # (n, 4) of one tile: the voxel and the number
    patch: f32_1d  # the target's, less its mean
    products: f32_2d  # (moves, LANES) of that with the atlases' patches
    unlike: f32_2d  # (moves, LANES) 1 - correlation, summed over the channels
    errors: f32_3d  # (2, n, atlases)
    lanes: f32_1d


def moves_for(case: Case) -> tuple[Array, Array]:
    """(n, 3) offsets in a ball, the shortest first; and their squared lengths, with a thick slice as two."""
    reach = np.array(per_axis(case, _FARTHEST, 1))
    moves = np.argwhere(np.ones(2 * reach + 1)) - reach
    lengths = np.sum((moves * per_axis(case, 1, 2)) ** 2, 1)
    order = np.argsort(lengths, kind="stable")
    if order.size > _MOST_MOVES:
        order = order[lengths[order] < lengths[order[_MOST_MOVES]]]
    return moves[order], lengths[order]


def match(case: Case, lattice: Lattice, count: int) -> Matches:
    """Of a lattice with `count` centres."""
    (target, images), (moves, lengths), patch = case.intensities(), moves_for(case), per_axis(case, 2, 1)
    margin, lanes = np.abs(moves).max(0) + patch, math.ceil(len(images) / LANES) * LANES
    shape = (_TILE - 1) * np.array(lattice.stride) + 2 * margin + 1
    strides = LANES * np.array([shape[1] * shape[2], shape[2], 1])
    voxels = np.argwhere(np.ones(2 * np.array(patch) + 1)) @ strides
    places = np.resize(moves @ strides, math.ceil(len(moves) / _AT_ONCE) * _AT_ONCE)
    search = _Search(tuple(margin), voxels, places, (1 + _PENALTY * lengths).astype(np.float32))
    found = Matches(np.empty((count, lanes), np.uint8), np.empty((2, count, lanes), np.uint8))
    local = threading.local()

    def match_beam(corner: tuple[int, int]) -> None:
        if not hasattr(local, "scratch"):
            sizes = (len(target), 4, shape.prod() * LANES), (len(target), shape.prod())
            window = Window(tuple(shape), patch, *map(aligned, sizes))
            rest = voxels.shape, (places.size, LANES), (places.size, LANES), (2, _TILE**3, lanes), (LANES,)
            local.scratch = _Scratch(window, np.empty((_TILE**3, 4), np.int64), *map(aligned, rest))
        _match_beam(images, target[None], case.codes, lattice, *corner, search, local.scratch, found)

    used = lattice.numbers.max(2) >= 0
    corners = itertools.product(*(range(0, size, _TILE) for size in used.shape))
    beams = [(k, j) for k, j in corners if used[k : k + _TILE, j : j + _TILE].any()]
    case.workers.map(match_beam, beams, "Matching")
    return found


@kernel
def _match_beam(
    images: i16_5d,
    target: i16_5d,
    codes: u16_4d,
    lattice: Lattice,
    k: int,
    j: int,
    search: _Search,
    scratch: _Scratch,
    found: Matches,
) -> None:
    """The tiles along x that start at this plane and row of the lattice."""
    window, (pz, py, px) = scratch.window, scratch.window.patch
    for i in range(0, lattice.numbers.shape[2], _TILE):
        centres = scratch.centres[: _list_centres(lattice, (k, j, i), scratch.centres)]
        if not centres.size:
            continue
        z, depth = _span(centres, 0, search.margin[0])
        y, height = _span(centres, 1, search.margin[1])
        x, width = _span(centres, 2, search.margin[2])
        for first in range(0, images.shape[0], LANES):
            fill(window, images[first : first + LANES], target, (z, y, x), (depth, height, width))
            for n in range(centres.shape[0]):
                corner = flat(window, centres[n, 0] - z - pz, centres[n, 1] - y - py, centres[n, 2] - x - px)
                _compare(search, scratch, corner, scratch.errors[UNMOVED, n, first:])
                _choose(search, scratch, scratch.errors[MOVED, n, first:], found.moves[centres[n, 3], first:])
        for n in range(centres.shape[0]):
            _weigh(codes, scratch, n, found.weights)


@step
def _list_centres(lattice: Lattice, corner: Triple, centres: Array) -> int:
    count, numbers = 0, lattice.numbers
    for k in range(corner[0], min(corner[0] + _TILE, numbers.shape[0])):
        for j in range(corner[1], min(corner[1] + _TILE, numbers.shape[1])):
            for i in range(corner[2], min(corner[2] + _TILE, numbers.shape[2])):
                if numbers[k, j, i] >= 0:
                    for axis, point in enumerate((k, j, i)):
                        centres[count, axis] = lattice.origin[axis] + lattice.stride[axis] * point
                    centres[count, 3] = numbers[k, j, i]
                    count += 1
    return count


@step
def _span(centres: Array, axis: int, margin: int) -> tuple[int, int]:
    """Where the window starts in the case, and how much of it these centres use."""
    low = high = centres[0, axis]
    for n in range(centres.shape[0]):
        low, high = min(low, centres[n, axis]), max(high, centres[n, axis])
    return low - margin, high - low + 1 + 2 * margin


@step
def _compare(search: _Search, scratch: _Scratch, corner: int, unmoved: Array) -> None:
    """Fill in `scratch.unlike`, and the errors of the patches as they lie. Flat patches match none."""
    patch, size, apart = scratch.patch, search.voxels.size, splat(0, LANES)
    for c in range(scratch.window.target.shape[0]):
        facts, sums, squares = scratch.window.atlases[c], 0.0, 0.0
        for p in range(size):
            patch[p] = scratch.window.target[c, np.uint64((corner + search.voxels[p]) // LANES)]
            sums, squares = sums + np.float64(patch[p]), squares + np.float64(patch[p]) ** 2
        for p in range(size):
            patch[p] -= np.float32(sums / size)
        _multiply(search, facts[VALUE, corner:], patch, scratch.products)
        spread = squares - sums * sums / size
        norm = splat(spread**-0.5 if spread > 0.5 else 0, LANES)
        for m in range(search.penalties.size):
            norms = norm * load(facts, (INVERSE_NORM, corner + search.moves[m]), LANES)
            unlike = splat(1, LANES) - load(scratch.products, (m, 0), LANES) * norms
            store(scratch.unlike, (m, 0), unlike + load(scratch.unlike, (m, 0), LANES) if c else unlike)
        common = splat(sums * size**-0.5, LANES) * load(facts, (SUM, corner), LANES)
        common += load(scratch.products, (0, 0), LANES)
        apart += load(facts, (SQUARES, corner), LANES) + splat(squares, LANES) - common - common
    store(unmoved, (0,), magnitude(apart) * splat(1 / size, LANES) + splat(_FLOORS[UNMOVED], LANES))


@step
def _multiply(search: _Search, values: Array, patch: Array, products: Array) -> None:
    for m in range(0, search.moves.size, _AT_ONCE):
        a = b = c = d = e = f = g = splat(0, LANES)
        moves = search.moves[m:]
        for p in range(search.voxels.size):
            own, at = splat(patch[p], LANES), search.voxels[p]
            a = multiply_add(own, load(values, (moves[0] + at,), LANES), a)
            b = multiply_add(own, load(values, (moves[1] + at,), LANES), b)
            c = multiply_add(own, load(values, (moves[2] + at,), LANES), c)
            d = multiply_add(own, load(values, (moves[3] + at,), LANES), d)
            e = multiply_add(own, load(values, (moves[4] + at,), LANES), e)
            f = multiply_add(own, load(values, (moves[5] + at,), LANES), f)
            g = multiply_add(own, load(values, (moves[6] + at,), LANES), g)
        for k, sums in enumerate((a, b, c, d, e, f, g)):
            store(products, (m + k, 0), sums)


@step
def _choose(search: _Search, scratch: _Scratch, errors: Array, moves: Array) -> None:
    least, best = splat(np.inf, LANES), splat(0, LANES)
    for m in range(search.penalties.size):
        error = magnitude(load(scratch.unlike, (m, 0), LANES)) + splat(_FLOORS[MOVED], LANES)
        error *= splat(search.penalties[m], LANES)
        best, least = if_greater(least, error, splat(m, LANES), best), if_greater(least, error, error, least)
    store(errors, (0,), least * least)
    _store_bytes(moves, best, scratch.lanes)


@step
def _weigh(codes: Array, scratch: _Scratch, n: int, weights: Array) -> None:
    """An atlas that has no data at the centre gets no weight."""
    (atlases, depth, height, width), centre = codes.shape, scratch.centres[n]
    z, y, x = within(centre[0], depth), within(centre[1], height), within(centre[2], width)
    for atlas in range(scratch.errors.shape[2]):
        if atlas >= atlases or codes[atlas, z, y, x] == ABSTAIN:
            scratch.errors[MOVED, n, atlas] = scratch.errors[UNMOVED, n, atlas] = np.inf
    for way in range(2):
        errors, best = scratch.errors[way, n], np.float32(1e-30)
        for first in range(0, atlases, LANES):
            best = max(best, largest(splat(1, LANES) / load(errors, (first,), LANES)))
        for first in range(0, atlases, LANES):
            weight = splat(255 / best, LANES) / load(errors, (first,), LANES) + splat(0.5, LANES)
            _store_bytes(weights[way, centre[3], first:], weight, scratch.lanes)


@step
def _store_bytes(out: Array, vector: Vector, lanes: Array) -> None:
    store(lanes, (0,), vector)
    for lane in range(LANES):
        out[lane] = np.int32(lanes[lane])
