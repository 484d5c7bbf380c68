"""A file's pixels as they are stored: never inverted, and not yet rescaled."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io.dicom.elements import EXPLICIT, IMPLICIT, Item, parsing, read_elements
from atlasfuse.io.dicom.files import File

_LAYOUT = (
    *("SamplesPerPixel", "NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def read_pixels(file: File) -> Array:
    """(slices, rows, columns)."""
    dataset, (columns, rows) = read_elements(file.path), file.slices[0].size
    with parsing(file.path):
        plain = dataset.word("TransferSyntaxUID") in ("", IMPLICIT, EXPLICIT) and "PixelData" in dataset
        pixels = _plain(dataset) if plain and dataset.short("BitsAllocated") >= 8 else _decoded(file.path)
        if (across := dataset.short("Columns") // columns) > 1:
            tiles = pixels.reshape(across, rows, across, columns).swapaxes(1, 2)
            pixels = tiles.reshape(-1, rows, columns)[: len(file.slices)]
        return pixels.reshape(len(file.slices), rows, columns)


def _plain(dataset: Item) -> Array:
    bits, signed = dataset.short("BitsAllocated"), dataset.short("PixelRepresentation")
    count = dataset.short("Rows") * dataset.short("Columns") * int(dataset.number("NumberOfFrames", 1))
    pixels = np.frombuffer(dataset.view("PixelData"), f"<{'i' if signed else 'u'}{bits // 8}", count)
    unused = bits - (dataset.short("BitsStored") or bits)  # they may hold an overlay, or lack the sign
    return pixels << unused >> unused if unused > 0 else pixels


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
    with tempfile.NamedTemporaryFile(suffix=".dcm") as file:
        bare.save_as(file.name, enforce_file_format=True)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file.name, imageIO="GDCMImageIO"))
