"""What each DICOM file is, where its slices lie and what it refers to."""

import functools
import itertools
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom.elements import Item, parsing, read_into
from atlasfuse.io.dicom.tags import TAGS
from atlasfuse.io.formats.header import not_scalar
from atlasfuse.io.formats.streams import damaged
from atlasfuse.io.paths import check_file, extension, is_dicom, walk

# "unknown" is a file too damaged to tell; "other" is a dose, plan, report, scout view or screen capture.
Kind = Literal["scan", "RTSTRUCT", "SEG", "other", "unknown"]

_STORAGE = "1.2.840.10008.5.1.4.1.1."
_LABELS: dict[str, Kind] = {"481.3": "RTSTRUCT", "66.4": "SEG", "66.7": "SEG"}
_SCANS = frozenset("2 2.1 2.2 4 4.1 4.4 128 128.1 130".split())  # noqa: SIM905  CT, MR and PET
_NO_SCANS = ("RTDOSE", "RTIMAGE", "RTPLAN", "CR", "DX", "SR", "REG")
# What may tell apart several volumes that share a series, such as the phases of a 4D CT.
VOLUME_KEYWORDS = (
    *("TemporalPositionIdentifier", "EchoNumbers", "AcquisitionNumber", "TriggerTime", "ImageType"),
    *("SeriesDescription", "ImageComments"),
)


@dataclass(frozen=True, eq=False)
class Slice:
    frame: int  # within a multi-frame file or a mosaic
    position: Array  # LPS, of the first pixel
    steps: Array  # (2, 3) LPS, from one column and from one row to the next
    size: tuple[int, int]  # columns, rows
    rescale: tuple[float, float]  # slope, intercept
    thickness: float

    @property
    def normal(self) -> Array:
        return (across := np.cross(*self.steps)) / np.linalg.norm(across)


@dataclass(frozen=True, eq=False)
class File:
    """`patient` and the UIDs are for comparing. No message may show them."""

    path: Path
    kind: Kind
    fault: str = ""  # the message, if it cannot be used
    damaged: bool = False
    patient: str = field(default="", repr=False)
    sop_class: str = ""
    uid: str = field(default="", repr=False)
    series: str = field(default="", repr=False)
    study: str = field(default="", repr=False)
    frame: str = field(default="", repr=False)
    modality: str = ""
    number: int | None = None  # within its series
    slices: tuple[Slice, ...] = ()
    multiframe: bool = False
    plain: tuple[int, np.dtype, int] | None = (
        None  # uncompressed pixels' place, type and number of unused bits
    )
    volume: tuple[bytes, ...] = field(default=(), repr=False)  # the values of VOLUME_KEYWORDS
    # Of a structure set or SEG: the series, images and frames of reference that it names.
    on_series: frozenset[str] = field(default=frozenset(), repr=False)
    on_images: frozenset[str] = field(default=frozenset(), repr=False)
    on_frames: frozenset[str] = field(default=frozenset(), repr=False)
    approval: str = ""
    ours: bool = False


def find_files(folder: Path, *, deep: bool = True) -> list[File]:
    """The DICOM files in a folder and, if `deep`, below it. A damaged one is listed with its fault."""
    return [file for paths in itertools.islice(walk(folder), None if deep else 1) for file in _among(paths)]


def _among(paths: list[Path]) -> Iterator[File]:
    """A file cut too short to be known as DICOM is given away by its name."""
    files = {path: read_file(path) for path in paths if not os.access(path, os.R_OK) or is_dicom(path)}
    yield from (file for file in files.values() if file.sop_class != "1.2.840.10008.1.3.10")  # a DICOMDIR
    patterns = {name_pattern(path) for path in files} if len(files) < len(paths) else set()
    for path in paths:
        if path not in files and not extension(path) and name_pattern(path) in patterns:
            fault = damaged(path, "it is named like the files beside it, but is not DICOM")
            yield File(path, "unknown", str(fault), damaged=True)


