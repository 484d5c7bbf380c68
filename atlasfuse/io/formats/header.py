"""What every format's header comes down to, and the voxels that it describes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from atlasfuse.core.volume import Array, Grid, Volume, bounding_box
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats.streams import CHUNK, Payload, Stream, damaged

MAX_VOXELS = 1 << 30  # in one 3D volume
MAX_VALUES = 1 << 33  # in all the volumes of a file
MAX_VOLUMES = 1 << 16
MAX_HEADER = 1 << 24  # bytes of a text header
LPS = np.diag([-1.0, -1, 1, 1])  # turns LPS into RAS, and back

_ZEROS = bytes(CHUNK)


class Plane(Grid):
    """The grid of a 2D file, so that a result on it is written in 2D too."""


def make_grid(path: Path, sizes: Sequence[int], affine: Array, count: int = 1, doubt: str = "") -> Grid:
    """The grid that a header describes in two or three sizes, if it is sound and within the limits."""
    shape = (*map(int, sizes), 1, 1)[:3]
    claim = " x ".join(map(str, [*sizes, count] if count != 1 else sizes))
    if min(*shape, count) < 1:
        raise damaged(path, f"its header gives a size of {claim}")
    if math.prod(shape) > MAX_VOXELS or math.prod(shape) * count > MAX_VALUES or count > MAX_VOLUMES:
        raise AtlasfuseError(
            f"{path} claims {claim} voxels. The limit is {MAX_VOXELS:,} in a volume, and {MAX_VALUES:,} "
            f"in the {MAX_VOLUMES:,} volumes that a file may hold. If the header is right, crop the image."
        )
    affine = np.array(affine, np.float64)
    with np.errstate(all="ignore"):
        if shape[2] == 1 and not affine[:3, 2].any():  # a single slice need not state its thickness
            normal = np.cross(affine[:3, 0], affine[:3, 1])
            affine[:3, 2] = normal / np.linalg.norm(normal)
        try:
            return (Plane if len(sizes) == 2 else Grid)(shape, affine, doubt=doubt)
        except AtlasfuseError as error:
            raise AtlasfuseError(f"{path} has no usable geometry: {error}. Export it again.") from None


def lps_affine(axes: Array, origin: Array) -> Array:
    """The RAS affine of LPS steps along two or three array axes (the rows), in two or three dimensions."""
    affine = np.diag([0.0, 0, 0, 1])
    affine[: axes.shape[1], : axes.shape[0]] = axes.T
    affine[: len(origin), 3] = origin
    return LPS @ affine


def lps_geometry(grid: Grid) -> tuple[Array, Array]:
    """The inverse of `lps_affine`: in two dimensions for a plane that loses nothing by it."""
    affine = LPS @ grid.affine + 0.0
    flat = isinstance(grid, Plane) and not affine[2, [0, 1, 3]].any() and abs(affine[2, 2]) == 1
    rank = 2 if flat else 3
    return affine[:rank, :rank].T, affine[:rank, 3]


def header_lines(path: Path, file: BinaryIO) -> Iterator[str]:
    """The lines of a text header. The file's position stays just past the last one taken."""
    while line := file.readline(MAX_HEADER):
        if file.tell() >= MAX_HEADER:
            raise damaged(path, f"its header does not end within {MAX_HEADER:,} bytes")
        yield line.decode(errors="replace").strip()


def data_files(path: Path, text: str, lines: Iterable[str]) -> list[Path]:
    """The files that a detached header names: one, a LIST in the next `lines`, or 's%03d.raw 1 40 1'."""
    names: Iterable[str] = [text]
    if re.fullmatch(r"LIST(\s+\d+D?)?", text, re.IGNORECASE):
        names = filter(None, lines)
    elif series := re.fullmatch(r"(.*%0?\d?d.*?)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(\s+\d+)?", text):
        first, last, step = map(int, series.groups()[1:4])
        names = (series[1] % number for number in range(first, last + (1 if step > 0 else -1), step))
    return [data_file(path, name) for name in names]


def data_file(path: Path, name: str) -> Path:
    if not (path.parent / name).is_file():
        raise AtlasfuseError(
            f"{path} goes with '{name}', which is missing. "
            "Put that file beside it, or save the image as a single file."
        )
    return path.parent / name


def not_scalar(path: Path) -> AtlasfuseError:
    return AtlasfuseError(
        f"{path} holds colour, complex or other values that are not one plain number per voxel. "
        "Save it as a scalar image."
    )


