"""Structure sets and exports as other programs write them, owing nothing to atlasfuse."""

import shutil
import subprocess

import numpy as np
import pytest
from format_samples import LPS, PATIENT, UID, UPRIGHT, ramp, save_series

pydicom = pytest.importorskip("pydicom")


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def store(path, dataset, syntax=pydicom.uid.ImplicitVRLittleEndian):
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return path


def edit(path, **elements):
    dataset = pydicom.dcmread(path)
    dataset.update(elements)
    dataset.save_as(path)


def contour(indices, kind="CLOSED_PLANAR", affine=UPRIGHT):
    points = np.column_stack([indices, np.ones(len(indices))]) @ (LPS @ affine).T
    data = points[:, :3].ravel().round(4).tolist()
    return item(ContourGeometricType=kind, NumberOfContourPoints=len(indices), ContourData=data)


def squares(slices, low=1.5, high=5.5, **options):
    corners = [(low, low), (high, low), (high, high), (low, high)]
    return [contour([(*corner, z) for corner in corners], **options) for z in slices]


def structure_set(slices, rois, kinds={}, **elements):  # noqa: B006
    """On a series' files. `rois` has each name's contours, as a mapping or as pairs."""
    scans = [pydicom.dcmread(file, stop_before_pixels=True) for file in slices]
    scan, frame = scans[0], scans[0].FrameOfReferenceUID
    images = [
        item(ReferencedSOPClassUID=s.SOPClassUID, ReferencedSOPInstanceUID=s.SOPInstanceUID) for s in scans
    ]
    study = item(
        ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1", ReferencedSOPInstanceUID=scan.StudyInstanceUID
    )
    study.RTReferencedSeriesSequence = [
        item(SeriesInstanceUID=scan.SeriesInstanceUID, ContourImageSequence=images)
    ]
    numbered = list(enumerate(rois.items() if isinstance(rois, dict) else rois, 1))
    dataset = item(
        **{keyword: scan.get(keyword) for keyword in (*PATIENT, "StudyInstanceUID", "FrameOfReferenceUID")},
        **dict.fromkeys(("PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"), ""),
        **dict.fromkeys(("ReferringPhysicianName", "PositionReferenceIndicator"), ""),
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID=f"{scan.SeriesInstanceUID}.900",
        SeriesInstanceUID=f"{scan.SeriesInstanceUID}.901",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=n,
                ROIName=name,
                ReferencedFrameOfReferenceUID=frame,
                ROIGenerationAlgorithm="MANUAL",
            )
            for n, (name, _) in numbered
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=n,
                ROIDisplayColor=[n, 20, 30],
                **({"ContourSequence": own} if own else {}),
            )
            for n, (_, own) in numbered
        ],
        RTROIObservationsSequence=[
            item(
                ObservationNumber=n,
                ReferencedROINumber=n,
                RTROIInterpretedType=kinds.get(name, "ORGAN"),
                ROIInterpreter="",
            )
            for n, (name, _) in numbered
        ],
    )
    dataset.update(elements)
    return dataset


def save_patient(folder, number, rois=None, image=None, affine=UPRIGHT, **options):
    """A CT in a subfolder, its structure set, a plan, a dose and a scout view. Returns the slices."""
    series, own = f"{UID}{number}0", {"PatientID": f"{PATIENT['PatientID']}{number}"}
    image = ramp() + number if image is None else image
    slices = save_series(folder / "study/ct", image, affine, series=series, **own)
    save_series(
        folder / "study", ramp()[..., :1], series=f"{series}8", ImageType=["", "", "LOCALIZER"], **own
    )
    dose = {"SOPClassUID": pydicom.uid.RTDoseStorage, "Modality": "RTDOSE", **own}
    save_series(folder / "rt", ramp()[..., :2], series=f"{series}7", **dose)
    store(
        folder / "rt/RP.dcm", item(SOPClassUID=pydicom.uid.RTPlanStorage, SOPInstanceUID=f"{series}.6", **own)
    )
    if rois:
        store(folder / "rt/RS1", structure_set(slices, rois, **options))
    return slices


def errors_in(path):
    """What dciodvfy calls errors."""
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dciodvfy")
    printed = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    return [line for line in printed.splitlines() if line.startswith("Error")]
