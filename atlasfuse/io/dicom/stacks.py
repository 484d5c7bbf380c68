"""From DICOM files to stacks of slices, and from a stack to a volume."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.files import VOLUME_KEYWORDS, File, Slice, name_pattern
from atlasfuse.io.dicom.pixels import open_pixels
from atlasfuse.io.formats.header import lps_affine, make_grid

T = TypeVar("T")

SLICE_TOLERANCE = 0.1  # how far a slice may lie from its place in an even stack, in slice steps
MAX_GAP = 8  # the widest gap that is interpolated, in the grid's slice steps


@dataclass(frozen=True, eq=False)
class Stack:
    """The files of one volume, as far as their headers tell. `fault` says why one of them is unusable."""

    files: tuple[File, ...]
    fault: str = ""
    alone: bool = True  # in its series; if not, only its images tell it from the others

    @property
    def first(self) -> File:
        return self.files[0]

    @property
    def count(self) -> int:
        return sum(len(file.slices) for file in self.files)

    @property
    def is_volume(self) -> bool:
        """Or what is left of one; and no single picture or screen capture."""
        return self.count > 1 or sum(file.damaged for file in self.files) > 1

    @functools.cached_property
    def images(self) -> frozenset[str]:
        return frozenset(file.uid for file in self.files)

    def __str__(self) -> str:
        return f"{self.first.path} ({self.first.modality or 'scan'}, {self.count} slices)"


@dataclass(frozen=True, eq=False)
class SeriesGrid(Grid):
    """A series' grid, which knows what contours must refer to, and where along axis 2 its slices lie."""

    stack: Stack = field(kw_only=True, repr=False)
    planes: Array = field(kw_only=True, repr=False)


@dataclass(frozen=True, eq=False)
class Series:
    """Slices in order, on an even grid indexed (column, row, slice)."""

    path: Path
    grid: SeriesGrid
    slices: list[tuple[File, Slice]]

    def source(self) -> Source[Volume]:
        files = dict.fromkeys([self.path, *(file.path for file, _ in self.slices)])
        return Source(str(self.path), self.grid, self.read, tuple(files))

    def read(self) -> Volume:
        """The rescaled values: int16 if they are whole and fit, otherwise float32."""
        array = np.empty((*self.grid.shape[:2], len(self.slices)), np.int16, "F")
        pixels = functools.lru_cache(1)(open_pixels)
        for index, (file, each) in enumerate(self.slices):
            stored, (slope, intercept) = pixels(file)(each.frame).T, map(float, each.rescale)
            ends = [float(end) * slope + intercept for end in (stored.min(), stored.max())]
            whole = stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
            if not (whole and max(map(abs, [slope, intercept, *ends])) < 1 << 15):
                array = array.astype(np.float32, copy=False)
            # In int16 the product may wrap round, and the sum then wraps back.
            values, number = array[..., index], array.dtype.type
            if slope != 1:
                stored = np.multiply(stored, number(slope), out=values, dtype=array.dtype, casting="unsafe")
            np.add(stored, number(intercept), out=values, dtype=array.dtype, casting="unsafe")
        return Volume(self._evened(array), self.grid)

    def _evened(self, array: Array) -> Array:
        planes, count = self.grid.planes, self.grid.shape[2]
        if np.array_equal(planes, range(count)):
            return array
        even = np.empty(self.grid.shape, array.dtype, "F")
        for index, place in enumerate(np.interp(range(count), planes, range(len(planes))).tolist()):
            below, above = array[..., int(place)], array[..., int(np.ceil(place))]
            values = below + np.float32(place % 1) * (above.astype(np.float32) - below)
            even[..., index] = np.rint(values) if array.dtype.kind == "i" else values
        return even


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def find_stacks(files: Sequence[File], apart: Callable[[File], Hashable] = lambda file: 0) -> list[Stack]:
    """The volumes among these files. Copies of a series count once, unless `apart` tells them apart."""
    stacks = []
    for series in grouped(
        (f for f in files if f.kind == "scan" and f.series), lambda f: (f.patient, f.series)
    ):
        parts = grouped(series, apart)
        for part in parts if len(parts) > 1 and _repeats(series) else [series]:
            stacks += _volumes(part)
    # A slice that is cut off before it names its series would go unmissed at either end.
    nameless = [file for file in files if file.fault and file.kind in ("scan", "unknown") and not file.series]
    for lost in nameless:
        alike = {
            (file.kind, file.series)
            for file in files
            if file.series
            and (file.path.parent, name_pattern(file.path)) == (lost.path.parent, name_pattern(lost.path))
        }
        for index, stack in enumerate(stacks):
            if alike == {("scan", stack.first.series)} and lost.path.parent in {
                f.path.parent for f in stack.files
            }:
                stacks[index] = replace(stack, fault=lost.fault)
    return stacks


def _volumes(series: list[File]) -> list[Stack]:
    # A second copy of a file is dropped. Some anonymisers give all slices one UID.
    usable = [
        own[0] for own in grouped((f for f in series if not f.fault), lambda f: (f.uid, _place(f.slices[0])))
    ]
    sound = Counter(file.uid for file in usable)
    fault = next((file.fault for file in series if file.fault and sound[file.uid] != 1), "")
    if not usable:
        return [Stack(tuple(series), fault)]
    stacks = []
    for files in _by_direction(usable):
        splits = (grouped(files, lambda f, n=n: f.volume[n]) for n in range(len(VOLUME_KEYWORDS)))  # type: ignore[misc]
        clean = (own for own in splits if len(own) < len(files) and not any(map(_repeats, own)))
        volumes = next(clean, [files]) if _repeats(files) else [files]
        stacks += [Stack(tuple(own), fault, len(volumes) == 1) for own in volumes]
    return stacks


