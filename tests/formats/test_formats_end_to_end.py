"""Through the command line: one case saved in any ordinary way gives one answer."""

import json
from itertools import product

import nibabel
import numpy as np
import pytest
from format_samples import (
    PATIENT,
    SHAPE,
    UID,
    UPRIGHT,
    blocks,
    box,
    cli,
    load,
    masks_of,
    named,
    ramp,
    save,
    save_series,
)
from numpy.testing import assert_equal

from atlasfuse.core.layers import label_map
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = phantom_grid((40, 44, 20))
BODY, LEFT, RIGHT = box((1, 11), (1, 9), (1, 6)), box((2, 4), (2, 5), (2, 4)), box((7, 9), (2, 6), (2, 4))


@pytest.fixture(scope="module")
def subjects():
    return [tuple(volume.array for volume in phantom(GRID, seed)) for seed in range(5)]


def fuse(folder, *options, output="out.nii.gz", status=0):
    return cli("fuse", "--atlases", folder, "-o", folder / output, *options, status=status)


def fused(folder, subjects, method, store=lambda index, array: (".nii.gz", array, GRID.affine)):
    for index, pair in enumerate(subjects[1:]):
        for kind, array in zip(("images", "labels"), pair, strict=True):
            end, *stored = store(index, array)
            save(folder / kind / f"{index}{end}", *stored)
    fuse(folder, "--target", save(folder / "target.nii", subjects[0][0], GRID.affine), "--method", method)
    array, affine = load(folder / "out.nii.gz")
    assert np.allclose(affine, GRID.affine, atol=1e-4)
    return array


def turned(index, array):
    orientation = [[(axis + index) % 3, 1 - 2 * (index + 1 >> axis & 1)] for axis in range(3)]
    image = nibabel.Nifti1Image(array, GRID.affine).as_reoriented(orientation)
    return ".nii", np.asarray(image.dataobj), image.affine


def padded(index, array):
    return (
        ".nrrd",
        np.pad(array, index, "edge"),
        GRID.affine @ nibabel.affines.from_matvec(np.eye(3), [-index] * 3),
    )


def mixed(index, array):
    return [".mha", ".mgz", ".nhdr", ".hdr"][index], array.astype(np.float32), GRID.affine


def rounded(index, array):
    return (
        ".mhd",
        array,
        GRID.affine + np.pad(np.random.default_rng(index).uniform(-4e-5, 4e-5, (3, 4)), [(0, 1), (0, 0)]),
    )


@pytest.mark.parametrize("method", ["mv", "lwv", "jlf"])
def test_storage_changes_nothing(tmp_path, subjects, method):
    expected = fused(tmp_path / "clean", subjects, method)
    assert np.mean(expected == subjects[0][1]) > 0.95 and expected.any()
    for store in (turned, padded, mixed, rounded):
        assert np.array_equal(fused(tmp_path / store.__name__, subjects, method, store), expected), store


@pytest.mark.parametrize("method", ["mv", "jlf"])
def test_labels_cropped_to_their_structures_change_nothing(tmp_path, subjects, method):
    def store(index, array):
        if array.dtype != np.uint8:
            return ".nii", array, GRID.affine
        corners = [slice(side.min(), side.max() + 1) for side in array.nonzero()]
        return ".nii", array[tuple(corners)], GRID.crop(corners).affine

    assert np.array_equal(
        fused(tmp_path / "a", subjects, method, store), fused(tmp_path / "b", subjects, method)
    )


@pytest.mark.parametrize(
    "method, how",
    [
        *product(["mv", "lwv", "jlf", "sba", "staple"], ["cropped", "nan"]),
        *product(["lwv", "jlf"], ["nan image"]),
    ],
)
def test_atlases_abstain_where_they_have_no_data(tmp_path, subjects, method, how):
    def store(index, array):
        if index == 0 or how == "cropped":
            return ".nii", array[: 20 if index else None], GRID.affine
        partial = array.astype(np.float32)
        partial[20:] = 0 if how == "nan image" and array.dtype == np.uint8 else np.nan
        return ".nii", partial, GRID.affine

    assert np.array_equal(fused(tmp_path, subjects, method, store)[20:], subjects[1][1][20:])


def test_nan_in_place_of_every_zero_is_background(tmp_path):
    for index, mask in enumerate([LEFT, LEFT, BODY]):
        save(tmp_path / f"labels/{index}.nii", np.where(mask, 1, np.nan))
    fuse(tmp_path, "--method", "mv")
    assert np.array_equal(load(tmp_path / "out.nii.gz")[0], LEFT)


