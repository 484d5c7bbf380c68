"""Exact distances from the points of one surface to the nearest of another, on any lattice, sheared or not.

Most points have a partner within a few voxels, and find it by looking round in order of distance. The
rest search a tree of bounding boxes. No distance map of the whole box is made.
"""

import math

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import bool_3d, f64_1d, f64_2d, f64_3d, i32_2d, i64_1d

_REACH = 8  # voxels: the furthest that a point looks round, in the direction where they lie closest
_LEAF = 16  # points in a leaf of the tree


class NearestSearch:
    """For a lattice whose voxel edges in mm are the columns of `axes`. Distances past `limit` are inf."""

    def __init__(self, axes: Array, limit: float = math.inf) -> None:
        self.axes, self.limit = axes, limit
        radius = _REACH * np.linalg.svd(axes, compute_uv=False).min()
        offsets = np.indices((2 * _REACH + 1,) * 3, np.int32).reshape(3, -1).T - _REACH
        lengths = np.linalg.norm(offsets @ axes.T, axis=1)
        order = np.argsort(lengths)[: np.count_nonzero(lengths <= min(radius, limit))]
        self.offsets, self.lengths, self.complete = offsets[order], lengths[order], limit <= radius

    def distances(self, points: Array, surface: Array) -> Array:
        """(P,) mm from these ascending flat indices to the nearest true voxel of a (Z, Y, X) bool array."""
        distances = np.empty(points.size)
        if _look_round(points, surface, self.offsets, self.lengths, distances) and not self.complete:
            far = np.flatnonzero(np.isinf(distances))
            queries = np.stack(np.unravel_index(points[far], surface.shape), 1) @ self.axes.T
            targets = np.stack(np.unravel_index(np.flatnonzero(surface), surface.shape), 1) @ self.axes.T
            distances[far] = _search_tree(queries, targets, self.limit)
        return distances


def _search_tree(queries: Array, targets: Array, limit: float) -> Array:
    distances = np.full(len(queries), math.inf)
    if len(targets):
        # A complete binary tree: node n has the children 2n and 2n + 1, which halve its points.
        nodes = 2 << (len(targets) // _LEAF).bit_length()
        boxes, spans = np.empty((nodes, 2, 3)), np.empty((nodes, 2), np.int32)
        _build(targets, boxes, spans)
        _query(queries, targets, boxes, spans, limit, np.empty(64, np.int64), distances)
    return distances


@kernel
def _look_round(points: i64_1d, surface: bool_3d, offsets: i32_2d, lengths: f64_1d, out: f64_1d) -> int:
    depth, height, width = surface.shape
    unmatched = z = y = row_start = 0
    for p in range(points.size):
        if points[p] >= row_start + width:
            z, y = divmod(points[p] // width, height)
            row_start = (z * height + y) * width
        out[p] = math.inf
        for o in range(lengths.size):
            k, j, i = z + offsets[o, 0], y + offsets[o, 1], points[p] - row_start + offsets[o, 2]
            if (0 <= k < depth) & (0 <= j < height) & (0 <= i < width) and surface[k, j, i]:
                out[p] = lengths[o]
                break
        else:
            unmatched += 1
    return unmatched


@step
def _split(points: f64_2d, low: int, high: int, middle: int, axis: int) -> None:
    """Hoare's selection: reorder `points[low : high + 1]` so that `middle` divides them along an axis."""
    while low < high:
        pivot, i, j = points[middle, axis], low, high
        while i <= j:
            while points[i, axis] < pivot:
                i += 1
            while points[j, axis] > pivot:
                j -= 1
            if i <= j:
                for a in range(3):
                    points[i, a], points[j, a] = points[j, a], points[i, a]
                i, j = i + 1, j - 1
        low, high = (i if j < middle else low), (j if middle < i else high)


@kernel
def _build(points: f64_2d, boxes: f64_3d, spans: i32_2d) -> None:
    spans[1, 0], spans[1, 1] = 0, points.shape[0]
    for node in range(1, spans.shape[0]):
        start, stop = spans[node, 0], spans[node, 1]
        longest, extent = 0, 0.0
        for a in range(3):
            low, high = math.inf, -math.inf
            for p in range(start, stop):
                low, high = min(low, points[p, a]), max(high, points[p, a])
            boxes[node, 0, a], boxes[node, 1, a] = low, high
            if high - low > extent:
                longest, extent = a, high - low
        if 2 * node < spans.shape[0]:
            middle = (start + stop) // 2
            _split(points, start, stop - 1, middle, longest)
            spans[2 * node, 0], spans[2 * node, 1] = start, middle
            spans[2 * node + 1, 0], spans[2 * node + 1, 1] = middle, stop


@step
def _squared_gap(boxes: f64_3d, node: int, queries: f64_2d, q: int) -> float:
    total = 0.0
    for a in range(3):
        total += max(boxes[node, 0, a] - queries[q, a], queries[q, a] - boxes[node, 1, a], 0.0) ** 2
    return total


@kernel
def _query(
    queries: f64_2d, points: f64_2d, boxes: f64_3d, spans: i32_2d, limit: float, stack: i64_1d, out: f64_1d
) -> None:
    for q in range(queries.shape[0]):
        best, stack[0], pending = limit * limit, 1, 1
        while pending:
            pending -= 1
            node = stack[pending]
            if _squared_gap(boxes, node, queries, q) >= best:
                continue
            if 2 * node < spans.shape[0]:
                left = 2 * node
                nearer = left + (
                    _squared_gap(boxes, left + 1, queries, q) < _squared_gap(boxes, left, queries, q)
                )
                stack[pending], stack[pending + 1] = nearer ^ 1, nearer
                pending += 2
                continue
            for p in range(spans[node, 0], spans[node, 1]):
                squared = 0.0
                for a in range(3):
                    squared += (points[p, a] - queries[q, a]) ** 2
                best = min(best, squared)
        if best < limit * limit:
            out[q] = math.sqrt(best)
