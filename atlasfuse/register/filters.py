"""Linear filters that treat each axis by itself: smoothing, shrinking and enlarging are banded matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import Triple, f32_2d, i32_2d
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
        band = cls(weights, *(np.zeros((n, 2), np.int32) for n in (len(matrix), weights.shape[1] // LANES)))
        _find_reach(band)
        return band


_UNCHANGED = Band(np.empty((0, 0), np.float32), np.empty((0, 2), np.int32), np.empty((0, 2), np.int32))


def interpolation(positions: Array, size: int) -> Array:
    """The matrix that interpolates `size` voxels linearly at these positions. The ends go on for ever."""
    return np.maximum(0, 1 - np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size)))


@functools.lru_cache(256)
def linear(first: float, gap: float, count: int, size: int) -> Band:
    """`interpolation` at evenly spaced positions."""
    return Band.of(interpolation(gap * np.arange(count) + first, size))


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
    return filtered(array, bells(array.shape[-3:], sigmas, shape))


def bells(
    sizes: Sequence[int], sigmas: Sequence[float] | Array, shape: Sequence[int] | None = None
) -> list[Band | None]:
    return list(map(gaussian, sizes, map(float, sigmas), shape or sizes))


def filtered(array: Array, bands: Sequence[Band | None]) -> Array:
    """A band, or none, applied to each of the last three axes. With none at all, the array is not copied."""
    array, sizes = np.ascontiguousarray(array, np.float32), array.shape[-3:]
    if not any(bands):
        return array
    shape = [len(band.reach) if band else size for band, size in zip(bands, sizes, strict=True)]
    out = np.empty((*array.shape[:-3], *shape), np.float32)
    filter_flat(array.reshape(-1, math.prod(sizes)), sizes, bands, out.reshape(-1, math.prod(shape)))
    return out


def filter_flat(volumes: Array, shape: tuple[int, ...], bands: Sequence[Band | None], out: Array) -> None:
    """As `filtered`, for volumes of this shape that lie at the start of each row."""
    z, y, x = (band or _UNCHANGED for band in bands)
    room = max(shape[1], len(y.reach)) * max(shape[2], len(x.reach))

    def planes(first: int, stop: int) -> None:
        _filter(volumes, shape, (z, y, x), first, stop, np.empty((3, room + LANES), np.float32), out)

    Workers.current().slabs(planes, (len(volumes) * (len(z.reach) or shape[0]), room))


@kernel
def _find_reach(band: Band) -> None:
    for old in range(band.weights.shape[0]):
        for new in range(band.reach.shape[0]):
            if band.weights[old, new]:
                for ends in (band.reach[new], band.vector_reach[new // LANES]):
                    ends[0], ends[1] = ends[0] if ends[1] else old, old + 1


@kernel
def _filter(
    volumes: f32_2d,
    shape: Triple,
    bands: tuple[Band, Band, Band],
    first: int,
    stop: int,
    scratch: f32_2d,
    out: f32_2d,
) -> None:
    """Makes some planes of the result, counted through all volumes. Each stays in the cache meanwhile."""
    along_z, along_y, along_x = len(bands[0].reach), len(bands[1].reach), len(bands[2].reach)
    depth, height, width = along_z or shape[0], along_y or shape[1], along_x or shape[2]
    for number in range(first, stop):
        volume, z = volumes[number // depth], number % depth
        result = out[number // depth, z * height * width :]
        plane = scratch[0] if along_y or along_x else result
        if along_z:
            _across_rows(volume, shape[1] * shape[2], bands[0], z, plane)
        else:
            plane = volume[z * shape[1] * shape[2] :]
        if along_y:
            rows = scratch[1] if along_x else result
            for y in range(height):
                _across_rows(plane, shape[2], bands[1], y, rows[y * shape[2] :])
            plane = rows
        if along_x:
            _along_rows(plane, height, shape[2], bands[2], scratch[2], result)
        elif not along_y and not along_z:
            for v in range(height * width):
                result[v] = plane[v]


@step
def _across_rows(rows: Array, length: int, band: Band, new: int, out: Array) -> None:
    first, stop = band.reach[new, 0], band.reach[new, 1]
    if length < LANES:
        for x in range(length):
            value = np.float32(0)
            for old in range(first, stop):
                value += band.weights[old, new] * rows[old * length + x]
            out[x] = value
        return
    for x in range(0, length, 2 * LANES):
        left, right = min(x, length - LANES), min(x + LANES, length - LANES)
        a = b = splat(0, LANES)
        for old in range(first, stop):
            weight = splat(band.weights[np.uint64(old), np.uint64(new)], LANES)
            a = multiply_add(weight, load(rows, (old * length + left,), LANES), a)
            b = multiply_add(weight, load(rows, (old * length + right,), LANES), b)
        store(out, (left,), a)
        store(out, (right,), b)


@step
def _along_rows(rows: Array, count: int, length: int, band: Band, scratch: Array, out: Array) -> None:
    last, width = count - 1, len(band.reach)
    # A row's last vector runs over into the next row, so it comes first; past the last row, it needs scratch.
    spills = width % LANES != 0
    written = scratch if spills else out
    for i in range(0, count, 4):  # four rows at once hide the latency of each sum
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for vector in range(band.vector_reach.shape[0] - 1, -1, -1):
            x = vector * LANES
            a = b = c = d = splat(0, LANES)
            for old in range(band.vector_reach[vector, 0], band.vector_reach[vector, 1]):
                weights = load(band.weights, (old, x), LANES)
                a = multiply_add(weights, splat(rows[np.uint64(i * length + old)], LANES), a)
                b = multiply_add(weights, splat(rows[np.uint64(j * length + old)], LANES), b)
                c = multiply_add(weights, splat(rows[np.uint64(k * length + old)], LANES), c)
                d = multiply_add(weights, splat(rows[np.uint64(m * length + old)], LANES), d)
            store(written, (i * width + x,), a)
            store(written, (j * width + x,), b)
            store(written, (k * width + x,), c)
            store(written, (m * width + x,), d)
    for v in range(count * width if spills else 0):
        out[v] = scratch[v]
