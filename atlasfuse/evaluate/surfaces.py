"""Distances between the surfaces of two structures, and the added path length."""

import math
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.evaluate.elements import element_areas, element_lengths
from atlasfuse.evaluate.nearest import NearestSearch
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import u8_3d

DISTANCES = "hausdorff", "hd95", "modified_hausdorff", "assd"
_ROUNDING = 1 + 1e-5  # two voxels of 1 mm are within 2 mm, however a header rounds the spacing


class _Surface(NamedTuple):
    mask: Array  # (Z, Y, X) bool
    points: Array  # (P,) its flat indices
    weights: Array  # (P,) the area or length that each point stands for


class SurfaceMeter:
    """Measures on one lattice, whose voxel edges in mm are the columns of `axes`. Axis 0 counts slices.

    In a `flat` image, which has one slice, a structure's surface is its outline.
    """

    def __init__(self, axes: Array, flat: bool, convention: str, tolerance: float) -> None:
        self.flat, self.convention, self.tolerance = flat, convention, tolerance * _ROUNDING
        self.lengths, self.areas = element_lengths(axes), element_areas(axes)
        self.anywhere = NearestSearch(axes)
        # Slices moved out of each other's reach.
        normal = np.cross(axes[:, 1], axes[:, 2])
        apart = normal * (2 * tolerance / np.linalg.norm(normal) + 1)
        self.in_slice = NearestSearch(np.column_stack([apart, axes[:, 1:]]), self.tolerance)

    def measure(self, result: Array, truth: Array) -> dict[str, float]:
        """The surface metrics of two uint8 masks that have a border of zeros, and are not both empty."""
        codes = [_corner_codes(mask) for mask in (result, truth)]
        outlines = [_elements(code & 15, self.lengths) for code in codes]
        astray = np.isinf(self.in_slice.distances(outlines[1].points, outlines[0].mask))
        added = {"added_path_length": float(outlines[1].weights[astray].sum())}
        if not (outlines[0].points.size and outlines[1].points.size):
            return dict.fromkeys(DISTANCES, math.inf) | {"surface_dice": 0.0} | added
        if self.convention != "deepmind":
            surfaces = [_border_voxels(mask, self.flat) for mask in (result, truth)]
        else:
            surfaces = outlines if self.flat else [_elements(code, self.areas) for code in codes]
        return self._compare(*surfaces) | added

    def _compare(self, result: _Surface, truth: _Surface) -> dict[str, float]:
        directed = [
            (self.anywhere.distances(mine.points, other.mask), mine.weights)
            for mine, other in ((result, truth), (truth, result))
        ]
        distances, weights = map(np.concatenate, zip(*directed, strict=True))
        if self.convention == "deepmind":
            hd95 = max(_weighted_percentile(*side, 0.95) for side in directed)
        elif self.convention == "monai":
            hd95 = max(np.percentile(side, 95) for side, _ in directed)
        else:
            hd95 = np.percentile(distances, 95)
        return {
            "hausdorff": float(distances.max()),
            "hd95": float(hd95),
            "modified_hausdorff": max(_mean(*side) for side in directed),
            "assd": _mean(distances, weights),
            "surface_dice": _mean(distances <= self.tolerance, weights),
        }


def _mean(values: Array, weights: Array) -> float:
    return float((values * weights).sum() / weights.sum())


def _weighted_percentile(values: Array, weights: Array, share: float) -> float:
    """The smallest value with at least this share of the weight at or below it."""
    ranked = np.unique(values)
    below = np.cumsum(np.bincount(np.searchsorted(ranked, values), weights))
    return float(ranked[np.searchsorted(below, share * below[-1])])


def _elements(codes: Array, sizes: Array) -> _Surface:
    """The corners whose voxels are neither all outside (code 0) nor all inside (the last code)."""
    mask = codes - np.uint8(1) < sizes.size - 2
    points = np.flatnonzero(mask)
    return _Surface(mask, points, sizes.take(codes.take(points)))


def _border_voxels(mask: Array, flat: bool) -> _Surface:
    """The voxels that share a face with the outside."""
    inner = mask.copy()
    for axis in range(flat, 3):
        inner &= np.roll(mask, 1, axis) & np.roll(mask, -1, axis)
    border = mask > inner
    points = np.flatnonzero(border)
    return _Surface(border, points, np.ones(points.size))


def _corner_codes(mask: Array) -> Array:
    codes = np.empty([size - 1 for size in mask.shape], np.uint8)
    _encode(mask, codes)
    return codes


@kernel
def _encode(mask: u8_3d, codes: u8_3d) -> None:
    for z in range(codes.shape[0]):
        for y in range(codes.shape[1]):
            a, b, c, d, out = mask[z, y], mask[z, y + 1], mask[z + 1, y], mask[z + 1, y + 1], codes[z, y]
            for x in range(out.size):
                near = a[x] | b[x] << 2 | c[x] << 4 | d[x] << 6
                out[x] = near | a[x + 1] << 1 | b[x + 1] << 3 | c[x + 1] << 5 | d[x + 1] << 7
