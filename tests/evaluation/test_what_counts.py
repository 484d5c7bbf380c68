"""Which structures enter the means, and that small ones keep their digits."""

from pathlib import Path

import pytest
from evaluation_files import blocks, cli, evaluated, save


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_result_that_invents_a_structure_ranks_below_a_worse_one_that_does_not():
    save(Path("truth/a.nii"), blocks(1, 2))
    save(Path("inventing/a.nii"), blocks(1, 2, 3))
    save(Path("plain/a.nii"), blocks(1, 2, shift=1))
    rows, document, done = evaluated("inventing", "plain", "truth")
    plain, inventing = document["summary"]
    assert (plain["method"], plain["dice"]["mean"]) == ("plain", pytest.approx(5 / 6))
    assert inventing["dice"]["mean"] == inventing["surface_dice"]["mean"] == pytest.approx(2 / 3)
    assert (inventing["extra"], inventing["invented"]) == (1, 1)
    # What an invented structure does not have, it neither spoils nor improves.
    assert [inventing[m]["mean"] for m in ("sensitivity", "hd95")] == [1, 0]
    assert inventing["truth_ml"] == plain["truth_ml"]
    assert [(r["status"], r["invented"]) for r in rows[1:3]] == [("ok", "False"), ("extra", "True")]
    assert "Invented, and counted as Dice 0: label 3." in done.stderr


@pytest.mark.parametrize("listed_empty", [False, True])
def test_a_name_that_the_truth_never_contoured_is_left_out_and_listed(listed_empty):
    save(Path("truth/Cord.nii"), blocks(1))
    save(Path("result/Cord.nii"), blocks(1))
    save(Path("result/Lens.nii"), blocks(2))
    if listed_empty:
        save(Path("truth/Lens.nii"), blocks())
    _, document, done = evaluated("result", "truth", "--folders", "masks")
    assert (document["summary"][0]["dice"]["mean"], document["summary"][0]["invented"]) == (1, 0)
    for text in done.stderr, Path("out.html").read_text("utf-8"):
        assert "Never contoured in the truth, and left out: Lens." in text


def test_a_label_map_speaks_for_the_names_that_its_table_has():
    save(Path("t.nii"), blocks(1))
    for label, name in enumerate(("Cord", "Eye", "Lens"), 1):
        save(Path(f"result/{name}.nii"), blocks(label))
    Path("names.csv").write_text("label,name\n1,Cord\n2,Eye\n")
    rows, document, _ = evaluated("result", "t.nii", "--label-table", "names.csv")
    assert {r["name"]: r["invented"] for r in rows} == {"Cord": "False", "Eye": "True", "Lens": "False"}
    assert document["summary"][0]["dice"]["mean"] == 0.5


def test_voxels_of_three_microns_keep_their_digits():
    files = [save(Path(f"{shift}.nii"), blocks(1, shift=shift), [0.003] * 3) for shift in (1, 0)]
    (row,), document, _ = evaluated(*files, "--tolerance", 0)
    assert float(row["truth_ml"]) == document["rows"][0]["result_ml"] == pytest.approx(96 * 27e-12, 1e-5, 0)
    page = Path("out.html").read_text("utf-8")
    assert ">2.59e-09<" in page and ">0.00<" not in page
    assert " 0.003 " in cli("evaluate", *files).stdout
