"""Scan: an image as registration sees it. Lattice: the coarser or cropped grid that one step works on."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from atlasfuse.core.intensity import AIR, is_hounsfield
from atlasfuse.core.masks import voxels_in
from atlasfuse.core.radius import to_four_digits
from atlasfuse.core.volume import Array, Box, Grid, Source, Volume, grow_box
from atlasfuse.register.filters import smoothed
from atlasfuse.register.transform import Transform, cells, scaling, sizes_of, start_of, whole
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d
from atlasfuse.runtime.lazy import cached_property
from atlasfuse.runtime.workers import Workers

# Soft tissue is stretched. Otherwise bone and air decide every window that they touch.
_CT_WINDOW = (-1000, -160, 160, 1200), (0, 0.12, 0.8, 1)
_NUDGE = 1 + 1e-5  # keeps round figures such as 1.0625 mm off the borders between two roundings
_FAR_APART, _TAKEN_APART = 32, 8  # slices, in finest edges
_KEPT_VALUES = 1_000_000
_HUGE = 20_000_000  # voxels: to save memory, such a scan has no level 1 and no oversampling
_OVERSAMPLING = 1.3  # of a level, so that reading it between its voxels blurs little more
_BLUR = 0.42  # the standard deviation of a level's blur, in its edges


@dataclass(frozen=True, eq=False)
class Scan:
    """All channels of one subject on its canonical grid, from 0 to 1, with NaN where there is no value."""

    grid: Grid
    read: Callable[[], Array]  # (C, Z, Y, X) float32
    _pyramid: dict[int, Array] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, images: Sequence[Source[Volume]], coverage: Source[Volume] | None = None) -> Scan:
        """On the first image's grid. What lies outside `coverage` has no value."""
        grid = images[0].grid.canonical()

        def read() -> Array:
            channels = [read_values(image, grid, coverage) for image in images]
            for values in channels:
                apply_window(
                    values, *(_CT_WINDOW if is_hounsfield(Volume(values, grid)) else _window(values))
                )
            return np.stack(channels) if len(channels) > 1 else channels[0][None]

        return cls(grid, read)

    @property
    def channels(self) -> Array:
        return self._level(0)

    def release(self) -> None:
        """Forget the large levels, so that a whole set of scans fits in memory. They come back on demand."""
        for number in [number for number, level in self._pyramid.items() if level.size > _KEPT_VALUES]:
            del self._pyramid[number]

    @cached_property
    def spacing(self) -> Array:
        """In mm, as every length is measured here.

        Sections that lie very far apart are taken to lie closer. The height of their stack would otherwise
        be the size of the structures, and a lattice would have a few voxels in each section.
        """
        finest = self._edges.min()
        return np.where(self._edges > _FAR_APART * finest, _TAKEN_APART * finest, self._edges)

    @cached_property
    def _edges(self) -> Array:
        """In mm, rounded. An axis of a single voxel takes the finest of the others."""
        edges = np.array([to_four_digits(edge * _NUDGE) for edge in self.grid.spacing])
        return np.where(self.spatial, edges, edges[self.spatial].min())

    @cached_property
    def spatial(self) -> Array:
        """Which axes have more than one voxel."""
        return np.array(self.grid.shape) > 1

    @cached_property
    def affine(self) -> Array:
        """The rounded 4 x 4 matrix from indices to the world."""
        pose = np.round(self.grid.affine / [*self.grid.spacing, 1] * _NUDGE, 3)
        step = self.spacing.min() / 8
        pose[:3, 3] = np.rint(self.grid.affine[:3, 3] / step + 0.0123) * step
        return pose @ scaling(self._edges) + 0.0  # no negative zero

    @cached_property
    def digest(self) -> str:
        """Of all that a registration can depend on."""
        digest = hashlib.sha256(repr((self.grid.shape, self.affine.tolist())).encode())
        digest.update(self.channels.data)
        return digest.hexdigest()

    @cached_property
    def blank(self) -> bool:
        return not np.fmax.reduce(self.channels, None) > 0

    def around(self, box: Box, margin: float) -> Box:
        """`box` and so many mm around it, within the scan."""
        return grow_box(box, voxels_in(margin, self.spacing.tolist()), self.grid.shape)

    def level(self, edge: float) -> tuple[Array, Array]:
        """The channels blurred to about `edge` mm, and the matrix from our indices to theirs."""
        images = self._level(max(0, round(2 * math.log2(edge / self.spacing.min()))))
        return images, np.linalg.inv(cells(np.divide(self.grid.shape, images.shape[1:])))

    def sample(self, transform: Transform, lattice: Lattice, *, extend: bool = False) -> Array:
        """(C, Z, Y, X) values on a lattice of another scan, whose indices `transform` takes to ours."""
        images, matrix = self.level(lattice.edge)
        return transform.after(lattice.matrix).then(matrix).image(images, whole(lattice.shape), extend=extend)

    @property
    def _huge(self) -> bool:
        return math.prod(self.grid.shape) > _HUGE

    def _level(self, number: int) -> Array:
        """Each level is half an octave coarser than the last, and is made from the one an octave below."""
        if number < 0 or (number == 1 and self._huge):
            number = 0
        if not number and number not in self._pyramid:
            self._pyramid[number] = self.read()
        if number not in self._pyramid:
            below = 2 if number == 3 else number - 2  # level 1 is large, and seldom wanted
            finer = self._level(below)
            edge, before = (
                np.maximum(self.spacing, self.spacing.min() * 2 ** (n / 2)) for n in (number, below)
            )
            extent = self.spacing * self.grid.shape
            sigmas = _BLUR * np.sqrt(edge**2 - before**2) * finer.shape[1:] / extent
            wanted = np.ceil((1 if self._huge else _OVERSAMPLING) * extent / edge - 1e-6).astype(int)
            shape = np.clip(wanted, 1 + self.spatial, finer.shape[1:]).tolist()
            self._pyramid[number] = known_smoothed(finer, sigmas, shape)
        return self._pyramid[number]


