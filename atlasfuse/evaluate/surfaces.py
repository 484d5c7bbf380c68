"""Distances between the surfaces of two structures, and the added path length.

A structure is given by its edges: the ascending flat indices at which its runs start and stop. No mask is
made, so a stray voxel in a far corner costs no more than a near one.
"""

import math
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.evaluate.elements import element_areas, element_lengths
from atlasfuse.evaluate.nearest import NearestSearch
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import i64_1d, u8_1d

DISTANCES = "hausdorff", "hd95", "modified_hausdorff", "assd"
_ROUNDING = 1 + 1e-5  # two voxels of 1 mm are within 2 mm, however a header rounds the spacing
_CORNERS = np.indices((2, 2, 2)).reshape(3, 8).T
_CROSS = np.array([(0, 0, 0), (0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0)])


class _Surface(NamedTuple):
    points: Array  # (P,) ascending flat indices
    weights: Array  # (P,) the area or length that each point stands for


class SurfaceMeter:
    """Measures on one lattice, whose voxel edges in mm are the columns of `axes`. Axis 0 counts slices.

    In a `flat` image, which has one slice, a structure's surface is its outline.
    """

    def __init__(self, axes: Array, flat: bool, convention: str, tolerance: float) -> None:
        self.convention, self.tolerance = convention, tolerance * _ROUNDING
        self.lengths = np.tile(element_lengths(axes), 16)
        self.sizes = self.lengths if flat else element_areas(axes)
        self.cross = _CROSS[: 5 if flat else 7]
        self.anywhere = NearestSearch(axes)
        # Slices moved out of each other's reach.
        normal = np.cross(axes[:, 1], axes[:, 2])
        apart = normal / np.linalg.norm(normal) * (2 * tolerance + np.abs(axes).sum())
        self.in_slice = NearestSearch(np.column_stack([apart, axes[:, 1:]]), self.tolerance)

    def measure(self, result: Array, truth: Array, shape: tuple[int, ...]) -> dict[str, float]:
        """Of two structures' edges in a box whose outermost voxels they leave free. One may be empty."""
        corners = [_coded(edges, _CORNERS, shape) for edges in (result, truth)]
        found, true = (_surface(points, self.lengths.take(codes)) for points, codes in corners)
        astray = np.isinf(self.in_slice.distances(true.points, found.points, shape))
        added = {"added_path_length": float(true.weights[astray].sum())}
        if not (result.size and truth.size):
            return dict.fromkeys(DISTANCES, math.inf) | {"surface_dice": 0.0} | added
        if self.convention == "deepmind":
            found, true = (_surface(points, self.sizes.take(codes)) for points, codes in corners)
        else:  # the voxels that are inside, and share a face with the outside
            voxels = (_coded(edges, self.cross, shape) for edges in (result, truth))
            found, true = (_surface(points, codes & 1) for points, codes in voxels)
        directed = [
            (self.anywhere.distances(mine.points, other.points, shape), mine.weights)
            for mine, other in ((found, true), (true, found))
        ]
        distances, weights = map(np.concatenate, zip(*directed, strict=True))
        if self.convention == "deepmind":
            hd95 = max(_weighted_percentile(*side, 0.95) for side in directed)
        elif self.convention == "monai":
            hd95 = max(np.percentile(side, 95) for side, _ in directed)
        else:
            hd95 = np.percentile(distances, 95)
        return added | {
            "hausdorff": float(distances.max()),
            "hd95": float(hd95),
            "modified_hausdorff": max(_mean(*side) for side in directed),
            "assd": _mean(distances, weights),
            "surface_dice": _mean(distances <= self.tolerance, weights),
        }


def _surface(points: Array, weights: Array) -> _Surface:
    kept = np.flatnonzero(weights > 0)
    return _Surface(points.take(kept), weights.take(kept))


def _coded(edges: Array, stencil: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The points whose stencil lies partly inside, and their codes, where bit b tells that of offset b."""
    offsets, count, room = stencil @ (shape[1] * shape[2], shape[2], 1), 8 * edges.size, -1
    edges = np.append(edges, 1 << 62)
    while room < count:
        room, points, codes = count, np.empty(count, np.int64), np.empty(count, np.uint8)
        count = _trace(edges, offsets, np.zeros_like(offsets), edges[0] - offsets, points, codes)
    return points[:count], codes[:count]


def _mean(values: Array, weights: Array) -> float:
    return float((values * weights).sum() / weights.sum())


def _weighted_percentile(values: Array, weights: Array, share: float) -> float:
    """The smallest value with at least this share of the weight at or below it."""
    ranked = np.unique(values)
    below = np.cumsum(np.bincount(np.searchsorted(ranked, values), weights))
    return float(ranked[np.searchsorted(below, share * below[-1])])


@kernel
def _trace(
    edges: i64_1d, offsets: i64_1d, passed: i64_1d, ahead: i64_1d, points: i64_1d, codes: u8_1d
) -> int:
    """Go from one change of the code to the next. Counts all points, and writes those that have room.

    Each offset has `passed` so many edges, and meets its next one `ahead`. The last edge lies past all.
    """
    count = code = here = 0
    while True:
        there = ahead[0]
        for bit in range(1, offsets.size):
            there = min(there, ahead[bit])
        if there > edges[-1] // 2:
            return count
        if 0 < code < (1 << offsets.size) - 1:
            for n in range(count, min(count + there - here, points.size)):
                points[n], codes[n] = here + n - count, code
            count += there - here
        here = there
        for bit in range(offsets.size):
            met = int(ahead[bit] == here)
            code ^= met << bit
            passed[bit] += met
            ahead[bit] = edges[passed[bit]] - offsets[bit]
