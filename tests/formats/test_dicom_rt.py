"""DICOM series and structure sets, against pydicom, matplotlib's polygons and plastimatch."""

import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_samples import edit, pydicom
from format_samples import (
    LPS,
    OBLIQUE,
    PATIENT,
    SHAPE,
    UID,
    UPRIGHT,
    box,
    cli,
    load,
    load_by_itk,
    masks_of,
    named,
    ramp,
    refused,
    save,
    save_series,
)
from numpy.testing import assert_equal

from atlasfuse.core.volume import Grid
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image

TILTED = UPRIGHT + np.outer([0, 0.5, 0, 0], [0, 0, 1, 0])
SAGITTAL = UPRIGHT[[2, 0, 1, 3]]
# A ring with an island in its hole, and speckle with holes that touch by their corners.
RING = box((1, 11), (0, 9), (1, 5)) & ~box((3, 9), (2, 8), (2, 4)) | box((5, 7), (4, 6), (2, 3))
MASKS = {"Ring": RING, "Speckle": np.random.default_rng(0).random(SHAPE) < 0.7}


@pytest.fixture
def drawn(tmp_path):
    """A series, and a structure set on it."""
    save_series(tmp_path / "ct", ramp())
    write_segmentation(tmp_path / "rs.dcm", named(MASKS), reference=tmp_path / "ct")
    return tmp_path / "ct", tmp_path / "rs.dcm"


@pytest.mark.parametrize("affine", [UPRIGHT, OBLIQUE, TILTED, SAGITTAL, UPRIGHT * [1, 1, -1, 1]])
def test_series_and_structures_in_any_orientation(tmp_path, affine):
    save_series(tmp_path / "ct", ramp() - 50, affine)
    grid, image = Grid(SHAPE, affine), open_image(tmp_path / "ct").read()
    assert np.array_equal(image.on(grid).array, ramp() - 50) and image.array.dtype == np.int16
    write_segmentation(tmp_path / "ct/rs.dcm", named(MASKS, affine, [70000, 3]), reference=tmp_path / "ct")
    for path, reference in (("ct/rs.dcm", grid.canonical()), ("ct/rs.dcm", None), ("ct", image.grid)):
        read = open_segmentation(tmp_path / path, reference=reference).read()
        assert_equal(masks_of(read, grid), MASKS)
        assert list(read.structures) == [3, 70000]


