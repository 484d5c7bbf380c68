"""The report names what made the results, and finds a test patient among the atlases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cases import head, save
from evaluation_files import cli, evaluated
from scipy import ndimage

import atlasfuse
from atlasfuse import Grid, Volume


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored_otherwise(volume):
    """With two axes exchanged and one of them reversed."""
    reindex = np.array([[0, -1, 0, volume.grid.shape[0] - 1], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    return volume.on(Grid(np.take(volume.grid.shape, [1, 0, 2]), volume.grid.affine @ reindex))


def fused(twin_image=None, twin_labels=None, images=True):
    target, truth, atlases = head(4)
    arguments = save(Path(), target, atlases)
    atlasfuse.write("truth/p.nii.gz", truth)
    if twin_image:
        atlasfuse.write("set/images/twin.nrrd", stored_otherwise(twin_image))
        atlasfuse.write("set/labels/twin.mha", stored_otherwise(twin_labels))
    options = (*arguments, "--method", "gwv") if images else (*arguments[2:], "--method", "mv")
    cli("fuse", *options, "-o", "out/p.nii.gz")


def test_the_report_names_the_atlases_and_the_version():
    fused()
    _, document, done = evaluated("out", "truth")
    (origin,) = document["origins"]
    assert (origin["recipe"], origin["same_as_target"], origin["checked"]) == ("gwv", [], True)
    page = Path("out.html").read_text("utf-8")
    assert "a0, a1, a2, a3" in page and f">atlasfuse {atlasfuse.__version__}<" in page
    assert "also an atlas" not in done.stderr and not document["warnings"]


@pytest.mark.parametrize("resampled", [False, True])
def test_the_same_scan_is_found_with_other_contours_and_after_the_atlases_are_gone(resampled):
    target, _, atlases = head(4)
    array = target.array.astype(np.float32)
    for angle in (6, -6)[: 2 * resampled]:
        array = ndimage.rotate(array, angle, order=1, reshape=False, mode="nearest")
    fused(Volume(array, target.grid), atlases[0][1])
    shutil.rmtree("set")
    _, document, done = evaluated("out", "truth")
    for text in done.stderr, document["warnings"][0], Path("out.html").read_text("utf-8"):
        assert "A test patient is also an atlas" in text and "p is the atlas twin." in text


@pytest.mark.parametrize("older", [False, True])
def test_the_labels_tell_where_fusion_did_not(older, monkeypatch):
    fused(*head(4)[:2], images=older)
    if older:
        (file,) = Path("out").glob("*.json")
        provenance = json.loads(file.read_text("utf-8"))
        provenance.pop("same_as_target", None)
        file.write_text(json.dumps(provenance))
    monkeypatch.chdir("out")
    assert "p is the atlas twin." in cli("evaluate", "p.nii.gz", "../truth/p.nii.gz").stderr
    shutil.rmtree("../set")
    assert not evaluated("p.nii.gz", "../truth/p.nii.gz")[1]["origins"][0]["checked"]
    assert "Not known for p." in Path("out.html").read_text("utf-8")


@pytest.mark.parametrize("text", ["", "[]", '{"inputs": {"atlases": 3}, "options": 1}'])
def test_a_damaged_provenance_file_costs_no_score(text):
    for name in "r.nii", "t.nii":
        atlasfuse.write(name, head(4)[1])
    Path("r.atlasfuse.json").write_text(text)
    assert evaluated("r.nii", "t.nii")[1]["summary"][0]["dice"]["mean"] == 1
