"""Each format's own ways of saying the same thing, and what is refused."""

import bz2
import gzip
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from format_samples import LPS, SHAPE, UPRIGHT, blocks, load, load_by_itk, ramp, refused, save
from scipy import ndimage

from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import collected_warnings
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image, open_stack, write_volume

NRRD = {
    "type": "short",
    "dimension": 3,
    "sizes": "12 10 7",
    "space": "left-posterior-superior",
    "space directions": "(0.75,0,0) (0,1.25,0) (0,0,2.5)",
    "space origin": "(-11,20.5,30)",
    "endian": "little",
    "encoding": "raw",
}
RAW = ramp("<i2").tobytes("F")


def write_nrrd(path, changes, body=RAW, newline="\n"):
    lines = ["NRRD0005", *(f"{key}: {value}" for key, value in (NRRD | changes).items()), "", ""]
    path.write_bytes(newline.join(lines).encode() + body)
    return path


def check(path, array=None):
    volume = open_image(path).read()
    assert np.array_equal(volume.array, ramp() if array is None else array) and volume.array.dtype.isnative
    assert np.allclose(volume.grid.affine, UPRIGHT, atol=1e-5)


def labels_of(path):
    return open_segmentation(path).read().layers[0].array


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("unit, size", [("mm", 1), ("meter", 1000), ("micron", 0.001), ("unknown", 1)])
def test_nifti_versions_byte_orders_units_and_trailing_axes(tmp_path, kind, order, unit, size):
    header = kind.header_class(endianness=order)
    header.set_xyzt_units(unit, "sec")
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"moves the voxels along"))
    affine = np.diag([1 / size] * 3 + [1]) @ UPRIGHT
    nibabel.save(kind(ramp()[..., None, None], affine, header, dtype=np.int16), tmp_path / "a.nii.gz")
    check(tmp_path / "a.nii.gz")


def test_scale_factors(tmp_path):
    image = nibabel.Nifti1Image(ramp(), UPRIGHT)
    image.header.set_slope_inter(2.5, -1024)
    nibabel.save(image, tmp_path / "a.nii")
    check(tmp_path / "a.nii", ramp() * 2.5 - 1024)
    assert open_image(tmp_path / "a.nii").read().array.dtype == np.float32


def test_the_sform_beats_the_qform_and_we_say_so(tmp_path):
    image = nibabel.Nifti1Image(ramp(), UPRIGHT)
    for shift, expected in ((0, 0), (5, 1)):
        image.set_qform(UPRIGHT + np.outer([shift, 0, 0, 0], [0, 0, 0, 1]), 1, update_affine=False)
        nibabel.save(image, tmp_path / "a.nii")
        with collected_warnings() as warnings:
            check(tmp_path / "a.nii")
        assert len(warnings) == expected
    assert "a.nii" in warnings[0] and "5 mm" in warnings[0] and "following the sform" in warnings[0]


def test_a_nifti_without_geometry_lies_where_itk_puts_it(tmp_path):
    image = nibabel.Nifti1Image(ramp(), None)
    image.header.set_zooms((1, 2, 3))
    nibabel.save(image, tmp_path / "a.nii")
    assert np.allclose(open_image(tmp_path / "a.nii").grid.affine, load_by_itk(tmp_path / "a.nii")[1])


def test_a_long_axis_is_written_as_nifti_2(tmp_path):
    array = ramp(shape=(40000, 2, 1))
    write_volume(tmp_path / "a.nii", Volume(array, Grid(array.shape, UPRIGHT)))
    assert np.array_equal(nibabel.load(tmp_path / "a.nii", mmap=False).dataobj, array)


