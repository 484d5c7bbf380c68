"""Series as scanners write them, against pydicom and nibabel."""

import gzip
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
from dicom_samples import edit, errors_in, item, pydicom, store
from format_samples import LPS, UPRIGHT, cli, masks_of, ramp, refused, save, save_series

from atlasfuse.io.dicom.elements import read_elements
from atlasfuse.io.dicom.tags import TAGS
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image

SAMPLES = Path(pydicom.__file__).parent / "data"


def at_heights(folder, heights, numbers=None):
    """Each voxel holds ten times its slice's height."""
    files = save_series(folder, np.ones((12, 10, 1), int) * (10 * np.array(heights)).round().astype(int))
    for index, (file, height) in enumerate(zip(files, heights, strict=True)):
        edit(
            file, ImagePositionPatient=[-11, 20.5, height], InstanceNumber=numbers[index] if numbers else None
        )
    return files


def test_the_tags_are_the_standards():
    assert all(pydicom.datadict.keyword_dict[keyword] == tag for keyword, tag in TAGS.items())


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small_implicit", "MR_small_bigendian", "MR_small_RLE", "image_dfl", "rtstruct"),
        *("rtplan", "liver_1frame", "UN_sequence", "nested_priv_SQ", "JPEG2000", "ExplVR_LitEndNoMeta"),
    ],
)
def test_elements_equal_pydicoms(name):
    def compare(ours, theirs):
        assert {tag for tag in ours.places if tag >> 16 != 2} == set(theirs.keys())
        for keyword in TAGS.keys() & set(theirs.dir()):
            element = theirs[keyword]
            if element.VR == "SQ":
                for pair in zip(ours.items(keyword), element.value, strict=True):
                    compare(*pair)
            elif element.VR == "DS" and element.VM:
                assert np.array_equal(ours.numbers(keyword), np.ravel(element.value))
            elif element.VR in ("US", "UI", "LO") and element.VM == 1:
                assert (ours.short if element.VR == "US" else ours.text)(keyword) == element.value

    path = SAMPLES / f"test_files/{name}.dcm"
    with warnings.catch_warnings(action="ignore"):
        compare(read_elements(path), pydicom.dcmread(path, force=True))


@pytest.mark.parametrize(
    "name", ["implicit", "bigendian", "RLE", "jp2klossless", "jpeg_ls_lossless", "padded"]
)
def test_every_encoding_gives_the_same_pixels(tmp_path, name):
    (tmp_path / "slice").write_bytes((SAMPLES / f"test_files/MR_small_{name}.dcm").read_bytes())
    expected = pydicom.dcmread(SAMPLES / "test_files/MR_small.dcm").pixel_array
    assert np.array_equal(open_image(tmp_path).read().array[..., 0].T, expected)


@pytest.mark.parametrize("compressed", [False, True])
def test_monochrome1_is_not_inverted_and_each_frame_has_its_rescale(tmp_path, compressed):
    stored = ramp(np.uint16, (40, 32, 3))
    whole = pydicom.dcmread(save_series(tmp_path / "plain", ramp())[0])
    whole.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 2 * frame])],
            PixelValueTransformationSequence=[item(RescaleSlope=frame + 0.5, RescaleIntercept=-frame)],
        )
        for frame in range(3)
    ]
    whole.set_pixel_data(np.ascontiguousarray(stored.T), "MONOCHROME1", 12)
    if compressed:
        pytest.importorskip("jpeg_ls")
        whole.compress(pydicom.uid.JPEGLSLossless)
    whole.save_as(tmp_path / "all.dcm")
    assert np.array_equal(open_image(tmp_path / "all.dcm").read().array, stored * [0.5, 1.5, 2.5] - [0, 1, 2])


