import subprocess
import sys
from pathlib import Path

import pytest
from evaluation_files import blocks, cli, evaluated, rows_of, save

PEER = Path(__file__).parents[2] / "benchmarks" / "peers" / "surface_distance_script.py"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_files():
    files = save(Path("r.nii.gz"), blocks(1, 3, shift=3)), save(Path("t.nii"), blocks(1, 2))
    assert "1      ok      0.500" in cli("evaluate", *files).stdout
    rows, document, done = evaluated(*files, "--convention", "medpy")
    assert [(r["case"], r["label"], r["status"], r["dice"], r["hausdorff"]) for r in rows] == [
        ("r", "1", "ok", "0.5", "3.0"),
        ("r", "2", "missed", "0.0", "inf"),
        ("r", "3", "extra", "0.0", "inf"),
    ]
    summary = document["summary"][0]
    assert (summary["dice"]["mean"], summary["hd95"]["mean"], summary["missed"]) == (0.5 / 3, "inf", 1)
    assert rows[0]["convention"] == document["convention"] == "medpy"
    assert "medpy convention" in Path("out.html").read_text("utf-8") and not done.stdout


def test_bad_cases_are_named_and_the_others_reported():
    for case in "good", "lone", "off", "cut", "other":
        save(Path(f"truth/{case}.nii.gz"), blocks(1, 2))
    save(Path("truth/other.nii.gz"), blocks(1, 3))
    for case in "good", "other", "stray", "cut":
        save(Path(f"result/{case}.nii"), blocks(1, 2))
    save(Path("result/off.nii"), blocks(1, 2), (1.1, 1, 2))
    Path("result/cut.nii").write_bytes(Path("result/cut.nii").read_bytes()[:999])
    rows, document, done = evaluated("result", "truth", status=1)
    assert [r["status"] for r in rows] == ["ok", "ok", "absent", "ok", "extra", "missed"]
    assert len(document["problems"]) == 3
    for name in "lone.nii", "left out: stray", "off.nii", "cut.nii":
        assert name in done.stderr and name in Path("out.html").read_text("utf-8")


def test_an_unreadable_image_costs_only_its_background():
    files = save(Path("r.nii"), blocks(1)), save(Path("t.nii"), blocks(1))
    image = save(Path("ct.nii.gz"), blocks(1, 2, 3))
    image.write_bytes(image.read_bytes()[:-20])
    rows, _, done = evaluated(*files, "--target", image, status=1)
    assert rows[0]["dice"] == "1.0" and "ct.nii.gz" in done.stderr


def test_several_results_are_compared_and_threads_change_no_byte():
    for case in range(6):
        for folder, shift in ("truth", 0), ("a/out", 1), ("b/out", 2 + case % 2), ("c/out", 0):
            save(Path(f"{folder}/p{case}.nii"), blocks(1, 2, shift=shift))
    arguments = "a/out", "b/out", "c/out", "truth", "--target", "truth"
    document = evaluated(*arguments, "--threads", 1)[1]
    assert [entry["method"] for entry in document["summary"]] == ["c/out", "a/out", "b/out"]
    tests = [(c["p"], c["p_holm"]) for c in document["comparisons"] if c["metric"] == "dice"]
    assert tests == [(2 / 64, 6 / 64)] * 3
    before = [path.read_bytes() for path in sorted(Path().glob("out.*"))]
    evaluated(*arguments, "--threads", 3)
    assert [path.read_bytes() for path in sorted(Path().glob("out.*"))] == before


def test_folders_of_masks_are_matched_by_name():
    for name, label in ("Parotid_L", 1), ("Cord", 2), ("Eye", 3):
        save(Path(f"truth/{name}.nii"), blocks(label) > 0)
    save(Path("result/parotid-l.nii.gz"), 255 * (blocks(1) > 0))
    save(Path("result/SpinalCord.nii"), blocks(2, shift=3))
    save(Path("result/Lens.nii"), blocks())
    Path("aliases.csv").write_text("alias,name\nSpinalCord,Cord\n")
    rows = evaluated("result", "truth", "--aliases", "aliases.csv")[0]
    assert {r["name"].lower()[:4]: (r["status"], r["dice"]) for r in rows} == {
        "cord": ("ok", "0.5"),
        "eye": ("missed", "0.0"),
        "lens": ("absent", ""),
        "paro": ("ok", "1.0"),
    }


@pytest.mark.parametrize(("names", "labels"), [(("case1", "case2"), (1, 3)), (("ann", "bob"), (1, 1))])
def test_binary_cases_on_one_grid_are_not_taken_for_masks(names, labels):
    for folder in "result", "truth":
        for name, label in zip(names, labels, strict=True):
            save(Path(f"{folder}/{name}.nii"), blocks(label) > 0)
    assert tuple(r["case"] for r in evaluated("result", "truth")[0]) == names
    assert tuple(r["name"] for r in evaluated("result", "truth", "--folders", "masks")[0]) == names


