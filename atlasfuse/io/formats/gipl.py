"""Guy's Image Processing Lab files, which older ITK-SNAP projects hold. Read only."""

import struct
from pathlib import Path

import numpy as np

from atlasfuse.io.formats.header import Header, lps_affine, make_grid, not_scalar
from atlasfuse.io.formats.streams import Payload, Stream, damaged

_HEADER = struct.Struct(">5H4f178x4d16xI")  # sizes and type, spacing, origin, magic number
_TYPES = {7: ">i1", 8: ">u1", 15: ">i2", 16: ">u2", 31: ">u4", 32: ">i4", 64: ">f4", 65: ">f8"}


def read_header(path: Path) -> Header:
    payload = Payload.whole(path, _HEADER.size)
    x, y, z, count, code, *geometry, magic = _HEADER.unpack(Stream(payload).read(_HEADER.size))
    if magic not in (0xEFFFE9B0, 0x2AE389B8):
        raise damaged(path, "it does not begin with a GIPL header")
    if code not in _TYPES:
        raise not_scalar(path)
    affine, count = lps_affine(np.diag(geometry[:3]), np.array(geometry[4:7])), max(count, 1)
    return Header(path, make_grid(path, (x, y, z), affine, count), np.dtype(_TYPES[code]), payload, count)