def test_a_mosaic_equals_nibabels_reading(tmp_path):
    packed = Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
    (tmp_path / "mosaic").write_bytes(gzip.decompress(packed.read_bytes()))
    dataset = pydicom.dcmread(tmp_path / "mosaic")
    dataset.PixelData = ramp(np.uint16, (dataset.Rows, dataset.Columns)).tobytes()
    dataset.save_as(tmp_path / "mosaic")
    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom.dicomwrappers import wrapper_from_data
    theirs, ours = wrapper_from_data(dataset), open_image(tmp_path).read()
    assert np.array_equal(ours.array, theirs.get_data().swapaxes(0, 1))
    assert np.allclose(ours.grid.affine, LPS @ theirs.affine[:, [1, 0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize(
    "heights, step",
    [
        ([0, 3, 6, 9, 15, 21, 24, 27], 3),
        ([0, 5, 10, 13, 16, 19, 22, 27, 32], 32 / 11),
        ([0, 2, 4, 7, 9, 11], 11 / 6),
    ],
)
def test_uneven_slices_keep_their_heights(tmp_path, heights, step):
    at_heights(tmp_path / "ct", heights)
    volume = open_image(tmp_path / "ct").read()
    assert volume.grid.spacing[2] == pytest.approx(step)
    assert np.allclose(volume.array[0, 0], 10 * step * np.arange(volume.grid.shape[2]), atol=0.5)
    labels = save(tmp_path / "labels.nii", np.ones(volume.grid.shape, np.uint8), volume.grid.affine)
    for name in ("rs.dcm", "x.seg.dcm"):
        cli("convert", labels, "--reference", tmp_path / "ct", "-o", tmp_path / name)
        assert masks_of(open_segmentation(tmp_path / name, reference=volume.grid).read())["Label_1"].all()
    contours = pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[0].ContourSequence
    assert [each.ContourData[2] for each in contours] == heights


@pytest.mark.parametrize(
    "heights, numbers",
    [
        ([0, 3, 6, 12, 15, 18], None),
        ([0, 3, 6, 12, 18, 21], [1, 2, 3, 5, 7, 8]),
        ([0, 1, 2, 3, 40.5, 41.5], None),
    ],
)
def test_missing_slices_are_not_taken_for_uneven_ones(tmp_path, heights, numbers):
    at_heights(tmp_path, heights, numbers)
    with refused(tmp_path, "missing slices"):
        open_image(tmp_path)


def test_a_lone_gap_is_real_if_no_number_is_skipped(tmp_path):
    at_heights(tmp_path, [0, 3, 6, 12, 15, 18], [6, 5, 4, 3, 2, 1])
    assert open_image(tmp_path).read().array[0, 0].tolist() == [0, 30, 60, 90, 120, 150, 180]


def test_files_without_a_preamble_and_strays_of_the_same_series(tmp_path):
    files = save_series(tmp_path, ramp())
    stray = pydicom.dcmread(files[0])
    stray.update({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "SOPInstanceUID": "2.25.7"})
    store(tmp_path / "where.dcm", stray)
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[144 + int.from_bytes(content[140:144], "little") :])
    volume = open_image(tmp_path).read()
    assert np.array_equal(volume.array, ramp()) and np.allclose(volume.grid.affine, UPRIGHT)


def test_the_faults(shared_data, tmp_path, caplog):
    faults = shared_data / "faults"
    for name in ("mono1", "enh_down"):
        assert np.array_equal(
            *(open_image(faults / f"{name}{end}").read().array for end in ("", "_dcmcjpeg"))
        )
    for name in ("bare", "with_xray"):
        assert np.array_equal(*(open_image(faults / each).read().array for each in (name, "HFS")))
    masks = masks_of(
        open_segmentation(faults / "frames.dcm", reference=open_image(faults / "HFS").grid).read()
    )
    assert (
        list(masks) == ["A"]
        and masks["A"].any()
        and "frame of reference, which are left out: B" in caplog.text
    )
    labels = save(tmp_path / "a.nii", masks["A"], open_image(faults / "deid").grid.affine)
    for name in ("rs.dcm", "a.seg.dcm"):
        cli("convert", labels, "--reference", faults / "deid", "-o", tmp_path / name)
        assert not errors_in(tmp_path / name)
