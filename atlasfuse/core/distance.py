"""Exact Euclidean distances in mm between voxel centres, only at the voxels where they are wanted."""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.volume import Array, Box
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    LANES,
    aligned,
    if_greater,
    largest,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
)
from atlasfuse.runtime.jit.types import Triple, f32_1d, f32_3d, i32_2d, u16_3d

_FAR = 1e12  # mm; its square still fits a float32


def signed_distances(labels: Array, code: int, box: Box, points: Array, spacing: Sequence[float]) -> Array:
    """(N, n): for each of the (N, Z, Y, X) uint16 maps, how far each point is from the surface of `code`.

    That is the distance to the nearest voxel of `code` or, for a point of `code`, minus the distance to the
    nearest other voxel; infinite if there is none. Only voxels in `box` count. `points` are (n, 3) int32
    indices inside it, in ascending order.
    """
    origin, shape = tuple(side.start for side in box), tuple(side.stop - side.start for side in box)
    width = -(-shape[2] // LANES) * LANES
    columns, row = aligned((*shape[:2], width)), aligned((width,))
    out = np.empty((len(labels), len(points)), np.float32)
    for i, codes in enumerate(labels):
        _signed_distances(codes, code, origin, shape, points, (*spacing,), columns, row, out[i])  # type: ignore[arg-type]
    return out


@kernel
def _signed_distances(
    labels: u16_3d,
    code: int,
    origin: Triple,
    shape: Triple,
    points: i32_2d,
    spacing: tuple[float, float, float],
    columns: f32_3d,
    row: f32_1d,
    out: f32_1d,
) -> None:
    _along_z(labels, code, origin, shape, spacing[0], columns)
    z = y = -1
    for p in range(points.shape[0]):
        if points[p, 0] - origin[0] != z or points[p, 1] - origin[1] != y:
            z, y = points[p, 0] - origin[0], points[p, 1] - origin[1]
            _along_y(columns[z], y, spacing[1], row)
        out[p] = _along_x(row[: shape[2]], points[p, 2] - origin[2], spacing[2])


@step
def _along_z(labels: Array, code: int, origin: Triple, shape: Triple, edge: float, columns: Array) -> None:
    """Signed distances within each column, by a sweep up and a sweep down."""
    one, zero, step_mm = splat(1, LANES), splat(0, LANES), splat(edge, LANES)
    for z in range(shape[0]):
        for y in range(shape[1]):
            codes = labels[origin[0] + z, origin[1] + y, origin[2] :]
            for x in range(0, shape[2], LANES):
                if x + LANES <= codes.size:
                    gap = magnitude(load(codes, (x,), LANES) - splat(code, LANES))
                else:  # a whole vector would read past the row
                    for lane in range(x, x + LANES):
                        columns[z, y, lane] = codes[min(lane, codes.size - 1)] != code
                    gap = load(columns, (z, y, x), LANES)
                sign = if_greater(gap, zero, one, zero - one)
                before = sign * load(columns, (z - 1, y, x), LANES) if z else splat(_FAR, LANES)
                store(columns, (z, y, x), sign * (if_greater(before, zero, before, zero) + step_mm))
    for z in range(shape[0] - 2, -1, -1):
        for i in range(0, shape[1] * columns.shape[2], LANES):
            own = load(columns, (z, 0, i), LANES)
            sign = if_greater(own, zero, one, zero - one)
            after = sign * load(columns, (z + 1, 0, i), LANES)
            after = if_greater(after, zero, after, zero) + step_mm
            store(columns, (z, 0, i), if_greater(sign * own, after, sign * after, own))


@step
def _along_y(plane: Array, y: int, edge: float, row: Array) -> None:
    """Signed squared distances in the plane of each x, looking ever further until none can be nearer."""
    one, zero = splat(1, LANES), splat(0, LANES)
    for x in range(0, row.size, LANES):
        own = load(plane, (y, x), LANES)
        sign, best = if_greater(own, zero, one, zero - one), own * own
        for k in range(1, max(y + 1, plane.shape[0] - y)):
            gap = np.float32((k * edge) ** 2)
            if k % 4 == 1 and gap >= largest(best):
                break
            # Past an end, the last row stands in: it was nearer when its own turn came.
            below = sign * load(plane, (max(y - k, 0), x), LANES)
            above = sign * load(plane, (min(y + k, plane.shape[0] - 1), x), LANES)
            other = if_greater(below, above, above, below)
            other = if_greater(other, zero, other, zero)
            squared = multiply_add(other, other, splat(gap, LANES))
            best = if_greater(best, squared, squared, best)
        store(row, (x,), sign * best)


@step
def _along_x(row: Array, x: int, edge: float) -> float:
    sign = np.float32(1 if row[x] > 0 else -1)
    best, k = sign * row[x], 1
    while k < row.size and (k * edge) ** 2 < best:
        other = min(sign * row[max(x - k, 0)], sign * row[min(x + k, row.size - 1)])
        best = min(best, max(other, np.float32(0)) + np.float32((k * edge) ** 2))
        k += 1
    return float(sign * (np.sqrt(best) if best < _FAR else np.float32(np.inf)))
