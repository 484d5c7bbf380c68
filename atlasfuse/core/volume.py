"""Grids and volumes, and moving voxels between grids of one lattice without interpolation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from atlasfuse.errors import AtlasfuseError, GridError
from atlasfuse.runtime.arrays import Array as Array

Box = tuple[slice, ...]
T = TypeVar("T")

# Two lattices are one if no corner voxel lies further than this from its twin, in smallest voxel edges.
# Headers round their directions, and the error grows along an axis.
LATTICE_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class Grid:
    """Where voxels lie: three sizes, and the 4 x 4 affine from an array index to RAS millimetres."""

    shape: tuple[int, ...]
    affine: Array
    _: KW_ONLY
    doubt: str = ""  # why the file's header does not tell left from right
    codes: tuple[int, int] = (1, 1)  # NIfTI's names for the spaces of the sform and qform; 4 is MNI
    to_qform: Array | None = None  # from this world to that of a NIfTI qform which disagrees

    def __post_init__(self) -> None:
        affine = np.array(self.affine, np.float64)
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise AtlasfuseError(f"a grid needs three positive sizes, not {tuple(self.shape)}")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.det(affine[:3, :3]) == 0:
            raise AtlasfuseError("the voxel-to-world matrix is singular or not finite")
        affine.flags.writeable = False
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "affine", affine)

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        """Voxel edges in mm, along the array's axes."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @cached_property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @cached_property
    def anatomical_axes(self) -> tuple[int, ...]:
        """The array axes that run closest to foot-head, back-front and left-right."""
        cosines = np.abs(self.affine[:3, :3]) / self.spacing
        return max(itertools.permutations(range(3)), key=lambda axes: cosines[(2, 1, 0), axes].sum())

    def canonical(self) -> Grid:
        """The same voxels, indexed toward superior, anterior and right. Axis 0 counts axial slices."""
        return self._canonical

    @cached_property
    def _canonical(self) -> Grid:
        reindex = np.zeros((4, 4))
        reindex[3, 3] = 1
        for new, old in enumerate(self.anatomical_axes):
            forward = self.affine[2 - new, old] >= 0
            reindex[old, new] = 1 if forward else -1
            reindex[old, 3] = 0 if forward else self.shape[old] - 1
        return self._with(tuple(self.shape[axis] for axis in self.anatomical_axes), self.affine @ reindex)

    def crop(self, box: Box) -> Grid:
        """The grid of a box of explicit starts and stops, which may reach past the edges."""
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*(side.start for side in box), 1]
        return self._with(tuple(side.stop - side.start for side in box), affine)

    def _with(self, shape: tuple[int, ...], affine: Array) -> Grid:
        return Grid(shape, affine, doubt=self.doubt, codes=self.codes, to_qform=self.to_qform)

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.affine)

    def corners(self) -> Array:
        """Homogeneous indices of the eight corner voxels, 4 x 8."""
        return np.array([(*corner, 1) for corner in itertools.product(*((0, n - 1) for n in self.shape))]).T

    def index_map(self, other: Grid, name: str = "the volume", reference: str = "the target") -> Array:
        """The integer 4 x 4 matrix from this grid's indices to `other`'s: a permutation, flips and a shift.

        Raises AtlasfuseError, speaking of `name` and `reference`, if the lattices differ.
        """
        exact = other._inverse @ self.affine
        whole = np.rint(exact)
        if np.abs(exact - whole).max() < 1e-9 and np.abs(whole[:3, :3]).sum() == 3:  # as is usual
            return whole.astype(np.int64)
        mapping = np.zeros((4, 4), np.int64)
        mapping[:, 3] = np.rint(exact[:, 3])
        for mine, theirs in zip(self.anatomical_axes, other.anatomical_axes, strict=True):
            mapping[theirs, mine] = 1 if exact[theirs, mine] >= 0 else -1
        if (np.abs(np.rint(exact[:3, :3])).sum(0) == 1).all() and abs(np.linalg.det(np.rint(exact))) > 0.5:
            mapping = np.rint(exact).astype(np.int64)  # anatomical axes are ambiguous at 45 degrees
        corners = self.corners()
        gap = np.linalg.norm(self.affine @ corners - other.affine @ mapping @ corners, axis=0).max()
        if gap > LATTICE_TOLERANCE * min(other.spacing):
            raise GridError(
                f"{name} is not on the grid of {reference}: {self._differences(other, mapping, gap)}.",
                "Run 'atlasfuse register' first, or resample it.",
            )
        return mapping

    def _differences(self, other: Grid, mapping: Array, gap: float) -> str:
        """Why two lattices differ, in words. The `gap` to the nearest voxel says nothing of a large shift."""
        twins = np.abs(mapping[:3, :3]).argmax(0)  # the other's axis for each of ours
        sizes, edges = np.take(other.shape, twins), np.take(other.spacing, twins)
        cosines = (self.affine * (other.affine @ mapping))[:3, :3].sum(0) / self.spacing / edges
        angle = np.arccos(np.clip(cosines, -1, 1))
        noticeable, causes = LATTICE_TOLERANCE * min(edges) / 6, []
        if (np.abs(edges - self.spacing) * self.shape).max() > noticeable:
            own, theirs = (" x ".join(f"{edge:.6g}" for edge in each) for each in (self.spacing, edges))
            causes.append(f"its voxels are {own} mm, not {theirs}")
        if (angle * edges * self.shape).max() > noticeable:
            causes.append(f"its axes are turned by up to {np.degrees(angle.max()):.3g} degrees")
        shift = self._distance(other)
        if not causes and tuple(sizes) == self.shape:
            return f"it has the same size and spacing, but its origin lies {shift:.4g} mm away"
        causes = causes or [f"its voxels lie up to {gap:.3g} mm beside the nearest ones there"]
        return ", and ".join(causes + [f"their centres lie {shift:.4g} mm apart"] * bool(shift > max(edges)))

    def _distance(self, other: Grid) -> float:
        centres = [grid.affine @ grid.corners().mean(1) for grid in (self, other)]
        return float(np.linalg.norm(centres[0] - centres[1]))

    def box_in(self, other: Grid, name: str = "the volume", reference: str = "the target") -> Box:
        """The indices of `other` that this grid's voxels have. They may lie past `other`'s edges."""
        return self._box_by(self.index_map(other, name, reference))

    def _box_by(self, mapping: Array) -> Box:
        sides = []
        for *steps, first in mapping[:3].tolist():
            last = first + sum(step * (size - 1) for step, size in zip(steps, self.shape, strict=True))
            sides.append(slice(min(first, last), max(first, last) + 1))
        return tuple(sides)

    def check_on(
        self, other: Grid, name: str, reference: str = "the target", *, may_be_displaced: bool = False
    ) -> None:
        """Raise GridError unless this is `other`, or a crop or padding of it, in any orientation."""
        box = self.box_in(other, name, reference)
        if box == tuple(slice(0, size) for size in other.shape):
            return
        gap, off = self._distance(other), f"{name} is not on the grid of {reference}"
        if clip_box(box, other.shape) is None:
            raise GridError(f"{off}: they do not overlap, and their centres lie {gap:.4g} mm apart.")
        # A wrong origin is far likelier than a crop on one side and an equal padding on the other.
        same_size = tuple(side.stop - side.start for side in box) == other.shape
        if same_size and any(side.start for side in box) and not may_be_displaced:
            raise GridError(
                f"{off}: it has the same size, but lies {gap:.4g} mm away.",
                "Check its origin, or run 'atlasfuse register' first. "
                "If it is right, use 'atlasfuse convert --reference'.",
            )


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array on a grid. The array may have any memory order, and may be a read-only view."""

    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise AtlasfuseError(f"an array of shape {self.array.shape} is on a grid of {self.grid.shape}")

    def overlap(self, grid: Grid) -> tuple[Box, Array] | None:
        """The box of `grid` that this volume covers, and a view of its voxels there in `grid`'s axes."""
        mapping = self.grid.index_map(grid)
        extent, mapping = self.grid._box_by(mapping), mapping[:3, :3]
        box = clip_box(extent, grid.shape)
        if box is None:
            return None
        turned = self.array.transpose(np.abs(mapping).argmax(1))
        turned = turned[tuple(slice(None, None, int(sign)) for sign in mapping.sum(1))]
        return box, turned[shift_box(box, [-side.start for side in extent])]

    def covers(self, grid: Grid) -> bool:
        overlap = self.overlap(grid)
        return overlap is not None and overlap[1].shape == grid.shape

    def on(self, grid: Grid, fill: Any = 0) -> Volume:
        """These voxels on another grid of the same lattice: a view, unless `fill` has to pad it."""
        overlap = self.overlap(grid)
        if overlap is not None and overlap[1].shape == grid.shape:
            return Volume(overlap[1], grid)
        # Canonical grids are worked on in C order, and files are written in Fortran order.
        order: Any = "C" if grid.anatomical_axes == (0, 1, 2) else "F"
        array = np.zeros(grid.shape, np.result_type(self.array.dtype, fill or False), order)
        if fill != 0:
            array[...] = fill
        if overlap is not None:
            array[overlap[0]] = overlap[1]
        return Volume(array, grid)

    def crop(self, box: Box) -> Volume:
        """A view of the voxels in `box`."""
        return Volume(self.array[box], self.grid.crop(box))

    def trimmed(self) -> Volume:
        """A copy of the smallest box that holds the non-zero voxels; one voxel if there are none."""
        box = bounding_box(self.array) or (slice(0, 1),) * 3
        return Volume(self.array[box].copy("K"), self.grid.crop(box))


