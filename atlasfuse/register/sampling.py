"""The kernels that read an image or a label map through a transform, one row of the result at a time."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import bool_3d, f32_1d, f32_2d, f32_4d, f64_2d, i32_3d, u32_1d

u32_3d = Annotated[Array, np.uint32, 3]

# Interpolating a mask rounds off its convex parts: on an equal footing, structures lose up to 4% of their
# volume to the background.
BACKGROUND_WEIGHT = 0.85


class Rows(NamedTuple):
    """Where the rows of a grid lie among the nodes of a coarser one, and which part of each is wanted."""

    z: f32_1d  # for each plane, its position in nodes
    y: f32_1d
    spans: i32_3d  # (Z, Y, 2): the first voxel, at a whole vector, and one past the last


class Mapping(NamedTuple):
    """Takes the voxel p of a grid to `matrix` p + `basis` u."""

    matrix: f64_2d
    basis: f64_2d
    shifts: f32_4d  # u, as (3, nodes, nodes, X padded to whole vectors)
    rows: Rows


class Scratch(NamedTuple):
    columns: f32_1d  # 0, 1, 2 and so on
    points: f32_2d  # (3, X): where a row's voxels land
    shares: f32_2d  # (3, X): how far each lies past its first neighbour
    firsts: u32_1d  # the flat index of that neighbour
    pairs: f32_1d  # (2 X): the two values on either side along x

    @classmethod
    def of(cls, width: int) -> "Scratch":
        points, shares = np.empty((2, 3, width), np.float32)
        columns, pairs = np.arange(width, dtype=np.float32), np.empty(2 * width, np.float32)
        return cls(columns, points, shares, np.empty(width, np.uint32), pairs)


@step
def between(at: float, size: int) -> tuple[int, int, float]:
    """The indices on either side of a position, and the second one's weight."""
    at = min(max(at, 0.0), size - 1.0)
    return int(at), min(int(at) + 1, size - 1), at - int(at)


@step
def mix(a: Vector, b: Vector, share: Vector) -> Vector:
    return multiply_add(b - a, share, a)


@step
def from_nodes(array: Array, part: int, planes: Any, rows: Any, x: int) -> Vector:
    """A vector of `array[part]`, interpolated `between` two planes and two rows."""
    (z0, z1, wz), (y0, y1, wy) = planes, rows
    share = splat(wy, LANES)
    low = mix(load(array, (part, z0, y0, x), LANES), load(array, (part, z0, y1, x), LANES), share)
    high = mix(load(array, (part, z1, y0, x), LANES), load(array, (part, z1, y1, x), LANES), share)
    return mix(low, high, splat(wz, LANES))


@step
def _locate(mapping: Mapping, z: int, y: int, start: int, stop: int, scratch: Scratch) -> None:
    columns, points = scratch.columns, scratch.points
    shifts, matrix, basis = mapping.shifts, mapping.matrix, mapping.basis
    planes, rows = between(mapping.rows.z[z], shifts.shape[1]), between(mapping.rows.y[y], shifts.shape[2])
    for x in range(start, stop, LANES):
        store(points, (0, x), from_nodes(shifts, 0, planes, rows, x))
        store(points, (1, x), from_nodes(shifts, 1, planes, rows, x))
        store(points, (2, x), from_nodes(shifts, 2, planes, rows, x))
    along = _coefficients(matrix, basis, 0, z, y), _coefficients(matrix, basis, 1, z, y)
    last = _coefficients(matrix, basis, 2, z, y)
    for x in range(start, stop, LANES):
        u = load(points, (0, x), LANES), load(points, (1, x), LANES), load(points, (2, x), LANES)
        column = load(columns, (x,), LANES)
        store(points, (0, x), _coordinate(along[0], column, u))
        store(points, (1, x), _coordinate(along[1], column, u))
        store(points, (2, x), _coordinate(last, column, u))


@step
def _coefficients(matrix: Array, basis: Array, axis: int, z: int, y: int) -> Any:
    origin = matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 3]
    return origin, matrix[axis, 2], basis[axis, 0], basis[axis, 1], basis[axis, 2]


@step
def _coordinate(coefficients: Any, column: Vector, u: Any) -> Vector:
    origin, slope, a, b, c = coefficients
    at = multiply_add(splat(slope, LANES), column, splat(origin, LANES))
    at = multiply_add(splat(a, LANES), u[0], at)
    return multiply_add(splat(c, LANES), u[2], multiply_add(splat(b, LANES), u[1], at))


@step
def _split(at: Any, size: int) -> tuple[Any, Any]:
    """The first neighbour, such that the second exists too, and the second one's weight."""
    at = at if at > np.float32(0) else np.float32(0)
    at = at if at < np.float32(size - 1) else np.float32(size - 1)
    first = np.floor(at)
    first = first if first < np.float32(max(size - 2, 0)) else np.float32(max(size - 2, 0))
    return np.int32(first), at - first


