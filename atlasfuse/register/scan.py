"""Scan: an image as registration sees it. Lattice: the coarser or cropped grid that one step works on."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from atlasfuse.core.intensity import AIR, is_hounsfield
from atlasfuse.core.volume import Array, Box, Grid, Source, Volume, grow_box
from atlasfuse.register.transform import Transform, scaling, whole

# Soft tissue is stretched. Otherwise bone and air decide every window that they touch.
_CT_WINDOW = (-1000, -200, 200, 1200), (0, 0.2, 0.65, 1)
_NUDGE = 1 + 1e-5  # keeps round figures such as 1.0625 mm off the borders between two roundings


@dataclass(frozen=True, eq=False)
class Scan:
    """All channels of one subject on its canonical grid, with NaN where there is no value."""

    grid: Grid
    channels: tuple[Array, ...]  # (Z, Y, X) float32
    _reduced: dict[tuple[int, ...], list[Array]] = field(default_factory=dict, init=False)

    @classmethod
    def read(cls, images: Sequence[Source[Volume]], coverage: Source[Volume] | None = None) -> Scan:
        grid = images[0].grid.canonical()
        return cls(grid, tuple(read_values(image, grid, coverage) for image in images))

    @cached_property
    def spacing(self) -> Array:
        """In mm, rounded. An axis of a single voxel takes the finest of the others."""
        spacing = np.array([float(f"{edge * _NUDGE:.4g}") for edge in self.grid.spacing])
        return np.where(self.spatial, spacing, spacing[self.spatial].min())

    @cached_property
    def spatial(self) -> Array:
        """Which axes have more than one voxel."""
        return np.array(self.grid.shape) > 1

    @cached_property
    def pose(self) -> Array:
        """The rounded 4 x 4 matrix from millimetres along the array's axes to the world."""
        pose = np.round(self.grid.affine / [*self.grid.spacing, 1] * _NUDGE, 3)
        pose[:3, 3] = np.round(self.grid.affine[:3, 3] + 1e-3, 1)
        return pose + 0.0  # no negative zero

    @cached_property
    def digest(self) -> str:
        """Of all that a registration can depend on."""
        digest = hashlib.sha256(repr((self.grid.shape, self.spacing.tolist(), self.pose.tolist())).encode())
        for channel in self.channels:
            digest.update(channel.data)
        return digest.hexdigest()

    @cached_property
    def windows(self) -> list[tuple[Sequence[float], Sequence[float]]]:
        """For each channel, intensities and what they become, from 0 to 1."""
        return [_CT_WINDOW if is_hounsfield(Volume(c, self.grid)) else _window(c) for c in self.channels]

    @property
    def volume(self) -> float:
        return float((self.spacing * self.grid.shape).prod())

    @cached_property
    def known(self) -> float:
        """The share of the voxels that have a value."""
        return max(float(np.isfinite(_thinned(self.channels[0])).mean()), 1e-6)

    @property
    def blank(self) -> bool:
        return not any(max(levels) for _, levels in self.windows)

    def around(self, box: Box, margin: float) -> Box:
        """`box` and so many mm around it, within the scan."""
        return grow_box(box, np.ceil(margin / self.spacing).astype(int).tolist(), self.grid.shape)

    def sample(self, transform: Transform | Array, shape: Sequence[int]) -> Array:
        """(C, Z, Y, X) windowed intensities on a grid whose indices `transform` takes to this scan's."""
        if not isinstance(transform, Transform):
            transform = Transform(transform)
        factors = tuple(max(1, int(step + 0.5)) for step in np.linalg.norm(transform.matrix[:3, :3], axis=1))
        if factors not in self._reduced:
            self._reduced[factors] = [_block_means(channel, factors) for channel in self.channels]
        transform = transform.then(np.linalg.inv(scaling(factors, (np.array(factors) - 1) / 2)))
        pairs = zip(self._reduced[factors], self.windows, strict=True)
        return np.array([np.interp(transform.image(c, whole(shape)), *w) for c, w in pairs], np.float32)


@dataclass(frozen=True, eq=False)
class Lattice:
    """Covers a box of a scan."""

    shape: tuple[int, ...]
    spacing: Array  # mm
    matrix: Array  # from its indices to the scan's

    @classmethod
    def over(cls, scan: Scan, box: Box, edge: float) -> Lattice:
        """With voxels of about `edge` mm, or the scan's own along axes where those are larger."""
        sizes = np.array([side.stop - side.start for side in box])
        least = np.where(scan.spatial, 4, 1)  # that greedy can smooth
        shape = np.maximum(np.minimum(np.rint(sizes * scan.spacing / edge), sizes), least).astype(int)
        steps = sizes / shape
        first = [side.start for side in box] + (steps - 1) / 2
        return cls(tuple(shape.tolist()), steps * scan.spacing, scaling(steps, first))


def edge_for(scan: Scan, box: Box, voxels: int) -> float:
    """The finest edge in mm, in steps of 2%, at which a lattice over `box` has at most so many voxels."""
    edge = float(scan.spacing.min())
    while math.prod(Lattice.over(scan, box, edge).shape) > voxels:
        edge *= 1.02
    return edge


def read_values(source: Source[Volume], grid: Grid, coverage: Source[Volume] | None) -> Array:
    """C-ordered float32 values on `grid`, NaN where they are missing, infinite or not covered."""
    image = source.read()
    values = np.full(grid.shape, np.nan, np.float32)
    if overlap := image.overlap(grid):
        with np.errstate(over="ignore"):
            values[overlap[0]] = overlap[1]
    if image.array.dtype.kind == "f":
        values[~np.isfinite(values)] = np.nan
    if coverage:
        values[coverage.read().on(grid).array == 0] = np.nan
    if is_hounsfield(Volume(values, grid)):
        np.maximum(values, AIR, out=values)
    return values


def _thinned(channel: Array) -> Array:
    return channel[tuple(slice(None, None, max(1, size // 64)) for size in channel.shape)]


def _window(channel: Array) -> tuple[Sequence[float], Sequence[float]]:
    values = _thinned(channel)
    values = values[np.isfinite(values)]
    if not values.size or values.min() == values.max():
        return (0, 1), (0, 0)
    # The top is found among the voxels that are not background, however few those are.
    low, high = np.percentile(values, 0.5), np.percentile(values[values > values.min()], 99.5)
    return (low if low < high else values.min(), high), (0, 1)


def _block_means(array: Array, factors: Sequence[int]) -> Array:
    for axis, factor in enumerate(factors):
        if factor > 1:
            rows = np.moveaxis(array, axis, 0)
            total = rows[::factor].copy("K")
            for offset in range(1, factor):
                part = rows[offset::factor]
                total[: len(part)] += part
                total[len(part) :] += rows[-1]  # a last block that is short repeats its last row
            array = np.moveaxis(total / np.float32(factor), 0, axis)
    return np.ascontiguousarray(array)
