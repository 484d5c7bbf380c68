"""The atlases' weights at each voxel of a tile, from how the errors of their matched patches go together."""

import math
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.tiles import NO_LABEL, Tile, Window, Windows, flat, own_corner
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    aligned,
    fold,
    load,
    magnitude,
    move,
    multiply_add,
    splat,
    store,
    total,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, i16_3d, i32_1d, i32_2d

_CHUNK = 8  # intensities copied at once
_SAME_LEVEL = 250  # intensity steps: 31 HU, or a quarter of an MRI's standard deviation
_SMALLEST_ALPHA = 1e-5  # keeps the system solvable in float32 when atlases are identical


class _Scratch(NamedTuple):
    chunks: i32_2d  # where each chunk of a patch lies in the window, and where in a packed patch
    in_patch: f32_1d  # 1 for a packed patch's voxels, 0 for its padding to whole vectors
    packed: i16_3d  # (N + 1, C, padded patch) the matched patches, then the target's
    errors: f32_3d  # the same, z-scored; then for the atlases their absolute differences from the target
    textured: i32_1d  # (N + 1,) is the patch not flat?
    products: f32_2d  # (N, N) the errors' dot products
    systems: f32_3d  # (N + 1, N, LANES) the lower triangle and the right-hand side, of one voxel per lane


class Weigher:
    def __init__(self, windows: Windows, alpha: float, beta: float) -> None:
        self.window, self.alpha, self.beta = windows.window, max(alpha, _SMALLEST_ALPHA), beta
        images, channels = self.window.images.shape[:2]
        depth, height, width = (2 * radius + 1 for radius in self.window.patch)
        size = depth * height * width
        padded = math.ceil(size / LANES) * LANES
        chunks = [
            (flat(self.window, z, y, x), (z * height + y) * width + x)
            for z, y in np.ndindex(depth, height)
            for x in range(0, width, _CHUNK)
        ]
        in_patch = aligned((padded,))
        in_patch[:size] = 1
        self.scratch = _Scratch(
            np.array(chunks, np.int32),
            in_patch,
            aligned((images, channels, padded + LANES), np.int16),
            aligned((images + 3, channels, padded)),  # products are taken four at a time
            np.zeros(images, np.int32),
            aligned((images, images + LANES)),
            aligned((images, images - 1, LANES)),
        )

    def __call__(self, tile: Tile, corners: Array) -> Array:
        """(n, N) weights that sum to 1. Where there is nothing to match, `corners` are put back in place."""
        weights = np.empty(corners.shape, np.float32)
        _weigh(self.window, tile, self.scratch, self.alpha, self.beta, corners, weights)
        return weights


@kernel
def _weigh(
    window: Window, tile: Tile, scratch: _Scratch, alpha: float, beta: float, corners: i32_2d, weights: f32_2d
) -> None:
    for first in range(0, corners.shape[0], LANES):
        batch = range(first, min(first + LANES, corners.shape[0]))
        for v in batch:
            _pack_patches(window, scratch, own_corner(window, tile, v), corners[v])
            for i in range(corners.shape[1]):
                _find_errors(scratch, i, _patch_size(window))
            _multiply_errors(scratch.errors, corners.shape[1], scratch.products)
            _enter_system(window, scratch, own_corner(window, tile, v), corners[v], v - first)
        _raise_and_regularise(
            scratch.systems, 1 / (_patch_size(window) - 1) / window.images.shape[1], alpha, beta
        )
        _solve(scratch.systems)
        for v in batch:
            _normalise(
                window, scratch.systems, v - first, own_corner(window, tile, v), corners[v], weights[v]
            )


@step
def _patch_size(window: Window) -> int:
    return (2 * window.patch[0] + 1) * (2 * window.patch[1] + 1) * (2 * window.patch[2] + 1)


@step
def _votes(window: Window, atlas: int, corner: int) -> bool:
    """Has the atlas a label at the middle of this patch?"""
    return bool(window.slots[atlas, 0, 0, corner + flat(window, *window.patch)] != NO_LABEL)


@step
def _pack_patches(window: Window, scratch: _Scratch, own: int, corners: Array) -> None:
    """The target's first: if it is flat, it has no best match, and the atlases stay in place."""
    target = corners.size
    for i in range(target, -1, -1):
        if i < target and not (scratch.textured[target] and _votes(window, i, corners[i])):
            corners[i] = own
        corner = corners[i] if i < target else own
        for c in range(window.images.shape[1]):
            image, packed = window.images[i, c, 0, 0], scratch.packed[i, c]
            for k in range(scratch.chunks.shape[0]):
                move(image, (corner + scratch.chunks[k, 0],), packed, (scratch.chunks[k, 1],), _CHUNK)
        if i == target:
            _find_errors(scratch, target, _patch_size(window))


