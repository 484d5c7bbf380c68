"""Python's `compare` pairs a result with its truth as `evaluate` does."""

from pathlib import Path

import pytest
from evaluation_files import blocks, evaluated, save

import atlasfuse


@pytest.mark.parametrize(
    ("result", "truth", "options"),
    [
        ("mask.nii", "one", {}),
        ("one", "mask.nii", {}),
        ("map.nii", "mask.nii", {}),
        ("map.nii", "mask.nii", {"skip": "2"}),
        ("two", "map.nii", {"label_table": "names.csv", "aliases": "aliases.csv", "criteria": "limits.csv"}),
    ],
)
def test_every_form_gives_the_command_s_rows(result, truth, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"mask": blocks(1), "map": blocks(1, 2, shift=1), "one/Cord": blocks(1, shift=3)}
    for name, labels in (files | {"two/Myelon": blocks(1), "two/Lens": blocks(3)}).items():
        save(Path(f"{name}.nii"), labels)
    Path("names.csv").write_text("label,name\n1,Cord\n2,Eye\n3,Lens\n")
    Path("aliases.csv").write_text("alias,name\nMyelon,Cord\n")
    Path("limits.csv").write_text("structure,dice\n*,0.8\n")
    flags = [word for name, path in options.items() for word in (f"--{name.replace('_', '-')}", path)]
    rows = evaluated(result, truth, *flags)[1]["rows"]
    for found in result, atlasfuse.read_labels(result):
        measured = atlasfuse.compare(found, truth, **options)
        assert [(m.name, round(m.values["dice"], 6), m.invented, m.passed) for m in measured] == [
            (r["name"], r["dice"], r["invented"], r["passed"]) for r in rows
        ]


def test_an_rtstruct_takes_the_grid_of_a_result_in_memory(shared_data):
    pytest.importorskip("pydicom")
    ibsi = shared_data / "formats" / "ibsi-ct-rtstruct"
    result = atlasfuse.read_labels(ibsi / "nifti/mask/mask.nii.gz")
    (found,) = atlasfuse.compare(result, next((ibsi / "dicom/mask").iterdir()))
    assert found.values["dice"] > 0.99