def test_strays_copies_and_other_series(tmp_path):
    files = save_series(tmp_path, ramp())
    save_series(tmp_path, ramp()[..., :1], series=f"{UID}8", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    shutil.copy(files[2], tmp_path / "copy.DCM")
    for stray in (".DS_Store", "._IM1000", "DICOMDIR", "readme.txt"):
        (tmp_path / stray).write_text("stray")
    assert np.array_equal(open_image(tmp_path).read().array, ramp())
    other = save_series(tmp_path, ramp() + 1, series=f"{UID}9")
    with refused(tmp_path, "2 DICOM series"):
        open_image(tmp_path)
    assert np.array_equal(open_image(other[3]).read().array, ramp() + 1)


def test_each_slice_has_its_own_rescale(tmp_path):
    edit(save_series(tmp_path, ramp())[3], RescaleSlope=0.5, RescaleIntercept=-512)
    assert np.array_equal(open_image(tmp_path).read().array, ramp() * [1, 1, 1, 0.5, 1, 1, 1])


@pytest.mark.parametrize("slope, intercept, dtype", [(40, -32000, "i2"), (-3, 9, "i2"), (40, 0, "f4")])
def test_rescaled_values_do_not_wrap(tmp_path, slope, intercept, dtype):
    save_series(tmp_path, ramp(), RescaleSlope=slope, RescaleIntercept=intercept)
    array = open_image(tmp_path).read().array
    assert np.array_equal(array, (ramp(int) + 1024) * slope + intercept) and array.dtype == dtype


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_slices(tmp_path, compressor):
    array = ramp(shape=(64, 48, 3))
    for file in save_series(tmp_path / "plain", array):
        writer = sitk.ImageFileWriter()
        writer.KeepOriginalImageUIDOn()
        writer.UseCompressionOn()
        writer.SetCompressor(compressor)
        writer.SetFileName(str(tmp_path / f"{file.name}.dcm"))
        writer.Execute(sitk.ReadImage(str(file), sitk.sitkInt16))
        assert pydicom.dcmread(tmp_path / f"{file.name}.dcm").file_meta.TransferSyntaxUID.is_compressed
    assert np.array_equal(open_image(tmp_path).read().array, array)


def test_an_enhanced_multiframe_file(tmp_path):
    def item(**elements):
        dataset = pydicom.Dataset()
        dataset.update(elements)
        return [dataset]

    slices = [pydicom.dcmread(file) for file in save_series(tmp_path / "plain", ramp())][::-1]
    whole, pixels = slices[0], np.stack([each.pixel_array for each in slices])
    whole.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=item(ImagePositionPatient=each.ImagePositionPatient))[0] for each in slices
    ]
    whole.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=whole.ImageOrientationPatient),
        PixelMeasuresSequence=item(PixelSpacing=whole.PixelSpacing),
        PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024),
    )
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.RescaleIntercept
    whole.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    whole.set_pixel_data(pixels, "MONOCHROME2", 16)
    whole.save_as(tmp_path / "all.dcm")
    volume = open_image(tmp_path / "all.dcm").read()
    assert np.array_equal(volume.array, ramp()) and np.allclose(volume.grid.affine, UPRIGHT)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda files: files[3].unlink(), "missing slices.* 5 mm apart.* 2.5 mm"),
        (lambda files: edit(files[3], ImagePositionPatient=[-11, 20.5, 35]), "one position"),
        (lambda files: edit(files[3], ImagePositionPatient=[-11, 22, 37.5]), "1.5 mm from an even stack"),
        (lambda files: edit(files[3], PixelSpacing=[1, 1]), "not one stack"),
        (lambda files: edit(files[3], ImagePositionPatient=None), "damaged"),
        (lambda files: [edit(file, Rows=60000, Columns=60000) for file in files], "limit"),
    ],
)
def test_a_broken_series_is_refused_without_naming_the_patient(tmp_path, spoil, cause):
    spoil(save_series(tmp_path / "ct", ramp()))
    with refused("ct", cause) as raised:
        open_image(tmp_path / "ct")
    assert not any(secret in str(raised.value) for secret in (*PATIENT.values(), UID))


def test_a_last_slice_cut_anywhere_is_refused(tmp_path):
    last = save_series(tmp_path, ramp()[..., :3])[-1]
    whole = last.read_bytes()
    for size in range(0, len(whole), 7):
        last.write_bytes(whole[:size])
        with refused(last, "truncated|empty|not one stack"):
            open_image(tmp_path).read()


