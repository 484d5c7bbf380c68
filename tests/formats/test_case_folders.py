"""Telling what a folder holds."""

import pytest
from format_samples import blocks, ramp, save

from atlasfuse.io.atlas_sets import list_targets
from atlasfuse.io.cases import case_files, registered_cases


@pytest.mark.parametrize(
    "files, clue, expected",
    [
        ("p_0000 p_0001 p_0002", {"channels": 1}, {"p_0000": 1, "p_0001": 1, "p_0002": 1}),
        ("p_0000 p_0001", {"channels": 0}, {"p_0000": 1, "p_0001": 1}),
        ("a_0000 a_0001 b_0000", {"channels": 1}, {"a_0000": 1, "a_0001": 1, "b_0000": 1}),
        ("a_0000 b_0000", {"channels": 1}, {"a": 1, "b": 1}),
        ("a_0000 a_0001 b_0000 b_0001", {"channels": 2}, {"a": 2, "b": 2}),
        ("a_0000 a_0001 a_0002 a_0003 a_0004", {"channels": 5}, {"a": 5}),
        ("p_0000 p_0001", {"names": ["p_0001"]}, {"p_0000": 1, "p_0001": 1}),
        ("p_0000 p_0001", {"names": ["p"]}, {"p": 2}),
    ],
)
def test_numbered_files_are_patients_or_channels_as_the_atlases_or_truths_say(
    tmp_path, files, clue, expected
):
    for name in files.split():
        save(tmp_path / f"{name}.nii", ramp())
    assert {name: len(images) for name, images in list_targets(tmp_path, **clue).items()} == expected


def test_registered_cases_are_told_from_one_set(tmp_path):
    names = "a/Target_1.nrrd a/target_0.nii a/truth.nii a/labelsTr/x.nii b/labels/x.nii notes/sketch.nii"
    for name in names.split():
        save(tmp_path / name, blocks())
    assert registered_cases(tmp_path) == [tmp_path / "a", tmp_path / "b"]
    assert case_files(tmp_path / "a") == (
        [tmp_path / "a/target_0.nii", tmp_path / "a/Target_1.nrrd"],
        tmp_path / "a/truth.nii",
    )
    assert case_files(tmp_path / "b") == ([], None)
    assert registered_cases(tmp_path / "a") == []
