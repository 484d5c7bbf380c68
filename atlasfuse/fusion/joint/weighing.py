"""The atlases' weights at each voxel of a tile, from how the errors of their matched patches go together.

Patches are scaled to one length and their errors rounded to int16, which changes a probability by about
1e-5 and halves the work. The systems of as many voxels as a vector has lanes are solved side by side.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.matching import Matches
from atlasfuse.fusion.joint.moments import INVERSE_NORM, MEAN
from atlasfuse.fusion.joint.tiles import (
    CENTRES,
    GAIN,
    LEVEL,
    ROW,
    Sizes,
    Tile,
    Window,
    has_label,
    own_corner,
    pack,
)
from atlasfuse.runtime.jit import specialised_kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    aligned,
    alternate,
    convert,
    fetch,
    fold,
    if_greater,
    load,
    magnitude,
    multiply_add,
    pair_products,
    splat,
    store,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, i16_2d, i16_3d, i32_2d

_LENGTH = 16_000  # of a patch, over all channels. An error is at most twice as long.
_SAME_LEVEL = 250  # intensity steps: 31 HU, or a quarter of an MRI's standard deviation
_SMALLEST_ALPHA = 1e-5  # keeps the system solvable in float32 when atlases are identical
_BLOCK = 4  # dot products that are taken at once
_QUARTER = _BLOCK * LANES


class _Scratch(NamedTuple):
    in_patch: f32_1d  # 1 for a packed patch's voxels, 0 for its padding to whole vectors
    packed: i16_3d  # (N + 1, C, padded patch) the matched patches, then the target's
    target: f32_1d  # one channel of that, centred and scaled
    errors: i16_2d  # (N, C x padded patch) the atlases' absolute differences from it
    products: i32_2d  # (blocks, LANES voxels x _BLOCK x 4) the errors' dot products, each in four parts
    systems: f32_3d  # (N + 1, N, LANES) the lower triangle and the right-hand side, of one voxel per lane


class Weigher:
    def __init__(self, sizes: Sizes, window: Window, alpha: float, beta: float) -> None:
        self.sizes, self.window, self.alpha, self.beta = sizes, window, max(alpha, _SMALLEST_ALPHA), beta
        atlases = len(window.labels)
        self.weights = aligned((atlases, CENTRES))
        self.scratch = _Scratch(
            aligned((sizes.packed,)),
            aligned((atlases + 1, sizes.channels, sizes.packed + ROW), np.int16),
            aligned((sizes.packed,)),
            aligned((atlases + _BLOCK, sizes.channels * sizes.packed), np.int16),
            aligned((sum(i // _BLOCK + 1 for i in range(atlases)), (LANES + 1) * LANES), np.int32),
            aligned((atlases + 1, atlases + _BLOCK, LANES)),
        )
        self.scratch.in_patch[: sizes.voxels] = 1

    def __call__(self, tile: Tile, matches: Matches) -> Array:
        """(N, CENTRES) weights that sum to 1. Where no atlas matches, the corners are put back in place."""
        _weigh(self.sizes, self.window, tile, self.scratch, self.alpha, self.beta, matches, self.weights)
        return self.weights


@specialised_kernel
def _weigh(
    sizes: Sizes,
    window: Window,
    tile: Tile,
    scratch: _Scratch,
    alpha: float,
    beta: float,
    matches: Matches,
    weights: f32_2d,
) -> None:
    atlases, count = weights.shape[0], tile.centres.shape[0]
    for first in range(0, count, LANES):
        for v in range(first, min(first + LANES, count)):
            for i in range(atlases + 1):
                for c in range(sizes.channels):
                    pack(sizes, window.images[i, c], matches.corners[i, np.uint64(v)], scratch.packed[i, c])
            own = own_corner(sizes, tile, v)
            for i in range(atlases):
                scratch.systems[atlases, i, np.uint64(v - first)] = has_label(sizes, window, i, own)
            for c in range(sizes.channels):
                _find_errors(sizes, scratch, matches.moments, c, v)
            _multiply_errors(sizes, scratch.errors, atlases, scratch.products, v - first)
        _discount_flat(sizes, window, matches.moments, first, scratch.systems)
        _enter_products(scratch.products, scratch.systems)
        _raise_and_regularise(scratch.systems, alpha, beta)
        _solve(scratch.systems)
        _normalise(scratch.systems, first, weights)
    for v in range(count):
        if not weights[0, v] >= 0:
            _share_equally(sizes, window, own_corner(sizes, tile, v), v, matches.corners, weights)


@step
def _scaling(sizes: Sizes, moments: Array, image: int, c: int, v: int) -> tuple[Vector, Vector]:
    """The factor and then the term that centre a patch and give it its length."""
    factor = moments[image, c, INVERSE_NORM, np.uint64(v)] * np.float32(_LENGTH / np.sqrt(sizes.channels))
    return splat(factor, ROW), splat(-factor * moments[image, c, MEAN, np.uint64(v)], ROW)


@step
def _find_errors(sizes: Sizes, scratch: _Scratch, moments: Array, c: int, v: int) -> None:
    target = scratch.packed.shape[0] - 1
    factor, term = _scaling(sizes, moments, target, c, v)
    for p in range(0, sizes.packed, ROW):
        store(scratch.target, (p,), multiply_add(load(scratch.packed, (target, c, p), ROW), factor, term))
    for i in range(target):
        factor, term = _scaling(sizes, moments, i, c, v)
        for p in range(0, sizes.packed, ROW):
            error = multiply_add(load(scratch.packed, (i, c, p), ROW), factor, term) - load(
                scratch.target, (p,), ROW
            )
            if p + ROW > sizes.voxels:
                error *= load(scratch.in_patch, (p,), ROW)
            store(scratch.errors, (i, c * sizes.packed + p), convert(magnitude(error), np.int16))


@step
def _multiply_errors(sizes: Sizes, errors: Array, atlases: int, products: Array, lane: int) -> None:
    """The lower triangle of the Gram matrix."""
    block, length = 0, sizes.channels * sizes.packed
    for i in range(atlases):
        for j in range(0, i + 1, _BLOCK):
            a = b = c = d = convert(splat(0, LANES), np.int32)
            for p in range(0, length, ROW):
                error, at = fetch(errors, (0, i * length + p), ROW), j * length + p
                a += pair_products(error, fetch(errors, (0, at), ROW))
                b += pair_products(error, fetch(errors, (0, at + length), ROW))
                c += pair_products(error, fetch(errors, (0, at + 2 * length), ROW))
                d += pair_products(error, fetch(errors, (0, at + 3 * length), ROW))
            store(products, (block, lane * LANES), fold(fold(a, b), fold(c, d)))
            block += 1


@step
def _finished(products: Array, block: int, first: int) -> Vector:
    """The dot products of a block, for four voxels in turn."""
    a, b = fetch(products, (block, first), LANES), fetch(products, (block, first + LANES), LANES)
    c, d = (
        fetch(products, (block, first + 2 * LANES), LANES),
        fetch(products, (block, first + 3 * LANES), LANES),
    )
    return fold(fold(a, b), fold(c, d))


@step
def _enter_products(products: Array, systems: Array) -> None:
    block = 0
    for i in range(systems.shape[0] - 1):
        for j in range(0, i + 1, _BLOCK):
            for part in range(4):
                store(products, (block, part * LANES), _finished(products, block, part * _QUARTER))
            by_voxel = load(products, (block, 0), _QUARTER)
            even, odd = alternate(by_voxel, 0), alternate(by_voxel, 1)
            store(systems, (i, j, 0), alternate(even, 0))
            store(systems, (i, j + 1, 0), alternate(odd, 0))
            store(systems, (i, j + 2, 0), alternate(even, 1))
            store(systems, (i, j + 3, 0), alternate(odd, 1))
            block += 1


@step
def _texture(sizes: Sizes, moments: Array, image: int, first: int) -> Vector:
    """Positive where a patch is not flat."""
    texture = splat(0, LANES)
    for c in range(sizes.channels):
        texture += load(moments, (image, c, INVERSE_NORM, first), LANES)
    return texture


@step
def _intensity(window: Window, moments: Array, image: int, first: int) -> Vector:
    gain, level = window.scales[image, 0, GAIN], window.scales[image, 0, LEVEL]
    return load(moments, (image, 0, MEAN, first), LANES) / splat(gain, LANES) + splat(level, LANES)


@step
def _discount_flat(sizes: Sizes, window: Window, moments: Array, first: int, systems: Array) -> None:
    """Z-scores hide a flat patch's level. It matches only a flat target of that level, as air does air."""
    target, zero = systems.shape[0] - 1, splat(0, LANES)
    texture, intensity = _texture(sizes, moments, target, first), _intensity(window, moments, target, first)
    for i in range(target):
        counts, gap = (
            load(systems, (target, i, 0), LANES),
            magnitude(_intensity(window, moments, i, first) - intensity),
        )
        if_flat = if_greater(texture, zero, zero, if_greater(splat(_SAME_LEVEL, LANES), gap, counts, zero))
        store(systems, (target, i, 0), if_greater(_texture(sizes, moments, i, first), zero, counts, if_flat))


