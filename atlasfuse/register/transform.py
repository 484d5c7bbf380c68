"""A map from one array's indices to another's, and the resampling of images and labels through it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from atlasfuse.core.volume import Array, Box
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f32_1d, f32_3d, f32_4d, f64_2d, i64_1d

i64_3d = Annotated[Array, np.int64, 3]

# Interpolating a mask rounds off its convex parts: on an equal footing, structures lose up to 4% of their
# volume to the background.
BACKGROUND_WEIGHT = 0.85


def scaling(factors: Any, offset: Any = 0) -> Array:
    """The 4 x 4 matrix that multiplies by `factors` and then adds `offset`."""
    matrix = np.eye(4)
    matrix[range(3), range(3)] = factors
    matrix[:3, 3] = offset
    return matrix


def mapped_box(matrix: Array, box: Box) -> Box:
    """The smallest box that holds what `matrix` makes of `box`."""
    corners = np.array(list(itertools.product(*((side.start - 0.5, side.stop - 0.5) for side in box), [1])))
    mapped = (matrix @ corners.T)[:3] + 0.5
    return tuple(slice(int(np.floor(at.min() + 1e-6)), int(np.ceil(at.max() - 1e-6))) for at in mapped)


def whole(shape: Iterable[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


@dataclass(frozen=True, eq=False)
class Transform:
    """Takes the index p to `matrix` (p + u), where u is `shifts` at the index `lattice` p, and 0 beyond."""

    matrix: Array  # 4 x 4
    shifts: Array = field(default_factory=lambda: np.zeros((0, 0, 0, 3), np.float16))  # (Z, Y, X, 3)
    lattice: Array = field(default_factory=lambda: np.eye(4))  # 4 x 4, without rotation

    def then(self, matrix: Array) -> Transform:
        return Transform(matrix @ self.matrix, self.shifts, self.lattice)

    def after(self, matrix: Array) -> Transform:
        """The same map for other indices, which `matrix` takes to these without rotation."""
        shifts = self.shifts / np.diag(matrix)[:3].astype(np.float32)
        return Transform(self.matrix @ matrix, shifts, self.lattice @ matrix)

    def origin_of(self, box: Box) -> Box:
        """A box of indices that holds all those which land in `box`."""
        reach = np.ceil(np.abs(self.shifts).max((0, 1, 2), initial=0)).astype(int).tolist()
        sides = zip(mapped_box(np.linalg.inv(self.matrix), box), reach, strict=True)
        return tuple(slice(side.start - margin, side.stop + margin) for side, margin in sides)

    def image(self, array: Array, box: Box) -> Array:
        """A float32 image interpolated linearly at the indices of `box`; NaN where it has no value."""
        return self._resample(_interpolate, np.ascontiguousarray(array, np.float32), box, np.float32)

    def labels(self, array: Array, box: Box) -> Array:
        """At each index of `box`, the label whose own mask interpolates highest; 0 outside the map."""
        return self._resample(_vote, np.ascontiguousarray(array, np.int64), box, array.dtype)

    def _resample(self, sample: Callable[..., None], array: Array, box: Box, dtype: Any) -> Array:
        out = np.empty([side.stop - side.start for side in box], dtype)
        planes = max(1, 65536 // out[0].size)
        matrix, lattice = np.ascontiguousarray(self.matrix), np.ascontiguousarray(self.lattice)
        shifts = np.ascontiguousarray(self.shifts, np.float32)
        for first in range(0, len(out), planes):
            part = out[first : first + planes]
            points, values = np.empty((part.size, 3)), np.empty(part.size, array.dtype)
            corner = box[0].start + first, box[1].start, box[2].start
            _locate(corner, part.shape, matrix, lattice, shifts, points)
            sample(array, points, values)
            part[...] = values.reshape(part.shape)
        return out


@step
def _between(at: float, size: int) -> tuple[int, int, float]:
    """The indices on either side of a position, and the second one's weight."""
    at = min(max(at, 0.0), size - 1.0)
    return int(at), min(int(at) + 1, size - 1), at - int(at)


