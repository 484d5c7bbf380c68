"""From a slice's polygons to its pixels. Pixel centres lie at whole coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from atlasfuse.core.volume import Array

_ROUNDING = 0.01  # pixels by which a file's decimals may have moved a point off a pixel's centre
_TOUCH = 1e-6
# What `_cover` says of a pixel's centre. The path may also be counted as within.
_WITHIN, _ON_PATH = 1, 2


@dataclass(frozen=True, eq=False)
class _Shape:
    points: Array
    cover: Array
    area: float


def fill(polygons: Sequence[Array], shape: tuple[int, ...], *, xor: bool = False) -> Array:
    """The pixels whose centres lie in or on the (N, 2) polygons.

    A polygon that lies wholly in another is a hole in it, and one in a hole is an island. Polygons that
    cross, or are given twice, add up. With `xor`, a pixel must lie in an odd number of them.
    """
    polygons = [_unrounded(each) for each in polygons]
    if xor or len(polygons) == 1:
        return _cover(polygons, shape) != 0
    polygons.sort(key=_area, reverse=True)
    low, high = np.array([[each.min(0), each.max(0)] for each in polygons]).swapaxes(0, 1)
    if ((low[:, None] <= high) & (high[:, None] >= low)).all(2).sum() == len(polygons):  # no boxes meet
        return _cover(polygons, shape) != 0
    boxed = ((low[:, None] >= low) & (high[:, None] <= high)).all(2)
    shapes = [_Shape(each, _cover([each], shape), _area(each)) for each in polygons]
    depths: list[int] = []
    regions = [each.cover != 0 for each in shapes]
    for index, inner in enumerate(shapes):
        around = [other for other in np.flatnonzero(boxed[index, :index]) if _holds(shapes[other], inner)]
        depths.append(max((depths[other] + 1 for other in around), default=0))
        for other in around:
            if depths[other] == depths[index] - 1:
                regions[other] &= inner.cover != _WITHIN
    return reduce(np.logical_or, (own for own, depth in zip(regions, depths, strict=True) if depth % 2 == 0))


def _unrounded(polygon: Array) -> Array:
    """Back on the pixels' centres, if that is where it was drawn."""
    whole = polygon.round()
    near = np.abs(polygon - whole) <= _ROUNDING
    return np.where(near, whole, polygon) if 2 * np.count_nonzero(near) >= near.size else polygon


def _cover(polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """For each pixel, whether it is within an odd number of the polygons, and whether on a path."""
    start = np.concatenate(polygons)
    end = np.concatenate([part for polygon in polygons for part in (polygon[1:], polygon[:1])])
    # The two sides of a keyhole's channel must round alike, so every edge runs the same way.
    upward = (start[:, 1] < end[:, 1])[:, None]
    low, high = np.where(upward, start, end), np.where(upward, end, start)
    first, stop = (np.ceil(side[:, 1].clip(0, shape[1])).astype(np.intp) for side in (low, high))
    edges, rows = _ranges(first, stop)
    base, rise = low[edges], (high - low)[edges]
    crossings = base[:, 0] + (rows - base[:, 1]) / rise[:, 1] * rise[:, 0]
    # Along the rows laid end to end, each crossing switches between outside and within.
    switches = np.sort(rows * shape[0] + np.ceil(crossings.clip(0, shape[0])).astype(np.intp))
    lengths = np.diff(switches, prepend=0, append=shape[0] * shape[1])
    cover = np.repeat((np.arange(lengths.size) % 2).astype(np.uint8), lengths).reshape(shape[::-1]).T

    touching = np.abs(crossings - crossings.round()) < _TOUCH
    level = (start[:, 1] == end[:, 1]) & (start[:, 1] % 1 == 0)
    on_path = [np.column_stack([crossings[touching].round(), rows[touching]]), start[(start % 1 == 0).all(1)]]
    if level.any():
        ends = np.sort([start[level, 0], end[level, 0]], axis=0).clip(-1, shape[0])
        lines, columns = _ranges(np.ceil(ends[0]).astype(np.intp), np.floor(ends[1]).astype(np.intp) + 1)
        on_path.append(np.column_stack([columns, start[level, 1][lines]]))
    pixels = np.concatenate(on_path)
    cover[tuple(pixels[((pixels >= 0) & (pixels < shape)).all(1)].astype(np.intp).T)] = _ON_PATH
    return cover


def _ranges(first: Array, stop: Array) -> tuple[Array, Array]:
    """All the numbers of several ranges, after the range that each comes from."""
    counts = stop - first
    owners = np.repeat(np.arange(len(first)), counts)
    return owners, np.arange(owners.size) - (np.cumsum(counts) - counts - first)[owners]


def _area(polygon: Array) -> float:
    (x, y), (next_x, next_y) = polygon.T, np.roll(polygon, -1, axis=0).T
    return abs(float(x @ next_y - y @ next_x)) / 2


def _holds(outer: _Shape, inner: _Shape) -> bool:
    """Does one polygon lie wholly in another, and is it no copy of it?"""
    if inner.area > 0.999 * outer.area or (outer.cover.T[inner.cover.T != 0] == 0).any():
        return False
    # Polygons can cross between pixel centres. That takes a point with a pixel beside it that is outside.
    corners = np.floor(inner.points).astype(np.intp)[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]
    x, y = np.moveaxis(corners.clip(0, np.subtract(outer.cover.shape, 1)), 2, 0)
    return _contains(outer.points, inner.points[(outer.cover[x, y] != _WITHIN).any(1)])


def _contains(polygon: Array, points: Array) -> bool:
    """Do all the points lie in the polygon or on its path?"""
    rise = np.roll(polygon, -1, axis=0) - polygon
    for start in range(0, len(points), 256):
        offsets = points[start : start + 256, None] - polygon
        spanned = (offsets[..., 1] >= 0) != (offsets[..., 1] >= rise[:, 1])
        beside = (offsets[..., 0] * rise[:, 1] - offsets[..., 1] * rise[:, 0]) * rise[:, 1] < 0
        offsets = offsets[(spanned & beside).sum(1) % 2 == 0]
        along = ((offsets * rise).sum(2) / np.maximum((rise**2).sum(1), _TOUCH)).clip(0, 1)
        if (np.linalg.norm(offsets - along[..., None] * rise, axis=2).min(1) > _ROUNDING).any():
            return False
    return True
