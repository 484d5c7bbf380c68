"""What a structure set may hold, and what must survive in those that we write and in SEG."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from dicom_samples import contour, edit, errors_in, item, pydicom, squares, store, structure_set
from format_samples import OBLIQUE, SHAPE, UID, UPRIGHT, box, cli, masks_of, named, ramp, refused, save_series
from numpy.testing import assert_equal

from atlasfuse.core.structures import Code
from atlasfuse.core.volume import Grid
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image

FMA = {"CodeValue": "7647", "CodingSchemeDesignator": "FMA", "CodeMeaning": "Spinal cord"}
DETAILS = {"CodingSchemeVersion": "3.2", "MappingResource": "99VMS", "ContextGroupVersion": "20161209"}
DETAILS |= {"ContextIdentifier": "VMS011"}


def square(*slices):
    return box((2, 6), (2, 6), slices)


@pytest.fixture
def slices(tmp_path):
    return save_series(tmp_path / "ct", ramp())


@pytest.fixture
def read(tmp_path, slices, caplog):
    caplog.set_level(logging.INFO, "atlasfuse")

    def masks(rois, change=lambda dataset: None):
        change(dataset := structure_set(slices, rois))
        return masks_of(open_segmentation(store(tmp_path / "rs.dcm", dataset)).read())

    return masks


def test_skipped_slices_are_filled_in_but_a_gap_between_pieces_is_not(read, caplog):
    cone = squares([1], 1.5, 8.5) + squares([3], 3.5, 6.5)
    nerve = squares([0], 0.5, 2.5) + squares([2], 2.5, 4.5) + squares([4], 4.5, 6.5)
    masks = read({"Third": squares([0, 3, 6]), "Two": squares([0, 1, 2, 4, 5]), "Cone": cone, "Nerve": nerve})
    assert np.array_equal(masks["Third"], square(0, 7))
    assert np.array_equal(masks["Two"], square(0, 3) | square(4, 6))
    assert np.array_equal(masks["Cone"][:, 5, 2], box((3, 8), shape=12))
    assert all(np.array_equal(masks["Nerve"][..., z], box(*[(z + 1, z + 3)] * 2)[..., 0]) for z in range(5))
    assert "filled in: Third, Cone, Nerve" in caplog.text


def test_our_own_gaps_stay(tmp_path, slices):
    masks = {"Ribs": square(0, 1) | square(2, 3) | square(4, 5)}
    write_segmentation(tmp_path / "rs.dcm", named(masks), reference=tmp_path / "ct")
    assert_equal(masks_of(open_segmentation(tmp_path / "rs.dcm").read()), masks)


def test_odd_rois_are_named_and_block_nothing(read, caplog):
    sagittal = [contour([(x, 1.5, 0.5), (x, 5.5, 0.5), (x, 5.5, 3.5), (x, 1.5, 3.5)]) for x in (2, 3, 4, 5)]
    rois = {
        "Cord": squares(range(1, 4)),
        "Fine": squares(np.arange(1, 3.1, 0.25)),
        "Between": squares([0.6, 1.6, 2.6]),
        "Sagittal": sagittal,
        "Tilted": [contour([(1, 1, 1), (5, 1, 3), (5, 5, 5)])],
        "Iso": [contour([(1, 2, 3)], "POINT")],
        "Wire": squares([2], kind="OPEN_NONPLANAR"),
        "Xor": squares([2], kind="CLOSEDPLANAR_XOR") * 2 + squares([1], kind="CLOSEDPLANAR_XOR"),
        "Undrawn": [],
    }
    expected = dict.fromkeys(("Cord", "Fine", "Between", "Sagittal"), square(1, 4))
    assert_equal(read(rois), expected | {"Xor": square(1, 2), "Undrawn": square(0, 0)})
    assert all(name in caplog.text for name in ("Tilted", "Iso", "Wire", "Between"))


def test_items_add_up_and_equal_names_stay_two(read):
    def add(dataset):
        dataset.ROIContourSequence.append(
            item(ReferencedROINumber=1, ContourSequence=squares([1, 2], 2.5, 4.5))
        )

    masks = read([("A", squares([1])), ("A", squares([5]))], add)
    assert_equal(masks, {"A": square(1, 2) | box((3, 5), (3, 5), (2, 3)), "A (2)": square(5, 6)})


def test_types_colours_and_codes_survive_every_format_that_has_room(tmp_path, slices):
    dataset = structure_set(
        slices, {"Cord": squares([1, 2]), "Body": squares([1, 2], 0.5, 8.5)}, {"Body": "EXTERNAL"}
    )
    dataset.RTROIObservationsSequence[0].RTROIIdentificationCodeSequence = [item(**FMA, **DETAILS)]
    source = store(tmp_path / "rs.dcm", dataset)
    original = open_segmentation(source).read()
    assert original.structures[1].code == Code("7647", "FMA", "Spinal cord", tuple(DETAILS.items()))
    for name in ("a.seg.nrrd", "b.seg.dcm", "c.dcm"):
        cli("convert", source, "--reference", tmp_path / "ct", "-o", source := tmp_path / name)
    again = open_segmentation(source).read()
    assert_equal(masks_of(again), masks_of(original))
    assert {
        label: replace(own, category=None) for label, own in again.structures.items()
    } == original.structures
    assert not errors_in(tmp_path / "b.seg.dcm") + errors_in(tmp_path / "c.dcm")


@pytest.mark.parametrize("output", ["rs.dcm", "a.seg.dcm"])
@pytest.mark.parametrize(
    "own, name, expected",
    [
        ("ISO_IR 100", "Schädel", "ISO_IR 100"),
        ("ISO_IR 100", "Череп", "ISO_IR 192"),
        ("ISO_IR 144", "Череп", "ISO_IR 144"),
        (["", "ISO 2022 IR 87"], "頭蓋", ["", "ISO 2022 IR 87"]),
    ],
)
def test_the_character_set_is_the_series_own_where_it_can_be(tmp_path, own, name, expected, output):
    patient = "Müller^Jörg" if own == "ISO_IR 100" else f"{name}^{name}"
    save_series(tmp_path / "ct", ramp(), SpecificCharacterSet=own, PatientName=patient)
    write_segmentation(tmp_path / output, named({name: square(1, 3)}), reference=tmp_path / "ct")
    dataset = pydicom.dcmread(tmp_path / output)
    assert dataset.SpecificCharacterSet == expected and dataset.PatientName == patient
    assert list(masks_of(open_segmentation(tmp_path / output).read())) == [name]


def test_different_content_never_shares_a_uid(tmp_path, slices):
    def uid(**changes):
        segmentation = named({"Cord": square(1, 3)})
        segmentation.structures[1] = replace(segmentation.structures[1], **changes)
        write_segmentation(tmp_path / "rs.dcm", segmentation, reference=tmp_path / "ct")
        return pydicom.dcmread(tmp_path / "rs.dcm").SOPInstanceUID

    uids = {uid(), uid(), uid(kind="ORGAN"), uid(code=Code("1", "FMA", "a"))}
    for file in slices:
        edit(file, PatientID="another")
    assert len(uids | {uid()}) == 4


@pytest.mark.parametrize("syntax", [pydicom.uid.ImplicitVRLittleEndian, pydicom.uid.ExplicitVRLittleEndian])
def test_adding_to_a_structure_set(tmp_path, slices, caplog, syntax):
    rois = {
        "Körper": squares([1, 2], 0.6, 8.123),
        "CORD": squares([4]),
        "Iso": [contour([(1, 2, 3)], "POINT")],
    }
    review = {
        "ApprovalStatus": "APPROVED",
        "ReviewDate": "20240101",
        "ReviewTime": "1200",
        "ReviewerName": "A^B",
    }
    theirs = structure_set(slices, rois, {"Körper": "EXTERNAL"}, SpecificCharacterSet="ISO_IR 100", **review)
    del theirs.FrameOfReferenceUID, theirs.StudyID  # as older systems write it
    original = store(tmp_path / "rs.dcm", theirs, syntax)
    before = original.read_bytes()
    ours = named({"Cord": square(1, 3), "Череп": square(0, 7)})
    ours.structures[2] = replace(ours.structures[2], kind="EXTERNAL")
    write_segmentation(tmp_path / "both.dcm", ours, reference=tmp_path / "ct", add_to=original)
    both = pydicom.dcmread(tmp_path / "both.dcm")
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        assert list(both[keyword][:3]) == list(theirs[keyword])
    assert [(roi.ROINumber, roi.ROIName) for roi in both.StructureSetROISequence[3:]] == [
        (4, "Cord_auto"),
        (5, "Череп"),
    ]
    assert "'Cord_auto'" in caplog.text and both.RTROIObservationsSequence[4].RTROIInterpretedType == ""
    assert both.ApprovalStatus == "UNAPPROVED" and "ReviewerName" not in both
    assert (
        both.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID
        == theirs.SOPInstanceUID
        != both.SOPInstanceUID
    )
    assert np.array_equal(
        masks_of(open_segmentation(tmp_path / "both.dcm").read())["Cord_auto"], square(1, 3)
    )
    with refused(original, "is the structure set that is added to"):
        write_segmentation(original, ours, reference=tmp_path / "ct", add_to=original)
    save_series(tmp_path / "other", ramp(), series=f"{UID}9")
    with refused(original, "another scan"):
        write_segmentation(tmp_path / "x.dcm", ours, reference=tmp_path / "other", add_to=original)
    assert original.read_bytes() == before and not errors_in(tmp_path / "both.dcm")


@pytest.mark.parametrize("affine", [UPRIGHT, OBLIQUE, UPRIGHT * [1, 1, -1, 1]])
@pytest.mark.parametrize("overlap", [False, True])
def test_highdicom_reads_our_seg(tmp_path, affine, overlap):
    highdicom = pytest.importorskip("highdicom")
    files = save_series(tmp_path / "ct", ramp(), affine)
    masks = {
        "A": square(1, 3) | square(5, 6),
        "B": box((5 if overlap else 7, 11), (1, 4), (2, 5)),
        "None": square(0, 0),
    }
    write_segmentation(tmp_path / "out/a.seg.dcm", named(masks, affine), reference=tmp_path / "ct")
    uids = [pydicom.dcmread(file).SOPInstanceUID for file in files]
    theirs = highdicom.seg.segread(tmp_path / "out/a.seg.dcm").get_pixels_by_source_instance(
        uids, assert_missing_frames_are_empty=True
    )
    assert np.array_equal(theirs.T, list(masks.values()))
    grid = Grid(SHAPE, affine)
    for reference in (None, grid.canonical(), open_image(tmp_path / "ct").grid):
        assert_equal(
            masks_of(open_segmentation(tmp_path / "out/a.seg.dcm", reference=reference).read(), grid), masks
        )


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_we_read_highdicoms_seg(tmp_path, kind):
    highdicom = pytest.importorskip("highdicom")
    blank = dict.fromkeys(("PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"), "")
    scans = list(map(pydicom.dcmread, save_series(tmp_path / "ct", ramp(), SliceThickness=2.5, **blank)))
    masks = {"A": square(1, 3), "B": box((7, 11), (1, 4), (2, 7))}
    pixels = np.array(list(masks.values())).T
    code = highdicom.sr.CodedConcept("7647", "FMA", "Spinal cord")
    segments = [
        highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in enumerate(masks, 1)
    ]
    pixels = np.where(pixels, 0.6, 0.3) if kind == "FRACTIONAL" else pixels
    made = highdicom.seg.Segmentation(
        scans, pixels, kind, segments, "2.25.1", 1, "2.25.2", 1, "a", "b", "c", "d"
    )
    made.save_as(tmp_path / "theirs")
    assert_equal(masks_of(open_segmentation(tmp_path / "theirs").read()), masks)
    with refused("theirs", "not on the grid"):
        open_segmentation(tmp_path / "theirs", reference=Grid(SHAPE, UPRIGHT * [1.3, 1, 1, 1])).read()


def test_convert_keeps_all_unless_told_and_carries_points(tmp_path, slices):
    rois = {"Cord": squares([1]), "PTV": squares([2]), "Iso": [contour([(1, 2.25, 3.5)], "POINT")]}
    theirs = structure_set(slices, rois, {"PTV": "PTV", "Iso": "ISOCENTER"})
    source = store(tmp_path / "rs.dcm", theirs)

    def converted(name, *options):
        cli("convert", source, "--reference", tmp_path / "ct", "-o", tmp_path / name, *options)
        return pydicom.dcmread(tmp_path / name)

    def names(dataset):
        return [roi.ROIName for roi in dataset.StructureSetROISequence]

    whole = converted("a.dcm")
    assert (
        names(whole) == list(rois) and whole.RTROIObservationsSequence[2].RTROIInterpretedType == "ISOCENTER"
    )
    assert whole.ROIContourSequence[2].ContourSequence[0].ContourData == rois["Iso"][0].ContourData
    assert names(converted("b.dcm", "--skip", "P*,iso")) == ["Cord"]
    assert names(converted("c.dcm", "--structures", "cord", "--add-to", source)) == [*rois, "Cord_auto"]
    assert "cannot hold points, so it lacks Iso" in cli("convert", source, "-o", tmp_path / "masks")
    assert "RTSTRUCT" in cli("convert", source, "--add-to", source, "-o", tmp_path / "masks", status=2)
    assert not errors_in(tmp_path / "a.dcm")
