"""What each voxel's surroundings look like, whatever the contrast: its self-similarity context.

After Heinrich et al. (2013): how alike each two adjoining ones of the voxel's six neighbours are. The twelve
values have mean 0 and a length of at most 1, so a dot product compares them, and a flat voxel scores 0.
"""

import math

import numpy as np

from atlasfuse.register.filters import bells, filter_flat, padded
from atlasfuse.register.scan import Lattice
from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step, summing_kernel
from atlasfuse.runtime.jit.simd import LANES, Vector, if_equal, inverse_root, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f64_1d

PAIRS = 12
PATCH = 0.6  # the standard deviation of the patches that are compared, in voxels
NOISE = 2.5e-4  # a squared difference that means nothing, in images from 0 to 1
FLAT = 0.05  # descriptors much shorter than the root of this are not stretched to full length
SLOPE_SHARE = 0.4  # of a descriptor's squared length, if it has slopes


def describe(images: Array, lattice: Lattice, *, slopes: bool = False) -> Array:
    """(12 C, Z, Y, X) from (C, Z, Y, X) images on a lattice.

    With `slopes`, 3 C more follow: the direction of the gradient, which does depend on the contrast.
    """
    ratio = np.minimum(lattice.edge / lattice.spacing, 1)
    depth, height, width = lattice.shape
    shape = depth, height + 1, width + 1  # NaN ends each row and plane, and so parts it from the next
    size, plane = math.prod(shape), math.prod(shape[1:])
    framed = np.full(padded(size) + 2 * plane, np.nan, np.float32)
    out = np.empty(((PAIRS + 3 * slopes) * len(images), *lattice.shape), np.float32)
    gaps, patches = np.empty((2, PAIRS + 3, padded(size)), np.float32)
    patches[:, size:] = 0
    for channel, image in enumerate(images):
        framed[plane : plane + size].reshape(shape)[:, :-1, :-1] = image
        _differences(framed, (plane, shape[2], 1), (*ratio,), gaps)
        filter_flat(gaps[:PAIRS], shape, bells(shape, PATCH * ratio), patches)
        _normalise(framed[plane:], patches, NOISE, FLAT, SLOPE_SHARE * slopes, gaps)
        out[channel :: len(images)] = gaps[: PAIRS + 3 * slopes, :size].reshape(-1, *shape)[..., :-1, :-1]
    return out if len(images) == 1 else out / math.sqrt(len(images))


def likeness(first: Array, second: Array, weights: Array) -> float:
    """From 0 to 1: the weighted correlation of two stacks of descriptors, less what chance gives."""
    a, b = (each.reshape(len(each), -1) for each in (first, second))
    weights, sums = (weights * (first.any(0) & second.any(0))).astype(np.float32).ravel(), np.zeros(3)
    count = float(weights.sum()) + 1e-9
    _covariances(a, b, weights, count, sums)
    ab, aa, bb = sums.tolist()
    chance = min(2 / math.sqrt(count), 0.99)
    return round(max(0, ab / math.sqrt(aa * bb + 1e-12) - chance) / (1 - chance), 6)


@summing_kernel
def _covariances(first: f32_2d, second: f32_2d, weights: f32_1d, count: float, sums: f64_1d) -> None:
    """Each row less its mean: thick slices and smooth noise give all voxels something in common."""
    for row in range(len(first)):
        a = b = ab = aa = bb = 0.0
        for v in range(weights.size):
            x, y, weight = np.float64(first[row, v]), np.float64(second[row, v]), weights[v]
            a, b = a + weight * x, b + weight * y
            ab, aa, bb = ab + weight * x * y, aa + weight * x * x, bb + weight * y * y
        sums[0] += ab - a * b / count
        sums[1] += max(aa - a * a / count, 0.0)
        sums[2] += max(bb - b * b / count, 0.0)


@step
def _slope(image: Array, at: int, stride: int, ratio: float) -> Vector:
    """Toward a neighbour, over one edge of the lattice; 0 if either has no value."""
    slope = (load(image, (at + stride,), LANES) - load(image, (at,), LANES)) * splat(ratio, LANES)
    return if_equal(slope, slope, slope, splat(0, LANES))


@kernel
def _differences(
    image: f32_1d, strides: tuple[int, ...], ratios: tuple[float, float, float], out: f32_2d
) -> None:
    for v in range(0, out.shape[1], LANES):
        at = v + strides[0]
        for axis in range(3):
            other = (axis + 1) % 3
            on, back = (
                _slope(image, at, strides[axis], ratios[axis]),
                _slope(image, at, -strides[axis], ratios[axis]),
            )
            store(out, (PAIRS + axis, v), on - back)
            for side in range(2):
                beside = _slope(image, at, (1 - 2 * side) * strides[other], ratios[other])
                store(out, (4 * axis + 2 * side, v), (on - beside) * (on - beside))
                store(out, (4 * axis + 2 * side + 1, v), (back - beside) * (back - beside))


@kernel
def _normalise(
    image: f32_1d, patches: f32_2d, noise: float, flat: float, signed: float, gaps: f32_2d
) -> None:
    zero, one, share = splat(0, LANES), splat(1, LANES), splat(1 / PAIRS, LANES)
    for v in range(0, gaps.shape[1], LANES):
        typical, mean, squared = splat(noise, LANES), zero, splat(flat, LANES)
        for pair in range(PAIRS):
            typical = multiply_add(load(patches, (pair, v), LANES), share, typical)
        rate = splat(0.25, LANES) / typical
        for pair in range(PAIRS):
            root = multiply_add(load(patches, (pair, v), LANES), rate, one)
            alike = one / (root * root * root * root)  # nearly exp(-gap / typical)
            store(gaps, (pair, v), alike)
            mean = multiply_add(alike, share, mean)
        for pair in range(PAIRS):
            centred = load(gaps, (pair, v), LANES) - mean
            squared = multiply_add(centred, centred, squared)
        value = load(image, (v,), LANES)
        scale = if_equal(value, value, inverse_root(squared) * splat(math.sqrt(1 - signed), LANES), zero)
        for pair in range(PAIRS):
            store(gaps, (pair, v), (load(gaps, (pair, v), LANES) - mean) * scale)
        scale = inverse_root(typical) * splat(math.sqrt(signed / 6), LANES)
        for axis in range(3):
            store(gaps, (PAIRS + axis, v), load(gaps, (PAIRS + axis, v), LANES) * scale)
