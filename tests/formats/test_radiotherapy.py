"""docs/radiotherapy.md, run on a synthetic export, and replanning on a scan whose change is known."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dicom_samples import contour, errors_in, pydicom, save_patient, squares, store, structure_set
from format_samples import PATIENT, UID, cli, masks_of, save_series
from scipy import ndimage

from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = phantom_grid((44, 48, 22))
SPELLINGS = [
    ("Lt Parotid", "Rt Parotid", "Mandible"),
    ("L_Parotid", "R_Parotid", "Unterkiefer"),
    ("Parotid (L)", "Parotis re", "mandible"),
]
KINDS = {"Boost": "PTV", "Board": "SUPPORT", "Iso": "ISOCENTER"}
ISOCENTRE = np.array([25.3, 20.6, 11.2])
SHIFT = np.array([2, -1, 1])  # of the rescan, in voxels


def drawn(mask):
    contourpy = pytest.importorskip("contourpy")
    lines = (
        (z, contourpy.contour_generator(z=np.pad(plane, 1)).lines(0.5)) for z, plane in enumerate(mask.T)
    )
    return [
        contour(np.column_stack([line[:-1] - 1, np.full(len(line) - 1, z)]), affine=GRID.affine)
        for z, own in lines
        for line in own
    ]


def treatment():
    return {
        "Boost": squares(range(9, 14), 19.5, 29.5, affine=GRID.affine),
        "Board": squares(range(22), 0.5, 2.5, affine=GRID.affine),
        "Iso": [contour([ISOCENTRE], "POINT", GRID.affine)],
    }


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinic") / "export"
    for number, name in enumerate(["atlases/p01", "atlases/p02", "atlases/p03", "test/t01", "new"], 1):
        image, labels = (volume.array for volume in phantom(GRID, number, 3))
        organs = {own: drawn(labels == label) for label, own in enumerate(SPELLINGS[number % 3], 1)}
        rois = None if name == "new" else organs | treatment()
        slices = save_patient(root / name, number, rois, image, GRID.affine, kinds=KINDS)
        if name == "new":
            theirs = treatment() | {"Parotid_L": drawn(labels == 1)}
            store(root / "new/RS.dcm", structure_set(slices, theirs, KINDS, ApprovalStatus="APPROVED"))
        if name == "test/t01":
            moved = ndimage.shift(image, SHIFT, order=0, mode="nearest")
            save_series(root / "rescan", moved, GRID.affine, f"{UID}9", PatientID=f"{PATIENT['PatientID']}4")
    return root


@pytest.fixture(scope="module")
def printed(export):
    page = (Path(__file__).parents[2] / "docs/radiotherapy.md").read_text("utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("\\\n", "").splitlines()
    assert len(lines) <= 6 and "--same-subject" in lines[-1]  # five to a new patient's contours
    before = {file: file.read_bytes() for file in export.rglob("*") if file.is_file()}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(export.parent)
        output = [cli(*shlex.split(line)[1:]) for line in lines]
    assert before == {file: file.read_bytes() for file in export.rglob("*") if file.is_file()}
    return output


def test_the_report_scores_the_organs_alone(export, printed):
    report = (export.parent / "commissioning.html").read_text("utf-8")
    assert all(word in report for word in ("Parotid_L", "Parotid_R", "Bone_Mandible", "p01", "p03"))
    result = masks_of(open_segmentation(export.parent / "results/t01.dcm", reference=GRID).read())
    truth = phantom(GRID, 4, 3)[1].array
    assert len(result) == 3
    for label, name in enumerate(["Parotid_L", "Parotid_R", "Bone_Mandible"], 1):
        assert 2 * (result[name] & (truth == label)).sum() > 0.7 * (
            result[name].sum() + (truth == label).sum()
        )


def test_the_new_patient_keeps_their_structures(export, printed):
    new, theirs = (pydicom.dcmread(export.parent / name) for name in ("new.dcm", "export/new/RS.dcm"))
    assert list(new.ROIContourSequence[:4]) == list(theirs.ROIContourSequence)
    assert sorted(roi.ROIName for roi in new.StructureSetROISequence[4:]) == [
        "Bone_Mandible",
        "Parotid_L_auto",
        "Parotid_R",
    ]
    assert {each.RTROIInterpretedType for each in new.RTROIObservationsSequence[4:]} == {"ORGAN"}
    assert not errors_in(export.parent / "new.dcm")


def test_replanning_carries_all_but_the_couch(export, printed):
    earlier = open_segmentation(export / "test/t01").read()
    now = open_segmentation(export.parent / "rescan.dcm", reference=GRID).read()
    expected = {name: ndimage.shift(mask, SHIFT, order=0) for name, mask in masks_of(earlier, GRID).items()}
    masks = masks_of(now)
    assert masks.keys() == expected.keys() - {"Board"}
    assert all((mask ^ expected[name]).sum() < 0.05 * mask.sum() for name, mask in masks.items())
    assert {own.name: own for own in now.structures.values()}["Boost"] in earlier.structures.values()
    [point] = now.landmarks
    assert point.structure == replace(earlier.landmarks[0].structure, kind="ISOCENTER")
    assert np.allclose(point.points, (GRID.affine @ [*ISOCENTRE + SHIFT, 1])[:3], atol=0.7)
    volumes = json.loads((export.parent / "rescan.atlasfuse.json").read_text("utf-8"))["same_subject"][
        "volumes"
    ]
    [boost] = (row for row in volumes if row["name"] == "Boost")
    assert (
        boost["earlier_ml"] == pytest.approx(500 * GRID.voxel_ml, 1e-4) and abs(boost["change_percent"]) < 5
    )
    assert re.search(r"Boost .* [+-]\d\.\d%", printed[-1]) and not errors_in(export.parent / "rescan.dcm")


def test_replanning_refuses_another_patient(export, tmp_path):
    options = ["--same-subject", "--target", export / "rescan", "-o", tmp_path / "a.dcm"]
    assert "another PatientID" in cli("segment", *options, "--atlases", export / "atlases/p01", status=1)
    assert "one atlas" in cli("segment", *options, "--atlases", export / "atlases", status=2)


def test_no_identifier_is_given_away(export, printed):
    texts = [
        file.read_text("utf-8")
        for file in export.parent.rglob("*")
        if file.suffix in (".json", ".html", ".csv")
    ]
    assert len(texts) >= 7
    for secret in (*PATIENT.values(), "Zyxwvu", UID):
        assert not any(secret in text for text in (*texts, *printed))