def name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def read_file(path: Path) -> File:
    """Remembered, because pairing an export and opening its parts ask for the same files again."""
    try:
        check_file(path)
        status = path.stat()
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        # Time stamps are coarse, so a file that has only just changed may change again unnoticed.
        return (_read if time.time() - status.st_ctime > 2 else _read.__wrapped__)(path, stamp)
    except AtlasfuseError as error:
        return File(path, "unknown", str(error), damaged=True)


@functools.lru_cache(1 << 15)
def _read(path: Path, stamp: object) -> File:
    dataset = Item()
    try:
        with parsing(path):
            read_into(dataset, path)
            return _described(path, dataset)
    except AtlasfuseError as error:
        file = _identified(path, dataset)
        return replace(file, fault=str(error), damaged=True)


def _identified(path: Path, dataset: Item) -> File:
    sop_class = dataset.word("SOPClassUID") or dataset.word("MediaStorageSOPClassUID")
    stored, modality = sop_class.removeprefix(_STORAGE), dataset.word("Modality")
    placed = dataset.word("ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in dataset
    stray = modality in _NO_SCANS or re.search("LOCALIZER|SCREEN|PROJECTION I", dataset.word("ImageType"))
    kind: Kind = "scan" if (placed or stored in _SCANS) and not stray else "other" if sop_class else "unknown"
    return File(
        path,
        _LABELS.get(stored, kind),
        patient=dataset.word("PatientID"),
        sop_class=sop_class,
        uid=dataset.word("SOPInstanceUID"),
        series=dataset.word("SeriesInstanceUID"),
        study=dataset.word("StudyInstanceUID"),
        frame=dataset.word("FrameOfReferenceUID"),
        modality=modality if re.fullmatch("[A-Z]{2,3}", modality) else "",
    )


def _described(path: Path, dataset: Item) -> File:
    file = _identified(path, dataset)
    needed = {"scan": "PixelData", "SEG": "PixelData", "RTSTRUCT": "ROIContourSequence"}.get(file.kind)
    if file.kind == "unknown" or (needed and needed not in dataset and "FloatPixelData" not in dataset):
        raise EOFError
    if file.kind == "other":
        return file
    if file.kind != "scan":
        return _with_references(file, dataset)
    try:
        with parsing(path):
            slices = read_slices(path, dataset)
    except AtlasfuseError as error:
        return replace(file, fault=str(error))
    return replace(
        file,
        number=int(number) if (number := dataset.word("InstanceNumber")).isdecimal() else None,
        slices=slices,
        plain=_plain(dataset),
        multiframe="PerFrameFunctionalGroupsSequence" in dataset,
        volume=tuple(map(dataset.raw, VOLUME_KEYWORDS)),
    )


def _plain(dataset: Item) -> tuple[int, np.dtype, int] | None:
    bits, kind = dataset.short("BitsAllocated"), "i" if dataset.short("PixelRepresentation") else "u"
    start, stop = dataset.places.get(TAGS["PixelData"], (0, 0))
    count = dataset.short("Rows") * dataset.short("Columns") * dataset.number("NumberOfFrames", 1)
    if not dataset.uncompressed or bits not in (8, 16, 32) or 8 * (stop - start) < count * bits:
        return None
    return start, np.dtype(f"<{kind}{bits // 8}"), bits - (dataset.short("BitsStored") or bits)


def _with_references(file: File, dataset: Item) -> File:
    frames = dataset.items("ReferencedFrameOfReferenceSequence")
    studies = [study for frame in frames for study in frame.items("RTReferencedStudySequence")]
    series = [each for study in studies for each in study.items("RTReferencedSeriesSequence")]
    series += dataset.items("ReferencedSeriesSequence") if file.kind == "SEG" else []
    lists = ("ContourImageSequence", "ReferencedInstanceSequence")
    images = [image for each in series for keyword in lists for image in each.items(keyword)]
    contours = [each for roi in dataset.items("ROIContourSequence") for each in roi.items("ContourSequence")]
    # Damage is found now, while it costs one patient, and not in the middle of a run.
    for text in (each.raw("ContourData").strip(b" \0") for each in contours):
        if text and (text.translate(None, b"0123456789.+-eE\\ ") or text.count(b"\\") % 3 != 2):
            raise ValueError
    if not images:  # some programs name the images only beside the contours
        images = [image for each in contours for image in each.items("ContourImageSequence")]
    drawn_in = {roi.word("ReferencedFrameOfReferenceUID") for roi in dataset.items("StructureSetROISequence")}
    return replace(
        file,
        on_series=frozenset(each.word("SeriesInstanceUID") for each in series) - {""},
        on_images=frozenset(image.word("ReferencedSOPInstanceUID") for image in images) - {""},
        on_frames=frozenset(drawn_in if file.kind == "RTSTRUCT" else [file.frame]) - {""},
        approval=dataset.word("ApprovalStatus"),
        ours=dataset.word("Manufacturer") == "atlasfuse",
    )


def read_slices(path: Path, dataset: Item) -> tuple[Slice, ...]:
    if dataset.short("SamplesPerPixel") > 1 or "PALETTE" in dataset.word("PhotometricInterpretation"):
        raise not_scalar(path)
    frames = dataset.items("PerFrameFunctionalGroupsSequence") or [Item()]
    if len(frames) != dataset.number("NumberOfFrames", 1):
        raise AtlasfuseError(f"{path} has frames without positions, as a time series does. Export a 3D scan.")
    shared = dataset.items("SharedFunctionalGroupsSequence")

    def holder(frame: Item, group: str) -> Item:
        return next((item for each in (frame, *shared) for item in each.items(group)), dataset)

    slices = []
    for index, frame in enumerate(frames):
        measures, values = (
            holder(frame, "PixelMeasuresSequence"),
            holder(frame, "PixelValueTransformationSequence"),
        )
        axes = holder(frame, "PlaneOrientationSequence").word("ImageOrientationPatient")
        steps = _steps(axes, measures.word("PixelSpacing"))
        rescale = values.number("RescaleSlope", 1) or 1, values.number("RescaleIntercept")
        if not math.isfinite(sum(rescale)):
            raise ValueError
        position = holder(frame, "PlanePositionSequence").numbers("ImagePositionPatient").reshape(3)
        size = dataset.short("Columns"), dataset.short("Rows")
        thickness = abs(measures.number("SpacingBetweenSlices") or measures.number("SliceThickness"))
        slices.append(Slice(index, position, steps, size, rescale, thickness))
    return _tiles(path, slices[0]) if "MOSAIC" in dataset.word("ImageType") else tuple(slices)


@functools.lru_cache
def _steps(axes: str, spacing: str) -> Array:
    """PixelSpacing gives the distance between rows first."""
    steps = np.array(axes.split("\\"), float).reshape(2, 3)
    steps *= np.array(spacing.split("\\"), float)[::-1].reshape(2, 1)
    if not np.isfinite(steps).all() or not np.linalg.det(steps @ steps.T) > 0:
        raise ValueError
    return steps


def _tiles(path: Path, whole: Slice) -> tuple[Slice, ...]:
    """A Siemens mosaic holds a volume's slices side by side, and is placed as if it were one large slice."""
    import warnings

    from atlasfuse.io.dicom.library import read_dataset

    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom import csareader

    header = csareader.get_csa_header(read_dataset(path))
    count, normal = (header and get(header) for get in (csareader.get_n_mosaic, csareader.get_slice_normal))
    if not count or normal is None or not whole.thickness:
        raise AtlasfuseError(
            f"{path} is a Siemens mosaic without the private header that places its slices. "
            "Export it again with its private elements, or as single slices."
        )
    across = math.ceil(math.sqrt(count))
    size = whole.size[0] // across, whole.size[1] // across
    first = whole.position + np.subtract(whole.size, size) / 2 @ whole.steps
    return tuple(
        replace(whole, frame=tile, position=first + tile * whole.thickness * normal, size=size)
        for tile in range(count)
    )
