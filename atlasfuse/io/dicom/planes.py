"""From the planes that a structure was drawn on to all the slices of a grid."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Array, Grid
from atlasfuse.io.dicom.stacks import SeriesGrid

PLANE_TOLERANCE = 0.25  # how far a contour may lie from a slice and be on it, in slice steps
MAX_SKIP_MM = 15  # the widest gap in a structure that is filled in, unless it is just one slice


@dataclass(frozen=True, eq=False)
class Slicing:
    """A grid cut along one axis. `planes` are where its scan's slices lie, as indices along it."""

    grid: Grid
    axis: int
    planes: Array

    @classmethod
    def of(cls, grid: Grid, axis: int) -> "Slicing":
        scanned = isinstance(grid, SeriesGrid) and axis == 2
        return cls(grid, axis, grid.planes if scanned else np.arange(grid.shape[axis], dtype=float))  # type: ignore[attr-defined]

    @property
    def within(self) -> list[int]:
        return [other for other in range(3) if other != self.axis]

    def snapped(self, heights: Array) -> tuple[Array, Array]:
        """The heights, moved onto the slices that they are near, and how far each is from a slice."""
        nearest = self.planes[np.interp(heights, self.planes, range(len(self.planes))).round().astype(int)]
        nearest = np.where(np.abs(heights - heights.clip(0, self.planes[-1])) > 0.5, heights.round(), nearest)
        misses = np.abs(heights - nearest)
        return np.where(misses <= PLANE_TOLERANCE, nearest, heights.round(2)), misses

    def numbers(self, heights: Array) -> Array:
        """The heights counted in the scan's slices, which go on evenly past its ends."""
        inside = heights.clip(0, self.planes[-1])
        return np.interp(inside, self.planes, range(len(self.planes))) + heights - inside

    def skipped(self, heights: Array) -> Array:
        """Which gaps between ascending heights are slices that were left for the computer to fill in.

        A structure that is drawn so has gap after gap. A single gap among drawn slices parts two pieces.
        """
        steps = np.diff(self.numbers(heights))
        widths = np.diff(heights) * self.grid.spacing[self.axis] / unit_of(self.grid)
        short = (steps < 2.5) | (widths < MAX_SKIP_MM + 0.01)
        gaps = (steps > 1.25) & short
        beside = np.convolve(gaps, [1, 0, 1])[1:-1] > 0 if gaps.size else gaps
        return gaps & (beside | (2 * gaps.sum() > gaps.size))

    def stacked(self, masks: Mapping[float, Array], *, sparse: bool) -> dict[int, Array]:
        """A mask for each of the grid's slices that the structure reaches, from those at some heights."""
        heights = np.array(sorted(masks))
        numbers = self.numbers(heights)
        joined = (np.diff(numbers) <= 1.25) | (self.skipped(heights) & sparse)
        indices = np.arange(self.grid.shape[self.axis])
        own = self.numbers(indices.astype(float))
        nearest = np.abs(own[:, None] - numbers).argmin(1)
        slices = {}
        for index, after in enumerate(np.searchsorted(heights, indices).tolist()):
            miss = own[index] - numbers[nearest[index]]
            if abs(miss) > 0.01 and 0 < after < len(heights) and joined[after - 1]:
                low, high = heights[after - 1 : after + 1].tolist()
                reach = (high - low) * self.grid.spacing[self.axis]
                slices[index] = self._between(masks[low], masks[high], (index - low) / (high - low), reach)
            elif -0.5 <= miss < 0.5:
                slices[index] = masks[heights[nearest[index]]]
        return slices

    def _between(self, first: Array, second: Array, share: float, gap_mm: float) -> Array:
        """Shape-based interpolation (Raya and Udupa, 1990): blend the signed distances to the outlines."""
        if not (first.any() and second.any()):
            return first if share < 0.5 else second
        if np.array_equal(first, second):
            return first
        from scipy import ndimage

        spacing = np.array(self.grid.spacing)[self.within]
        # A thin structure that runs aslant, such as a nerve, would vanish unless it is followed.
        shift = np.argwhere(second).mean(0) - np.argwhere(first).mean(0)
        thin = 2 * np.count_nonzero(first & second) < min(np.count_nonzero(first), np.count_nonzero(second))
        shift *= thin and np.linalg.norm(shift * spacing) <= 2 * gap_mm
        blend = np.zeros(np.add(first.shape, 2))
        for mask, weight, move in ((first, 1 - share, share * shift), (second, share, (share - 1) * shift)):
            padded = np.pad(mask, 1)
            inward, outward = (ndimage.distance_transform_edt(each, spacing) for each in (padded, ~padded))
            blend += weight * ndimage.shift(inward - outward, move.round(), order=0, mode="nearest")
        return blend[1:-1, 1:-1] >= 0
