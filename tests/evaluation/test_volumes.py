"""`volumes`, and the cohort page of `batch`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from cases import head
from cases import save as save_case
from evaluation_files import blocks, cli, evaluated, rows_of, save

import atlasfuse

BLOCK = 0.192  # ml: 6 x 4 x 4 voxels of 1 x 1 x 2 mm


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(*arguments, status=0):
    cli("volumes", *arguments, "-o", "volumes.csv", status=status)
    return rows_of(Path("volumes.csv"))


def ml(path, label):
    labels = atlasfuse.read_image(path)
    return np.count_nonzero(labels.array == label) * np.prod(labels.grid.spacing) / 1000


def test_a_label_that_a_map_lacks_has_no_volume_and_an_unreadable_file_a_blank_row():
    save(Path("manual/sub-01_ses-a_dseg.nii.gz"), blocks(1, 2))
    save(Path("manual/sub-02_dseg.nii.gz"), blocks(2, 3), [0.003] * 3)
    Path("manual/sub-03_dseg.nii.gz").write_bytes(b"damaged")
    Path("names.csv").write_text("label,name\n1,=Head\n2,status\n")
    done = cli("volumes", "manual", "--label-table", "names.csv", "-o", "v.tsv", status=1)
    header, *rows = (line.split("\t") for line in Path("v.tsv").read_text("utf-8").splitlines())
    assert header[:8] == [
        "case",
        "participant",
        "session",
        "status",
        "review",
        "'=Head",
        "status_ml",
        "label_3",
    ]
    assert [row[1:8] for row in rows] == [
        ["sub-01", "ses-a", "measured", "n/a", "0.192", "0.192", "0.0"],
        ["sub-02", "n/a", "measured", "n/a", "0.0", "2.592e-09", "2.592e-09"],
        ["sub-03", "n/a", "unreadable", "n/a", "n/a", "n/a", "n/a"],
    ]
    assert "sub-03_dseg.nii.gz" in done.stderr


def test_a_name_has_one_column_and_is_blank_where_it_was_never_contoured():
    masks = {"p1/Parotid_L": 1, "p1/Myelon": 2, "p1/PTV": 3, "p2/Lt Parotid": 4, "p2/Cord": 0}
    for name, label in masks.items():
        save(Path(f"masks/{name}.nii"), blocks(*[label] * bool(label)))
    Path("aliases.csv").write_text("alias,name\nMyelon,Cord\n")
    rows = table("masks", "--aliases", "aliases.csv")
    assert [[row[name] for name in ("case", "Cord", "Parotid_L", "PTV")] for row in rows] == [
        ["p1", *[str(BLOCK)] * 3],
        ["p2", "", str(BLOCK), ""],
    ]
    assert list(table("masks/p1", "--structures", "P*", "--skip", "ptv")[0])[5:] == ["Parotid_L", "message"]
    assert "nothing is called 'Eye'" in cli("volumes", "masks", "--structures", "Eye", status=1).stderr


def test_files_of_one_name_are_told_apart_and_a_shared_name_keeps_two_columns():
    files = [save(Path(f"{folder}/labels.nii"), blocks(1, 2)) for folder in ("ann", "bob")]
    Path("names.csv").write_text("label,name\n1,misc\n2,misc\n")
    lines = cli("volumes", *files, "--label-table", "names.csv").stdout.splitlines()
    assert lines[0].endswith(",misc_1,misc_2,message")
    assert lines[1:] == [f"{name},,,measured,,{BLOCK},{BLOCK}," for name in ("ann", "bob")]


def test_flattened_structures_have_the_volumes_of_the_file():
    save(Path("set/labels/a/Inner.nii"), blocks(1))
    save(Path("set/labels/a/Outer.nii"), blocks(1, 2, 3) > 0)
    cli("fuse", "--atlases", "set", "--method", "mv", "--flatten", "-o", "out/p.nii.gz")
    (row,) = table("out")
    assert (float(row["Inner"]), float(row["Outer"])) == (BLOCK, 2 * BLOCK)


def test_a_study_from_batch_to_table_page_and_agreement():
    target, truth, atlases = head(4)
    save_case(Path(), target, atlases)
    names = "sub-1_ses-1", "sub-1_ses-2", "sub-2_ses-1", "sub-3_ses-1"
    for name in names:
        atlasfuse.write(f"scans/{name}.nii.gz", target)
        atlasfuse.write(f"manual/{name}.nii.gz", truth)
    job = "batch", "--targets", "scans", "--atlases", "set", "--registered", "--method", "mv", "-o", "out"
    job += "--report", "pages", "--save-uncertainty", "out"
    cli(*job)
    assert len([*Path("pages/.thumbnails").iterdir()]) == 4
    assert f"Scan scans/{names[0]}.nii.gz." in Path(f"pages/{names[0]}.html").read_text("utf-8")

    Path(f"scans/{names[2]}.nii.gz").write_bytes(b"damaged")
    Path(f"scans/{names[3]}.nii.gz").unlink()
    edited = atlasfuse.read_image(f"out/{names[1]}.nii.gz")
    atlasfuse.write(
        f"out/{names[1]}.nii.gz", atlasfuse.Volume(edited.array * (edited.array != 2), edited.grid)
    )
    record = Path(f"out/{names[0]}.atlasfuse.json")
    provenance = json.loads(record.read_text("utf-8"))
    next(row for row in provenance["structures"] if row["label"] == 1).update(
        review=True, reasons=["It is cut."]
    )
    record.write_text(json.dumps(provenance))
    cli(*job, status=1)

    rows = table("out")
    assert [(r["participant"], r["session"], r["status"], r["review"]) for r in rows] == [
        ("sub-1", "ses-1", "done", "True"),
        ("sub-1", "ses-2", "edited", ""),
        ("sub-2", "ses-1", "failed", ""),
        ("sub-3", "ses-1", "removed", ""),
    ]
    for label in 1, 2:
        assert [float(r[f"label_{label}"]) for r in rows[:2]] == pytest.approx(
            [ml(f"out/{name}.nii.gz", label) for name in names[:2]]
        )
    assert rows[1]["label_2"] == "0.0" and "label_1: It is cut." in rows[0]["message"]
    assert not any(value for row in rows[2:] for key, value in row.items() if key.startswith("label_"))
    assert table(f"out/{names[0]}.nii.gz") == rows[:1]
    assert "is the input" in cli("volumes", "out", "-o", "out/summary.csv", status=1).stderr

    page = Path("pages/index.html").read_text("utf-8")
    assert (
        "2 of 4" in page and "label_1: It is cut." in page and "label_2: -100% from ses-1 to ses-2." in page
    )
    assert len(set(re.findall('<img src="(.*?)"', page))) == len([*Path("pages/.thumbnails").iterdir()]) == 2
    assert [Path("pages", link).exists() for link in re.findall(r'href="([^#].*?)"', page)] == [True]
    cli("volumes", "out", "-o", "again.html")
    assert re.findall("<img.*?>", Path("again.html").read_text("utf-8")) == re.findall("<img.*?>", page)

    scores, document, _ = evaluated("out", "manual", status=1)
    assert {row["case"] for row in scores} == set(names[:2]) and "uncertainty" not in str(document["notes"])
    assert "no longer among the targets" in document["problems"][-1]
