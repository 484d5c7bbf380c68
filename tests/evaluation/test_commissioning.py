"""Which structures are measured, their criteria, empty structures, and messages that do not repeat."""

import shutil
from pathlib import Path

import pytest
from evaluation_files import blocks, cli, evaluated, save

from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.criteria import Criterion
from atlasfuse.io.criteria import read_criteria


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def patient(case, **shifts):
    """Masks whose results are moved by so many mm. None is an empty result."""
    for label, (name, shift) in enumerate(shifts.items(), 1):
        save(Path(f"truth/{case}/{name}.nii"), blocks(label))
        save(Path(f"result/{case}/{name}.nii"), blocks() if shift is None else blocks(label, shift=shift))


def criteria(text):
    Path("criteria.csv").write_text(text, "utf-8")
    return Path("criteria.csv")


def test_each_structure_has_its_own_tolerance_and_limits():
    patient("p1", Cord=3, Parotid_L=3, Parotid_R=3, Eye=0)
    patient("p2", Cord=0, Parotid_L=None, Parotid_R=1, Eye=0)
    table = criteria(
        "structure,tolerance,dice,hausdorff\nParotid*,3,0.5,3\nparotid r,,0.6,\ncord,0,,2\nLens,1,,\n"
    )
    rows, document, done = evaluated("result", "truth", "--criteria", table)
    assert {(r["case"], r["name"]): (float(r["tolerance"]), r["passed"], r["failed"]) for r in rows} == {
        ("p1", "Cord"): (0, "False", "hausdorff"),
        ("p1", "Eye"): (2, "", ""),
        ("p1", "Parotid_L"): (3, "True", ""),  # both limits are met exactly
        ("p1", "Parotid_R"): (2, "False", "dice"),
        ("p2", "Cord"): (0, "True", ""),
        ("p2", "Eye"): (2, "", ""),
        ("p2", "Parotid_L"): (3, "False", "dice hausdorff"),
        ("p2", "Parotid_R"): (2, "True", ""),
    }
    for row in rows[:4]:
        alone = {r["name"]: r for r in evaluated("result/p1", "truth/p1", "--tolerance", row["tolerance"])[0]}
        assert all(row[m] == alone[row["name"]][m] for m in ("surface_dice", "added_path_length"))
    assert (rows[2]["surface_dice"], rows[2]["added_path_length"]) == ("1.0", "0.0")
    assert (document["summary"][0]["passed"], document["summary"][0]["failed"]) == (3, 3)
    assert "The criteria name Lens" in done.stderr and "Not among the criteria: Eye." in done.stderr
    assert "Cord result Hausdorff mm <= 2 p1 0 1 of 2" in " ".join(done.stderr.split())


def test_label_maps_take_criteria_by_value_and_an_invented_structure_fails():
    result = blocks(1, 2, 3)
    result[2][result[2] == 2] = 0  # a sixth of it
    files = save(Path("r.nii"), result), save(Path("t.nii"), blocks(1, 2))
    table = criteria("label,volume difference (%),APL\n2,15,\n*,20,1000\n")
    rows = evaluated(*files, "--criteria", table)[0]
    assert [r["failed"] for r in rows] == ["", "volume_difference", "added_path_length volume_difference"]
    assert "fails Volume difference %" in cli("evaluate", *files, "--criteria", table).stdout


@pytest.mark.parametrize(
    "text",
    [
        "structure,tolerance,dice,hd95,assd\nCord,1.5,0.8,3,\n",
        "Protocol 4\n\nOrgan;Tolerance (mm);DSC;HD95 [mm];MDA;Comment\nCord;1,5;0,80;3;n/a;ask first\n",
        "ROI name\ttolerance_mm\tmin_dice\tmax_hd95\nCord\t1.5 mm\t≥ 80%\t<= 3\n",
    ],
)
def test_a_table_as_people_type_it(text):
    assert read_criteria(criteria(text)) == [Criterion("Cord", 1.5, {"dice": 0.8, "hd95": 3})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("structure,dice\nCord,80\n", "line 2: the dice of Cord is '80'. Give a least value from 0 to 1"),
        ("structure,dice\nCord,<0.8\n", "least value"),
        ("structure,hd95\nCord,0.3 cm\n", "greatest value in mm"),
        ("structure,tolerance\nCord,-1\n", "tolerance of Cord"),
        ("structure;apl\nCord;1,200\n", "decimals or thousands"),
        ("structure,dice,hd95 (cm)\nCord,0.8,0.3\n", "holds numbers, but is no criterion"),
        ("structure,dice\nCord,0.8\ncord,0.7\n", "earlier row"),
        ("structure,dice\n,0.8\n", "names no structure"),
        ("structure,comment\nCord,good\n", "sets no tolerance"),
    ],
)
def test_a_table_that_could_mislead_is_refused(text, message):
    with pytest.raises(AtlasfuseError, match=message):
        read_criteria(criteria(text))