@step
def _find_errors(scratch: _Scratch, i: int, size: int) -> None:
    target, (_, channels, padded) = scratch.packed.shape[0] - 1, scratch.errors.shape
    scratch.textured[i] = 0
    for c in range(channels):
        # Measured from one of its own voxels, a flat patch is exactly 0 and no variance is lost.
        level = splat(scratch.packed[i, c, 0], LANES)
        sums = squares = splat(0, LANES)
        for p in range(0, padded, LANES):
            value = (load(scratch.packed, (i, c, p), LANES) - level) * load(scratch.in_patch, (p,), LANES)
            store(scratch.errors, (i, c, p), value)
            sums, squares = sums + value, multiply_add(value, value, squares)
        mean = total(sums) / np.float32(size)
        spread = total(squares) - mean * mean * np.float32(size)
        scratch.textured[i] |= spread > 0
        scale = np.sqrt(np.float32(size - 1) / spread) if spread > 0 else np.float32(0)
        for p in range(0, padded, LANES):
            value = load(scratch.errors, (i, c, p), LANES) - splat(mean, LANES) * load(
                scratch.in_patch, (p,), LANES
            )
            value *= splat(scale, LANES)
            if i < target:
                value = magnitude(value - load(scratch.errors, (target, c, p), LANES))
            store(scratch.errors, (i, c, p), value)


@step
def _multiply_errors(errors: Array, atlases: int, products: Array) -> None:
    """The lower triangle of the Gram matrix."""
    for i in range(atlases):
        for j in range(0, i + 1, 4):
            a = b = c = d = splat(0, LANES)
            for p in range(0, errors.shape[1] * errors.shape[2], LANES):
                error = load(errors, (i, 0, p), LANES)
                a = multiply_add(error, load(errors, (j, 0, p), LANES), a)
                b = multiply_add(error, load(errors, (j + 1, 0, p), LANES), b)
                c = multiply_add(error, load(errors, (j + 2, 0, p), LANES), c)
                d = multiply_add(error, load(errors, (j + 3, 0, p), LANES), d)
            quarters = fold(fold(a, b), fold(c, d))
            halves = fold(quarters, quarters)
            store(products, (i, j), fold(halves, halves))  # the next store overwrites the spare lanes


@step
def _enter_system(window: Window, scratch: _Scratch, own: int, corners: Array, lane: int) -> None:
    """An atlas that does not count gets a right-hand side of 0 and no ties to the others."""
    atlases, systems = corners.size, scratch.systems
    for i in range(atlases):
        for j in range(i + 1):
            systems[i, j, lane] = scratch.products[i, j]
    for i in range(atlases):
        counts = _votes(window, i, own) and (scratch.textured[i] or _is_same_flat(scratch, i, atlases))
        systems[atlases, i, lane] = 1 if counts else 0
        if not counts:
            for j in range(atlases):
                systems[max(i, j), min(i, j), lane] = 0


@step
def _is_same_flat(scratch: _Scratch, i: int, target: int) -> bool:
    """Z-scores hide a flat patch's level. It matches only a flat target of that level, as air does air."""
    return (
        not scratch.textured[target]
        and abs(scratch.packed[i, 0, 0] - scratch.packed[target, 0, 0]) < _SAME_LEVEL
    )


@step
def _raise_and_regularise(systems: Array, scale: float, alpha: float, beta: float) -> None:
    for i in range(systems.shape[1]):
        for j in range(i + 1):
            value = load(systems, (i, j, 0), LANES) * splat(scale, LANES)
            store(systems, (i, j, 0), value * value if beta == 2 else value)
            if beta != 1 and beta != 2:
                for lane in range(LANES):
                    if systems[i, j, lane] > 0:
                        systems[i, j, lane] **= np.float32(beta)
        store(systems, (i, i, 0), load(systems, (i, i, 0), LANES) + splat(alpha, LANES))


@step
def _solve(systems: Array) -> None:
    """By an LDL' factorisation in place. The solutions replace the right-hand sides, in the last row."""
    last = systems.shape[1]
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
def _normalise(window: Window, systems: Array, lane: int, own: int, corners: Array, weights: Array) -> None:
    """Drop negative weights. If that leaves none, all atlases that have data vote equally, unmoved."""
    weight_sum = np.float32(0)
    for i in range(weights.size):
        weights[i] = max(systems[weights.size, i, lane], np.float32(0))
        weight_sum += weights[i]
    if not 0 < weight_sum < np.inf:
        weight_sum = np.float32(0)
        for i in range(weights.size):
            corners[i], weights[i] = own, _votes(window, i, own)
            weight_sum += weights[i]
    for i in range(weights.size):
        weights[i] /= weight_sum
