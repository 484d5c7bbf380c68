"""Headers that are spelled unusually, or spread over several files, with ITK as the judge where it can be."""

import gzip
import zlib

import nibabel
import numpy as np
import pytest
from format_samples import SHAPE, UPRIGHT, load_by_itk, ramp, refused, save

from atlasfuse.io.paths import stem, volume_files
from atlasfuse.io.volumes import open_image

RAW = ramp("<i2").tobytes("F")
SLICES = [ramp("<i2")[..., z].tobytes("F") for z in range(SHAPE[2])]
NRRD = "NRRD0005\ntype: short\ndimension: 3\nsizes: 12 10 7\nendian: little\nencoding: raw\n"
PLACED = NRRD + "space: LPS\nspace directions: (2,0,0) (0,3,0) (0,0,4)\nspace origin: (10,20,30)\n"
META = "ObjectType = Image\nNDims = 3\nDimSize = 12 10 7\nElementType = MET_SHORT\nElementSpacing = 2 3 4\n"
LOCAL = "ElementDataFile = LOCAL\n"
LISTED = "".join(f"Slice{z:02}.raw\n" for z in range(7))
PACKED = {"gzip": gzip.compress(RAW), "zlib": zlib.compress(RAW)}


@pytest.mark.parametrize(
    "name, header, body",
    [
        ("words.nrrd", PLACED.replace("LPS", "right anterior superior") + "\n", RAW),
        ("joined-words.nrrd", PLACED.replace("LPS", "RightAnteriorSuperior") + "\n", RAW),
        (
            "capitals.nrrd",
            PLACED.replace("little", "BIG").replace("sizes", "Sizes") + "\n",
            ramp(">i2").tobytes("F"),
        ),
        ("joined.nrrd", PLACED.replace("space ", "space") + "byteskip: 2\n\n", b"xx" + RAW),
        ("cell.nrrd", NRRD + "spacings: 2 3 4\naxis mins: 10 20 30\ncenters: CELL cell cell\n\n", RAW),
        ("node.nrrd", NRRD + "spacings: 2 3 4\naxismins: 10 20 30\ncenterings: node node node\n\n", RAW),
        ("unsaid.nrrd", NRRD + "spacings: 2 3 4\naxis mins: 10 20 30\n\n", RAW),
        ("pattern.nhdr", PLACED + "data file: Slice%02d.raw 0 6 1\n", b""),
        ("backwards.nhdr", PLACED + "datafile: Slice%02d.raw 6 0 -1 2\n", b""),
        ("list.nhdr", PLACED + "data file: LIST\n" + LISTED, b""),
        ("list.mhd", META + "ElementDataFile = LIST 2D\n" + LISTED, b""),
        ("pattern.mhd", META + "ElementDataFile = Slice%02d.raw 0 6 1\n", b""),
        ("orders.mha", META + "ElementByteOrderMSB = True\nBinaryDataByteOrderMSB = False\n" + LOCAL, RAW),
        ("long.mha", META.replace("SHORT", "LONG") + LOCAL, ramp("<i4").tobytes("F")),
        *(
            (f"{kind}.mha", META + f"CompressedData = True\nCompressedDataSize = {len(body)}\n" + LOCAL, body)
            for kind, body in PACKED.items()
        ),
    ],
    ids=lambda value: value if "." in str(value)[:14] and len(value) < 20 else "",
)
def test_voxels_and_geometry_are_those_of_itk(tmp_path, name, header, body):
    for z, content in enumerate(SLICES):
        (tmp_path / f"Slice{z:02}.raw").write_bytes(content)
    (tmp_path / name).write_bytes(header.encode() + body)
    source, (array, affine) = open_image(tmp_path / name), load_by_itk(tmp_path / name)
    assert np.array_equal(array, ramp()[..., :: -1 if "back" in name else 1])
    assert np.array_equal(source.read().array, array) and np.allclose(source.grid.affine, affine)
    assert len(source.files) == (1 if body else 8)


def test_the_space_las_is_as_its_name_says(tmp_path):
    """SimpleITK 2.4 misreads it."""
    (tmp_path / "a.nrrd").write_bytes(PLACED.replace("LPS", "LAS").encode() + b"\n" + RAW)
    assert np.allclose(open_image(tmp_path / "a.nrrd").grid.affine @ [1, 1, 1, 1], [-12, 23, 34, 1])


def test_axis_maxs_give_the_spacing(tmp_path):
    header = NRRD + "axis mins: 0 0 0\naxis maxs: 24 27 28\ncenterings: cell node cell\n\n"
    (tmp_path / "a.nrrd").write_bytes(header.encode() + RAW)
    assert np.allclose(
        abs(open_image(tmp_path / "a.nrrd").grid.affine[:3]), np.c_[np.diag([2, 3, 4]), [1, 0, 2]]
    )


@pytest.mark.parametrize(
    "listed, cause", [(LISTED[:-12], "6 data files"), (LISTED + "x.raw", "x.raw.*missing")]
)
def test_a_list_of_the_wrong_files_is_refused(tmp_path, listed, cause):
    for z, content in enumerate(SLICES):
        (tmp_path / f"Slice{z:02}.raw").write_bytes(content)
    (tmp_path / "a.mhd").write_text(META + "ElementDataFile = LIST\n" + listed)
    with refused("a.mhd", cause):
        open_image(tmp_path / "a.mhd")


@pytest.mark.parametrize("halves", ["a.hdr a.img", "a.hdr.gz a.img.gz", "a.hdr a.img.gz", "a.HDR a.IMG"])
def test_a_pair_is_one_volume_by_either_name(tmp_path, halves):
    header, voxels = (tmp_path / name for name in halves.split())
    array = ramp()
    array[:2, 0, 0] = 8, 5  # as some DICOM files begin
    save(tmp_path / "made" / "a.hdr", array)
    for path, end in (header, "hdr"), (voxels, "img"):
        content = (tmp_path / "made" / f"a.{end}").read_bytes()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    for path in header, voxels:
        assert np.array_equal(open_image(path).read().array, array) and stem(path) == "a"
    assert volume_files(tmp_path) == [header]
    voxels.unlink()
    with refused(header, "a.img.*missing"):
        open_image(header)


def test_an_sform_of_zeros_gives_way_to_the_qform(tmp_path):
    header = nibabel.Nifti1Image(ramp(), UPRIGHT).header
    header.set_qform(UPRIGHT, 1)
    header.set_sform(np.zeros((4, 4)), 2)
    nibabel.save(nibabel.Nifti1Image(ramp(), None, header), tmp_path / "a.nii")
    assert np.allclose(open_image(tmp_path / "a.nii").grid.affine, UPRIGHT)


@pytest.mark.parametrize("name", ["a.gipl", "a.gipl.gz"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "f4"])
def test_gipl_is_read_in_capitals_and_refused_when_cut(tmp_path, name, dtype):
    path = save(tmp_path / name, ramp(dtype)).rename(tmp_path / name.upper())
    volume = open_image(path).read()
    assert np.array_equal(volume.array, ramp()) and np.allclose(volume.grid.affine, UPRIGHT)
    path.write_bytes(path.read_bytes()[:-30])
    with refused(path, "truncated"):
        open_image(path).read()
