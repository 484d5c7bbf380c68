"""NIfTI-1 and NIfTI-2. Importing nibabel would take a quarter of a small case's whole run."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.formats.header import LPS, Header, Plane, data_file, make_grid, not_scalar, voxel_chunks
from atlasfuse.io.formats.streams import Payload, Stream, damaged
from atlasfuse.io.paths import extension, partner, stem

# Each field's type and offset in NIfTI-1, then in NIfTI-2.
_FIELDS = {
    "sizeof_hdr": ("i4", 0, "i4", 0),
    "magic": ("S4", 344, "S8", 4),
    "dim": ("8i2", 40, "8i8", 16),
    "datatype": ("i2", 70, "i2", 12),
    "bitpix": ("i2", 72, "i2", 14),
    "pixdim": ("8f4", 76, "8f8", 104),
    "vox_offset": ("f4", 108, "i8", 168),
    "scl_slope": ("f4", 112, "f8", 176),
    "scl_inter": ("f4", 116, "f8", 184),
    "xyzt_units": ("u1", 123, "i4", 500),
    "qform_code": ("i2", 252, "i4", 344),
    "sform_code": ("i2", 254, "i4", 348),
    "quatern": ("3f4", 256, "3f8", 352),
    "qoffset": ("3f4", 268, "3f8", 376),
    "srow": ("(3,4)f4", 280, "(3,4)f8", 400),
}
_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4"}
_TYPES |= {1024: "i8", 1280: "u8"}
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron
_SIZE_1, _SIZE_2 = 348, 540


def _layout(size: int, order: str) -> np.dtype:
    fields = {name: spec[:2] if size == _SIZE_1 else spec[2:] for name, spec in _FIELDS.items()}
    formats, offsets = zip(*fields.values(), strict=True)
    spec: Any = {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
    return np.dtype(spec).newbyteorder(order)


_LAYOUTS = {(size, order): _layout(size, order) for size in (_SIZE_1, _SIZE_2) for order in "<>"}


def read_header(path: Path) -> Header:
    payload = Payload.whole(path)
    stream = Stream(payload)
    start = stream.read(4)
    known = [key for key in _LAYOUTS if np.frombuffer(start, f"{key[1]}i4")[0] == key[0]]
    if not known:
        raise damaged(path, "it does not begin with a NIfTI header")
    size, order = known[0]
    fields = np.frombuffer(start + stream.read(size - 4), _LAYOUTS[size, order])[0]
    offset = int(fields["vox_offset"])
    if fields["magic"][:2] == b"n+":
        payload = replace(payload, skip=max(offset, size + 4))
    elif not extension(path).startswith(".hdr"):
        raise damaged(path, "it does not begin with a NIfTI header")
    else:
        voxels = partner(path, "img")
        payload = Payload.whole(voxels if voxels != path else data_file(path, f"{stem(path)}.img"), offset)
    rank, *sizes = fields["dim"].tolist()
    if not 1 <= rank <= 7:
        raise damaged(path, f"its header gives {rank} dimensions")
    if fields["datatype"] not in _TYPES:
        raise not_scalar(path)
    slope, intercept = float(fields["scl_slope"]), float(fields["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        slope, intercept = 1.0, 0.0
    count = math.prod(sizes[3:rank])
    grid = _grid(path, fields, sizes[: min(rank, 3)], count)
    dtype = np.dtype(order + _TYPES[fields["datatype"]])
    return Header(
        path, grid, dtype, (payload,), count, False, slope, intercept if math.isfinite(intercept) else 0
    )


def _grid(path: Path, fields: Any, sizes: list[int], count: int) -> Grid:
    edges = np.abs(fields["pixdim"][1:4].astype(float))
    edges[edges == 0] = 1
    if fields["magic"][:2] not in (b"n+", b"ni"):
        if path.with_name(f"{stem(path)}.mat").exists():
            raise AtlasfuseError(f"{path} is an Analyze file that SPM's .mat places. Save it as NIfTI there.")
        doubt = "it is an Analyze file, which holds no orientation"
        return make_grid(path, sizes, np.diag([*edges * [-1, 1, 1], 1]), count, doubt)
    units = np.diag([*[_MILLIMETRES.get(fields["xyzt_units"] & 7, 1.0)] * 3, 1])
    qform = np.eye(4)
    qform[:3, :3] = _rotation(fields["quatern"]) * edges * [1, 1, -1 if fields["pixdim"][0] < 0 else 1]
    qform[:3, 3] = fields["qoffset"]
    sform, qform = units @ np.vstack([fields["srow"], [0, 0, 0, 1]]), units @ qform
    s_code, q_code = (max(int(fields[name]), 0) for name in ("sform_code", "qform_code"))
    s_code *= bool(sform[:3, :3].any())  # some writers set the code alone
    if not (s_code or q_code):
        doubt = "its header has neither a qform nor an sform"
        return replace(make_grid(path, sizes, units @ LPS @ np.diag([*edges, 1]), count, doubt), codes=(0, 0))
    grid = make_grid(path, sizes, sform if s_code else qform, count)
    gap = np.linalg.norm((qform - grid.affine) @ grid.corners(), axis=0).max()
    # A quaternion in single precision is coarse near half a turn, so small gaps mean nothing.
    if not (q_code and gap > min(grid.spacing) / 4):
        return replace(grid, codes=(s_code or q_code,) * 2)
    to_qform = qform @ np.linalg.inv(grid.affine)
    grid = replace(grid, codes=(s_code, q_code), to_qform=to_qform)
    if to_qform[0, 0] < 0 or (np.linalg.det(to_qform) < 0 and min(grid.shape) > 1):
        return replace(grid, doubt="its sform and its qform mirror each other")
    log.warning(f"{path}: its qform and sform disagree by up to {gap:.3g} mm; following the sform.")
    return grid


def _rotation(quaternion: Array) -> Array:
    vector = quaternion.astype(float)
    rest = 1 - vector @ vector
    a, (b, c, d) = (math.sqrt(rest), vector) if rest > 1e-7 else (0, vector / np.linalg.norm(vector))
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    return np.eye(3) + 2 * a * cross + 2 * cross @ cross


def _quaternion(rotation: Array) -> Array:
    """(b, c, d), from the best-conditioned row of the matrix 4 q q^T."""
    turn = (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)]
    products = np.empty((4, 4))
    products[0] = products[:, 0] = 1 + np.trace(rotation), *turn
    products[1:, 1:] = rotation + rotation.T + (1 - np.trace(rotation)) * np.eye(3)
    row = products[products.diagonal().argmax()]
    return row[1:] / np.linalg.norm(row) * (-1 if row[0] < 0 else 1)


def encode(volume: Volume) -> Iterable[bytes]:
    grid, dtype = volume.grid, volume.array.dtype.newbyteorder("<")
    size = _SIZE_1 if max(grid.shape) < 1 << 15 else _SIZE_2
    buffer = bytearray(size + 4)
    fields = np.frombuffer(buffer, _LAYOUTS[size, "<"], 1)[0]
    # The target's forms are kept as they were, so that any viewer lays the result where it lays the target.
    qform = grid.affine if grid.to_qform is None else grid.to_qform @ grid.affine
    edges = np.linalg.norm(qform[:3, :3], axis=0)
    unplaced = not any(grid.codes) and np.allclose(grid.affine, LPS @ np.diag([*edges, 1]))
    s_code, q_code = grid.codes if unplaced or all(grid.codes) else (1, 1)
    rotation = qform[:3, :3] / edges
    handedness = np.sign(np.linalg.det(rotation))
    rotation[:, 2] *= handedness
    values = {
        "sizeof_hdr": size,
        "magic": b"n+1" if size == _SIZE_1 else b"n+2\0\r\n\x1a\n",
        "dim": [2 if isinstance(grid, Plane) else 3, *grid.shape, 1, 1, 1, 1],
        "datatype": next(code for code, name in _TYPES.items() if name == dtype.str[1:]),
        "bitpix": 8 * dtype.itemsize,
        "pixdim": [handedness, *edges, 1, 1, 1, 1],
        "vox_offset": len(buffer),
        "scl_slope": 1,
        "xyzt_units": 2,
        "sform_code": s_code,
        "srow": grid.affine[:3] + 0.0,
    }
    if np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-4):  # a qform cannot express shear
        values |= {
            "qform_code": q_code,
            "quatern": _quaternion(rotation) + 0.0,
            "qoffset": qform[:3, 3] + 0.0,
        }
    for name, value in values.items():
        fields[name] = value
    return itertools.chain([bytes(buffer)], voxel_chunks(volume.array, dtype))
