"""No command replaces somebody's labels unasked, and no two outputs take each other's place."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from format_samples import blocks, cli, ramp, save, save_series

from atlasfuse.io import ownership
from atlasfuse.io.outputs import provenance_path
from atlasfuse.io.ownership import state_of

FUSE = "fuse", "--target", "scan.nii", "--atlases", "set", "--method", "mv"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("scan.nii"), ramp())
    for name in "ab":
        save(Path(f"set/labels/{name}.nii"), blocks())


def edit(path):
    """One voxel, by another program."""
    image = nibabel.load(path)
    array = np.asarray(image.dataobj).copy()
    array[0, 0, 0] = array.max()
    nibabel.save(nibabel.Nifti1Image(array, image.affine), path)
    return Path(path).read_bytes()


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ((*FUSE, "-o", "x.nii.gz"), "x.nii.gz"),
        ((*FUSE, "-o", "x"), "x/Label_2.nii.gz"),
        (("convert", "set/labels/a.nii", "-o", "x.nii.gz"), "x.nii.gz"),
        (("convert", "set/labels/a.nii", "-o", "x"), "x/Label_2.nii.gz"),
        (("crossval", "--atlases", "set", "--methods", "mv", "-o", "x"), "x/segmentations/mv/a.nii.gz"),
    ],
)
def test_drawn_and_edited_labels_give_way_only_to_force(words, file):
    drawn = save(Path(file), blocks((1,))).read_bytes()
    assert "--force" in cli(*words, status=1) and Path(file).read_bytes() == drawn
    cli(*words, "--force")
    ours = Path(file).read_bytes()
    cli(*words)
    edited = edit(file)
    assert "was edited" in cli(*words, status=1) and Path(file).read_bytes() == edited
    cli(*words, "--force")
    assert Path(file).read_bytes() == ours != drawn


def test_an_approved_structure_set_stays():
    pydicom = pytest.importorskip("pydicom")
    save_series(Path("ct"), ramp())
    convert = "convert", "set/labels/a.nii", "--reference", "ct", "-o", "RS.dcm"
    cli(*convert)
    dataset = pydicom.dcmread("RS.dcm")
    dataset.ApprovalStatus = "APPROVED"
    dataset.save_as("ct/RS.dcm")
    approved = Path("ct/RS.dcm").read_bytes()
    cli(*convert[:-1], "ct/RS.dcm", status=1)
    cli("fuse", "--target", "ct", *FUSE[3:], "-o", "ct/RS.dcm", status=1)
    assert Path("ct/RS.dcm").read_bytes() == approved


def test_what_is_ours_or_holds_no_labels_is_replaced():
    cli(*FUSE, "-o", "x.nii.gz", "--save-uncertainty", "u.nii.gz")
    cli("convert", "x.nii.gz", "-o", "y.nrrd")
    for name in "ab":
        save(Path(f"set/labels/{name}.nii"), blocks((3, 4)))
    Path("x.nii.gz").write_bytes(Path("x.nii.gz").read_bytes()[:60])
    cli(*FUSE, "-o", "x.nii.gz", "--save-uncertainty", "u.nii.gz")
    cli("convert", "x.nii.gz", "-o", "y.nrrd")
    cli("convert", "y.nrrd", "-o", "x.nii.gz")
    assert not Path("x.atlasfuse.json").exists() and nibabel.load("x.nii.gz").get_fdata().max() == 4
    cli("convert", save(Path("ct.nii"), ramp() - 9), "-o", save(Path("image.nii"), ramp() - 50))


def test_force_gives_up_only_labels():
    save(Path("masks/scan.nii"), ramp() - 50)
    assert "scan.nii" in cli(*FUSE, "-o", "masks", "--force", status=1)
    assert "holds labels" in cli(
        *FUSE, "-o", "x.nii", "--save-uncertainty", save(Path("d.nii"), blocks()), status=1
    )


def test_a_kill_between_the_labels_and_their_provenance_leaves_them_ours(monkeypatch):
    def killed(path, text):
        if path.name == "x.atlasfuse.json":
            raise KeyboardInterrupt
        write(path, text)

    write = ownership.write_text
    monkeypatch.setattr(ownership, "write_text", killed)
    cli(*FUSE, "-o", "x.nii.gz", status=1)
    assert state_of(Path("x.nii.gz")) == "ours"


def test_results_of_one_name_keep_their_own_provenance():
    methods = {"p.nii.gz": "mv", "p.nrrd": "staple", "p": "sba", "p.seg.nrrd": "mv"}
    for _ in range(2):
        for name, method in methods.items():
            cli(*FUSE, "--method", method, "-o", name)
    records = {name: provenance_path(Path(name)) for name in methods}
    assert len(set(records.values())) == 4 and records["p.nii.gz"].name == "p.atlasfuse.json"
    assert {n: json.loads(file.read_bytes())["options"]["method"] for n, file in records.items()} == methods


def test_a_folder_is_not_replaced_by_one_of_another_kind():
    cli(*FUSE, "-o", "masks", "--save-probabilities", "odds")
    assert "holds masks" in cli(*FUSE, "-o", "x.nii", "--save-probabilities", "masks", status=1)
    assert "holds probabilities" in cli(*FUSE, "-o", "odds", status=1)
    assert "holds probabilities" in cli("convert", "set/labels/a.nii", "-o", "odds", status=1)


@pytest.mark.parametrize("atlases", ["set", "set/labels"])
@pytest.mark.parametrize(
    "outputs", [("set/labels/c.nii",), ("set/labels/c",), ("x.nii", "--save-probabilities", "set/labels/p")]
)
def test_an_output_does_not_become_an_atlas(atlases, outputs):
    assert "next run" in cli(*FUSE, "--atlases", atlases, "-o", *outputs, status=1)
    cli(*FUSE, "-o", "set/result.nii")


def test_scans_of_one_name_do_not_share_a_result():
    for number in 1, 2:
        save(Path(f"p{number}/ct.nii"), ramp() + number)
    shutil.copytree("p1", "copy")
    for folder, status in ("p1", 0), ("p2", 1), ("copy", 0):
        said = cli("fuse", "--target", f"{folder}/ct.nii", *FUSE[3:], "-o", "out/ct.nii", status=status)
        assert ("p1/ct.nii" in said) == bool(status)