def _by_direction(files: list[File]) -> list[list[File]]:
    """A reformatted series often begins with a picture of where its slices lie, in another plane."""
    groups: list[tuple[Array, list[File]]] = []
    steps = np.array([file.slices[0].steps for file in files])
    normals = np.cross(steps[:, 0], steps[:, 1])
    for file, normal in zip(files, normals / np.linalg.norm(normals, axis=1, keepdims=True), strict=True):
        group = next((own for theirs, own in groups if abs(theirs @ normal) > 0.9), None)
        if group is None:
            groups.append((normal, group := []))
        group.append(file)
    return [own for _, own in groups]


def _place(each: Slice) -> tuple[float, ...]:
    return tuple(round(part, 3) for part in each.position.tolist())


def _repeats(files: Sequence[File]) -> bool:
    places = [_place(file.slices[0]) for file in files if file.slices]
    return len(set(places)) < len(places)


def assemble(path: Path, stack: Stack) -> Series:
    """Uneven slices get a grid at their finer spacing. `path` is what messages call the series."""
    if stack.fault:
        raise AtlasfuseError(stack.fault)
    slices = [(file, each) for file in stack.files for each in file.slices]
    first = slices[0][1]
    odd = np.abs(np.array([each.steps for _, each in slices]) - first.steps).max((1, 2)) > 1e-3
    for (file, each), differs in zip(slices, odd, strict=True):
        if differs or each.size != first.size:
            raise AtlasfuseError(
                f"{file.path} differs from {stack.first.path.name} in size, spacing or direction, so {path} "
                "is not one stack. Move the odd slices out."
            )
    normal = first.normal
    slices.sort(key=lambda pair: pair[1].position @ normal)
    positions = np.array([each.position for _, each in slices])
    planes, step = np.zeros(1), normal * (first.thickness or 1)
    if len(slices) > 1:
        planes = _planes(path, slices, positions @ normal)
        step = (positions[-1] - positions[0]) / planes[-1]  # not along the normal if the gantry is tilted
        drift = np.linalg.norm(positions - positions[0] - np.outer(planes, step), axis=1).max()
        if drift > 1.01 * SLICE_TOLERANCE * np.linalg.norm(step):
            raise AtlasfuseError(
                f"{path} is not one stack: its slices lie up to {drift:.3g} mm from an even stack, to the "
                "side. Export the series again, or resample it."
            )
    affine = lps_affine(np.vstack([slices[0][1].steps, step]), positions[0])
    grid = make_grid(path, (*first.size, round(planes[-1]) + 1), affine)
    return Series(path, SeriesGrid(grid.shape, grid.affine, stack=stack, planes=planes), slices)


def _planes(path: Path, slices: list[tuple[File, Slice]], heights: Array) -> Array:
    """Each slice's index on the grid, which is fractional if it lies between two of the grid's."""
    gaps = np.diff(heights)

    def pair(at: int) -> str:
        return f"{slices[at][0].path.name} and {slices[at + 1][0].path.name}"

    if gaps.min() < 1e-3:
        raise AtlasfuseError(
            f"{path} has several images at one position ({pair(int(gaps.argmin()))}), as a time series or a "
            "scan with several echoes has. Keep one volume's files in the folder."
        )
    usual = float(np.sort(gaps)[(gaps.size - 1) // 2])
    # The finest spacing that lasts for three slices, and not the odd gap where two blocks meet.
    lasting = gaps[1:][np.abs(np.diff(gaps)) < SLICE_TOLERANCE * gaps[1:]]
    finest = float(lasting[lasting < 1.2 * lasting.min()].mean()) if lasting.size else usual
    span = heights[-1] - heights[0]
    for count in (len(gaps), max(round(span / finest), 1)):
        planes = (heights - heights[0]) / span * count
        misses = np.abs(planes - planes.round())
        if (misses <= SLICE_TOLERANCE).all() and (np.diff(planes.round()) == 1).all():
            return planes.round()
    at = int(gaps.argmax()) if gaps.max() > MAX_GAP * finest else _first_missing(slices, gaps, finest)
    if at is not None:
        raise AtlasfuseError(
            f"{path} has missing slices: {pair(at)} lie {gaps[at]:.4g} mm apart, and most others "
            f"{usual:.4g} mm. Export the whole series again."
        )
    log.info("%s has uneven slices, which are interpolated to %.3g mm.", path, span / count)
    snapped = np.where(misses < 0.02, planes.round(), planes)
    return snapped if (np.diff(snapped) > 0).all() else planes


def _first_missing(slices: list[tuple[File, Slice]], gaps: Array, finest: float) -> int | None:
    """A wide gap lacks slices if their numbers skip there. Without numbers, if it stands alone."""
    wide = np.flatnonzero(gaps > 1.4 * finest).tolist()
    numbers = [file.number for file, _ in slices if file.number is not None]
    jumps = [b - a for a, b in itertools.pairwise(numbers)]
    if len(numbers) == len(slices) and (min(jumps) > 0 or max(jumps) < 0):
        least = min(map(abs, jumps))
        return next((at for at in wide if abs(jumps[at]) > least), None)
    return next(iter(_lone(wide, gaps)), None)


def _lone(wide: list[int], gaps: Array) -> list[int]:
    """Those that are a multiple of the gaps on both sides. A change of spacing lasts longer."""
    beside = {at: np.delete(gaps[max(at - 1, 0) : at + 2], min(at, 1)) for at in wide}
    ratios = {at: gaps[at] / others for at, others in beside.items()}
    return [at for at, own in ratios.items() if (own > 1.5).all() and (np.abs(own - own.round()) < 0.1).all()]
