"""MetaImage: .mha, and .mhd beside its voxels."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array, Volume
from atlasfuse.io.formats.header import (
    Header,
    data_file,
    header_lines,
    lps_affine,
    lps_geometry,
    make_grid,
    not_scalar,
    voxel_chunks,
)
from atlasfuse.io.formats.streams import Payload, compressed

_TYPES = {"CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4"}
_TYPES |= {"LONG": "i4", "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8"}


def read_header(path: Path) -> Header:
    fields = {}
    with path.open("rb") as file:
        for line in header_lines(path, file):
            key, _, value = line.partition("=")
            fields[key.strip()] = value.strip()
            if "ElementDataFile" in fields:
                break
        start = file.tell()

    def numbers(*keys: str, default: Array) -> Array:
        return next((np.array(fields[key].split(), float) for key in keys if key in fields), default)

    def flag(key: str, default: str = "False") -> bool:
        return fields.get(key, default)[:1] in "Tt1"

    sizes = [int(size) for size in fields["DimSize"].split()]
    rank, channels = len(sizes), int(fields.get("ElementNumberOfChannels", 1))
    name = fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")
    if name not in _TYPES or min(channels, math.prod(sizes[3:])) > 1:
        raise not_scalar(path)
    big = flag("BinaryDataByteOrderMSB") or flag("ElementByteOrderMSB")
    dtype = np.dtype((">" if big else "<") + _TYPES[name])
    axes = numbers("TransformMatrix", "Orientation", "Rotation", default=np.eye(rank)).reshape(rank, rank)
    axes = axes * numbers("ElementSpacing", "ElementSize", default=np.ones(rank))[:, None]
    origin = numbers("Offset", "Origin", "Position", default=np.zeros(rank))
    unit = {"um": 1e-3, "cm": 10}.get(fields.get("DistanceUnits", ""), 1)
    count = channels * math.prod(sizes[3:])
    grid = make_grid(path, sizes[:3], lps_affine(axes[:3, :3] * unit, origin[:3] * unit), count)

    data = path
    if fields["ElementDataFile"].upper() != "LOCAL":
        data, start = data_file(path, fields["ElementDataFile"]), 0
    encoding = "zlib" if flag("CompressedData") else "raw" if flag("BinaryData", "True") else "text"
    skip = int(fields.get("HeaderSize", 0))
    if skip == -1 and encoding == "raw":  # the voxels end the file
        skip = data.stat().st_size - math.prod(sizes) * channels * dtype.itemsize
    return Header(path, grid, dtype, Payload(data, encoding, max(start, skip)), count, channels > 1)


def encode(volume: Volume) -> Iterable[bytes]:
    dtype = volume.array.dtype.newbyteorder("<")
    axes, origin = lps_geometry(volume.grid)
    spacing = np.linalg.norm(axes, axis=1)
    body = list(compressed(voxel_chunks(volume.array, dtype), "zlib"))
    fields = {
        "ObjectType": "Image",
        "NDims": len(axes),
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": True,
        "CompressedDataSize": sum(map(len, body)),
        "TransformMatrix": axes / spacing[:, None],
        "Offset": origin,
        "ElementSpacing": spacing,
        "DimSize": volume.grid.shape[: len(axes)],
        "ElementType": "MET_" + next(name for name, code in _TYPES.items() if code == dtype.str[1:]),
        "ElementDataFile": "LOCAL",
    }
    lines = (f"{key} = {' '.join(map(str, np.ravel(value).tolist()))}\n" for key, value in fields.items())
    return itertools.chain(["".join(lines).encode()], body)
