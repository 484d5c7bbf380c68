"""What holds for every format, with nibabel and ITK as the other party."""

import contextlib
import gzip
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from format_samples import OBLIQUE, SHAPE, UPRIGHT, blocks, load, load_by_itk, ramp, refused, save
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image, write_volume

WRITTEN = ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.mgz", "a.mgh"]
READ = [*WRITTEN, "a.hdr", "a.nhdr", "a.mhd", "packed.nrrd", "packed.nhdr", "packed.mha", "packed.mhd"]
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


def holds(name, dtype):
    return ".mg" not in name or dtype in ("u1", "i2", "i4", "f4")


@pytest.mark.parametrize("name", READ)
def test_reads_what_others_write(tmp_path, name):
    for dtype in (dtype for dtype in TYPES if holds(name, dtype)):
        volume = open_image(save(tmp_path / name, ramp(dtype), OBLIQUE)).read()
        assert np.array_equal(volume.array, ramp(dtype))
        assert volume.array.dtype == ("f4" if dtype == "f8" else dtype)
        assert np.allclose(volume.grid.affine, OBLIQUE, atol=1e-4)


@pytest.mark.parametrize("name", WRITTEN)
def test_others_read_what_we_write(tmp_path, name):
    for dtype, order in itertools.product(TYPES, "<>"):
        write_volume(tmp_path / name, Volume(ramp(order + dtype), Grid(SHAPE, OBLIQUE)))
        array, affine = load(tmp_path / name)
        assert np.array_equal(array, ramp())
        assert array.dtype.str[1:] == dtype or not holds(name, dtype)
        assert np.allclose(affine, OBLIQUE, atol=1e-4)


@given(st.tuples(*[st.sampled_from([0, 17, 45, 90, 180, 270])] * 3), st.sampled_from([1, -1]))
def test_the_qform_alone_gives_the_geometry(tmp_path_factory, angles, handedness):
    import nibabel

    affine, path = UPRIGHT @ np.diag([handedness, 1, 1, 1]), tmp_path_factory.mktemp("q") / "a.nii"
    affine[:3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ affine[:3]
    write_volume(path, Volume(ramp(), Grid(SHAPE, affine)))
    image = nibabel.load(path, mmap=False)
    assert np.allclose(load_by_itk(path)[1], affine, atol=2e-3)
    assert np.allclose(image.get_qform(coded=True)[0], affine, atol=2e-3)
    assert image.header.get_xyzt_units()[0] == "mm"
    image.set_sform(None, 0)
    nibabel.save(image, path.with_name("b.nii"))
    assert np.allclose(open_image(path.with_name("b.nii")).grid.affine, affine, atol=2e-3)


@pytest.mark.parametrize("name", WRITTEN)
def test_shear_and_nan_survive(tmp_path, name):
    affine, array = UPRIGHT.copy(), ramp(np.float32)
    affine[1, 2], array[:2] = 0.6, np.nan
    write_volume(tmp_path / name, Volume(array, Grid(SHAPE, affine)))
    volume = open_image(tmp_path / name).read()
    assert np.array_equal(volume.array, array, equal_nan=True)
    assert np.allclose(volume.grid.affine, affine, atol=1e-5)
    assert np.allclose(load(tmp_path / name)[1], affine, atol=1e-5)


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("top, dtype", [(255, "u1"), (2035, "u2"), (70000, "u4"), (2**31 - 1, "u4")])
def test_labels_survive_in_the_smallest_type(tmp_path, name, top, dtype):
    labels, grid = blocks((1, 2, top), np.uint32), Grid(SHAPE, UPRIGHT)
    write_segmentation(tmp_path / name, Segmentation(grid, (Volume(labels, grid).trimmed(),)))
    array = load(tmp_path / name)[0]
    assert np.array_equal(array, labels) and (array.dtype == dtype or ".mg" in name)
    [layer] = open_segmentation(tmp_path / name).read().layers
    assert np.array_equal(layer.array, labels) and layer.array.dtype == dtype


@pytest.mark.parametrize("name", WRITTEN)
def test_bytes_depend_on_content_alone(tmp_path, name):
    array = np.random.default_rng(0).integers(0, 9, (130, 120, 90), np.int16)
    grid = Grid(array.shape, OBLIQUE)
    paths = [tmp_path / f"{index}{name}" for index in range(4)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_volume, paths, [Volume(array.copy(order), grid) for order in "CFCF"]))
        source = open_image(paths[0])
        assert all(np.array_equal(v.array, array) for v in pool.map(lambda _: source.read(), range(4)))
    assert len({path.read_bytes() for path in paths}) == 1


