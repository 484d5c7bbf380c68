import json
import os
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from registration_cases import EXAMPLES, ON_PATH, dice, motion, moved, restored, rows, subject, write_set

from atlasfuse.cli.batch import batch
from atlasfuse.cli.fuse import fuse
from atlasfuse.cli.segment import segment
from atlasfuse.core.volume import Volume
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.volumes import open_image, write_volume


@pytest.fixture(scope="module")
def case(tmp_path_factory, atlasfuse):
    """An oblique target, two good atlases and a blank one, and what `register` makes of them."""
    folder = tmp_path_factory.mktemp("case")
    write_set(folder / "atlases", ["a", "b", "blank"], shape=(30, 32, 22))
    blank = open_image(folder / "atlases/images/blank.nii.gz").read()
    write_volume(folder / "atlases/images/blank.nii.gz", Volume(0 * blank.array, blank.grid))
    for name, volume in zip(("target", "truth"), moved(subject(0), motion((5, 60, 0), 15)), strict=True):
        write_volume(folder / f"{name}.nii.gz", restored(volume, (1, 0, 2), (0,)))
    done = atlasfuse("register", *inputs(folder), "-o", folder / "set", "--work", folder / "work")
    assert done.stdout == ""
    assert "Atlas blank could not be registered" in done.stderr
    return folder


def inputs(folder):
    return "--target", folder / "target.nii.gz", "--atlases", folder / "atlases"


def test_segment_equals_register_then_fuse_and_registers_nothing_twice(case, atlasfuse, tmp_path):
    kept = {file: file.stat().st_mtime_ns for file in (case / "work").rglob("*.npz")}
    atlasfuse("fuse", *inputs(case)[:3], case / "set", "--method", "jlf", "-o", tmp_path / "fused.nii.gz")
    atlasfuse(
        "segment", *inputs(case), "--method", "jlf", "--work", case / "work", "-o", tmp_path / "x.nii.gz"
    )
    assert (tmp_path / "x.nii.gz").read_bytes() == (tmp_path / "fused.nii.gz").read_bytes()
    assert kept == {file: file.stat().st_mtime_ns for file in (case / "work").rglob("*.npz")}
    assert dice(*(open_image(p).read().array for p in (tmp_path / "x.nii.gz", case / "truth.nii.gz"))) > 0.7
    provenance = json.loads((tmp_path / "x.atlasfuse.json").read_text("utf-8"))
    assert [a["status"] for a in provenance["registration"]["atlases"]] == [
        "registered",
        "registered",
        "failed",
    ]
    assert any("Atlas blank" in warning for warning in provenance["warnings"])


def share_that_itk_reproduces(case, folder, name):
    affine = sitk.ReadTransform(folder / f"transforms/{name}_affine.tfm")
    warp = sitk.DisplacementFieldTransform(
        sitk.ReadImage(folder / f"transforms/{name}_warp.nii.gz", sitk.sitkVectorFloat64)
    )
    moving = sitk.ReadImage(case / "atlases/images/a.nii.gz", sitk.sitkFloat32)
    both = sitk.CompositeTransform([affine, warp])
    theirs = sitk.Resample(moving, sitk.ReadImage(case / "target.nii.gz"), both, sitk.sitkLinear, np.nan)
    ours = open_image(folder / f"images/{name}.nii.gz").read().array
    return np.isclose(sitk.GetArrayFromImage(theirs).T, ours, atol=0.1, equal_nan=True).mean()


def test_itk_reproduces_the_warped_image_from_the_transforms(case):
    assert share_that_itk_reproduces(case, case / "set", "a") > 0.9999


def test_the_set_opens_as_a_folder_and_by_its_manifest(case):
    for path in (case / "set", case / "set/atlases.csv"):
        assert [(atlas.name, bool(atlas.coverage)) for atlas in open_atlases(path)] == [
            ("a", True),
            ("b", True),
        ]


def test_register_replaces_no_input(case, atlasfuse):
    assert "replaced whole" in atlasfuse("register", *inputs(case), "-o", case / "atlases", status=1).stderr
    assert (case / "atlases/images/a.nii.gz").exists()


