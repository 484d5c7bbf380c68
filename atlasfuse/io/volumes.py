"""Images in any format: opened by their headers, read on demand, written whole or not at all."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Source, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats import itk, mgh, nifti, nrrd
from atlasfuse.io.formats.header import Header
from atlasfuse.io.formats.streams import compressed, damaged
from atlasfuse.io.outputs import write_chunks
from atlasfuse.io.paths import check_file, extension, header_of, is_dicom, stem

_READERS: dict[str, Callable[[Path], Header]] = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr.gz", ".hdr"), nifti.read_header),
    **dict.fromkeys((".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr"), nrrd.read_header),
    **dict.fromkeys((".mha", ".mhd"), itk.read_metaimage),
    **dict.fromkeys((".mgz", ".mgh.gz", ".mgh"), mgh.read_header),
    **dict.fromkeys((".gipl.gz", ".gipl"), itk.read_gipl),
}
_WRITERS: dict[str, Callable[[Volume], Iterable[bytes]]] = {
    ".nii.gz": lambda volume: compressed(nifti.encode(volume), "gzip"),
    ".nii": nifti.encode,
    ".nrrd": nrrd.encode,
    ".mha": itk.encode_metaimage,
    ".mgz": lambda volume: compressed(mgh.encode(volume), "gzip"),
    ".mgh": mgh.encode,
}
_SINGLE_FILE = {".nhdr": ".nrrd", ".seg.nhdr": ".seg.nrrd", ".mhd": ".mha", ".hdr": ".nii.gz"}
_SINGLE_FILE[".hdr.gz"] = ".nii.gz"


def open_header(path: Path) -> Header:
    """The checked header of a volume file."""
    check_file(path := header_of(path))
    if extension(path) not in _READERS:
        raise AtlasfuseError(
            f"{path} is not in a known format. Give NIfTI (.nii, .nii.gz, .hdr), NRRD (.nrrd, .nhdr), "
            "MetaImage (.mha, .mhd), FreeSurfer (.mgz) or DICOM."
        )
    try:
        with np.errstate(all="ignore"):
            return _READERS[extension(path)](path)
    except (ValueError, LookupError, TypeError, OverflowError):
        raise damaged(path, "its header lacks a field or has one that makes no sense") from None


def check_single(header: Header) -> None:
    """Refuse a file of several volumes."""
    if header.count > 1:
        raise AtlasfuseError(
            f"{header.path} holds {header.count} volumes (a time series, channels or overlapping segments), "
            "where one was expected. Save the one that you mean, or each channel, as a 3D file."
        )


def open_image(path: Path, *, exact: bool = False) -> Source[Volume]:
    """A 2D or 3D image file, or a DICOM series. `exact` keeps float64, which otherwise becomes float32."""
    if path.is_dir() or is_dicom(path):
        from atlasfuse.io.dicom.series import open_series

        return open_series(path).source()
    header = open_header(path)
    check_single(header)
    return Source(
        str(path), header.grid, header.stored if exact and not header.scaled else header.read, header.files
    )


def open_stack(path: Path) -> list[Source[Volume]]:
    """The 3D volumes of a 4D file. They are quickest to read in order."""
    header = open_header(path)
    names = [f"{path} (volume {index})" for index in range(header.count)] if header.count > 1 else [str(path)]
    return [
        Source(name, header.grid, functools.partial(header.read, index), header.files)
        for index, name in enumerate(names)
    ]


def check_volume_output(path: Path, others: str = "") -> None:
    """Refuse a name that `write_volume` has no format for. `others` adds the caller's own formats."""
    end = extension(path)
    if end in _SINGLE_FILE:
        raise AtlasfuseError(
            f"{path} would be two files, and a crash between them would leave a wrong image. "
            f"Write {stem(path)}{_SINGLE_FILE[end]}, the same format in one file."
        )
    if end not in _WRITERS:
        raise AtlasfuseError(
            f"{path} names no format that can be written. Use {', '.join(_WRITERS)}{others}."
        )


def write_volume(path: Path, volume: Volume) -> None:
    """Write atomically, in the format of the extension and, as far as that has it, the array's type."""
    check_volume_output(path)
    array = volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array
    array = array.astype(np.float32) if array.dtype == np.float16 else array
    write_chunks(path, _WRITERS[extension(path)](Volume(array, volume.grid)))
