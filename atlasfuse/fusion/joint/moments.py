"""Makes a window's image fit for sums of products in int32, and finds the mean and norm of every patch."""

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.tiles import GAIN, LEVEL, ROW, Sizes, Tile, flat, own_corner, reach
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    convert,
    fetch,
    if_greater,
    inverse_root,
    largest,
    load,
    smallest,
    splat,
    splat_like,
    store,
)

MEAN, INVERSE_NORM = range(2)  # of a patch. A flat one has an inverse norm of exactly 0.
_ROUND_LEVEL = 128  # so that halving keeps round intensities whole


@step
def narrow(sizes: Sizes, tile: Tile, image: Array, scale: Array) -> None:
    """Centre the intensities on 0, where float32 loses least of a covariance, and keep sums within int32.

    A range too wide for that is halved until it fits. With the default patch, four standard deviations of an
    MRI to either side of the level stay as they are, and whole Hounsfield units up to 4,000.
    """
    depth, used = reach(sizes, tile, 0)[1], reach(sizes, tile, 1)[1] * sizes.row
    low = high = fetch(image, (0,), ROW)
    for z in range(depth):
        for i in range(0, used, ROW):
            values = fetch(image, (flat(sizes, z, 0, min(i, used - ROW)),), ROW)
            low, high = if_greater(low, values, values, low), if_greater(values, high, values, high)
    level = (_typical(sizes, tile, image) + _ROUND_LEVEL // 2) & -_ROUND_LEVEL
    limit = min(np.sqrt(2.0**31 / sizes.voxels), 2.0**15) - 2
    gain = 1.0
    while gain * max(int(largest(high)) - level, level - int(smallest(low))) > limit:
        gain /= 2
    scale[LEVEL], scale[GAIN] = level, gain
    for z in range(depth):
        for i in range(flat(sizes, z, 0, 0), flat(sizes, z, 0, used), ROW):
            centred = load(image, (i,), ROW) - splat(level, ROW)
            store(image, (i,), convert(centred * splat(gain, ROW), np.int16))


@step
def _typical(sizes: Sizes, tile: Tile, image: Array) -> int:
    """The mean intensity of a sample of the centres."""
    total = count = 0
    for v in range(0, tile.centres.shape[0], 8):
        total += image[own_corner(sizes, tile, v) + flat(sizes, *sizes.patch)]
        count += 1
    return total // count


@step
def describe(sizes: Sizes, tile: Tile, image: Array, sums: Array, moments: Array) -> None:
    """Fill the (2, flat) `moments`, by corner. `sums` is room for four planes."""
    (rz, ry, rx), used = sizes.patch, reach(sizes, tile, 1)[1] * sizes.row
    sums[:2] = 0
    for z in range(-2 * rz, tile.shape[0] + 2 * sizes.search[0]):
        for i in range(0, used, LANES):
            _add_plane(image, flat(sizes, z + 2 * rz, 0, i), 1, sums, i)
            if z > 0:
                _add_plane(image, flat(sizes, z - 1, 0, i), -1, sums, i)
        corners = used - 2 * ry * sizes.row if z >= 0 else 0
        for i in range(0, corners, LANES):
            for power in range(2):
                store(sums, (2 + power, i), _sum(sums, power, i, sizes.row, ry))
        for i in range(0, corners, LANES):
            mean, inverse_norm = _moments(_sum(sums, 2, i, 1, rx), _sum(sums, 3, i, 1, rx), sizes.voxels)
            store(moments, (MEAN, flat(sizes, z, 0, i)), mean)
            store(moments, (INVERSE_NORM, flat(sizes, z, 0, i)), inverse_norm)


@step
def _add_plane(image: Array, at: int, sign: int, sums: Array, i: int) -> None:
    values = convert(fetch(image, (at,), LANES), np.int32)
    signed = values * splat_like(values, sign)
    store(sums, (0, i), fetch(sums, (0, i), LANES) + signed)
    store(sums, (1, i), fetch(sums, (1, i), LANES) + signed * values)


@step
def _sum(sums: Array, plane: int, i: int, stride: int, radius: int) -> Vector:
    total = fetch(sums, (plane, i), LANES)
    for k in range(1, 2 * radius + 1):
        total += fetch(sums, (plane, i + k * stride), LANES)
    return total


@step
def _moments(total: Vector, squares: Vector, count: int) -> tuple[Vector, Vector]:
    """The squares are first taken about the whole number nearest the mean, which is exact."""
    share, zero = splat(1 / count, LANES), splat(0, LANES)
    whole = convert(convert(total, np.float32) * share, np.int32)
    rest = total - whole * splat_like(whole, count)
    excess = convert(rest, np.float32)
    spread = convert(squares - whole * (total + rest), np.float32) - excess * excess * share
    inverse_norm = if_greater(spread, zero, inverse_root(spread), zero)
    return convert(whole, np.float32) + excess * share, inverse_norm
