"""MetaImage and GIPL.

ITK interprets the headers, but the voxels come through our streams: for a corrupt compressed MetaImage or
a truncated GIPL file, ITK returns wrong ones without an error.
"""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Grid, Volume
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
from atlasfuse.io.formats.streams import Payload, Stream, compressed, damaged

_GIPL_BYTES = 256
_TYPES = {"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"}


def read_gipl(path: Path) -> Header:
    payload = Payload.whole(path, _GIPL_BYTES)
    grid, dtype, count, _ = _interpret(path, "a.gipl", Stream(payload).read(_GIPL_BYTES))
    grid = replace(grid, doubt="GIPL files hold no orientation")
    return Header(path, grid, dtype.newbyteorder(">"), (payload,), count)


def read_metaimage(path: Path) -> Header:
    with path.open("rb") as file:
        fields, lines = {}, header_lines(path, file)
        for key, _, value in (line.partition("=") for line in lines):
            fields[key.strip()] = value.strip()
            if "ElementDataFile" in fields:
                break
        start, name = file.tell(), fields["ElementDataFile"]
        files = [path] if name.upper() == "LOCAL" else data_files(path, name, lines)
    text = "".join(f"{key} = {value}\n" for key, value in fields.items() if key)
    unit = {"um": 1e-3, "cm": 10}.get(fields.get("DistanceUnits", ""), 1)
    grid, dtype, count, interleaved = _interpret(path, "a.mha", text.encode(), unit)
    # ITK ignores AnatomicalOrientation, and other programs follow it. RAI is its name for plain LPS axes.
    said = fields.get("AnatomicalOrientation", "").upper().strip("?")
    if said != "RAI" and not fields.keys() & {"TransformMatrix", "Orientation", "Rotation"}:
        grid = replace(grid, doubt="its header has no TransformMatrix")
    elif len(said) == 3 and said != "RAI" and np.allclose(grid.affine[:3, :3] / grid.spacing, LPS[:3, :3]):
        grid = replace(grid, doubt="its TransformMatrix and its AnatomicalOrientation contradict each other")

    def flag(*keys: str, default: str = "False") -> bool:
        return next((fields[key] for key in keys if key in fields), default)[:1] in "Tt1"

    def payload(file: Path) -> Payload:
        encoding = "raw" if flag("BinaryData", default="True") else "text"
        skip = int(fields.get("HeaderSize", 0))
        if skip == -1 and not flag("CompressedData"):  # the voxels end the file
            skip = file.stat().st_size - math.prod(grid.shape) * count * dtype.itemsize // len(files)
        skip = max(skip, start if file == path else 0)
        if flag("CompressedData"):
            encoding = "gzip" if Stream(Payload(file, start=skip)).read(2) == b"\x1f\x8b" else "zlib"
        return Payload(file, encoding, skip)

    dtype = dtype.newbyteorder(">" if flag("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<")
    return Header(path, grid, dtype, tuple(map(payload, files)), count, interleaved)


def _interpret(path: Path, name: str, header: bytes, unit: float = 1) -> tuple[Grid, np.dtype, int, bool]:
    """The grid, the type, the number of volumes, and whether they are interleaved."""
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    with tempfile.TemporaryDirectory() as folder:  # ITK goes by a file's name, and knows no capitals
        try:
            Path(folder, name).write_bytes(header)
        except OSError:
            raise AtlasfuseError(
                f"{path} could not be read: {Path(folder).parent} is full. Make room."
            ) from None
        reader.SetFileName(str(Path(folder, name)))
        try:
            reader.ReadImageInformation()
        except RuntimeError:
            raise damaged(path, "it does not begin with a valid header") from None
    sizes, channels = reader.GetSize(), reader.GetNumberOfComponents()
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    if dtype.kind == "c" or min(channels, math.prod(sizes[3:])) > 1:
        raise not_scalar(path)
    axes = (np.reshape(reader.GetDirection(), (len(sizes), -1)) * reader.GetSpacing()).T
    affine = lps_affine(axes[:3, :3] * unit, np.array(reader.GetOrigin()[:3]) * unit)
    count = channels * math.prod(sizes[3:])
    return make_grid(path, sizes[:3], affine, count), dtype, count, channels > 1


def encode_metaimage(volume: Volume) -> Iterable[bytes]:
    """ITK's own writer takes three times as long, and can miss a full disk."""
    (axes, origin), dtype = lps_geometry(volume.grid), volume.array.dtype.newbyteorder("<")
    spacing = np.linalg.norm(axes, axis=1)
    chunks = list(compressed(voxel_chunks(volume.array, dtype), "zlib"))
    geometry = {"TransformMatrix": axes / spacing[:, None], "Offset": origin, "ElementSpacing": spacing}
    lines = [
        f"ObjectType = Image\nNDims = {len(axes)}\nBinaryData = True\nBinaryDataByteOrderMSB = False",
        f"CompressedData = True\nCompressedDataSize = {sum(map(len, chunks))}",
        *(f"{key} = {' '.join(map(repr, values.ravel().tolist()))}" for key, values in geometry.items()),
        f"DimSize = {' '.join(map(str, volume.grid.shape[: len(axes)]))}",
        f"ElementType = MET_{'U' * (dtype.kind == 'u')}{_TYPES[dtype.str[1:].replace('u', 'i')]}",
        "ElementDataFile = LOCAL\n",
    ]
    return ["\n".join(lines).encode(), *chunks]