def test_segment_and_batch_have_all_options_of_fuse():
    options = {parameter.name for parameter in fuse.params} - {"roi"}  # which replaces registration
    assert options <= {parameter.name for parameter in segment.params}
    assert options - {"target", "add_to", "opinion", "channel_labels"} <= {
        parameter.name for parameter in batch.params
    }


def test_the_example_for_one_patient(case):
    words = ["bash", EXAMPLES / "patient.sh", case / "target.nii.gz", case / "atlases", case]
    subprocess.run(words, env=os.environ | ON_PATH, check=True)
    assert dice(*(open_image(case / f"{name}.nii.gz").read().array for name in ("labels", "truth"))) > 0.7
    assert "<html" in (case / "report.html").read_text("utf-8")


def test_the_example_makefile(tmp_path):
    write_set(tmp_path / "atlases", ["a", "b"])
    write_set(tmp_path / "targets", ["p"], 7)
    make = ["make", "-f", EXAMPLES / "Makefile", "-C", tmp_path, "METHODS=mv lwv"]
    subprocess.run(make, env=os.environ | ON_PATH, check=True)
    table = rows(tmp_path / "comparison.csv")
    assert len(table) == 2 * 3
    assert np.mean([float(row["dice"]) for row in table]) > 0.5
    assert subprocess.run([*make, "--question"]).returncode == 0


def test_masks_and_channels_survive_the_written_set(tmp_path, atlasfuse):
    for seed, name in enumerate(("t", "a.b", "c")):
        image, labels = subject(seed, (20, 20, 14))
        folder = tmp_path / ("atlases/images" if seed else "")
        for channel, array in enumerate((image.array, np.abs(image.array))):
            write_volume(folder / f"{name}_{channel:04}.nii.gz", Volume(array, image.grid))
        for structure, mask in {"Jaw": labels.array == 3, "All": labels.array > 0}.items() if seed else ():
            write_volume(tmp_path / f"atlases/labels/{name}/{structure}.nii.gz", Volume(mask, image.grid))
    target = "--target", "t_0000.nii.gz", "--target", "t_0001.nii.gz"
    unregistered = *target, "--atlases", "atlases", "--work", "work"
    atlasfuse("register", *unregistered, "-o", "set", cwd=tmp_path)
    atlasfuse("fuse", *target, "--atlases", "set", "--method", "lwv", "-o", "x.seg.nrrd", cwd=tmp_path)
    atlasfuse("segment", *unregistered, "--method", "lwv", "-o", "y.seg.nrrd", cwd=tmp_path)
    assert (tmp_path / "x.seg.nrrd").read_bytes() == (tmp_path / "y.seg.nrrd").read_bytes()


def test_the_transforms_of_a_mirrored_atlas_lead_to_its_own_file(case, atlasfuse, tmp_path):
    atlasfuse(
        "register",
        "--target",
        case / "target.nii.gz",
        "--atlases",
        case / "atlases",
        "--mirror",
        "-o",
        tmp_path / "set",
    )
    assert [atlas.subject for atlas in open_atlases(tmp_path / "set/atlases.csv")] == ["a", "b", "a", "b"]
    assert share_that_itk_reproduces(case, tmp_path / "set", "a_mirrored") > 0.9999


def test_batch_gives_each_target_its_own_mask(tmp_path, atlasfuse):
    write_set(tmp_path / "atlases", ["a"])
    write_set(tmp_path / "targets", ["p", "q"], 7)
    for name, value in ("p", 1), ("q", 0):
        grid = open_image(tmp_path / f"targets/images/{name}.nii.gz").grid
        write_volume(tmp_path / f"masks/{name}.nii.gz", Volume(np.full(grid.shape, value, np.uint8), grid))
    words = "--targets", "targets", "--atlases", "atlases", "--target-mask", "masks", "--method", "mv"
    atlasfuse("batch", *words, "-o", "out", cwd=tmp_path, status=1)
    assert (tmp_path / "out/p.nii.gz").exists()
    assert "q.nii.gz marks no voxel" in (tmp_path / "out/summary.csv").read_text("utf-8")
