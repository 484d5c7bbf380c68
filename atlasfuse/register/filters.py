"""Linear filters that treat each axis by itself: smoothing, shrinking and enlarging are banded matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import LANES, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_2d, f32_3d, i32_2d
from atlasfuse.runtime.workers import Workers


def padded(size: int) -> int:
    """Rounded up to whole vectors."""
    return -(-size // LANES) * LANES


class Band(NamedTuple):
    """A matrix from the voxels along one axis to new ones, and where its entries are not zero."""

    weights: f32_2d  # (old, new padded to whole vectors)
    reach: i32_2d  # for each new voxel, the first old one that it draws on and one past the last
    vector_reach: i32_2d  # the same for each vector of new voxels

    @classmethod
    def of(cls, matrix: Array) -> Band:
        """From the (new, old) matrix."""
        weights = np.zeros((matrix.shape[1], padded(len(matrix))), np.float32)
        weights[:, : len(matrix)] = matrix.T
        used = weights != 0
        return cls(weights, _reach(used)[: len(matrix)], _reach(used.reshape(len(used), -1, LANES).any(2)))


def _reach(used: Array) -> Array:
    ends = np.stack([used.argmax(0), len(used) - used[::-1].argmax(0)], 1)
    return (ends * used.max(0)[:, None]).astype(np.int32)


def interpolation(positions: Array, size: int) -> Array:
    """The matrix that interpolates `size` voxels linearly at these positions. The ends go on for ever."""
    return np.maximum(0, 1 - np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size)))


@functools.lru_cache(256)
def gaussian(size: int, sigma: float, new_size: int | None = None) -> Band | None:
    """Smooths by `sigma` voxels, then covers the same extent with `new_size`. None if nothing changes."""
    new_size = new_size or size
    if size == 1 or (sigma < 0.05 and new_size == size):
        return None
    gaps = np.abs(np.arange(size)[:, None] - np.arange(size))
    if sigma < 0.7:  # three taps with exactly this variance, which a sampled bell would fall short of
        matrix = (gaps == 0) * (1 - sigma**2) + (gaps == 1) * sigma**2 / 2
    else:
        matrix = np.exp(-0.5 * (gaps / sigma) ** 2) * (gaps <= math.ceil(2.5 * sigma))
    matrix /= matrix.sum(1, keepdims=True)
    if new_size != size:
        at = np.clip((np.arange(new_size) + 0.5) * size / new_size - 0.5, 0, size - 1)
        low, share = at.astype(int), (at % 1)[:, None]
        matrix = matrix[low] * (1 - share) + matrix[np.minimum(low + 1, size - 1)] * share
    return Band.of(matrix)


def smoothed(array: Array, sigmas: Sequence[float] | Array, shape: Sequence[int] | None = None) -> Array:
    """A float32 array whose last three axes are smoothed by so many voxels, and resampled to `shape`."""
    sizes = array.shape[-3:]
    return filtered(array, list(map(gaussian, sizes, map(float, sigmas), shape or sizes)))


def filtered(array: Array, bands: Sequence[Band | None]) -> Array:
    """A band, or none, applied to each of the last three axes. With none at all, the array is not copied."""
    array = np.ascontiguousarray(array, np.float32)
    for axis, band in enumerate(bands, array.ndim - 3):
        if band is None:
            continue
        before, after, size = array.shape[:axis], array.shape[axis + 1 :], len(band.reach)
        if after:
            out = np.empty((math.prod(before), size, math.prod(after)), np.float32)
            _in_parts(_across_rows, array.reshape(len(out), array.shape[axis], -1), band, out)
        else:
            out = np.empty((math.prod(before), padded(size)), np.float32)
            _in_parts(_along_rows, array.reshape(len(out), -1), band, out)
        array = np.ascontiguousarray(out[:, :size]).reshape(*before, size, *after)
    return array


def _in_parts(apply: Callable[[Array, Band, Array], None], array: Array, band: Band, out: Array) -> None:
    Workers.current().slabs(lambda a, b: apply(array[a:b], band, out[a:b]), array.shape)


@kernel
def _across_rows(array: f32_3d, band: Band, out: f32_3d) -> None:
    length = out.shape[2]
    for block in range(out.shape[0]):
        for new in range(out.shape[1]):
            first, stop = band.reach[new, 0], band.reach[new, 1]
            if length < LANES:
                for x in range(length):
                    value = np.float32(0)
                    for old in range(first, stop):
                        value += band.weights[old, new] * array[block, old, x]
                    out[block, new, x] = value
                continue
            for x in range(0, length, 2 * LANES):
                left, right = min(x, length - LANES), min(x + LANES, length - LANES)
                a = b = splat(0, LANES)
                for old in range(first, stop):
                    weight = splat(band.weights[old, new], LANES)
                    a = multiply_add(weight, load(array, (block, old, left), LANES), a)
                    b = multiply_add(weight, load(array, (block, old, right), LANES), b)
                store(out, (block, new, left), a)
                store(out, (block, new, right), b)


@kernel
def _along_rows(array: f32_2d, band: Band, out: f32_2d) -> None:
    last = out.shape[0] - 1
    for i in range(0, last + 1, 4):  # four rows at once hide the latency of each sum
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for vector in range(band.vector_reach.shape[0]):
            x = vector * LANES
            a = b = c = d = splat(0, LANES)
            for old in range(
                np.uint32(band.vector_reach[vector, 0]), np.uint32(band.vector_reach[vector, 1])
            ):
                weights = load(band.weights, (old, x), LANES)
                a = multiply_add(weights, splat(array[i, old], LANES), a)
                b = multiply_add(weights, splat(array[j, old], LANES), b)
                c = multiply_add(weights, splat(array[k, old], LANES), c)
                d = multiply_add(weights, splat(array[m, old], LANES), d)
            store(out, (i, x), a)
            store(out, (j, x), b)
            store(out, (k, x), c)
            store(out, (m, x), d)