def test_empty_structures_are_listed_and_flagged():
    patient("p", Cord=0, Eye=None, Lens=None)
    save(Path("truth/p/Lens.nii"), blocks())
    rows, _, done = evaluated("result/p", "truth/p")
    assert [(r["status"], r["empty"]) for r in rows] == [
        ("ok", ""),
        ("missed", "result"),
        ("absent", "result truth"),
    ]
    assert "Listed in the result, but empty: Eye, Lens." in done.stderr
    assert '<tr class="flagged"><td class="text">3</td><td class="text">Lens' in Path("out.html").read_text(
        "utf-8"
    )


def test_a_fault_that_many_cases_share_is_told_once():
    for case in range(15):
        save(Path(f"truth/p{case}.nii"), blocks(1))
        save(Path(f"result/p{case}.nii"), blocks(1), (1.5 + case / 10 if case else 1, 1, 2))
    _, document, done = evaluated("result", "truth", status=1)
    assert done.stderr.count("is not on the grid") == len(document["problems"]) == 1
    assert all(f"result/p{case}.nii" in done.stderr for case in range(1, 15))


def test_a_structure_is_one_across_cases_however_its_side_is_spelt():
    patient("p1", Parotid_L=0)
    patient("p2", Lt_Parotid=3)
    _, document, _ = evaluated("result", "truth", "--criteria", criteria("structure,dice\n*parotid*,0.8\n"))
    assert [(s["dice"]["mean"], s["passed"], s["failed"]) for s in document["structures"]] == [(0.75, 1, 1)]
    assert Path("out.html").read_text("utf-8").count("<path") == 2 * 3 * 2


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ((), "Cord Lens"),
        (("--skip", "lens"), "Cord"),
        (("--structures", "PTV*,Lens"), "Lens PTV70"),
        (("--structures", "all", "--skip", "Couch"), "Cord Lens PTV70"),
    ],
)
def test_the_structures_are_chosen_as_for_fusion(options, names):
    patient("p1", Cord=0, PTV70=None, Couch=None)
    patient("p2", Cord=0, Lens=0)
    rows, document, done = evaluated("result", "truth", *options)
    assert sorted({r["name"] for r in rows}) == names.split()
    if not options:
        assert document["summary"][0]["dice"]["mean"] == 1
        assert "(--structures can ask for them): Couch, PTV70." in done.stderr


def test_labels_are_chosen_by_value_and_a_misspelt_name_is_refused():
    files = save(Path("r.nii"), blocks(1, 2, 3)), save(Path("t.nii"), blocks(1, 2))
    assert evaluated(*files, "--skip", 3)[1]["summary"][0]["dice"]["mean"] == 1
    assert [r["label"] for r in evaluated(*files, "--structures", "1,3")[0]] == ["1", "3"]
    assert "nothing is called 'Crod'" in cli("evaluate", *files, "--structures", "Crod", status=1).stderr


def test_a_result_of_nothing_but_a_tumour_is_measured():
    patient("p", GTV=3)
    save(Path("truth/p/Couch.nii"), blocks(2))
    assert [(r["name"], r["dice"]) for r in evaluated("result", "truth")[0]] == [("GTV", "0.5")]


def test_a_label_map_of_ours_needs_no_table_to_meet_named_structures():
    patient("p", Eye=0, Cord=3)
    shutil.copytree("result", "set/labels")
    cli("fuse", "--atlases", "set", "--method", "mv", "-o", "ours.nii.gz")
    assert {r["name"]: r["dice"] for r in evaluated("ours.nii.gz", "truth/p")[0]} == {
        "Cord": "0.5",
        "Eye": "1.0",
    }
