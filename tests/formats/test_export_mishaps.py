"""What goes wrong with real exports and segmentations, and what it may cost."""

import os

import nibabel
import numpy as np
import pytest
from dicom_samples import errors_in, pydicom, save_patient, squares, store, structure_set
from format_samples import SHAPE, UPRIGHT, blocks, box, cli, load, masks_of, named, ramp, save, save_series

from atlasfuse.core.layers import masks_in
from atlasfuse.core.nomenclature import standard_name
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.dicom import pixels
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = Grid(SHAPE, UPRIGHT)


@pytest.fixture
def export(tmp_path):
    return [save_patient(tmp_path / f"p{number}", number, {"Cord": squares([1, 2])}) for number in (1, 2)]


def names(folder):
    return [atlas.name for atlas in open_atlases(folder)]


@pytest.mark.parametrize("syntax", [pydicom.uid.RLELossless, pydicom.uid.JPEGLSLossless])
def test_corrupt_compressed_pixels_cost_one_patient(tmp_path, export, caplog, capfd, monkeypatch, syntax):
    for file in (*export[0], *export[1]):
        dataset = pydicom.dcmread(file)
        dataset.compress(syntax, generate_instance_uid=False)
        if file == export[1][3]:
            [frame] = pydicom.encaps.generate_frames(dataset.PixelData)
            dataset.PixelData = pydicom.encaps.encapsulate([frame[:70]])
        dataset.save_as(file)
    assert names(tmp_path) == ["p1"] and f"p2 is left out. {export[1][3]}" in caplog.text
    decoded, decode = [], pixels._decoded
    monkeypatch.setattr(pixels, "_decoded", lambda path: decoded.append(path) or decode(path))
    assert names(tmp_path) == ["p1"] and not set(decoded) & set(export[0])
    assert not capfd.readouterr().err


def test_too_few_pixels_cost_one_patient(tmp_path, export):
    dataset = pydicom.dcmread(export[1][3])
    dataset.PixelData = dataset.PixelData[:-20]
    dataset.save_as(export[1][3])
    assert names(tmp_path) == ["p1"]


def test_what_lies_beside_the_patients_costs_nothing(tmp_path, export, caplog, monkeypatch):
    save(tmp_path / "p1.nii.gz", ramp())
    save_patient(tmp_path / "$RECYCLE.BIN", 3, {"Cord": squares([1])})
    save_patient(tmp_path / "locked", 4, {"Cord": squares([1])})
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path / "locked" and access(path, mode))
    assert names(tmp_path) == ["p1", "p2"] and "locked may not be read" in caplog.text


def test_an_roi_of_another_frame_is_left_out_on_any_grid(tmp_path, caplog):
    theirs = structure_set(save_series(tmp_path, ramp()), {name: squares([2]) for name in "ABC"})
    theirs.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = "2.25.8"
    found = open_segmentation(store(tmp_path / "rs.dcm", theirs), reference=GRID).read()
    assert list(masks_of(found)) == ["B", "C"] and "left out: A" in caplog.text


def test_contours_are_not_put_on_an_image_whose_sides_are_in_doubt(tmp_path):
    contours = store(
        tmp_path / "rs.dcm", structure_set(save_series(tmp_path / "ct", ramp()), {"Eye_L": squares([2])})
    )
    image = nibabel.Nifti1Image(ramp(), UPRIGHT)
    image.set_qform(UPRIGHT * [-1, 1, 1, 1], 1)
    nibabel.save(image, doubtful := tmp_path / "a.nii")
    said = cli("convert", contours, "--reference", doubtful, "-o", tmp_path / "masks", status=1)
    assert "Eye_L has a side" in said


def test_contours_in_an_export_need_no_reference(tmp_path, export):
    store(beside := tmp_path / "p1/study/rs.dcm", pydicom.dcmread(tmp_path / "p1/rt/RS1"))
    for source, output in ((tmp_path / "p2", "a.seg.dcm"), (beside, "b.seg.dcm")):
        cli("convert", source, "-o", tmp_path / output)
        found = open_segmentation(tmp_path / output, reference=GRID).read()
        assert np.array_equal(masks_of(found)["Cord"], box((2, 6), (2, 6), (1, 3)))
    assert ".dcm" in cli("convert", beside, "-o", tmp_path / "c.rtstruct", status=1)


