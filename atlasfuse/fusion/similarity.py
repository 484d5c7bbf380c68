"""How alike an atlas and the target are, over the whole region or in a window around each of its voxels.

Every measure grows with likeness and is at least 0: the inverse of the mean squared difference, the
positive part of the correlation, or the mutual information (Artaechevarria et al., 2009).
"""

import math
from collections.abc import Callable

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import Triple, f64_1d, f64_2d, i16_3d, i64_1d, u8_3d

_GLOBAL_BINS, _LOCAL_BINS = 32, 8
_PRODUCT, _SQUARED_DIFFERENCE, _VALUE, _ONE = range(4)


def global_similarity(measure: str, target: Array, image: Array) -> float:
    """Of two 1D arrays of intensities."""
    if measure == "mi":
        pairs = _binned(target, target, _GLOBAL_BINS) * np.int64(_GLOBAL_BINS) + _binned(
            image, image, _GLOBAL_BINS
        )
        joint = np.bincount(pairs, minlength=_GLOBAL_BINS**2).reshape(_GLOBAL_BINS, -1) / target.size
        independent = np.outer(joint.sum(1), joint.sum(0))[joint > 0]
        return float(np.sum(joint[joint > 0] * np.log(joint[joint > 0] / independent)))
    t, a = target.astype(float), image.astype(float)
    if measure == "msd":
        return float(_inverse(np.mean((t - a) ** 2)))
    return float(_correlation(t.size, t.sum(), a.sum(), (t * t).sum(), (a * a).sum(), (t * a).sum()))


def local_similarity(measure: str, target: Array, voxels: Array, radius: Triple) -> Callable[[Array], Array]:
    """A function from a (Z, Y, X) image to its likeness to the target in the window around each voxel.

    Windows stop at the edges of the array.
    """

    def sums(term: int, a: Array, b: Array) -> Array:
        out = np.empty(voxels.size)
        _window_sums(term, a, b, radius, voxels, np.zeros((a.shape[1] + 1, a.shape[2])), out)
        return out

    if measure == "mi":
        target_bins = _binned(target, target.ravel()[voxels], _LOCAL_BINS)
        counts = np.arange(math.prod(2 * r + 1 for r in radius) + 1)
        n_log_n = counts * np.log(np.maximum(counts, 1))

        def information(image: Array) -> Array:
            bins, out = _binned(image, image.ravel()[voxels], _LOCAL_BINS), np.empty(voxels.size)
            _window_information(
                target_bins, bins, radius, voxels, n_log_n, np.empty(_LOCAL_BINS**2, int), out
            )
            return out

        return information
    size = sums(_ONE, target, target)
    if measure == "msd":
        return lambda image: _inverse(sums(_SQUARED_DIFFERENCE, target, image) / size)
    t, tt = sums(_VALUE, target, target), sums(_PRODUCT, target, target)
    return lambda a: _correlation(
        size, t, sums(_VALUE, a, a), tt, sums(_PRODUCT, a, a), sums(_PRODUCT, target, a)
    )


def _inverse(mean_squared_difference: Array) -> Array:
    return 1 / (mean_squared_difference + 1)  # one step of the intensity scale keeps a perfect match finite


def _correlation(n: Array | int, t: Array, a: Array, tt: Array, aa: Array, ta: Array) -> Array:
    """From sums; 0 where either side is flat."""
    variances = np.maximum((n * tt - t * t) * (n * aa - a * a), 1)
    return np.maximum(n * ta - t * a, 0) / np.sqrt(variances)


def _binned(image: Array, samples: Array, bins: int) -> Array:
    """Bin numbers, for bins that hold equal shares of the samples."""
    edges = np.quantile(samples, np.arange(1, bins) / bins)
    table = np.searchsorted(edges, np.arange(65536).astype(np.int16)).astype(np.uint8)
    return table[image.view(np.uint16)]


@step
def _add_plane(term: int, a: Array, b: Array, sign: float, columns: Array) -> None:
    for y in range(a.shape[0]):
        for x in range(a.shape[1]):
            u, v = np.float64(a[y, x]), np.float64(b[y, x])
            value = u * v if term == _PRODUCT else (u - v) ** 2 if term == _SQUARED_DIFFERENCE else u
            columns[y, x] += sign * (1.0 if term == _ONE else value)


@step
def _add_row(columns: Array, y: int, sign: float, row: Array) -> None:
    if 0 <= y < columns.shape[0]:
        for x in range(row.size):
            row[x] += sign * columns[y, x]


@kernel
def _window_sums(
    term: int, a: i16_3d, b: i16_3d, radius: Triple, voxels: i64_1d, scratch: f64_2d, out: f64_1d
) -> None:
    """Running sums along z, then y, then x at the listed voxels only. Exact, since all terms are integers."""
    (depth, height, width), (rz, ry, rx) = a.shape, radius
    columns, row = scratch[:height], scratch[height]
    v = 0
    for z in range(-rz, depth):
        for plane, sign in ((z + rz, 1.0), (z - rz - 1, -1.0)):
            if 0 <= plane < depth:
                _add_plane(term, a[plane], b[plane], sign, columns)
        row[:] = 0
        for y in range(-ry, height):
            if v == voxels.size or voxels[v] >= (z + 1) * height * width:
                break
            _add_row(columns, y + ry, 1.0, row)
            _add_row(columns, y - ry - 1, -1.0, row)
            first = (z * height + y) * width
            while v < voxels.size and voxels[v] < first + width:
                total = 0.0
                for x in range(max(voxels[v] - first - rx, 0), min(voxels[v] - first + rx + 1, width)):
                    total += row[x]
                out[v] = total
                v += 1


@kernel
def _window_information(
    a: u8_3d, b: u8_3d, radius: Triple, voxels: i64_1d, n_log_n: f64_1d, joint: i64_1d, out: f64_1d
) -> None:
    (depth, height, width), (rz, ry, rx) = a.shape, radius
    for v in range(voxels.size):
        cz, cy, cx = voxels[v] // (height * width), voxels[v] // width % height, voxels[v] % width
        joint[:] = 0
        for z in range(max(cz - rz, 0), min(cz + rz + 1, depth)):
            for y in range(max(cy - ry, 0), min(cy + ry + 1, height)):
                for x in range(max(cx - rx, 0), min(cx + rx + 1, width)):
                    joint[a[z, y, x] * _LOCAL_BINS + b[z, y, x]] += 1
        size, total = 0, 0.0
        for i in range(_LOCAL_BINS):
            across = down = 0
            for j in range(_LOCAL_BINS):
                across += joint[i * _LOCAL_BINS + j]
                down += joint[j * _LOCAL_BINS + i]
                total += n_log_n[joint[i * _LOCAL_BINS + j]]
            total -= n_log_n[across] + n_log_n[down]
            size += across
        out[v] = max(total + n_log_n[size], 0.0) / size