def known_smoothed(images: Array, sigmas: Array, shape: Sequence[int] | None = None) -> Array:
    """As `smoothed`, among the voxels that have a value (from 0 up); NaN where those are the lesser part."""
    if not np.isnan(images.min()):
        return smoothed(images, sigmas, shape)
    known = smoothed(np.isfinite(images), sigmas, shape)
    return smoothed(np.fmax(images, 0), sigmas, shape) / np.where(known >= 0.5, known, np.float32("nan"))


@dataclass(frozen=True, eq=False)
class Lattice:
    """Covers a box of a scan."""

    shape: tuple[int, ...]
    spacing: Array  # mm
    matrix: Array  # from its indices to the scan's
    edge: float  # mm: the size of the detail that it resolves

    @classmethod
    def over(cls, scan: Scan, box: Box, edge: float) -> Lattice:
        """With voxels of about `edge` mm, or the scan's own along axes where those are larger."""
        shape = _shape(scan, box, edge)
        steps = np.divide(sizes_of(box), shape)
        return cls(shape, steps * scan.spacing, cells(steps, start_of(box)), max(edge, scan.spacing.min()))

    def grown(self, before: Array, after: Array) -> Lattice:
        """With so many more voxels at the start and at the end of each axis."""
        shape = tuple((before + self.shape + after).tolist())
        return Lattice(shape, self.spacing, self.matrix @ scaling(1, -before), self.edge)


def _shape(scan: Scan, box: Box, edge: float) -> tuple[int, ...]:
    sides = zip(sizes_of(box), scan.spacing.tolist(), strict=True)
    return tuple(min(max(round(size * own / edge * _NUDGE), 2), size) for size, own in sides)


def edge_for(scan: Scan, box: Box, voxels: float) -> float:
    """The finest edge in mm, in steps of 4%, at which a lattice over `box` has at most so many voxels."""
    edge = float(scan.spacing.min())
    while math.prod(_shape(scan, box, edge)) > voxels:
        edge *= 1.04
    return edge


def read_values(source: Source[Volume], grid: Grid, coverage: Source[Volume] | None = None) -> Array:
    """C-ordered float32 values on `grid`, NaN where they are missing, infinite or not covered."""
    image = source.read()
    values = (
        np.empty(grid.shape, np.float32) if image.covers(grid) else np.full(grid.shape, np.nan, np.float32)
    )
    if overlap := image.overlap(grid):
        inside, stored = values[overlap[0]], overlap[1]

        def copy(first: int, stop: int) -> None:
            with np.errstate(over="ignore"):
                (own := inside[first:stop])[...] = stored[first:stop]
            if stored.dtype.kind == "f":
                own[np.isinf(own)] = np.nan

        Workers.current().slabs(copy, stored.shape)
    if coverage:
        values[coverage.read().on(grid).array == 0] = np.nan
    if is_hounsfield(Volume(values, grid)):
        np.maximum(values, AIR, out=values)
    return values


def _window(channel: Array) -> tuple[Sequence[float], Sequence[float]]:
    values = channel[tuple(slice(None, None, max(1, size // 40)) for size in channel.shape)]
    values = np.sort(values[np.isfinite(values)])
    if not values.size or values[0] == values[-1]:
        return (0, 1), (0, 0)
    # The top is found among the voxels that are not background, however few those are.
    low, high = values[values.size // 200], values[-1 - np.count_nonzero(values > values[0]) // 200]
    low = low if low < high else values[0]
    return (low, high), (0, 1)


def apply_window(values: Array, intensities: Sequence[float], levels: Sequence[float]) -> None:
    """In place, as `np.interp` would give them. The first level is 0."""
    knots = np.array(intensities, np.float32)
    flat, slopes = values.reshape(-1), (np.diff(levels) / np.diff(knots)).astype(np.float32)
    Workers.current().slabs(
        lambda a, b: _ramps(flat[a:b], knots, slopes, np.empty(1024, np.float32)), flat.shape
    )


@kernel
def _ramps(values: f32_1d, knots: f32_1d, slopes: f32_1d, sums: f32_1d) -> None:
    for start in range(0, values.size, sums.size):
        part = values[start : start + sums.size]
        sums[:] = 0
        for ramp in range(slopes.size):
            low, high, slope = knots[ramp], knots[ramp + 1], slopes[ramp]
            for v in range(part.size):
                sums[v] += slope * ((low if part[v] < low else high if part[v] > high else part[v]) - low)
        for v in range(part.size):
            part[v] = sums[v]