@pytest.mark.parametrize(
    "changes, body",
    [
        ({"endian": "big"}, ramp(">i2").tobytes("F")),
        ({"encoding": "bz2"}, bz2.compress(RAW)),
        ({"encoding": "ascii"}, " ".join(map(str, ramp().ravel("F"))).encode()),
        ({"encoding": "gz", "byte skip": 3}, gzip.compress(b"abc" + RAW)),
        ({"content": "a\ntype:=ct\nDICOM:0008:=1\nDICOM:0010:=2"}, RAW),
        ({"byte skip": -1}, b"anything" + RAW),
        ({"line skip": 2}, b"one\ntwo\n" + RAW),
        (
            {
                "space": "RAS",
                "space directions": "(-.75,0,0) (0,-1.25,0) (0,0,2.5)",
                "space origin": "(11,-20.5,30)",
            },
            RAW,
        ),
        (
            {
                "space units": '"cm" "cm" "cm"',
                "space directions": "(.075,0,0) (0,.125,0) (0,0,.25)",
                "space origin": "(-1.1,2.05,3)",
            },
            RAW,
        ),
        ({"dimension": 4, "sizes": "12 10 7 1", "space directions": NRRD["space directions"] + " none"}, RAW),
        ({"dimension": 4, "sizes": "1 12 10 7", "space directions": "none " + NRRD["space directions"]}, RAW),
        ({"space directions": "( 0.75, 0, 0 ) (0, 1.25, 0)  (0, 0, 2.5)"}, RAW),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_nrrd_spellings(tmp_path, changes, body, newline):
    check(write_nrrd(tmp_path / "a.nrrd", changes, body, newline))


def test_big_endian_metaimage_after_a_foreign_header(tmp_path):
    text = save(tmp_path / "a.mhd", ramp()).read_text("utf-8").replace("MSB = False", "MSB = True")
    (tmp_path / "a.mhd").write_text(text.replace("ElementDataFile", "HeaderSize = -1\nElementDataFile"))
    (tmp_path / "a.raw").write_bytes(b"foreign" + ramp(">i2").tobytes("F"))
    check(tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    with refused("a.mhd", "a.raw.*missing"):
        open_image(tmp_path / "a.mhd")


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.mgz", "last.nrrd", "first.nrrd", "vector.mha"])
def test_a_stack_reads_in_any_order_and_is_no_image(tmp_path, name):
    stack, path = ramp(np.float32, (*SHAPE, 5)), tmp_path / name
    if name.startswith("a."):
        save(path, stack)
    elif name == "vector.mha":
        sitk.WriteImage(sitk.GetImageFromArray(stack.transpose(2, 1, 0, 3), isVector=True), str(path), True)
    else:
        shift = int(name == "first.nrrd")
        directions = np.roll([*(LPS @ UPRIGHT)[:3, :3].T, [np.nan] * 3], shift, 0)
        nrrd.write(
            str(path), np.moveaxis(stack, 3, 3 - 3 * shift), {"space": "LPS", "space directions": directions}
        )
    sources, order = open_stack(path), [0, 1, 3, 2, 2, 4, 0] * 3
    with ThreadPoolExecutor(3) as pool:
        arrays = list(pool.map(lambda index: sources[index].read().array, order))
    assert np.array_equal(np.stack(arrays, -1), stack[..., order])
    for opener in (open_image, open_segmentation):
        with refused(path, "5 volumes.*time series"):
            opener(path)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">i2", "i8"])
def test_labels_stored_in_any_type(tmp_path, dtype):
    labels = blocks((1, 300, 2035), dtype)
    if dtype[0] == "f":
        labels[-1], labels[1, 2, 1] = np.nan, 1.00001
    read = labels_of(save(tmp_path / "a.nii.gz", labels))
    assert np.array_equal(read, blocks((1, 300, 2035), int)) and read.dtype == np.uint16


def test_labels_under_a_scale_factor(tmp_path):
    labels = blocks((1, 1000, 2035), float)
    nibabel.save(nibabel.Nifti1Image(labels, UPRIGHT, dtype=np.int16), tmp_path / "fine.nii")
    assert not np.array_equal(load(tmp_path / "fine.nii")[0], labels)
    assert np.array_equal(labels_of(tmp_path / "fine.nii"), labels)
    nibabel.save(nibabel.Nifti1Image(labels, UPRIGHT, dtype=np.uint8), tmp_path / "coarse.nii")
    with refused("coarse.nii", "fractional"):
        labels_of(tmp_path / "coarse.nii")


@pytest.mark.parametrize(
    "array, cause",
    [
        (ndimage.shift(blocks(dtype=np.float32), 0.3, order=1), "fractional.*nearest"),
        (blocks((1, -1000), np.int16), "-1000"),
        (blocks((1, np.inf), np.float32), "inf"),
        (blocks((1, 2**32), np.int64), "4,294,967,295"),
        (np.random.default_rng(0).normal(120, 9, (30, 30, 20)).astype(np.uint8), "looks like an image"),
    ],
)
def test_what_is_not_labels_is_refused(tmp_path, array, cause):
    with refused("a.nii", cause):
        labels_of(save(tmp_path / "a.nii", array))


@pytest.mark.parametrize("cell", [(2, 2, 2), (1, 1, 2), (1, 20, 1)])
def test_thousands_of_tiny_labels_are_still_labels(tmp_path, cell):
    labels = np.kron(np.arange(1, 4001).reshape(20, 10, 20), np.ones(cell)).astype(np.uint16)
    assert np.array_equal(labels_of(save(tmp_path / "a.nii", labels)), labels)


def test_what_is_no_volume_is_refused(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(ramp(), UPRIGHT), tmp_path / "analyze.hdr")
    (tmp_path / "analyze.mat").write_text("geometry")
    save(tmp_path / "complex.nii", ramp(np.complex64))
    write_nrrd(tmp_path / "flat.nrrd", {"space directions": "(1,0,0) (1,0,0) (0,0,1)"})
    write_nrrd(tmp_path / "miles.nrrd", {"space units": '"mi" "mi" "mi"'})
    (tmp_path / "page.nii.gz").write_text("<html>Sign in to download</html>")
    (tmp_path / "a.png").write_text("picture")
    (tmp_path / "link.nii").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.nii")
    causes = {
        "analyze.hdr": "Analyze.*SPM",
        "complex.nii": "complex",
        "flat.nrrd": "singular",
        "miles.nrrd": "unit",
    }
    causes |= {"page.nii.gz": "NIfTI header", "a.png": "known format", "link.nii": "link", "pipe.nii": "pipe"}
    for name, cause in (causes | {"gone.nii": "does not exist"}).items():
        with refused(name, cause):
            open_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha", "a.mgh", "short.nrrd", "long.nrrd"])
def test_a_boastful_header_is_refused_under_a_memory_cap(tmp_path, atlasfuse, name):
    path, cause = tmp_path / name, "limit is 1,073,741,824"
    if name == "a.nii.gz":
        header = nibabel.Nifti1Header()
        header.set_data_shape((30000,) * 3)
        path.write_bytes(gzip.compress(header.binaryblock + bytes(9999)))
    elif name == "a.nrrd":
        write_nrrd(path, {"sizes": "4294967296 4294967296 7"})
    elif name == "a.mha":
        path.write_bytes(save(path, ramp()).read_bytes().replace(b"12 10 7", b"9000 9000 9000"))
    elif name == "a.mgh":
        content = save(path, ramp()).read_bytes()
        path.write_bytes(content[:4] + b"\x7f" + content[5:])
    elif name == "short.nrrd":
        write_nrrd(path, {"sizes": "1000 1000 1000", "encoding": "gzip"}, gzip.compress(RAW))
        cause = "too short"
    else:
        write_nrrd(path, {"encoding": "gzip"}, gzip.compress(bytes(1 << 25), 1))
        cause = "far more"
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))  # noqa: E731
    message = atlasfuse("convert", path, "-o", tmp_path / "b.nii", status=1, preexec_fn=cap).stderr
    assert name in message and cause in message


