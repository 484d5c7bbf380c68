"""Inputs that would give a wrong number in silence: other sizes, other numberings, rescans, edits."""

from pathlib import Path

import numpy as np
import pytest
from evaluation_files import blocks, cli, evaluated, save

import atlasfuse
from atlasfuse.evaluate.metrics import measure_arrays


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("edge", [0.01, 0.05, 20])
def test_a_mouse_scores_what_a_person_does(edge):
    found = {}
    for size in 1, edge:
        for case, shift in enumerate((3, 4, 5)):
            for side, labels in ("r", blocks(1, 2, shift=shift)), ("t", blocks(1, 2)):
                save(Path(f"{side}/{case}.nii"), labels, np.multiply((1, 1, 2), size))
        rows, document, done = evaluated("r", "t")
        assert document["tolerance"] == float(rows[0]["tolerance"]) == 2 * size
        assert f"Tolerance {2 * size:g} mm" in done.stderr
        found[size] = [(float(row["surface_dice"]), float(row["added_path_length"]) / size) for row in rows]
    np.testing.assert_allclose(found[edge], found[1], rtol=1e-4)
    assert 0 < found[1][0][0] < 1
    assert atlasfuse.compare("r/0.nii", "t/0.nii")[0].values["surface_dice"] == pytest.approx(
        found[1][0][0], 1e-5
    )
    stated = measure_arrays(blocks(1, shift=3), blocks(1), [edge] * 3, tolerance=3 * edge)
    assert stated[1]["surface_dice"] == 1


def test_labels_cropped_to_a_lens_are_still_a_persons():
    save(Path("t.nii"), blocks(1), [0.3] * 3)
    save(Path("scan.nii"), np.pad(blocks(1), ((0, 150), (0, 150), (0, 0))), [0.3] * 3)
    assert evaluated("t.nii", "t.nii", "--target", "scan.nii")[1]["tolerance"] == 2


def fused():
    for name, label in ("Cord", 1), ("Brain", 2):
        save(Path(f"set/labels/a/{name}.nii"), blocks(label) > 0)
    cli("fuse", "--atlases", "set", "--method", "mv", "-o", "result.nii")  # Brain is 1, by the alphabet


def test_a_name_with_two_values_is_matched_by_name():
    fused()
    save(Path("truth.nii"), blocks(1, 2))
    Path("names.csv").write_text("label,name\n1,Cord\n2,Brain\n")
    rows, *_ = evaluated("result.nii", "truth.nii", "--label-table", "names.csv")
    assert [(row["label"], row["name"], row["dice"]) for row in rows] == [
        ("1", "Cord", "1.0"),
        ("2", "Brain", "1.0"),
    ]


def test_edited_results_and_exchanged_arguments_are_named():
    fused()
    save(Path("truth.nii"), blocks(1, 2))
    assert "edited" not in str(evaluated("result.nii", "truth.nii")[1]["warnings"])
    assert "truth given last" in str(evaluated("truth.nii", "result.nii")[1]["warnings"])
    save(Path("result.nii"), blocks(1, 2))
    assert "result.nii was edited" in str(evaluated("result.nii", "truth.nii")[1]["warnings"])


def test_a_participants_sessions_are_one_pair_and_a_set_serves_as_truth():
    for name in (f"sub-{person}_ses-{session}" for person in "ab" for session in range(3)):
        for shift, folder in enumerate(("set/labels", "near", "far")):
            save(Path(f"{folder}/{name}.nii"), blocks(1, shift=shift))
    test = evaluated("near", "far", "set")[1]["comparisons"][0]
    assert (test["pairs"], test["p"]) == (2, 0.5)


def test_crossval_keeps_a_users_own_results():
    for name in "ab":
        save(Path(f"set/labels/{name}.nii"), blocks(1))
    Path("results.csv").write_text("mine")
    assert "would be lost" in cli("crossval", "--atlases", "set", "-o", ".", status=1).stderr
    assert Path("results.csv").read_text() == "mine"
