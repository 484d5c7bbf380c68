"""A planning system's export, as it comes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_samples import edit, pydicom, save_patient, squares, store, structure_set
from format_samples import PATIENT, UID, box, cli, masks_of, ramp, refused, save_series

from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.atlas_sets import list_targets, open_atlases
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image


def cord(number):
    return {"Cord": squares(range(number))}


@pytest.fixture
def export(tmp_path):
    return {number: save_patient(tmp_path / f"p{number}", number, cord(number)) for number in (1, 2, 3)}


def numbers(folder):
    """Each atlas's name, with the patient that its image and its labels both show."""
    found = {}
    for atlas in open_atlases(folder):
        found[atlas.name] = number = int(atlas.images[0].read().array[0, 0, 0])
        assert np.array_equal(masks_of(atlas.labels.read())["Cord"], box((2, 6), (2, 6), (0, number)))
    return found


def targets(folder):
    return {
        name: int(open_image(path).read().array[0, 0, 0]) for name, [path] in list_targets(folder).items()
    }


def flattened(root):
    for index, file in enumerate(sorted(path for path in root.rglob("*") if path.is_file())):
        file.rename(root / f"{index * 37 % 101:04}")


def test_patients_are_named_after_their_folders(tmp_path, export, caplog):
    assert numbers(tmp_path) == targets(tmp_path) == {"p1": 1, "p2": 2, "p3": 3}
    assert np.array_equal(
        masks_of(open_segmentation(tmp_path / "p2").read())["Cord"], box((2, 6), (2, 6), (0, 2))
    )
    assert not caplog.records


def test_one_flat_folder(tmp_path, export):
    flattened(tmp_path)
    found = numbers(tmp_path)
    assert sorted(found.values()) == [1, 2, 3] and found == targets(tmp_path)
    assert not any(PATIENT["PatientID"] in name or UID in name for name in found)


def test_deeper_folders_split_series_and_sets_kept_apart(tmp_path, export):
    (tmp_path / "DICOM").mkdir()
    (tmp_path / "sets").mkdir()
    (tmp_path / "p2/more").mkdir()
    for file in export[2][::2]:
        file.rename(tmp_path / "p2/more" / file.name)
    for number in export:
        (tmp_path / f"p{number}/rt/RS1").rename(tmp_path / f"sets/{4 - number}")
        (tmp_path / f"p{number}").rename(tmp_path / f"DICOM/PA{number}")
    assert numbers(tmp_path) == targets(tmp_path) == {"PA1": 1, "PA2": 2, "PA3": 3}


def test_one_patient_id_for_all(tmp_path, export):
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        edit(file, PatientID="anonymous")
    assert numbers(tmp_path) == {"p1": 1, "p2": 2, "p3": 3}
    assert {atlas.subject for atlas in open_atlases(tmp_path)} == {None}


def test_the_media_that_pydicom_ships():
    found = list_targets(Path(pydicom.__file__).parent / "data/test_files/dicomdirtests")
    assert open_image(found["98892001"][0]).grid.shape == (16, 16, 5)


@pytest.mark.parametrize("shares_series", [False, True])
def test_the_phase_that_was_contoured_is_the_one_used(tmp_path, export, shares_series):
    same = {
        "FrameOfReferenceUID": f"{UID}202",
        "PatientID": f"{PATIENT['PatientID']}2",
        "AcquisitionNumber": 2,
    }
    same |= {"SeriesInstanceUID": f"{UID}20"} if shares_series else {}
    other = save_series(tmp_path / "p2/study/ct", ramp() + 50, series=f"{UID}21", **same)
    assert numbers(tmp_path) == targets(tmp_path) == {"p1": 1, "p2": 2, "p3": 3}
    with refused("RS1", "another series"):
        open_segmentation(tmp_path / "p2/rt/RS1", reference=open_image(other[0]).grid)
    (tmp_path / "p2/rt/RS1").unlink()
    with pytest.raises(AtlasfuseError, match=r"2 DICOM series.*IM0.*CT, 7 slices.*IM1"):
        open_image(list_targets(tmp_path)["p2"][0])


def test_a_choice_of_structure_sets_is_listed_unless_one_is_approved(tmp_path, export, caplog):
    second = store(tmp_path / "p2/RS2", structure_set(export[2], cord(5), SOPInstanceUID="2.25.5"))
    shutil.copy(tmp_path / "p1/rt/RS1", tmp_path / "p1/copy")
    cli("convert", tmp_path / "p3/rt/RS1", "--reference", tmp_path / "p3", "-o", tmp_path / "p3/ours.dcm")
    assert numbers(tmp_path) == {"p1": 1, "p3": 3}
    assert all(word in caplog.text for word in ("p2 is left out", "RS1", str(second)))
    edit(tmp_path / "p2/rt/RS1", ApprovalStatus="APPROVED")
    assert numbers(tmp_path) == {"p1": 1, "p2": 2, "p3": 3}


@pytest.mark.parametrize("size", [0, 140, 500, -20])
@pytest.mark.parametrize(
    "name, kept",
    [("rt/RP.dcm", 3), ("rt/IM7000", 3), ("study/IM8000", 3), ("rt/RS1", 2), ("study/ct/IM0002", 2)],
)
def test_a_broken_file_is_named_and_loses_nothing_else(tmp_path, export, caplog, name, kept, size):
    file = tmp_path / "p2" / name
    whole = file.read_bytes()
    file.write_bytes(whole[: min(size, len(whole) - 3)])
    found = numbers(tmp_path)
    assert len(found) == kept and {"p1", "p3"} <= found.keys()
    # With nothing in it and no namesake beside it, a file cannot be known to have been DICOM.
    assert str(file) in caplog.text or (size == 0 and name in ("study/IM8000", "rt/RS1"))
    assert not any(secret in caplog.text for secret in (*PATIENT.values(), UID))
    assert list(list_targets(tmp_path)) == ["p1", "p2", "p3"]


def test_damage_amid_the_contours_costs_one_patient(tmp_path, export, caplog):
    file = tmp_path / "p2/rt/RS1"
    file.write_bytes(file.read_bytes().replace(b"\\32.5", bytes(5), 1))
    assert numbers(tmp_path) == {"p1": 1, "p3": 3} and str(file) in caplog.text


def test_a_remark_on_many_files_is_made_once(tmp_path):
    for number in (1, 2, 3, 4):
        rois = cord(3) | {f"Wire{number}": squares([1], kind="OPEN_PLANAR")}
        save_patient(tmp_path / f"export/p{number}", number, rois)
    printed = cli("fuse", "--atlases", tmp_path / "export", "--method", "mv", "-o", tmp_path / "out.nii")
    assert printed.count("open lines") == 2 and "Wire2, Wire3, Wire4" in printed


def test_an_export_is_a_truth(tmp_path):
    for number in (1, 2):
        patient = tmp_path / f"export/p{number}"
        save_patient(patient, number, cord(number + 2))
        cli("convert", patient / "rt/RS1", "--reference", patient, "-o", tmp_path / f"ours/p{number}.seg.dcm")
    cli("convert", tmp_path / "export/p1", "-o", tmp_path / "masks")
    for result, truth, cases in (("ours", "export", 2), ("masks", "export/p1", 1)):
        cli("evaluate", tmp_path / result, tmp_path / truth, "-o", tmp_path / "scores.csv")
        header, *rows = (line.split(",") for line in (tmp_path / "scores.csv").read_text().splitlines())
        assert [float(row[header.index("dice")]) for row in rows] == [1] * cases
