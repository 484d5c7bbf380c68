"""Exact distances from the points of one surface to the nearest of another, on any lattice, sheared or not.

Most points have a partner within a few voxels, and find it by looking round in order of distance. The
rest search the whole surface. No distance map of the whole box is made.
"""

import math

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_3d, f64_1d, f64_2d, i32_2d, i64_1d

_REACH = 8  # voxels: the furthest that a point looks round, in the direction where they lie closest
# Importing scipy's k-d tree takes 0.3 s, and all else in evaluating a brain 0.4 s. Up to this many pairs of
# points, a plain sweep is over sooner.
_FEW_PAIRS = 5e8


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
            distances[far] = _search_far(queries, targets, self.limit)
        return distances


def _search_far(queries: Array, targets: Array, limit: float) -> Array:
    if len(queries) * len(targets) > _FEW_PAIRS:
        from scipy.spatial import KDTree

        return KDTree(targets, balanced_tree=False).query(queries, distance_upper_bound=limit)[0]
    targets, distances = targets[np.argsort(targets[:, 0], kind="stable")], np.empty(len(queries))
    _sweep(queries, targets, np.searchsorted(targets[:, 0], queries[:, 0]), limit, distances)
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


@kernel
def _sweep(queries: f64_2d, targets: f64_2d, starts: i64_1d, limit: float, out: f64_1d) -> None:
    """From each start, go both ways along the sorted first coordinate until it alone is too far."""
    for q in range(queries.shape[0]):
        best = limit * limit
        for first, stop, way in (starts[q], targets.shape[0], 1), (starts[q] - 1, -1, -1):
            for p in range(first, stop, way):
                along = (targets[p, 0] - queries[q, 0]) ** 2
                if along >= best:
                    break
                across = (targets[p, 1] - queries[q, 1]) ** 2 + (targets[p, 2] - queries[q, 2]) ** 2
                best = min(best, along + across)
        out[q] = math.sqrt(best) if best < limit * limit else math.inf