def test_a_named_structure_keeps_one_label_across_cases_that_have_different_structures():
    for case, names in ("p1", "AB"), ("p2", "BC"):
        for name in names:
            label = " ABC".index(name)
            save(Path(f"truth/{case}/{name}.nii"), blocks(label))
            save(Path(f"result/{case}/{name}.nii"), blocks(label, shift=3 * (name == "B")))
    rows, document, _ = evaluated("result", "truth")
    assert {(r["label"], r["name"]) for r in rows} == {("1", "A"), ("2", "B"), ("3", "C")}
    assert [(s["dice"]["mean"], s["dice"]["n"]) for s in document["structures"]] == [(1, 1), (0.5, 2), (1, 1)]
    assert Path("out.html").read_text("utf-8").count("<path") == 4 * 3 * 2


def test_a_plain_mask_goes_with_a_sole_named_structure_but_not_with_one_of_two():
    save(Path("truth/Cord.nii"), blocks(1))
    save(Path("r.nii"), 255 * blocks(1, shift=3))
    assert [(r["name"], r["dice"]) for r in evaluated("r.nii", "truth")[0]] == [("Cord", "0.5")]
    save(Path("truth/Eye.nii"), blocks(2))
    assert "--label-table" in cli("evaluate", "r.nii", "truth", status=1).stderr


def test_an_rtstruct_takes_the_grid_of_the_other_file_or_of_the_target(shared_data):
    pytest.importorskip("pydicom")
    ibsi = shared_data / "formats" / "ibsi-ct-rtstruct"
    mask, folder = ibsi / "nifti/mask/mask.nii.gz", ibsi / "dicom/mask"
    rtstruct = next(folder.iterdir())
    for arguments in (mask, rtstruct), (rtstruct, mask), (folder, folder, "--target", ibsi / "dicom/image"):
        (row,) = evaluated(*arguments)[0]
        assert row["name"] == "GTV-1" and float(row["dice"]) > 0.99


def test_hostile_names_stay_text():
    files = save(Path("=cmd.nii"), blocks(1, 2, 3)), save(Path("t.nii"), blocks(1, 2, 3))
    Path("names.csv").write_text("label,name\n1,<script>alert(1)</script>\n2,=1+1\n3,a\x1b[2J{0}\n")
    rows = evaluated(*files, "--label-table", "names.csv")[0]
    assert (rows[1]["case"], rows[1]["name"], rows[1]["method"]) == ("'=cmd", "'=1+1", "'=cmd")
    page = Path("out.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert "a?[2J{0}" in cli("evaluate", *files, "--label-table", "names.csv").stdout


def test_empty_maps_give_an_empty_report():
    rows, document, _ = evaluated(save(Path("r.nii"), blocks()), save(Path("t.nii"), blocks()))
    assert rows == [] and document["summary"][0]["dice"]["mean"] is None


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("r.nii t.nii -o old.xlsx", 2, "Use .csv, .json or .html"),
        ("r.nii t.nii --tolerance nan", 2, "--tolerance"),
        ("r.nii r.nii t.nii", 2, "given twice"),
        ("r.nii t.nii --folders cases", 2, "needs a folder"),
        ("r.nii gone.nii -o old.csv", 1, "gone.nii does not exist"),
        ("off.nii t.nii -o old.csv", 1, "off.nii is not on the grid of t.nii"),
        ("r.nii t.nii --label-table old.csv -o old.csv", 1, "is the input"),
    ],
)
def test_refusals_leave_an_older_output(arguments, status, message):
    (
        save(Path("r.nii"), blocks(1)),
        save(Path("t.nii"), blocks(1)),
        save(Path("off.nii"), blocks(1), (2, 1, 2)),
    )
    Path("old.csv").write_text("label,name\n1,a\n")
    assert message in cli("evaluate", *arguments.split(), status=status).stderr
    assert Path("old.csv").read_text("utf-8") == "label,name\n1,a\n"


def test_the_raters_agree_with_the_published_figures(shared_data):
    raters = shared_data / "raters"
    found = {row["name"]: row for row in evaluated(raters / "radiographer", raters / "oncologist")[0]}
    expected = rows_of(raters / "expected.csv")
    assert len(found) == len(expected) == 21
    for row in expected:
        ours = found[row.pop("structure")]
        for metric, value in row.items():
            assert float(ours[metric.removesuffix("_2mm")]) == pytest.approx(float(value), rel=1e-4)


@pytest.mark.parametrize("cohort", ["hippocampus", "headneck", "brain"])
def test_the_cohorts_agree_with_surface_distance(shared_data, cohort):
    pytest.importorskip("surface_distance")
    case = min((shared_data / cohort / "registered").iterdir())
    files = case / "ants_jlf.nii.gz", case / "truth.nii.gz"
    with Path("peer.csv").open("w") as out:
        subprocess.run([sys.executable, "-W", "ignore", PEER, *files], stdout=out, check=True)
    found = {row["label"]: row for row in evaluated(*files)[0]}
    assert len(rows_of(Path("peer.csv"))) >= 2
    for row in rows_of(Path("peer.csv")):
        ours = found[row.pop("structure")]
        for metric, value in row.items():
            assert float(ours[metric]) == pytest.approx(float(value), rel=1e-4, abs=1e-6)