@dataclass(frozen=True, eq=False)
class Source(Generic[T]):
    """Something whose header has been checked and whose voxels are read, afresh, on demand."""

    name: str  # what messages call it: the path, for a file
    grid: Grid
    read: Callable[[], T]
    files: tuple[Path, ...] = ()  # all that `read` opens


def in_memory(value: Any, name: str) -> Source[Any]:
    """A source that serves a Volume or Segmentation which is already loaded."""
    return Source(name, value.grid, lambda: value)


def bounding_box(array: Array) -> Box | None:
    """The smallest box that holds the non-zero voxels, or None if there are none."""
    box = [slice(0, size) for size in array.shape]
    # Slowest axis first: each pass then reads contiguous memory, and less of it than the one before.
    for axis in np.argsort(-np.abs(array.strides)):
        others = tuple(other for other in range(array.ndim) if other != axis)
        part = array[tuple(box)]
        used = np.flatnonzero(part.max(others) if part.dtype.kind in "bu" else part.any(others))
        if not used.size:
            return None
        box[axis] = slice(int(used[0]), int(used[-1]) + 1)
    return tuple(box)


def box_around(places: Array) -> Box:
    """The smallest box that holds (3, n) indices."""
    return tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in places)


def clip_box(box: Box, shape: Iterable[int]) -> Box | None:
    """The part of `box` inside an array of this shape, or None."""
    clipped = tuple(slice(max(s.start, 0), min(s.stop, n)) for s, n in zip(box, shape, strict=True))
    return clipped if all(side.start < side.stop for side in clipped) else None


def grow_box(box: Box, margin: Iterable[int], shape: Iterable[int]) -> Box:
    """`box` with a margin on every side, kept inside an array of this shape."""
    sides = zip(box, margin, shape, strict=True)
    return tuple(slice(max(s.start - m, 0), min(s.stop + m, n)) for s, m, n in sides)


def shift_box(box: Box, by: Iterable[int]) -> Box:
    return tuple(slice(s.start + d, s.stop + d) for s, d in zip(box, by, strict=True))


def union_box(boxes: Iterable[Box]) -> Box:
    """The smallest box that holds all of `boxes`."""
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in axes)
