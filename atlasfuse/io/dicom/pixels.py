"""A file's pixels as they are stored: never inverted, and not yet rescaled."""

import hashlib
import io
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io.dicom.elements import parsing
from atlasfuse.io.dicom.files import File

_LAYOUT = (
    *("SamplesPerPixel", "NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def open_pixels(file: File) -> Callable[[int], Array]:
    """Gives the (rows, columns) pixels of each of the file's slices."""
    count, (columns, rows) = len(file.slices), file.slices[0].size
    across = 1 if file.multiframe else math.ceil(math.sqrt(count))  # the tiles of a mosaic
    if file.plain and across == 1:
        return lambda frame: _plain(file, frame, (rows, columns))
    with parsing(file.path, "its pixels cannot be decoded"):
        pixels = _plain(file, 0, (across * rows, across * columns)) if file.plain else _decoded(file.path)
        tiles = pixels.reshape(-1 if across == 1 else across, rows, across, columns).swapaxes(1, 2)
        return tiles.reshape(max(count, across**2), rows, columns).__getitem__


def _plain(file: File, frame: int, shape: tuple[int, int]) -> Array:
    assert file.plain
    (start, dtype, unused), count = file.plain, math.prod(shape)
    with parsing(file.path):
        pixels = np.fromfile(file.path, dtype, count, offset=start + frame * count * dtype.itemsize)
        # The unused bits may hold an overlay, or lack the sign.
        return (pixels << unused >> unused if unused > 0 else pixels).reshape(shape)


def check_compressed(files: Sequence[File]) -> None:
    """Damage within compressed pixels shows only when they are decoded. That is slow, so it is done once."""
    if not (packed := {file: file.path.stat() for file in files if not file.plain}):
        return
    from atlasfuse.runtime.jit.cache import cache_folder

    stamps = [(file.uid, status.st_ino, status.st_ctime_ns) for file, status in packed.items()]
    sound = cache_folder() / "decoded" / hashlib.sha256(repr(stamps).encode()).hexdigest()
    if not sound.exists():
        for file in packed:
            open_pixels(file)
        with suppress(OSError):
            sound.mkdir(parents=True)


def _decoded(path: Path) -> Array:
    from atlasfuse.io.dicom.library import pydicom, read_dataset

    dataset = read_dataset(path, pixels=True)
    syntax = dataset.file_meta.TransferSyntaxUID
    return (
        _by_itk(dataset)
        if syntax.is_compressed and syntax != pydicom.uid.RLELossless
        else dataset.pixel_array
    )


def _by_itk(dataset: Any) -> Array:
    """ITK decodes the JPEG family without plug-ins. It also inverts and rescales, so it gets pixels alone."""
    import SimpleITK

    from atlasfuse.io.dicom.library import pydicom

    bare = pydicom.Dataset(
        {dataset[keyword].tag: dataset[keyword] for keyword in _LAYOUT if keyword in dataset}
    )
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = "2.25.1"
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    bare.save_as(content := io.BytesIO(), enforce_file_format=True)
    # A lack of room or memory must not pass for damage, which would leave an atlas out.
    with tempfile.NamedTemporaryFile(suffix=".dcm") as file:
        file.write(content.getvalue())
        file.flush()
        try:
            return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file.name, imageIO="GDCMImageIO"))
        except RuntimeError as error:
            raise MemoryError if "alloc" in str(error).replace(file.name, "") else error from None