@step
def _raise_and_regularise(systems: Array, alpha: float, beta: float) -> None:
    """An atlas that does not count has a right-hand side of 0, and gets no ties to the others."""
    last = systems.shape[0] - 1
    for i in range(last):
        scale = load(systems, (last, i, 0), LANES) * splat(1 / _LENGTH**2, LANES)
        for j in range(i + 1):
            value = load(systems, (i, j, 0), LANES) * scale * load(systems, (last, j, 0), LANES)
            store(systems, (i, j, 0), value * value if beta == 2 else value)
            if beta != 1 and beta != 2:
                for lane in range(LANES):
                    if systems[i, j, lane] > 0:
                        systems[i, j, lane] **= np.float32(beta)
        store(systems, (i, i, 0), load(systems, (i, i, 0), LANES) + splat(alpha, LANES))


@step
def _solve(systems: Array) -> None:
    """By an LDL' factorisation in place. The solutions replace the right-hand sides, in the last row."""
    last = systems.shape[0] - 1
    for k in range(last):
        inverse = splat(1, LANES) / load(systems, (k, k, 0), LANES)
        for i in range(last, k, -1):  # upward, so that column k is still unscaled where it is read
            factor = load(systems, (i, k, 0), LANES) * inverse
            for j in range(k + 1, min(i + 1, last)):
                store(
                    systems,
                    (i, j, 0),
                    load(systems, (i, j, 0), LANES) - factor * load(systems, (j, k, 0), LANES),
                )
            store(systems, (i, k, 0), factor)
    for k in range(last - 1, -1, -1):
        solution = load(systems, (last, k, 0), LANES)
        for i in range(k + 1, last):
            solution -= load(systems, (i, k, 0), LANES) * load(systems, (last, i, 0), LANES)
        store(systems, (last, k, 0), solution)


@step
def _normalise(systems: Array, first: int, weights: Array) -> None:
    """Drop negative weights. If that leaves none, or the system had no solution, all become -1."""
    last, zero = weights.shape[0], splat(0, LANES)
    total, none = zero, splat(-1, LANES)
    for i in range(last):
        solution = load(systems, (last, i, 0), LANES)
        total += if_greater(zero, solution, zero, solution)
    total = if_greater(splat(np.inf, LANES), total, total, zero)
    for i in range(last):
        solution = load(systems, (last, i, 0), LANES)
        store(
            weights,
            (i, first),
            if_greater(total, zero, if_greater(zero, solution, zero, solution) / total, none),
        )


@step
def _share_equally(sizes: Sizes, window: Window, own: int, v: int, corners: Array, weights: Array) -> None:
    """All atlases that have data vote, unmoved."""
    voters = 0
    for i in range(weights.shape[0]):
        voters += has_label(sizes, window, i, own)
    for i in range(weights.shape[0]):
        corners[i, v], weights[i, v] = own, has_label(sizes, window, i, own) / voters