@dataclass(frozen=True, eq=False)
class Header:
    """`count` volumes on a grid, first axis fastest, one after the other unless `interleaved`."""

    path: Path
    grid: Grid
    dtype: np.dtype
    payloads: tuple[Payload, ...]  # each holds an equal share
    count: int = 1
    interleaved: bool = False
    slope: float = 1.0
    intercept: float = 0.0
    fields: Mapping[str, str] = field(default_factory=dict)  # free text, such as Slicer's segments
    _paused: list[Stream] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        values, parts = math.prod(self.grid.shape) * self.count, len(self.payloads)
        if not parts or (parts > 1 and values % (parts * self.grid.shape[0])):
            raise damaged(self.path, f"its {values:,} voxels do not divide among its {parts} data files")
        for payload in self.payloads:
            payload.check_room(values // parts * self.dtype.itemsize)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys([self.path, *(payload.path for payload in self.payloads)]))

    @property
    def scaled(self) -> bool:
        return (self.slope, self.intercept) != (1, 0)

    def stored(self, index: int = 0, *, cropped: bool = False) -> Volume:
        """One volume's unscaled values. `cropped` allows empty slices at either end to be left off."""
        shape, size = self.grid.shape, math.prod(self.grid.shape)
        if len(self.payloads) > 1 or self.payloads[0].encoding == "text":
            share = size * self.count // len(self.payloads)
            values = np.concatenate([self._all_of(payload, share) for payload in self.payloads])
            values = values[index :: self.count] if self.interleaved else values[index * size :][:size]
            return Volume(values.reshape(shape, order="F"), self.grid)
        if self.interleaved and self.count > 1:
            return self._unwoven([index])[0]
        values, used = self._consecutive(index, size)
        volume = Volume(values.reshape(shape, order="F"), self.grid)
        if not cropped:
            return volume
        slices = slice(used[0] // (size // shape[2]), used[-1] // (size // shape[2]) + 1)
        return volume.crop((slice(0, shape[0]), slice(0, shape[1]), slices))

    def all_stored(self) -> Iterable[Volume]:
        if self.interleaved and [each.encoding != "text" for each in self.payloads] == [True]:
            return self._unwoven(range(self.count))
        return map(self.stored, range(self.count))

    def read(self, index: int = 0) -> Volume:
        """One volume: integers as stored, and float32 for anything scaled or fractional."""
        array = self.stored(index).array
        with np.errstate(over="ignore", invalid="ignore"):
            if self.scaled:
                array = np.multiply(array, self.slope, dtype=np.float32)
                if self.intercept:
                    array += np.float32(self.intercept)
            elif array.dtype.kind == "f":
                array = array.astype(np.float32, copy=False)
        return Volume(array, self.grid)

    def _consecutive(self, index: int, size: int) -> tuple[Array, list[int]]:
        """The values, and ascending places that span all the non-zero ones."""
        values = np.zeros(size, self.dtype.newbyteorder("="))
        target = values.view(np.uint8)
        stream = self._stream_at(self.payloads[0].skip + index * values.nbytes)
        used, at = [], 0
        for chunk in stream.chunks(values.nbytes):
            # Memory that is never written is never mapped, and that is most of the cost of reading a mask.
            if not _ZEROS.startswith(chunk):
                target[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
                used += [at // values.itemsize, (at + len(chunk) - 1) // values.itemsize]
            at += len(chunk)
        if index == self.count - 1:
            stream.finish()
        else:
            self._paused.append(stream)
        return values if self.dtype.isnative else values.byteswap(inplace=True), used or [0]

    def _stream_at(self, position: int) -> Stream:
        """Take up where an earlier volume ended, so that a stack is inflated once a thread."""
        stream = Stream(self.payloads[0])
        for paused in sorted(self._paused, key=lambda other: -other.position):
            if paused.position <= position:
                try:
                    self._paused.remove(paused)
                except ValueError:  # another thread has taken it
                    continue
                stream = paused if paused.position <= position else stream
                break
        stream.advance(position)
        return stream

    def _unwoven(self, indices: Sequence[int]) -> list[Volume]:
        """These of the interleaved volumes, from one pass. As in `_consecutive`, zeros are not written."""
        stream, (width, height, depth) = self._stream_at(self.payloads[0].skip), self.grid.shape
        arrays = [np.zeros(self.grid.shape, self.dtype.newbyteorder("="), "F") for _ in indices]
        for z in range(depth):
            plane = np.frombuffer(stream.read(width * height * self.count * self.dtype.itemsize), self.dtype)
            plane = plane.reshape(height, width, self.count)
            used: Any = plane.max(0) if self.dtype.kind == "u" else plane.any(0)
            for array, index in zip(arrays, indices, strict=True):
                if box := bounding_box(used[:, index]):
                    array[box[0], :, z] = plane[:, box[0], index].T
        stream.finish()
        return [Volume(array, self.grid) for array in arrays]

    def _all_of(self, payload: Payload, size: int) -> Array:
        if payload.encoding != "text":
            return (
                Header(self.path, Grid((size, 1, 1), np.eye(4)), self.dtype, (payload,))
                .stored()
                .array.ravel()
            )
        words = payload.path.read_bytes()[payload.start :].replace(b",", b" ").split()
        try:
            return np.array(words[:size], self.dtype.newbyteorder("=")).reshape(size)
        except (ValueError, OverflowError):
            raise damaged(payload.path, f"it does not hold {size:,} numbers") from None


def voxel_chunks(array: Array, dtype: np.dtype) -> Iterator[Any]:
    """An array's bytes, first axis fastest, a few slices of the last axis at a time."""
    step = max(1, 4 * CHUNK // array[..., 0].size)
    for start in range(0, array.shape[-1], step):
        yield np.ascontiguousarray(array[..., start : start + step].T, dtype).data.cast("B")
