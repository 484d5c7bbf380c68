"""Writing DICOM RT structure sets, unapproved and marked as automatic."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.layers import masks_in
from atlasfuse.core.naming import described
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Array, Volume, grow_box
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom import derived
from atlasfuse.io.dicom.codes import code_elements
from atlasfuse.io.dicom.derived import encode_item, image_reference, make_item
from atlasfuse.io.dicom.elements import parsing
from atlasfuse.io.dicom.files import File
from atlasfuse.io.dicom.labels import find_labels
from atlasfuse.io.dicom.library import pydicom, read_dataset
from atlasfuse.io.dicom.outlines import outlines
from atlasfuse.io.dicom.planes import Slicing
from atlasfuse.io.dicom.rtstruct import REAL_GAPS
from atlasfuse.io.dicom.series import check_drawn_on
from atlasfuse.io.dicom.stacks import Series
from atlasfuse.io.formats.header import LPS
from atlasfuse.io.formats.slicer import default_color

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_ROI_LISTS = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")
# What a new structure set says of itself. Without a date, the same inputs give the same bytes.
_OURS = {
    **dict.fromkeys(("OperatorsName", "StructureSetDate", "StructureSetTime"), ""),
    **dict.fromkeys(("Manufacturer", "StructureSetLabel"), "atlasfuse"),
    **dict.fromkeys(("SeriesNumber", "InstanceNumber"), 1),
    "SeriesDescription": derived.DESCRIPTION,
    "SoftwareVersions": __version__,
    "ApprovalStatus": "UNAPPROVED",
}
# What was true of the set that is added to, and is not of the new one.
_THEIRS = (
    *("ReviewDate", "ReviewTime", "ReviewerName", "InstanceCreationDate", "InstanceCreationTime"),
    *("InstanceCreatorUID", "SeriesDate", "SeriesTime", "ManufacturerModelName", "DeviceSerialNumber"),
    *("StationName", "StructureSetName", "DigitalSignaturesSequence", "MACParametersSequence"),
)


def original_for(path: Path, add_to: Path, series: Series) -> File:
    """The structure set that `path` is to hold too."""
    original = find_labels(add_to)
    if original.kind != "RTSTRUCT":
        raise AtlasfuseError(f"{original.path} is a SEG, and --add-to takes an RTSTRUCT.")
    if path.exists() and path.samefile(original.path):
        raise AtlasfuseError(f"the output {path} is the structure set that is added to. Choose another name.")
    check_drawn_on(original, series.grid.stack)
    if original.patient != series.grid.stack.first.patient:
        raise AtlasfuseError(f"{original.path} has another PatientID than {series.path}. Check --add-to.")
    return original


def write_rtstruct(
    path: Path,
    segmentation: Segmentation,
    series: Series,
    add_to: Path | None = None,
    probability: Callable[[int], Volume | None] = lambda label: None,
) -> None:
    with parsing(source := series.slices[0][0].path):
        header = read_dataset(source)
        dataset = _preamble(header, series)
    with parsing(source := original_for(path, add_to, series).path if add_to else source):
        if add_to:
            header = dataset = _continued(read_dataset(source), dataset)
        numbers = [int(roi.ROINumber) for roi in dataset.StructureSetROISequence]
        numbers += [int(item.ReferencedROINumber) for item in dataset.ROIContourSequence]
        numbers += [int(item.get("ObservationNumber") or 0) for item in dataset.RTROIObservationsSequence]
        taken = [str(roi.get("ROIName") or "") for roi in dataset.StructureSetROISequence]
    labelled = described(segmentation)
    own = list(labelled) if not numbers and max(labelled, default=0) < 1 << 30 else []
    structures = [*labelled.values(), *(landmark.structure for landmark in segmentation.landmarks)]
    first = max(numbers + own, default=0) + 1
    own += range(first, first + len(structures) - len(own))
    masks = zip(labelled, masks_in(segmentation, labelled), strict=True)
    drawn = [_region(mask, partial(probability, label), series) for label, mask in masks]
    drawn += [(b"".join(_points(each.points, series)), False) for each in segmentation.landmarks]
    names = derived.fitting_names([structure.name for structure in structures], taken)
    for number, name, structure, (contours, gaps) in zip(own, names, structures, drawn, strict=True):
        roi = make_item(ROINumber=number, ROIName=name, ROIGenerationAlgorithm="AUTOMATIC")
        roi.ReferencedFrameOfReferenceUID = series.grid.stack.first.frame
        if gaps:
            roi.ROIGenerationDescription = REAL_GAPS
        outline = make_item(
            ReferencedROINumber=number, ROIDisplayColor=list(structure.color or default_color(number))
        )
        if contours:
            derived.attach(outline, "ContourSequence", contours)
        observation = _observation(number, structure, _kind(name, structure, dataset, bool(add_to)))
        for keyword, entry in zip(_ROI_LISTS, (roi, outline, observation), strict=True):
            dataset[keyword].value.append(entry)
    with parsing(source):
        derived.save(path, dataset, header.get("SpecificCharacterSet"))


def _kind(name: str, structure: Structure, dataset: Any, added: bool) -> str:
    kinds = [item.get("RTROIInterpretedType") for item in dataset.RTROIObservationsSequence]
    if added and structure.kind == "EXTERNAL" and "EXTERNAL" in kinds:
        log.warning(f"'{name}' is written without a type, because a set can have only one EXTERNAL.")
        return ""
    return structure.kind if re.fullmatch(r"[A-Z0-9_ ]{1,16}", structure.kind) else ""


def _observation(number: int, structure: Structure, kind: str) -> Any:
    item = make_item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=kind)
    item.ROIInterpreter = ""
    if structure.category:
        item.SegmentedPropertyCategoryCodeSequence = [make_item(**code_elements(structure.category))]
    if structure.code:
        item.RTROIIdentificationCodeSequence = [code := make_item(**code_elements(structure.code))]
        if structure.modifier:
            code.SegmentedPropertyTypeModifierCodeSequence = [make_item(**code_elements(structure.modifier))]
    return item


def _continued(dataset: Any, fresh: Any) -> Any:
    """A new, unapproved set with all that this one holds and what it lacks, and with it as predecessor."""
    derived.texts_in(dataset)  # decodes the text, while its character set is still the one in force
    before = make_item(
        ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID
    )
    for keyword in _THEIRS:
        dataset.pop(keyword, None)
    dataset.update({**_OURS, "PredecessorStructureSetSequence": [before]})
    for element in fresh:
        dataset.setdefault(element.tag, element)
    return dataset


def _preamble(scan: Any, series: Series) -> Any:
    images = [make_item(**image_reference(series, index)) for index in range(len(series.slices))]
    study = make_item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=scan.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            make_item(SeriesInstanceUID=scan.SeriesInstanceUID, ContourImageSequence=images)
        ],
    )
    return make_item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        **derived.patient_and_study(scan),
        **_OURS,
        ReferencedFrameOfReferenceSequence=[
            make_item(FrameOfReferenceUID=scan.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        **{keyword: [] for keyword in _ROI_LISTS},
    )


def _region(mask: Volume, probability: Callable[[], Volume | None], series: Series) -> tuple[bytes, bool]:
    """A structure's contours, and whether it has gaps that a reader might take for skipped slices."""
    overlap = mask.overlap(series.grid)
    if overlap is None or not overlap[1].any():
        return b"", False
    window = grow_box(overlap[0], (1, 1, 0), series.grid.shape)
    indices, inside = derived.on_slices(mask, series, window)
    chances = derived.on_slices(own, series, window)[1] if (own := probability()) else None
    contours, used = [], []
    for index, polygons in zip(indices, outlines(inside, chances), strict=True):
        each = series.slices[index][1]
        for polygon in polygons:
            points = each.position + (polygon + np.array([window[0].start, window[1].start])) @ each.steps
            contours.append(_contour(points, "CLOSED_PLANAR", series, index))
        used += [index] * bool(polygons)
    gaps = Slicing.of(series.grid, 2).skipped(series.grid.planes[used]).any()
    return b"".join(contours), bool(gaps)


def _points(points: Array, series: Series) -> Iterator[bytes]:
    heights = np.linalg.solve(series.grid.affine, np.column_stack([points, np.ones(len(points))]).T)[2]
    for point, height in zip(points @ LPS[:3, :3], heights, strict=True):
        yield _contour(point[None], "POINT", series, int(np.abs(series.grid.planes - height).argmin()))


def _contour(points: Array, kind: str, series: Series, index: int) -> bytes:
    decimals = 3 + math.ceil(-math.log10(min(*series.grid.spacing, 1)))
    values = (points.round(decimals) + 0.0).ravel().tolist()
    return encode_item(
        ContourImageSequence=encode_item(**image_reference(series, index)),
        ContourGeometricType=kind,
        NumberOfContourPoints=str(len(points)),
        ContourData=("%.10g\\" * len(values))[:-1] % tuple(values),
    )