def test_labels_do_not_replace_a_scan_unasked(tmp_path):
    scan = save(tmp_path / "scan.nii", ramp() - 50)
    before = scan.read_bytes()
    assert "--force" in cli("convert", save(tmp_path / "labels.nii", blocks()), "-o", scan, status=1)
    assert scan.read_bytes() == before


def test_slicer_segments_of_one_name_stay_two(tmp_path):
    ours = named({"A": box((1, 3)), "B": box((5, 7))})
    ours.structures.update({1: Structure("node"), 2: Structure("node")})
    write_segmentation(tmp_path / "a.seg.nrrd", ours)
    assert "node (2)" in cli("convert", tmp_path / "a.seg.nrrd", "-o", tmp_path / "masks")
    found = masks_of(open_segmentation(tmp_path / "masks").read())
    assert np.array_equal([found["node"], found["node (2)"]], [box((1, 3)), box((5, 7))])


def test_slicers_empty_segmentation_lies_on_any_grid(tmp_path):
    write_segmentation(tmp_path / "a.seg.nrrd", named({"A": np.zeros((1, 1, 1), bool)}, np.eye(4)))
    scan = save(tmp_path / "scan.nii", ramp())
    assert "Empty" in cli("convert", tmp_path / "a.seg.nrrd", "--reference", scan, "-o", tmp_path / "b.nii")


def test_structures_that_touch_are_registered_alike_as_masks_and_as_a_map(tmp_path):
    grid = phantom_grid((30, 32, 16))
    save(tmp_path / "scan.nii", phantom(grid, 1, 3)[0].array, grid.affine)
    save(tmp_path / "atlas.nii", phantom(grid, 2, 3)[0].array, grid.affine)
    x, y, z = np.indices(grid.shape) - np.array([15, 16, 8]).reshape(3, 1, 1, 1)
    labels = (x**2 + y**2 + 3 * z**2 < 100) * (1 + (x + y / 3 > 0)).astype(np.uint8)
    cli("convert", save(tmp_path / "map.nii", labels, grid.affine), "-o", tmp_path / "masks")
    for name in ("map.nii", "masks"):
        inputs = "--target", tmp_path / "scan.nii", "--atlas", tmp_path / "atlas.nii", tmp_path / name
        cli("segment", *inputs, "--method", "mv", "--force", "-o", tmp_path / f"{name[:3]}_out.nii")
    assert np.array_equal(*(load(tmp_path / f"{name}_out.nii")[0] for name in ("map", "mas")))


def test_a_letter_after_an_organ_is_no_slip():
    assert [standard_name(name) for name in ("BladderW", "Bladdder")] == [None, "Bladder"]


@pytest.mark.parametrize("order", "CF")
def test_each_mask_equals_a_comparison(order):
    array = np.random.default_rng(0).choice([0, 0, 1, 70000], SHAPE) * box((2, 9), (1, 5), (3, 6))
    layer = Volume(np.array(array + blocks((4,)) * (array == 0), np.uint32, order=order), GRID)
    for label, mask in zip(labels := (70000, 2, 4, 1), masks_in(Segmentation(GRID, (layer,)), labels)):  # noqa: B905
        assert np.array_equal(mask.on(GRID).array, layer.array == label)


@pytest.mark.parametrize("empty", [False, True])
def test_seg_frames_that_begin_within_a_byte(tmp_path, empty):
    highdicom = pytest.importorskip("highdicom")
    files = save_series(tmp_path / "ct", ramp(shape=(7, 5, 4)), SpecificCharacterSet="ISO_IR 100")
    masks = {name: np.random.default_rng(len(name)).random((7, 5, 4)) < 0.5 - empty for name in ("A", "Öl")}
    write_segmentation(output := tmp_path / "a.seg.dcm", named(masks), reference=tmp_path / "ct")
    uids = [pydicom.dcmread(file).SOPInstanceUID for file in files]
    image = highdicom.seg.segread(output)
    theirs = image.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    ours = masks_of(open_segmentation(output).read())
    assert list(ours) == list(masks) and np.array_equal(list(ours.values()), list(masks.values()))
    assert np.array_equal(theirs.T, list(masks.values())) and not errors_in(output)
    assert image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices == 2.5
