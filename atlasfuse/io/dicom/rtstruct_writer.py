"""Writing DICOM RT structure sets, unapproved and marked as automatic."""

import hashlib
import io
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.layers import label_map
from atlasfuse.core.naming import described
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.contours import trace
from atlasfuse.io.dicom.series import Series, open_series, parsing, pydicom
from atlasfuse.io.formats.slicer import default_color
from atlasfuse.io.outputs import write_chunks
from atlasfuse.io.paths import is_dicom

MAX_NAME = 64  # characters
# A planning system files the structures under the patient and study that these give.
_FROM_SERIES = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyID"),
    *("StudyDate", "StudyTime", "ReferringPhysicianName", "AccessionNumber"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def referenced_series(path: Path, reference: Path | None) -> Series:
    """The series that the structure set `path` is to be drawn on."""
    if reference is None or not (reference.is_dir() or is_dicom(reference)):
        raise AtlasfuseError(
            f"{path} would be an RTSTRUCT, which must refer to a DICOM series. Give the series' folder as "
            "the target (for convert, as --reference), or write .seg.nrrd or .nii.gz."
        )
    series = open_series(reference)
    if not series.grid.frame or not series.slices[0].dataset.get("StudyInstanceUID"):
        raise AtlasfuseError(
            f"{reference} lacks the frame of reference or study UID that an RTSTRUCT must refer to. "
            "Export the series again, or write .seg.nrrd or .nii.gz."
        )
    return series


def write_rtstruct(path: Path, segmentation: Segmentation, reference: Path | None) -> None:
    series = referenced_series(path, reference)
    segmentation.grid.check_on(series.grid, "the segmentation", str(reference))
    with parsing(series.slices[0].path):
        dataset = _preamble(series)
    digest = hashlib.sha256(
        "".join([__version__, *(s.dataset.SOPInstanceUID for s in series.slices)]).encode()
    )
    structures = described(segmentation)
    names = [structure.name.replace("\\", "/") for structure in structures.values()]
    for place, (label, structure) in enumerate(structures.items()):
        number = label if max(structures) < 1 << 31 else place + 1
        name, color = _roi_name(path, names, place), list(structure.color or default_color(label))
        contours = _contours(label_map(segmentation, [label]), series)
        digest.update(
            repr((number, name, color, [each.get_item("ContourData").value for each in contours])).encode()
        )
        dataset.StructureSetROISequence.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=series.grid.frame,
                ROIName=name,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawn = {"ContourSequence": contours} if contours else {}
        dataset.ROIContourSequence.append(_item(ReferencedROINumber=number, ROIDisplayColor=color, **drawn))
        dataset.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = (
        f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, role + digest.hexdigest()).int}"
        for role in ("instance", "series")
    )
    if not all(str(text).isascii() for text in (*names, *map(dataset.get, _FROM_SERIES + _IF_PRESENT))):
        dataset.SpecificCharacterSet = "ISO_IR 192"  # only when needed, for older systems refuse UTF-8
    # Implicit VR, because the explicit form cannot hold a contour of over 64 kB.
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    content = io.BytesIO()
    dataset.save_as(content, enforce_file_format=True)
    write_chunks(path, [content.getvalue()])


def _roi_name(path: Path, names: list[str], place: int) -> str:
    """Planning systems refuse names that are too long or that repeat."""
    name = names[place]
    if len(name) > MAX_NAME or name in names[:place]:
        name = f"{name[: MAX_NAME - 6]}_{place + 1}"
        log.warning(f"{path}: '{names[place]}' is too long or used twice, and is written as '{name}'.")
    return name


def _item(**elements: Any) -> Any:
    item: Any = pydicom.Dataset()
    item.update(elements)
    # Without this pydicom would parse the contours' text into numbers, only to print them again.
    item.set_original_encoding(True, True, pydicom.charset.default_encoding)
    return item


def _image(series: Series, index: int) -> Any:
    each = series.slices[index]
    frame = (
        {"ReferencedFrameNumber": each.frame + 1}
        if "PerFrameFunctionalGroupsSequence" in each.dataset
        else {}
    )
    return _item(
        ReferencedSOPClassUID=each.dataset.SOPClassUID,
        ReferencedSOPInstanceUID=each.dataset.SOPInstanceUID,
        **frame,
    )


def _preamble(series: Series) -> Any:
    scan = series.slices[0].dataset
    images = [_image(series, index) for index in range(len(series.slices))]
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=scan.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            _item(SeriesInstanceUID=scan.SeriesInstanceUID, ContourImageSequence=images)
        ],
    )
    return _item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        **{keyword: str(scan.get(keyword) or "") for keyword in _FROM_SERIES},
        **{keyword: scan.get(keyword) for keyword in _IF_PRESENT if keyword in scan},
        Modality="RTSTRUCT",
        SeriesNumber=1,
        InstanceNumber=1,
        SeriesDescription="atlasfuse: automatic, not reviewed",
        OperatorsName="",
        Manufacturer="atlasfuse",
        SoftwareVersions=__version__,
        StructureSetLabel="atlasfuse",
        StructureSetDate="",  # the same inputs give the same bytes
        StructureSetTime="",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=series.grid.frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )


def _contours(mask: Volume, series: Series) -> list[Any]:
    overlap = mask.trimmed().overlap(series.grid)
    if overlap is None:
        return []
    (columns, rows, slices), array = overlap
    contours = []
    for index in range(slices.start, slices.stop):
        each = series.slices[index]
        for polygon in trace(array[..., index - slices.start] != 0):
            points = each.position + (polygon + np.array([columns.start, rows.start])) @ each.steps
            contours.append(_contour(points, _image(series, index)))
    return contours


def _contour(points: Array, image: Any) -> Any:
    item = _item(
        ContourImageSequence=[image], ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
    )
    text = "\\".join(f"{value:.10g}" for value in (points.round(5) + 0.0).ravel().tolist()).encode()
    text += b" " * (len(text) % 2)
    tag = pydicom.tag.Tag("ContourData")
    item[tag] = pydicom.dataelem.RawDataElement(tag, "DS", len(text), text, 0, True, True)
    return item
