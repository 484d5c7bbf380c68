"""A commissioning report from exports: organs only, a known patient named by folder, and no identifier."""

import json

import numpy as np
from dicom_samples import edit, save_patient, squares
from format_samples import PATIENT, UID, cli, ramp


def test_a_test_patient_with_an_atlas_s_id_is_named_but_the_id_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    organ = {"Cord": squares(range(1, 4))}
    scans = np.random.default_rng(0).integers(0, 999, (6, *ramp().shape)).astype(ramp().dtype)
    for number in 1, 2, 3:
        save_patient(tmp_path / f"atlases/a{number}", number, organ, scans[number])
    for number in 4, 5:
        rois = {"Cord": squares(range(1, 3)), "Area": squares(range(2)), "Couch": squares(range(1))}
        save_patient(tmp_path / f"test/t{number}", number, rois, scans[number], kinds={"Area": "PTV"})
    for file in (tmp_path / "test/t4").rglob("*"):
        if file.is_file():
            edit(file, PatientID=f"{PATIENT['PatientID']}2")
    for name in "t4", "t5":
        job = "fuse", "--target", f"test/{name}", "--atlases", "atlases", "--method", "mv", "--force"
        cli(*job, *["--add-to", "test/t5/rt/RS1"] * (name == "t5"), "-o", f"out/{name}.dcm")
    cli("evaluate", "out", "test", "-o", "r.json", "-o", "r.html", "-o", "r.csv")
    cli("volumes", "out", "-o", "v.csv", "-o", "v.html")
    report = json.loads((tmp_path / "r.json").read_text("utf-8"))
    assert report["summary"][0]["dice"]["mean"] == 0.8 and "Area, Couch." in report["notes"][-1]
    assert [origin["same_patient"] for origin in report["origins"]] == [["a2"], []]
    assert "t4 has the PatientID of the atlas a2" in report["warnings"][0]
    for file in *tmp_path.glob("[rv].*"), *tmp_path.glob("out/*.json"):
        text = file.read_text("utf-8")
        assert not [value for value in (*PATIENT.values(), UID) if len(value) > 4 and value in text]