def test_real_files_read_as_in_other_libraries(shared_data):
    names = ["elastix/*.mh?", "itksnap/*.gipl.gz", "nibabel/anatomical.nii", "slicer/CTChest4.nrrd"]
    names += ["pynrrd/*30.n*", "pynrrd/*_gz.nrrd", "spl-*/*.nrrd"]
    files = [file for name in names for file in (shared_data / "formats").glob(name)]
    assert len(files) == 12
    for file in files:
        volume, (array, affine) = open_image(file).read(), load(file)
        assert np.array_equal(volume.array.squeeze(), array) and np.allclose(volume.grid.affine, affine)
    for name in ("example_nifti2.nii.gz", "test.mgz"):
        file = shared_data / "formats/nibabel" / name
        kind = nibabel.MGHImage if name == "test.mgz" else nibabel.Nifti2Image
        image, second = kind.from_bytes(gzip.decompress(file.read_bytes())), open_stack(file)[1].read()
        assert np.array_equal(second.array, image.dataobj[..., 1])
        assert np.allclose(second.grid.affine, image.affine)


@pytest.mark.parametrize("cohort", ["hippocampus", "headneck", "brain"])
def test_real_images_are_told_from_real_labels(shared_data, tmp_path, cohort):
    case = min((shared_data / cohort / "registered").iterdir())
    assert labels_of(case / "truth.nii.gz").any()
    image = load(case / "target.nii.gz")[0].astype(float)
    as_bytes = ((image - image.min()) / np.ptp(image) * 255).astype(np.uint8)
    for path in (case / "target.nii.gz", save(tmp_path / "bytes.nii", as_bytes)):
        with refused(path, "not a label map"):
            labels_of(path)
