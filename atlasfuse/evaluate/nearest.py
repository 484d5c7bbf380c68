"""Exact distances from the points of one surface to the nearest of another, on any lattice, sheared or not.

Most points have a partner within a few rows, and find it by looking round in order of distance. The rest
search a tree of boxes. scipy's k-d tree takes as long to import as a brain to evaluate, and is slow for
points that lie far from a surface.
"""

import math

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f64_1d, f64_2d, i64_1d, i64_2d

_REACH, _ROWS = 12, 100  # a point looks round in so many rows at most, none further off than _REACH
_LEAF = 16  # points
_SPREAD = (np.arange(1024)[:, None] >> np.arange(10) & 1) @ 8 ** np.arange(10)  # for Morton's order


class NearestSearch:
    """For a lattice whose voxel edges in mm are the columns of `axes`. Distances past `limit` are inf."""

    def __init__(self, axes: Array, limit: float = math.inf) -> None:
        self.axes, self.limit = np.linalg.qr(axes)[1], limit  # turned, so that boxes fit an oblique grid
        self.pitch = float(axes[:, 2] @ axes[:, 2])
        shifts = axes[:, 2] @ axes[:, :2] / self.pitch  # in voxels along a row, to the next slice and row
        across = axes[:, :2] - np.outer(axes[:, 2], shifts)
        offsets = np.indices((2 * _REACH + 1,) * 2).reshape(2, -1).T - _REACH
        gaps = np.square(offsets @ across.T).sum(1)
        order = np.argsort(gaps, kind="stable")
        unseen = min(gaps[order[_ROWS]], (_REACH * np.linalg.svd(across, compute_uv=False).min()) ** 2)
        self.complete, self.reach = limit**2 < unseen, min(unseen, limit**2)
        order = order[gaps[order] <= self.reach]
        self.offsets, self.rows = offsets[order], np.column_stack([gaps, offsets @ shifts])[order]

    def distances(self, points: Array, others: Array, shape: tuple[int, ...]) -> Array:
        """(P,) mm from each point to the nearest other. Both are ascending flat indices into `shape`."""
        depth, height, width = shape
        starts = np.bincount(others // width + 1, minlength=depth * height + 1).cumsum()
        found = np.empty(points.size)
        _look_round(points, others, starts, height, width, self.offsets, self.rows, self.pitch, found)
        far = np.flatnonzero(found > self.reach)
        found[far] = math.inf
        if far.size and others.size and not self.complete:
            queries, targets = (np.stack(np.unravel_index(p, shape), 1) for p in (points[far], others))
            order = np.argsort(_SPREAD[targets * 1024 // max(shape)] @ (4, 2, 1))
            found[far] = _search_far(queries @ self.axes.T, targets[order] @ self.axes.T, self.limit)
        return np.sqrt(found)


def _search_far(queries: Array, targets: Array, limit: float) -> Array:
    """Squared distances. Node n of the tree has the children 2n and 2n + 1, and a leaf has _LEAF targets."""
    firsts = np.arange(0, len(targets), _LEAF)
    leaves = 1 << (firsts.size - 1).bit_length()
    boxes, found = np.full((2 * leaves, 6), math.inf), np.empty(len(queries))  # least and minus greatest
    boxes[leaves : leaves + firsts.size] = np.minimum.reduceat(np.hstack([targets, -targets]), firsts)
    while leaves := leaves // 2:
        children = boxes[2 * leaves : 4 * leaves]
        boxes[leaves : 2 * leaves] = np.minimum(children[::2], children[1::2])
    _descend(queries, targets, boxes, limit**2, np.empty(64, np.int64), found)
    return found


@kernel
def _look_round(
    points: i64_1d,
    others: i64_1d,
    starts: i64_1d,
    height: int,
    width: int,
    offsets: i64_2d,
    rows: f64_2d,
    pitch: float,
    out: f64_1d,
) -> None:
    """`rows` has the squared gap to the row at each offset, and how far that row is shifted along itself."""
    depth = (starts.size - 1) // height
    z = y = row_start = 0
    for p in range(points.size):
        if points[p] >= row_start + width:
            z, y = divmod(points[p] // width, height)
            row_start = (z * height + y) * width
        best = math.inf
        for o in range(rows.shape[0]):
            if rows[o, 0] >= best:
                break
            k, j = z + offsets[o, 0], y + offsets[o, 1]
            if (0 <= k < depth) & (0 <= j < height):
                row = k * height + j
                level, low, high = row * width + points[p] - row_start, starts[row], starts[row + 1] - 1
                while high - low > 1:
                    middle = (low + high) >> 1
                    low, high = (middle, high) if others[middle] - level < -rows[o, 1] else (low, middle)
                if low <= high:
                    along = min(abs(others[low] - level + rows[o, 1]), abs(others[high] - level + rows[o, 1]))
                    best = min(best, rows[o, 0] + pitch * along * along)
        out[p] = best


@step
def _gap(boxes: f64_2d, node: int, z: float, y: float, x: float) -> float:
    return (
        max(boxes[node, 0] - z, boxes[node, 3] + z, 0.0) ** 2
        + max(boxes[node, 1] - y, boxes[node, 4] + y, 0.0) ** 2
        + max(boxes[node, 2] - x, boxes[node, 5] + x, 0.0) ** 2
    )


@kernel
def _descend(
    queries: f64_2d, targets: f64_2d, boxes: f64_2d, limit: float, stack: i64_1d, out: f64_1d
) -> None:
    leaves = boxes.shape[0] // 2
    for q in range(queries.shape[0]):
        z, y, x, best = queries[q, 0], queries[q, 1], queries[q, 2], math.inf
        stack[0], top = 1, 1
        while top:
            top -= 1
            node = stack[top]
            if _gap(boxes, node, z, y, x) > min(best, limit):
                continue
            if node < leaves:  # the nearer child is taken first
                second = int(_gap(boxes, 2 * node + 1, z, y, x) < _gap(boxes, 2 * node, z, y, x))
                stack[top], stack[top + 1], top = 2 * node + 1 - second, 2 * node + second, top + 2
                continue
            for t in range((node - leaves) * _LEAF, min((node - leaves + 1) * _LEAF, targets.shape[0])):
                best = min(
                    best, (targets[t, 0] - z) ** 2 + (targets[t, 1] - y) ** 2 + (targets[t, 2] - x) ** 2
                )
        out[q] = best if best <= limit else math.inf
