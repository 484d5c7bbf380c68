"""What release 0.1.0 stored still opens, and its documented scripts still run. See ../stored/make.sh."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest
from batch_cases import cli, in_this_process
from registration_cases import ON_PATH, dice, rows, statuses

from atlasfuse.io.ownership import state_of
from atlasfuse.jobs.batch import executors
from atlasfuse.jobs.batch.results import list_results

TARGET, TRUTH = "inputs/targets/images/p.nii.gz", "inputs/targets/labels/p.nii.gz"
FUSE = "fuse", "--target", TARGET, "--atlases", "registered", "--label-table", "inputs/names.csv"
BATCH = "batch", "--targets", "inputs/targets", "--atlases", "inputs/atlases", "--registered", "-o", "batch"


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.rglob("*"):  # git keeps no times
        os.utime(file, (1e9, 1e9))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(executors.Local, "run", in_this_process)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def edit(path):
    array = voxels(path).copy()
    array[0, 0, 0] = array.max()
    nibabel.save(nibabel.Nifti1Image(array, nibabel.load(path).affine), path)


def test_a_registered_set_gives_the_same_labels_and_every_result_reruns():
    stored = voxels("fused.nii.gz")
    for _ in range(2):
        cli("convert", "fused.nii.gz", "-o", "converted.mha")
        cli(*FUSE, "--method", "lwv", "-o", "fused.nii.gz", "--save-probabilities", "probabilities")
        for name in "fused.seg.nrrd", "masks":
            cli(*FUSE, "--method", "lwv", "-o", name)
    np.testing.assert_array_equal(voxels("fused.nii.gz"), stored)
    cli("register", "--target", TARGET, "--atlases", "inputs/atlases", "-o", "registered")


def test_a_result_is_not_replaced_once_edited():
    for file in "fused.nii.gz", "masks/Jaw.nii.gz", "registered/labels/a.nii.gz":
        edit(file)
    assert state_of(Path("fused.seg.nrrd")) == "ours"
    for name in "fused.nii.gz", "masks":
        assert "was edited" in cli(*FUSE, "-o", name, status=1)
    register = "register", "--target", TARGET, "--atlases", "inputs/atlases", "-o", "registered"
    assert "labels/a.nii.gz was edited" in cli(*register, status=1)
    assert "holds an atlas set" in cli(
        *FUSE[:4], "inputs/atlases", "-o", "x.nii", "--save-probabilities", "registered", status=1
    )


def test_labels_that_were_moved_keep_their_volumes_but_are_edited():
    image = nibabel.load("fused.nii.gz")
    nibabel.save(nibabel.Nifti1Image(np.roll(voxels("fused.nii.gz"), 1, 0), image.affine), "fused.nii.gz")
    assert state_of(Path("fused.nii.gz")) == "edited"


def test_probabilities_are_refined():
    cli("refine", "--target", TARGET, "--probabilities", "probabilities", "-o", "refined.nii.gz")
    assert dice(voxels("refined.nii.gz"), voxels("fused.nii.gz")) > 0.7


def test_an_evaluation_keeps_every_field_and_value():
    def check(old, new):
        if isinstance(old, dict | list):
            for key in old if isinstance(old, dict) else range(len(old)):
                check(old[key], new[key])
        else:
            assert new == (pytest.approx(old, abs=1e-5) if isinstance(old, float) else old)

    old = json.loads(Path("evaluation.json").read_bytes())
    cli("evaluate", "fused.nii.gz", TRUTH, "--label-table", "inputs/names.csv", "-o", "evaluation.json")
    del old["format"], old["version"]
    check(old, json.loads(Path("evaluation.json").read_bytes()))


def test_a_batch_is_listed_as_it_was_and_goes_on():
    failed, done = list_results(Path("batch"))
    stored = [row for row in rows(Path("batch/summary.csv")) if row["case"] == "p"]
    assert failed.status == "failed" and "cut.nii.gz" in failed.message and done.status == "done"
    assert [row["volume_ml"] for row in done.structures] == [float(row["volume_ml"]) for row in stored]
    shutil.copy(TARGET, "inputs/targets/images/cut.nii.gz")
    cli(*BATCH, "--method", "lwv")
    assert statuses(Path("batch")) == {"cut": "done", "p": "done"}


def test_the_documented_scripts_run_over_their_old_results():
    def run(*words):
        subprocess.run(words, env=os.environ | ON_PATH | {"SLURM_ARRAY_TASK_ID": "1"}, check=True)

    Path("inputs/targets/images/cut.nii.gz").unlink()
    Path("scans.txt").write_text(f"{TARGET}\n")
    for folder in "patient", "array":  # as 0.1.0 left them
        Path(folder).mkdir()
        for end in ".nii.gz", ".atlasfuse.json":
            shutil.copy(f"batch/p{end}", f"{folder}/{'labels' if folder == 'patient' else 'p'}{end}")
    run("bash", "examples/patient.sh", TARGET, "inputs/atlases", "patient")
    shutil.copytree("patient/work", "array/work")
    run("bash", "examples/array.sbatch", "scans.txt", "inputs/atlases", "array")
    assert dice(voxels("patient/labels.nii.gz"), voxels(TRUTH)) > 0.5
    np.testing.assert_array_equal(voxels("array/p.nii.gz"), voxels("patient/labels.nii.gz"))
    Path("registered").rename("p")
    Path("registered").mkdir()
    Path("p").rename("registered/p")
    options = "TARGETS=inputs/targets", "ATLASES=inputs/atlases", "METHODS=mv"
    run("make", "--always-make", "-f", "examples/Makefile", *options)
    assert np.mean([float(row["dice"]) for row in rows(Path("comparison.csv"))]) > 0.5
