"""Every command treats a header that leaves left and right in doubt alike."""

import nibabel
import numpy as np
import pytest
from format_samples import LPS, cli


def write(path, array, placed=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, LPS if placed else None), path)


def case(folder, placed, paired=True):
    labels = np.zeros((30, 20, 12), np.uint8)
    labels[12:18, 2:6, 2:10] = 3
    if paired:
        labels[3:8, 8:14, 3:9], labels[22:27, 8:14, 3:9] = 1, 2
    image = (labels * 100 + np.random.default_rng(0).normal(500, 9, labels.shape)).astype(np.float32)
    write(folder / "target.nii", image, placed=False)
    for name in "ab":
        write(folder / "set/images" / f"{name}.nii", image, placed)
        write(folder / "set/labels" / f"{name}.nii", labels, placed)
    return "--target", folder / "target.nii", "--atlases", folder / "set", "-o"


@pytest.mark.parametrize("command", ["fuse --method mv", "fuse", "segment", "register"])
def test_paired_structures_are_refused(tmp_path, command):
    output = tmp_path / ("out" if command == "register" else "out.nii")
    assert "target.nii does not tell left" in cli(*command.split(), *case(tmp_path, True), output, status=1)
    assert not output.exists()


def test_midline_structures_pass_with_one_warning(tmp_path):
    said = cli("fuse", "--method", "mv", *case(tmp_path, True, paired=False), tmp_path / "out.nii")
    assert said.count("left from right") == 1


def test_files_of_one_header_pass_in_silence_and_a_copy_does_not(tmp_path):
    said = cli("fuse", "--method", "mv", *case(tmp_path, False), tmp_path / "out.nii")
    said += cli("evaluate", tmp_path / "out.nii", tmp_path / "set/labels/a.nii")
    assert "left from right" not in said
    assert "left from right" in cli("convert", tmp_path / "out.nii", "-o", tmp_path / "out.nrrd")
