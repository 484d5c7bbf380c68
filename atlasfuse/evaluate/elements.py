"""The size of the surface element at a voxel corner, from which of the voxels around it are inside.

Bit 4z + 2y + x of a corner's code tells whether the voxel at offset (z, y, x) is inside, so the low four
bits describe a square in one slice. The surface is that of marching cubes, through the midpoints between
inside and outside voxels.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from atlasfuse.core.volume import Array

Point = tuple[float, ...]
_CUBE = list(itertools.product((0, 1), repeat=3))
_SQUARE = (0, 0), (0, 1), (1, 1), (1, 0)
_FACES = [[(*p[:axis], side, *p[axis:]) for p in _SQUARE] for axis in range(3) for side in (0, 1)]


def element_areas(axes: Array) -> Array:
    """(256,) mm^2 for each code, where the columns of `axes` are a voxel's edges in mm."""
    codes, triangles = _all_triangles()
    return np.bincount(codes, _areas(triangles @ axes.T), 256)


def element_lengths(axes: Array) -> Array:
    """(16,) mm of outline in a slice, for each value of a code's low four bits."""
    lengths = np.zeros(16)
    for code in range(16):
        for start, stop in _cuts(_FACES[0], _minority(code | code << 4)):
            lengths[code] += np.linalg.norm(axes @ np.subtract(start, stop))
    return lengths


def _minority(code: int) -> set[Point]:
    """The inside or the outside corners, whichever are fewer. The surface wraps these."""
    inside = code.bit_count() <= 4
    return {corner for bit, corner in enumerate(_CUBE) if bool(code >> bit & 1) == inside}


def _cuts(face: list[tuple[int, ...]], wrapped: set[Point]) -> Iterator[tuple[Point, Point]]:
    """The lines across a face that cut off each stretch of wrapped corners."""
    for first in range(4):
        if face[first] in wrapped and face[first - 1] not in wrapped:
            after = next(i % 4 for i in range(first, first + 4) if face[i % 4] not in wrapped)
            yield _midpoint(face[first - 1], face[first]), _midpoint(face[after - 1], face[after])


def _midpoint(a: Point, b: Point) -> Point:
    return (a[0] + b[0]) / 2, (a[1] + b[1]) / 2, (a[2] + b[2]) / 2


def _polygons(code: int) -> Iterator[list[Point]]:
    """The cuts of all six faces, joined end to end."""
    wrapped = _minority(code)
    cuts = [cut for face in _FACES for cut in _cuts(face, wrapped)]
    while cuts:
        polygon = list(cuts.pop())
        while polygon[0] != polygon[-1]:
            cut = next(cut for cut in cuts if polygon[-1] in cut)
            cuts.remove(cut)
            polygon.append(cut[cut[0] == polygon[-1]])
        yield polygon[1:]


def _triangulate(polygon: tuple[Point, ...]) -> tuple[float, list[tuple[Point, ...]]]:
    """The triangulation of largest area, which is the one that the classic table has, and that area."""
    best: tuple[float, list[tuple[Point, ...]]] = 0.0, []
    for apex in range(1, len(polygon) - 1):
        triangle = polygon[0], polygon[apex], polygon[-1]
        a, b, c = map(math.dist, triangle, (*triangle[1:], triangle[0]))
        heron = math.sqrt((a + b + c) * (b + c - a) * (a + c - b) * (a + b - c)) / 4
        (left, first), (right, second) = _triangulate(polygon[: apex + 1]), _triangulate(polygon[apex:])
        best = max(best, (heron + left + right, [triangle, *first, *second]))
    return best


@functools.cache
def _all_triangles() -> tuple[Array, Array]:
    """The code (T,) that each triangle (T, 3, 3) belongs to."""
    found = [
        (code, triangle)
        for code in range(256)
        for polygon in _polygons(code)
        for triangle in _triangulate(tuple(polygon))[1]
    ]
    return np.array([code for code, _ in found]), np.array([triangle for _, triangle in found])


def _areas(triangles: Array) -> Array:
    sides = triangles[:, 1:] - triangles[:, :1]
    return np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1) / 2
