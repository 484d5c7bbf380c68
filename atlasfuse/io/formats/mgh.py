"""FreeSurfer's .mgh and .mgz."""

import itertools
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats.header import Header, make_grid, not_scalar, voxel_chunks
from atlasfuse.io.formats.streams import Payload, Stream, damaged

# Version, three sizes, frames, type, degrees of freedom, a flag for the geometry; spacing, axes and centre.
_HEADER = struct.Struct(">7ih15f194x")
_TYPES = {0: ">u1", 4: ">i2", 1: ">i4", 3: ">f4", 10: ">u2"}
_CORONAL = (1, 1, 1, -1, 0, 0, 0, 0, -1, 0, 1, 0, 0, 0, 0)  # FreeSurfer's geometry when none is given


def read_header(path: Path) -> Header:
    payload = Payload.whole(path, _HEADER.size)
    version, x, y, z, count, code, _, placed, *geometry = _HEADER.unpack(Stream(payload).read(_HEADER.size))
    if version & 0xFF != 1:  # the higher bytes hold an intent code
        raise damaged(path, "it does not begin with an MGH header")
    if code not in _TYPES:
        raise not_scalar(path)
    spacing, *axes, centre = np.reshape(geometry if placed > 0 else _CORONAL, (5, 3))
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(axes) * spacing
    affine[:3, 3] = centre - affine[:3, :3] @ [x, y, z] / 2
    return Header(path, make_grid(path, (x, y, z), affine, count), np.dtype(_TYPES[code]), payload, count)


def encode(volume: Volume) -> Iterable[bytes]:
    grid, array = volume.grid, volume.array
    # Older FreeSurfer reads no uint16, so integers go in the first of its three types that holds them.
    code = (
        3 if array.dtype.kind == "f" else next((c for c in (0, 4) if np.can_cast(array.dtype, _TYPES[c])), 1)
    )
    if code == 1 and not -(1 << 31) <= int(array.min()) <= int(array.max()) < 1 << 31:
        raise AtlasfuseError(f"MGH files cannot hold the value {array.max()}. Write .nii.gz or .nrrd.")
    axes = (grid.affine[:3, :3] / grid.spacing).T
    centre = grid.affine[:3] @ [*np.divide(grid.shape, 2), 1]
    header = _HEADER.pack(1, *grid.shape, 1, code, 0, 1, *grid.spacing, *axes.ravel(), *centre)
    return itertools.chain([header], voxel_chunks(array, np.dtype(_TYPES[code])), [bytes(20)])
