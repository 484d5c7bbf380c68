"""NRRD, with its voxels attached or detached."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats.header import (
    LPS,
    Header,
    data_files,
    header_lines,
    lps_affine,
    lps_geometry,
    make_grid,
    not_scalar,
    voxel_chunks,
)
from atlasfuse.io.formats.streams import Payload, compressed, damaged

_SPELLINGS = {
    "i1": "int8|int8_t|signed char",
    "u1": "uint8|uint8_t|uchar|unsigned char",
    "i2": "int16|int16_t|short|short int|signed short|signed short int",
    "u2": "uint16|uint16_t|ushort|unsigned short|unsigned short int",
    "i4": "int32|int32_t|int|signed int",
    "u4": "uint32|uint32_t|uint|unsigned int",
    "i8": "int64|int64_t|longlong|long long|long long int|signed long long|signed long long int",
    "u8": "uint64|uint64_t|ulonglong|unsigned long long|unsigned long long int",
    "f4": "float",
    "f8": "double",
}
_TYPES = {name: code for code, names in _SPELLINGS.items() for name in names.split("|")}
_ENCODINGS = {"raw": "raw", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
_ENCODINGS |= dict.fromkeys(("ascii", "text", "txt"), "text")
_MILLIMETRES = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}
_MILLIMETRES |= {"millimeter": 1, "centimeter": 10, "meter": 1000, "micron": 1e-3, "micrometer": 1e-3}
_SPACES = {  # each one's matrix to LPS
    **dict.fromkeys(("ras", "rightanteriorsuperior"), LPS),
    **dict.fromkeys(("las", "leftanteriorsuperior"), np.diag([1, -1, 1, 1])),
    **dict.fromkeys(("lps", "leftposteriorsuperior", "scannerxyz"), np.eye(4)),
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def read_header(path: Path) -> Header:
    import nrrd

    with path.open("rb") as file:
        lines = list(itertools.takewhile(bool, header_lines(path, file)))
        start = file.tell()
    # pynrrd would take a free key such as "type:=ct" for the field of that name.
    pairs = [line.partition(":=") for line in lines]
    own = [_respelled(line) for line, mark, _ in pairs if not mark]
    end = next((n for n, line in enumerate(own, 1) if line.upper().startswith("DATA FILE: LIST")), len(own))
    try:
        fields = nrrd.read_header(own[:end] or [""])
    except nrrd.NRRDError:  # its message may quote the header, which may name the patient
        raise damaged(path, "it does not begin with a valid NRRD header") from None
    if fields["type"] not in _TYPES:
        raise not_scalar(path)
    dtype = np.dtype((">" if fields.get("endian") == "big" else "<") + _TYPES[fields["type"]])
    sizes = fields["sizes"].tolist()
    spatial, affine, doubt = _geometry(path, fields)
    before, after = math.prod(sizes[: spatial[0]]), math.prod(sizes[spatial[-1] + 1 :])
    if (
        before * after * math.prod(sizes[axis] for axis in spatial) != math.prod(sizes)
        or min(before, after) > 1
    ):
        raise not_scalar(path)
    grid = make_grid(path, [sizes[axis] for axis in spatial], affine, before * after, doubt)
    files = (
        data_files(path, fields["data file"], lines[len(lines) + end - len(own) :])
        if "data file" in fields
        else [path]
    )
    share = math.prod(sizes) * dtype.itemsize // (len(files) or 1)
    payloads = tuple(_payload(file, fields, start if file == path else 0, share) for file in files)
    texts = {key: _unescape(text.strip()) for key, _, text in pairs if key.startswith("Segment")}
    return Header(path, grid, dtype, payloads, before * after, before > 1, fields=texts)


def _respelled(line: str) -> str:
    """The format allows capitals, joined names and spaces inside vectors, and pynrrd does not."""
    name, colon, value = line.partition(":")
    if not colon or line.startswith("#"):
        return line
    name = re.sub(r"^(space|axis|data|line|byte)[ _]?(?=\w)", r"\1 ", name.strip().lower())
    value = value if name == "data file" else re.sub(r"(?<=[(,])\s+|\s+(?=[),])", "", value.lower())
    return f"{'centerings' if name == 'centers' else name}: {value.strip()}"


def _geometry(path: Path, fields: Mapping[str, Any]) -> tuple[list[int], Array, str]:
    """The spatial axes, the affine, and any doubt about it."""
    rank = len(fields["sizes"])
    if "space directions" in fields:
        directions = np.array(fields["space directions"], float)
        spatial = [axis for axis in range(rank) if not np.isnan(directions[axis]).all()][:3]
        axes, origin = directions[spatial, :3], np.nan_to_num(fields.get("space origin", np.zeros(3)))[:3]
        units = fields.get("space units", [])
    else:
        kinds = fields.get("kinds", ["domain"] * rank)
        spatial = [axis for axis in range(rank) if kinds[axis] in _SPATIAL_KINDS][:3]
        unknown = np.full(rank, np.nan)
        steps, low, high = (fields.get(name, unknown) for name in ("spacings", "axis mins", "axis maxs"))
        cell = np.array([centering != "node" for centering in fields.get("centerings", ["cell"] * rank)])
        steps = np.nan_to_num(
            np.where(np.isnan(steps), (high - low) / (fields["sizes"] - 1 + cell), steps), nan=1
        )
        axes, origin = np.diag(steps[spatial]), np.nan_to_num(low + cell * steps / 2)[spatial]
        units = [fields["units"][axis] for axis in spatial] if "units" in fields else []
    scale = np.ones(4)
    for axis, unit in enumerate(units[:3]):
        spelled = unit.lower().replace("metre", "meter").removesuffix("s")
        if spelled not in _MILLIMETRES and spelled not in ("pixel", "voxel"):
            raise AtlasfuseError(f"{path} gives lengths in the unknown unit '{unit}'. Save it in mm.")
        scale[axis] = _MILLIMETRES.get(spelled, 1)
    space = re.sub(r"[\s_-]|time$|(?<=^...)t$", "", fields.get("space", ""))
    to_lps = _SPACES.get(space, np.eye(4))
    # The format has no anatomical space of two dimensions, so ITK's LPS is understood there.
    sure = "space directions" in fields and (space in _SPACES or axes.shape[1] == 2)
    doubt = "" if sure else "its header names no anatomical space, such as LPS, with space directions"
    return spatial, np.diag(scale) @ to_lps @ lps_affine(axes, origin), doubt


def _payload(path: Path, fields: Mapping[str, Any], start: int, size: int) -> Payload:
    encoding = _ENCODINGS.get(fields["encoding"])
    if encoding is None:
        raise AtlasfuseError(f"{path} uses an unsupported NRRD encoding. Save it as raw or gzip.")
    with path.open("rb") as file:
        file.seek(start)
        for _ in itertools.islice(header_lines(path, file), fields.get("line skip", 0)):
            start = file.tell()
    if fields.get("byte skip") == -1 and encoding == "raw":  # the voxels end the file
        return Payload(path, start=max(start, path.stat().st_size - size))
    return Payload(path, encoding, start, fields.get("byte skip", 0))


def _unescape(text: str) -> str:
    return re.sub(r"\\([\\n])", lambda match: "\n" if match[1] == "n" else "\\", text)


def encode(volume: Volume) -> Iterable[bytes]:
    dtype = volume.array.dtype.newbyteorder("<")
    return encode_layers(volume.grid, dtype, voxel_chunks(volume.array, dtype))


def encode_layers(
    grid: Grid, dtype: np.dtype, chunks: Iterable[bytes], count: int = 1, texts: Mapping[str, str] = {}
) -> Iterable[bytes]:
    """A file of `count` interleaved little-endian volumes, with `texts` as its key-value pairs."""
    axes, origin = lps_geometry(grid)
    *directions, place = ("(" + ",".join(map(repr, row)) + ")" for row in [*axes.tolist(), origin.tolist()])
    columns = [(str(size), step, "domain") for size, step in zip(grid.shape, directions, strict=False)]
    sizes, steps, kinds = map(
        " ".join, zip(*[(str(count), "none", "list")] * (count > 1), *columns, strict=True)
    )
    lines = [
        "NRRD0004",
        f"type: {_SPELLINGS[dtype.str[1:]].split('|')[0]}",
        f"dimension: {len(axes) + (count > 1)}",
        "space: left-posterior-superior" if len(axes) == 3 else "space dimension: 2",
        f"sizes: {sizes}",
        f"space directions: {steps}",
        f"kinds: {kinds}",
        "endian: little",
        "encoding: gzip",
        f"space origin: {place}",
        *(f"{key}:=" + text.replace("\\", "\\\\").replace("\n", "\\n") for key, text in texts.items()),
    ]
    return itertools.chain([("\n".join(lines) + "\n\n").encode(errors="replace")], compressed(chunks, "gzip"))