@step
def _within(z: float, y: float, x: float, shape: tuple[int, ...]) -> bool:
    return -0.5 <= z < shape[0] - 0.5 and -0.5 <= y < shape[1] - 0.5 and -0.5 <= x < shape[2] - 0.5


@step
def _neighbors(z: float, y: float, x: float, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    return _between(z, shape[0]), _between(y, shape[1]), _between(x, shape[2])


@step
def _corner(neighbors: tuple[Any, Any, Any], corner: int) -> tuple[int, int, int, float]:
    """The index and the weight of one of the eight voxels around a position."""
    (z0, z1, wz), (y0, y1, wy), (x0, x1, wx) = neighbors
    z, wz = (z1, wz) if corner & 4 else (z0, 1 - wz)
    y, wy = (y1, wy) if corner & 2 else (y0, 1 - wy)
    x, wx = (x1, wx) if corner & 1 else (x0, 1 - wx)
    return z, y, x, wz * wy * wx


@step
def _shifted(z: float, y: float, x: float, lattice: f64_2d, shifts: f32_4d) -> tuple[float, float, float]:
    a = lattice[0, 0] * z + lattice[0, 3]
    b = lattice[1, 1] * y + lattice[1, 3]
    c = lattice[2, 2] * x + lattice[2, 3]
    if _within(a, b, c, shifts.shape):
        neighbors = _neighbors(a, b, c, shifts.shape)
        for corner in range(8):
            i, j, k, weight = _corner(neighbors, corner)
            z += weight * shifts[i, j, k, 0]
            y += weight * shifts[i, j, k, 1]
            x += weight * shifts[i, j, k, 2]
    return z, y, x


@kernel
def _locate(
    first: tuple[int, ...],
    shape: tuple[int, ...],
    matrix: f64_2d,
    lattice: f64_2d,
    shifts: f32_4d,
    points: f64_2d,
) -> None:
    v = 0
    for i in range(first[0], first[0] + shape[0]):
        for j in range(first[1], first[1] + shape[1]):
            for k in range(first[2], first[2] + shape[2]):
                z, y, x = _shifted(float(i), float(j), float(k), lattice, shifts)
                for a in range(3):
                    points[v, a] = matrix[a, 0] * z + matrix[a, 1] * y + matrix[a, 2] * x + matrix[a, 3]
                v += 1


@kernel
def _interpolate(array: f32_3d, points: f64_2d, out: f32_1d) -> None:
    for v in range(out.size):
        total = known = 0.0
        if _within(points[v, 0], points[v, 1], points[v, 2], array.shape):
            neighbors = _neighbors(points[v, 0], points[v, 1], points[v, 2], array.shape)
            for corner in range(8):
                z, y, x, weight = _corner(neighbors, corner)
                if abs(array[z, y, x]) < np.inf:
                    total += weight * array[z, y, x]
                    known += weight
        out[v] = total / known if known >= 0.5 else np.nan


@kernel
def _vote(array: i64_3d, points: f64_2d, out: i64_1d) -> None:
    for v in range(out.size):
        out[v] = 0
        if not _within(points[v, 0], points[v, 1], points[v, 2], array.shape):
            continue
        neighbors = _neighbors(points[v, 0], points[v, 1], points[v, 2], array.shape)
        best = 0.0
        for candidate in range(8):
            z, y, x, _ = _corner(neighbors, candidate)
            label, share = array[z, y, x], 0.0
            for corner in range(8):
                z, y, x, weight = _corner(neighbors, corner)
                share += weight if array[z, y, x] == label else 0.0
            share *= BACKGROUND_WEIGHT if label == 0 else 1.0
            if share > best:
                out[v], best = label, share
            if best > 0.5:
                break