@pytest.mark.parametrize("name", WRITTEN)
def test_capitals_spaces_and_accents(tmp_path, name):
    path = tmp_path / "Hôpital Süd" / f"scan é 1.5 {name}".upper()
    write_volume(path, Volume(ramp(), Grid(SHAPE, UPRIGHT)))
    assert np.array_equal(open_image(path).read().array, ramp())


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_a_2d_image_stays_2d(tmp_path, name):
    affine = np.array([[-0.5, 0, 0, 3], [0, -2, 0, 4], [0, 0, 1, 0], [0, 0, 0, 1]])
    volume = open_image(save(tmp_path / name, ramp(shape=(9, 6)), affine)).read()
    assert volume.grid.shape == (9, 6, 1) and np.allclose(volume.grid.affine, affine)
    for other in ("b.nii", "b.nrrd", "b.mha"):
        write_volume(tmp_path / other, volume)
        array, written = load_by_itk(tmp_path / other)
        assert np.array_equal(array, ramp(shape=(9, 6))) and np.allclose(written, affine)


@pytest.mark.parametrize("name", READ)
def test_a_file_cut_anywhere_is_refused(tmp_path, name):
    save(tmp_path / name, ramp())
    data = open_image(tmp_path / name).files[-1]
    whole = data.read_bytes()
    footer = 20 if name == "a.mgh" else 0
    for size in {0, 1, 3, 100, 348, *range(0, len(whole), 97), len(whole) - 5, len(whole) - 1}:
        if size < len(whole) - footer:
            data.write_bytes(whole[:size])
            with refused(data, "truncated|empty"):
                open_image(tmp_path / name).read()


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz", "packed.nrrd", "packed.mha"])
def test_a_wrong_checksum_is_refused(tmp_path, name):
    content = bytearray(save(tmp_path / name, ramp()).read_bytes())
    content[-2 if "mha" in name else -6] ^= 1
    (tmp_path / name).write_bytes(content)
    with refused(name, "corrupt"):
        open_image(tmp_path / name).read()


@pytest.mark.parametrize("name", ["a.nii", "a.mgh", "a.nrrd", "packed.mha"])
def test_a_garbled_header_gives_our_error_or_a_volume(tmp_path, name):
    whole, random = save(tmp_path / name, ramp(), OBLIQUE).read_bytes(), np.random.default_rng(0)
    refusals = 0
    for _ in range(300):
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(0, 350, 3)] = random.choice([0, 32, 45, 48, 57, 127, 128, 255], 3)
        (tmp_path / name).write_bytes(content)
        refusals += 1
        with contextlib.suppress(AtlasfuseError):
            open_image(tmp_path / name).read()
            open_segmentation(tmp_path / name).read()
            refusals -= 1
    assert refusals > 10


def test_gzip_in_many_members_or_under_the_wrong_name(tmp_path):
    plain = save(tmp_path / "a.nii", ramp()).read_bytes()
    (tmp_path / "b.nii").write_bytes(
        b"".join(gzip.compress(plain[i : i + 99]) for i in range(0, len(plain), 99))
    )
    (tmp_path / "c.nii.gz").write_bytes(plain)
    (tmp_path / "d.nii.gz").write_bytes(gzip.compress(plain) + bytes(512))
    for name in ("b.nii", "c.nii.gz", "d.nii.gz"):
        assert np.array_equal(open_image(tmp_path / name).read().array, ramp())


@pytest.mark.parametrize("name, remedy", [("a.nhdr", "a.nrrd"), ("a.mhd", "a.mha"), ("a.png", ".nii.gz")])
def test_outputs_of_two_files_or_no_format_are_refused(tmp_path, name, remedy):
    with refused(name, remedy):
        write_volume(tmp_path / name, Volume(ramp(), Grid(SHAPE, UPRIGHT)))
    assert not list(tmp_path.iterdir())