def test_a_structure_set_cut_short_is_refused(drawn):
    series, file = drawn
    grid, whole = open_image(series).grid, file.read_bytes()
    for size in range(0, len(whole) - 300, len(whole) // 60):
        file.write_bytes(whole[:size])
        with refused(file, "truncated|empty"):
            open_segmentation(file, reference=grid).read()


def test_what_a_planning_system_looks_for(drawn, tmp_path):
    series, file = drawn
    dataset = pydicom.dcmread(file)
    assert all(dataset.get(key) == value for key, value in PATIENT.items())
    assert dataset.StudyInstanceUID == f"{UID}1" and dataset.ApprovalStatus == "UNAPPROVED"
    assert {roi.ROIGenerationAlgorithm for roi in dataset.StructureSetROISequence} == {"AUTOMATIC"}
    heights = {
        each.SOPInstanceUID: each.ImagePositionPatient[2] for each in map(pydicom.dcmread, series.iterdir())
    }
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        assert set(contour.ContourData[2::3]) == {
            heights[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        }
        assert len(contour.ContourData) == 3 * contour.NumberOfContourPoints
    write_segmentation(tmp_path / "again.dcm", named(MASKS), reference=series)
    assert (tmp_path / "again.dcm").read_bytes() == file.read_bytes()
    write_segmentation(tmp_path / "other.dcm", named({"Ring": ~RING, "Schädel" * 10: RING}), reference=series)
    other = pydicom.dcmread(tmp_path / "other.dcm")
    assert other.SpecificCharacterSet == "ISO_IR 192" and "SpecificCharacterSet" not in dataset
    assert other.SOPInstanceUID != dataset.SOPInstanceUID and other.SOPInstanceUID.is_valid
    assert other.StructureSetROISequence[1].ROIName == ("Schädel" * 10)[:56]


def test_nested_contours_are_holes_and_points_are_no_structures(drawn):
    series, file = drawn
    dataset = pydicom.dcmread(file)
    ring, speckle = (item.ContourSequence for item in dataset.ROIContourSequence)
    del ring[2:], speckle[1:]
    for contour, (low, high) in zip(ring, [(0.6, 8.4), (2.6, 5.4)], strict=True):
        corners = np.array([[low, low, 3, 1], [high, low, 3, 1], [high, high, 3, 1], [low, high, 3, 1]])
        contour.ContourData = (corners @ (LPS @ UPRIGHT).T)[:, :3].ravel().round(4).tolist()
    speckle[0].ContourGeometricType = "POINT"
    dataset.save_as(file)
    read = open_segmentation(file, reference=open_image(series).grid).read()
    assert_equal(masks_of(read), {"Ring": box((1, 9), (1, 9), (3, 4)) & ~box((3, 6), (3, 6))})


def test_the_wrong_reference_is_refused(drawn, tmp_path):
    series, file = drawn
    save_series(tmp_path / "other", ramp(), series=f"{UID}9")
    moves = {"1.25 mm off the slices": [0, 0, 1.25, 0], "no contour inside": [0, 0, 500, 0]}
    references = {cause: Grid(SHAPE, UPRIGHT + np.outer(move, [0, 0, 0, 1])) for cause, move in moves.items()}
    references |= {"another scan": open_image(tmp_path / "other").grid, "--reference": None}
    shutil.copytree(series, series := tmp_path / "elsewhere" / ".ct")
    shutil.rmtree(tmp_path / "ct")
    for cause, reference in references.items():
        with refused(file, cause):
            open_segmentation(file, reference=reference).read()
    with refused(series, "no RTSTRUCT"):
        open_segmentation(series)
    with refused("a.dcm", "must refer to a DICOM series"):
        write_segmentation(tmp_path / "a.dcm", named(MASKS), reference=save(tmp_path / "ct.nii", ramp()))


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="needs plastimatch")
@pytest.mark.parametrize("options", [[], ["--xor-contours"]])
def test_plastimatch_reads_our_holes_and_islands(drawn, tmp_path, options):
    _, file = drawn
    words = [
        "--input",
        file,
        "--fixed",
        save(tmp_path / "ct.nrrd", ramp()),
        "--output-prefix",
        tmp_path / "read",
    ]
    subprocess.run(["plastimatch", "convert", *words, *options], check=True, capture_output=True)
    for name, mask in MASKS.items():
        array, affine = load_by_itk(tmp_path / "read" / f"{name}.mha")
        assert np.array_equal(array, mask) and np.allclose(affine, UPRIGHT)


def test_the_ibsi_structure_set_gives_its_reference_mask(shared_data, tmp_path):
    case = shared_data / "formats/ibsi-ct-rtstruct"
    cli("convert", case / "dicom/mask", "--reference", case / "dicom/image", "-o", tmp_path / "masks")
    (ours, affine), (theirs, expected) = (
        load(tmp_path / "masks/GTV-1.nii.gz"),
        load(case / "nifti/mask/mask.nii.gz"),
    )
    assert np.allclose(affine, expected, atol=1e-4)
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.9999
    slices = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(case / "dicom/image"))
    assert np.array_equal(
        open_image(case / "dicom/image").read().array.T, sitk.GetArrayFromImage(sitk.ReadImage(slices))
    )