@step
def _neighbors(scratch: Scratch, shape: Any, start: int, stop: int) -> None:
    points, shares = scratch.points, scratch.shares
    for x in range(np.uint64(start), np.uint64(-(-stop // LANES) * LANES)):
        i, shares[0, x] = _split(points[0, x], shape[0])
        j, shares[1, x] = _split(points[1, x], shape[1])
        k, shares[2, x] = _split(points[2, x], shape[2])
        scratch.firsts[x] = (i * shape[1] + j) * shape[2] + k


@step
def _within(points: Array, x: Any, shape: Any) -> Any:
    low = np.float32(-0.5)
    return (
        (points[0, x] >= low)
        & (points[0, x] < np.float32(shape[0] - 0.5))
        & (points[1, x] >= low)
        & (points[1, x] < np.float32(shape[1] - 0.5))
        & (points[2, x] >= low)
        & (points[2, x] < np.float32(shape[2] - 0.5))
    )


@step
def _strides(shape: Any) -> tuple[int, int, int]:
    """From a voxel to the next along each axis, in a flat array; 0 where there is no next."""
    return shape[1] * shape[2] * int(shape[0] > 1), shape[2] * int(shape[1] > 1), int(shape[2] > 1)


@step
def _corner(scratch: Scratch, x: Any, strides: Any, corner: int) -> tuple[Any, float]:
    """The flat index and the weight of one of the eight voxels around a point."""
    index, weight = np.int64(scratch.firsts[x]), 1.0
    for axis in range(3):
        if corner >> (2 - axis) & 1:
            index, weight = index + strides[axis], weight * scratch.shares[axis, x]
        else:
            weight *= 1 - scratch.shares[axis, x]
    return index, weight


@step
def _from_known(image: Array, scratch: Scratch, x: Any, strides: Any) -> float:
    """Interpolates among the neighbours that have a value, if they carry half of the weight."""
    total = known = 0.0
    for corner in range(8):
        index, weight = _corner(scratch, x, strides, corner)
        if abs(image[index]) < np.inf:
            total += weight * image[index]
            known += weight
    return total / known if known >= 0.5 else np.nan


@kernel
def interpolate(
    images: f32_2d,
    shape: tuple[int, ...],
    mapping: Mapping,
    extend: bool,
    planes: tuple[int, int],
    scratch: Scratch,
    out: f32_4d,
) -> None:
    """Flat images of this shape, read linearly. Beyond them lies NaN or, with `extend`, their edge."""
    plane, row, _ = strides = _strides(shape)
    shares, pairs = scratch.shares, scratch.pairs
    for z in range(planes[0], planes[1]):
        for y in range(out.shape[2]):
            start, stop = mapping.rows.spans[z, y, 0], mapping.rows.spans[z, y, 1]
            if start >= stop:
                continue
            _locate(mapping, z, y, start, stop, scratch)
            _neighbors(scratch, shape, start, stop)
            first, last = np.uint64(start), np.uint64(stop)
            for channel in range(images.shape[0]):
                image, values = images[channel], out[channel, z, y]
                gaps = shape[2] == 1
                if gaps:
                    values[start:stop] = np.nan
                else:
                    # Neighbours along x are fetched as one pair, which is far quicker than a gather.
                    for x in range(first, last):
                        at, wy = np.int64(scratch.firsts[x]), splat(shares[1, x], 2)
                        low = mix(load(image, (at,), 2), load(image, (at + row,), 2), wy)
                        high = mix(load(image, (at + plane,), 2), load(image, (at + plane + row,), 2), wy)
                        store(pairs, (x + x,), mix(low, high, splat(shares[0, x], 2)))
                    for x in range(first, last):
                        left, right = pairs[x + x], pairs[x + x + np.uint64(1)]
                        values[x] = value = left + (right - left) * shares[2, x]
                        gaps |= value != value
                if gaps:
                    for x in range(first, last):
                        if values[x] != values[x]:
                            values[x] = _from_known(image, scratch, x, strides)
                if not extend:
                    for x in range(first, last):
                        values[x] = values[x] if _within(scratch.points, x, shape) else np.float32(np.nan)


@kernel
def mark_within(shape: tuple[int, ...], mapping: Mapping, scratch: Scratch, out: bool_3d) -> None:
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            _locate(mapping, z, y, 0, out.shape[2], scratch)
            for x in range(out.shape[2]):
                out[z, y, x] = _within(scratch.points, x, shape)


@kernel
def vote(labels: u32_1d, shape: tuple[int, ...], mapping: Mapping, scratch: Scratch, out: u32_3d) -> None:
    """For each voxel the label whose own mask interpolates highest; 0 beyond the flat map of this shape."""
    plane, row, column = strides = _strides(shape)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            _locate(mapping, z, y, 0, out.shape[2], scratch)
            _neighbors(scratch, shape, 0, out.shape[2])
            for x in range(out.shape[2]):
                at = np.int64(scratch.firsts[x])
                label, differences = labels[at], np.uint32(0)
                for offset in (0, row, plane, plane + row):
                    differences |= labels[np.uint64(at + offset)] ^ label
                    differences |= labels[np.uint64(at + offset + column)] ^ label
                if not _within(scratch.points, x, shape):
                    label = np.uint32(0)
                elif differences:
                    label = _strongest(labels, scratch, x, strides)
                out[z, y, x] = label


@step
def _strongest(labels: Array, scratch: Scratch, x: int, strides: Any) -> Any:
    winner, best = np.uint32(0), -1.0
    for candidate in range(8):
        label, share = labels[_corner(scratch, x, strides, candidate)[0]], 0.0
        if candidate and label == winner:
            continue
        for corner in range(8):
            index, weight = _corner(scratch, x, strides, corner)
            share += weight if labels[np.uint64(index)] == label else 0.0
        share *= BACKGROUND_WEIGHT if label == 0 else 1.0
        if share > best:
            winner, best = label, share
        if best > 0.5:
            break
    return winner
