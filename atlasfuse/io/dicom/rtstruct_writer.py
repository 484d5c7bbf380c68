"""Writing DICOM RT structure sets, unapproved and marked as automatic."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.layers import label_map
from atlasfuse.core.naming import described
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Array, Volume, grow_box
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom import derived
from atlasfuse.io.dicom.codes import code_elements
from atlasfuse.io.dicom.elements import IMPLICIT, parsing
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
    if not structures and not numbers:
        raise AtlasfuseError("there is no structure to write, and DICOM needs one. Write .nii.gz.")
    first = max(numbers + own, default=0) + 1
    own += range(first, first + len(structures) - len(own))
    drawn = [
        _region(label_map(segmentation, [label]), partial(probability, label), series) for label in labelled
    ]
    drawn += [(b"".join(_points(each.points, series)), False) for each in segmentation.landmarks]
    names = derived.fitting_names([structure.name for structure in structures], taken)
    for number, name, structure, (contours, gaps) in zip(own, names, structures, drawn, strict=True):
        roi = _item(ROINumber=number, ROIName=name, ROIGenerationAlgorithm="AUTOMATIC")
        roi.ReferencedFrameOfReferenceUID = series.grid.stack.first.frame
        if gaps:
            roi.ROIGenerationDescription = REAL_GAPS
        outline = _item(
            ReferencedROINumber=number, ROIDisplayColor=list(structure.color or default_color(number))
        )
        if contours:
            tag = pydicom.tag.Tag("ContourSequence")
            outline[tag] = pydicom.dataelem.RawDataElement(tag, "SQ", len(contours), contours, 0, True, True)
        observation = _observation(number, structure, _kind(name, structure, dataset, bool(add_to)))
        for keyword, item in zip(_ROI_LISTS, (roi, outline, observation), strict=True):
            dataset[keyword].value.append(item)
    with parsing(source):
        # Implicit VR, because the explicit form cannot hold a contour of over 64 kB.
        derived.save(path, dataset, IMPLICIT, header.get("SpecificCharacterSet"))


def _kind(name: str, structure: Structure, dataset: Any, added: bool) -> str:
    kinds = [item.get("RTROIInterpretedType") for item in dataset.RTROIObservationsSequence]
    if added and structure.kind == "EXTERNAL" and "EXTERNAL" in kinds:
        log.warning(f"'{name}' is written without a type, because a set can have only one EXTERNAL.")
        return ""
    return structure.kind if re.fullmatch(r"[A-Z0-9_ ]{1,16}", structure.kind) else ""


def _observation(number: int, structure: Structure, kind: str) -> Any:
    item = _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=kind)
    item.ROIInterpreter = ""
    if structure.category:
        item.SegmentedPropertyCategoryCodeSequence = [_item(**code_elements(structure.category))]
    if structure.code:
        item.RTROIIdentificationCodeSequence = [code := _item(**code_elements(structure.code))]
        if structure.modifier:
            code.SegmentedPropertyTypeModifierCodeSequence = [_item(**code_elements(structure.modifier))]
    return item


def _item(**elements: Any) -> Any:
    item: Any = pydicom.Dataset()
    item.update(elements)
    # Without this pydicom would parse the contours' text into numbers, only to print them again.
    item.set_original_encoding(True, True, pydicom.charset.default_encoding)
    return item


def _continued(dataset: Any, fresh: Any) -> Any:
    """A new, unapproved set with all that this one holds and what it lacks, and with it as predecessor."""
    derived.texts_in(dataset)  # decodes the text, while its character set is still the one in force
    before = _item(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID)
    for keyword in _THEIRS:
        dataset.pop(keyword, None)
    dataset.update({**_OURS, "PredecessorStructureSetSequence": [before]})
    for element in fresh:
        dataset.setdefault(element.tag, element)
    return dataset


def _image(series: Series, index: int) -> dict[str, str]:
    file, each = series.slices[index]
    frame = {"ReferencedFrameNumber": str(each.frame + 1)} if file.multiframe else {}
    return {"ReferencedSOPClassUID": file.sop_class, "ReferencedSOPInstanceUID": file.uid, **frame}


def _preamble(scan: Any, series: Series) -> Any:
    images = [_item(**_image(series, index)) for index in range(len(series.slices))]
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=scan.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            _item(SeriesInstanceUID=scan.SeriesInstanceUID, ContourImageSequence=images)
        ],
    )
    return _item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        **derived.patient_and_study(scan),
        **_OURS,
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=scan.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        **{keyword: [] for keyword in _ROI_LISTS},
    )


def _region(mask: Volume, probability: Callable[[], Volume | None], series: Series) -> tuple[bytes, bool]:
    """A structure's contours, and whether it has gaps that a reader might take for skipped slices."""
    overlap = mask.trimmed().overlap(series.grid)
    if overlap is None or not overlap[1].any():
        return b"", False
    window = grow_box(overlap[0], (1, 1, 0), series.grid.shape)
    indices, inside = derived.on_slices(mask, series, window)
    chances = derived.on_slices(own, series, window)[1] if (own := probability()) else None
    contours, used = [], []
    for index, polygons in zip(indices, outlines(inside != 0, chances), strict=True):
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
    """Encoded here: pydicom would take longer over thousands of these items than all the rest takes."""
    decimals = 3 + math.ceil(-math.log10(min(*series.grid.spacing, 1)))
    values = (points.round(decimals) + 0.0).ravel().tolist()
    return _encoded(
        ContourImageSequence=_encoded(**_image(series, index)),
        ContourGeometricType=kind,
        NumberOfContourPoints=str(len(points)),
        ContourData=("%.10g\\" * len(values))[:-1] % tuple(values),
    )


def _encoded(**elements: str | bytes) -> bytes:
    """An item in implicit VR. The elements come in the order of their tags."""
    body = b""
    for keyword, value in elements.items():
        content = value if isinstance(value, bytes) else value.encode("latin-1")
        content += (b"\0" if keyword.endswith("UID") else b" ") * (len(content) % 2)
        tag = pydicom.datadict.keyword_dict[keyword]
        body += struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(content)) + content
    return struct.pack("<HHI", 0xFFFE, 0xE000, len(body)) + body
