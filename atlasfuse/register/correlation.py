"""Local correlation of two images, and the force with which it pulls on each node of a displacement field.

Every node has a window: the voxels around it, weighted as linear interpolation weighs them, and then smoothed
among the nodes. So all that is costly at full size is two passes over the rows.
"""

from typing import Any

from atlasfuse.register.sampling import Rows, between, from_nodes
from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    Vector,
    fold,
    if_equal,
    if_greater,
    inverse_root,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    total,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, f32_4d


@step
def _add(array: Array, index: Any, weight: float, vector: Vector) -> None:
    store(array, index, multiply_add(splat(weight, LANES), vector, load(array, index, LANES)))


@step
def _to_nodes(array: Array, part: int, planes: Any, rows: Any, x: int, vector: Vector) -> None:
    """The transpose of `from_nodes`."""
    (z0, z1, wz), (y0, y1, wy) = planes, rows
    _add(array, (part, z0, y0, x), (1 - wz) * (1 - wy), vector)
    if wy:
        _add(array, (part, z0, y1, x), (1 - wz) * wy, vector)
    if wz:
        _add(array, (part, z1, y0, x), wz * (1 - wy), vector)
        if wy:
            _add(array, (part, z1, y1, x), wz * wy, vector)


@step
def _gather(row: Array, rows: Rows, z: int, y: int, halved: bool, sums: Array) -> None:
    """Add a span of each line of `row` to the nodes around it, and clear it.

    The lines start with a vector of zeros. With `halved`, every second voxel along them has a node.
    """
    planes, lines = between(rows.z[z], sums.shape[1]), between(rows.y[y], sums.shape[2])
    start, stop, half = rows.spans[z, y, 0], rows.spans[z, y, 1], splat(0.5, LANES)
    for part in range(sums.shape[0] * (start < stop)):
        if halved:
            for node in range(start // (2 * LANES) * LANES, stop // 2 + 1, LANES):
                x = LANES + 2 * node
                first = load(row, (part, x), LANES) + load(row, (part, x - 1), LANES)
                second = load(row, (part, x + LANES), LANES) + load(row, (part, x + LANES - 1), LANES)
                _to_nodes(sums, part, planes, lines, node, half * fold(first, second))
        for x in range(start, stop, LANES):
            if not halved:
                _to_nodes(sums, part, planes, lines, x, load(row, (part, LANES + x), LANES))
            store(row, (part, LANES + x), splat(0, LANES))


@step
def _or_else(vector: Vector, otherwise: Vector) -> Vector:
    """Replaces NaN."""
    return if_equal(vector, vector, vector, otherwise)


@kernel
def add_moments(fixed: f32_3d, moving: f32_3d, rows: Rows, halved: bool, row: f32_2d, sums: f32_4d) -> None:
    """At each node, add up 1, f, m, ff, mm and fm where both images have a value. `row` is scratch."""
    zero, one = splat(0, LANES), splat(1, LANES)
    for z in range(fixed.shape[0]):
        for y in range(fixed.shape[1]):
            for x in range(rows.spans[z, y, 0], rows.spans[z, y, 1], LANES):
                f, m = load(fixed, (z, y, x), LANES), load(moving, (z, y, x), LANES)
                both = f * m
                f, m = if_equal(both, both, f, zero), if_equal(both, both, m, zero)
                store(row, (0, LANES + x), if_equal(both, both, one, zero))
                store(row, (1, LANES + x), f)
                store(row, (2, LANES + x), m)
                store(row, (3, LANES + x), f * f)
                store(row, (4, LANES + x), m * m)
                store(row, (5, LANES + x), f * m)
            _gather(row, rows, z, y, halved, sums)


@kernel
def derive(
    sums: f32_2d,
    importance: f32_1d,
    noise: float,
    gains: tuple[float, float],
    terms: f32_2d,
    first: int,
    stop: int,
) -> float:
    """The merit of some windows, and a, b and c such that a f + b m + c is its derivative by a voxel's m.

    `noise` is added to each variance. A window of correlation r has the merit (g0 r + g1 |r|) r / 2.
    """
    zero, one, half, floor = splat(0, LANES), splat(1, LANES), splat(0.5, LANES), splat(noise, LANES)
    merit = 0.0
    for v in range(first, stop, LANES):
        count, weight = load(sums, (0, v), LANES), load(importance, (v,), LANES)
        share = if_greater(count, splat(1e-3, LANES), one / count, zero)
        f, m = load(sums, (1, v), LANES) * share, load(sums, (2, v), LANES) * share
        spread_f = load(sums, (3, v), LANES) * share - f * f + floor
        spread_m = load(sums, (4, v), LANES) * share - m * m + floor
        scale = inverse_root(spread_f * spread_m)
        r = (load(sums, (5, v), LANES) * share - f * m) * scale
        gain = (splat(gains[0], LANES) * r + splat(gains[1], LANES) * magnitude(r)) * weight
        a, b = gain * scale, (zero - gain) * r / spread_m
        store(terms, (0, v), a)
        store(terms, (1, v), b)
        store(terms, (2, v), zero - a * f - b * m)
        merit += total(half * gain * r * count)
    return merit


@kernel
def add_forces(
    fixed: f32_3d, framed: f32_3d, rows: Rows, terms: f32_4d, halved: bool, row: f32_2d, forces: f32_4d
) -> None:
    """At each node, add up the derivative times the moving image's gradient.

    `framed` is the moving image between two planes of NaN, and each of its rows ends in NaN.
    """
    zero, half, last = splat(0, LANES), splat(0.5, LANES), fixed.shape[1] - 1
    plane, width = fixed.shape[1] * fixed.shape[2], fixed.shape[2]
    for z in range(fixed.shape[0]):
        planes = between(rows.z[z], forces.shape[1])
        for y in range(fixed.shape[1]):
            lines = between(rows.y[y], forces.shape[2])
            for x in range(rows.spans[z, y, 0], rows.spans[z, y, 1], LANES):
                m = load(framed, (z + 1, y, x), LANES)
                pull = multiply_add(
                    from_nodes(terms, 1, planes, lines, x), m, from_nodes(terms, 2, planes, lines, x)
                )
                pull = half * multiply_add(
                    from_nodes(terms, 0, planes, lines, x), load(fixed, (z, y, x), LANES), pull
                )
                at = (z + 1) * plane + y * width + x
                for axis, (back, on) in enumerate(
                    ((plane, plane), (width * (y > 0), width * (y < last)), (1, 1))
                ):
                    ahead = _or_else(load(framed, (0, 0, at + on), LANES), m)
                    behind = _or_else(load(framed, (0, 0, at - back), LANES), m)
                    store(row, (axis, LANES + x), _or_else(pull * (ahead - behind), zero))
            _gather(row, rows, z, y, halved, forces)