def test_more_than_256_atlases_and_labels(tmp_path):
    labels = (np.arange(np.prod(SHAPE), dtype=np.int32) // 2 * 1000).reshape(SHAPE)
    for index in range(300):
        save(tmp_path / f"labels/{index}.nii", labels if index < 257 else labels[::-1])
    fuse(tmp_path, "--method", "mv")
    assert np.array_equal(load(tmp_path / "out.nii.gz")[0], labels)


def test_an_atlas_off_the_grid_is_refused_in_millimetres(tmp_path):
    save(tmp_path / "labels/a.nii", blocks(), UPRIGHT + np.outer([0, 0, 1.2, 0], [0, 0, 0, 1]))
    message = fuse(tmp_path, "--target", save(tmp_path / "t.nii", ramp()), "--method", "mv", status=1)
    assert "a.nii" in message and "1.2 mm" in message and "register" in message


@pytest.mark.parametrize("method", ["mv", "jlf"])
def test_overlapping_and_uncontoured_structures(tmp_path, method):
    atlases = {
        "a": {"Body": BODY, "Parotid_L": LEFT, "Parotid_R": RIGHT},
        "b.seg.nrrd": {"parotid-l": LEFT, "BODY": BODY},
        "c": {"External": BODY, "Parotid L": LEFT, "parotid r": np.zeros(SHAPE, bool)},
    }
    for name, masks in atlases.items():
        write_segmentation(tmp_path / "labels" / name, named(masks))
        save(tmp_path / f"images/{name[0]}.nii", ramp())
    (tmp_path / "aliases.csv").write_text("alias,name\nexternal,Body")
    (tmp_path / "table.csv").write_text("label,name,color\n9,Body,\n4,Parotid_L,#102030\n5,Parotid_R,")
    options = ["--aliases", tmp_path / "aliases.csv", "--label-table", tmp_path / "table.csv"]
    options += ["--method", method, "--target", tmp_path / "images/a.nii"]
    for output in ("masks", "out.seg.nrrd"):
        fuse(tmp_path, *options, output=output)
        result = open_segmentation(tmp_path / output).read()
        assert_equal(masks_of(result), atlases["a"])
    assert result.structures[4].color == (16, 32, 48)
    assert "--flatten" in fuse(tmp_path, *options, status=1)
    fuse(tmp_path, *options, "--flatten")
    assert np.array_equal(load(tmp_path / "out.nii.gz")[0], 9 * BODY - 5 * LEFT - 4 * RIGHT)


@pytest.mark.parametrize("method", ["gwv", "lwv", "jlf"])
def test_a_second_channel_settles_what_the_first_cannot(tmp_path, subjects, method):
    for index, (image, labels) in enumerate(subjects[:3]):
        for channel, array in enumerate((subjects[4][0], image)):
            save(tmp_path / f"images/{index}_{channel:04}.nii", array, GRID.affine)
        save(tmp_path / f"labels/{index}.nii", labels, GRID.affine)
    targets = ["--target", tmp_path / "images/0_0000.nii", "--target", tmp_path / "images/0_0001.nii"]
    fuse(tmp_path, *targets, "--method", method)
    result, truth = load(tmp_path / "out.nii.gz")[0], subjects[0][1]
    outvoted = (subjects[1][1] == subjects[2][1]) & (subjects[1][1] != truth)
    assert np.mean(result[outvoted] == truth[outvoted]) > 0.9
    assert "channel" in fuse(tmp_path, *targets[:2], "--method", method, status=1)


def test_from_dicom_to_rtstruct_without_naming_the_patient(tmp_path, subjects):
    expected = fused(tmp_path / "plain", subjects, "jlf")
    for index, (image, labels) in enumerate(subjects):
        series = tmp_path / (f"images/{index}" if index else "target")
        save_series(series, image, GRID.affine, series=f"{UID}{index}")
        if index:
            source = save(tmp_path / "source.nii", labels, GRID.affine)
            cli("convert", source, "--reference", series, "-o", tmp_path / f"labels/{index}.dcm")
    options = ["--target", tmp_path / "target", "--method", "jlf", "--report", tmp_path / "report.html"]
    printed = fuse(tmp_path, *options, output="rs.dcm")
    result = open_segmentation(tmp_path / "rs.dcm", reference=open_image(tmp_path / "target").grid).read()
    assert np.array_equal(label_map(result).on(GRID).array, expected)
    provenance = (tmp_path / "rs.atlasfuse.json").read_text("utf-8")
    assert len(json.loads(provenance)["inputs"]["atlases"]) == 4
    for secret in (*PATIENT.values(), "Zyxwvu", UID):
        assert secret not in printed + provenance + (tmp_path / "report.html").read_text("utf-8")


def test_convert_copies_images_exactly(tmp_path):
    array = np.random.default_rng(0).normal(size=SHAPE)
    cli("convert", save(tmp_path / "a.mhd", array), "-o", tmp_path / "b.nii.gz")
    assert np.array_equal(load(tmp_path / "b.nii.gz")[0], array)
    save_series(tmp_path / "ct", ramp())
    cli(
        "convert",
        save(tmp_path / "l.nii", blocks()),
        "--reference",
        tmp_path / "ct",
        "-o",
        tmp_path / "ct/rs.dcm",
    )
    cli("convert", tmp_path / "ct", "-o", tmp_path / "ct.nrrd")
    cli("convert", tmp_path / "ct/rs.dcm", "-o", tmp_path / "l.nrrd")
    assert np.array_equal(load(tmp_path / "ct.nrrd")[0], ramp())
    assert np.array_equal(load(tmp_path / "l.nrrd")[0], blocks())


def test_convert_flattens_only_when_told_and_loses_no_voxel(tmp_path):
    source, output = tmp_path / "a.seg.nrrd", tmp_path / "b.nii"
    write_segmentation(source, named({"Body": BODY, "L": LEFT}))
    message = cli("convert", source, "-o", output, status=1)
    assert "Body and L overlap" in message and "--flatten" in message and not output.exists()
    assert "Label 2 is L" in cli("convert", source, "-o", output, "--flatten")
    assert np.array_equal(load(output)[0], 1 * BODY + LEFT)
    small = save(tmp_path / "small.nii", ramp()[:5])
    assert "would be lost" in cli("convert", source, "--reference", small, "-o", tmp_path / "m", status=1)
