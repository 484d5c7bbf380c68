"""A BIDS study as targets, atlases and truth, and the derivative that `batch` makes of it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from batch_cases import cli, in_this_process
from registration_cases import EXAMPLES, rows, statuses, subject, write_set

from atlasfuse.core.volume import Volume
from atlasfuse.io import bids
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.jobs.batch import executors
from atlasfuse.jobs.batch.derivative import labels_path
from atlasfuse.jobs.batch.results import list_results

SHAPE = 20, 20, 14
STUDY, MANUAL, OUT = Path("study"), Path("study/derivatives/manual"), Path("study/derivatives/atlasfuse")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(executors.Local, "run", in_this_process)
    monkeypatch.chdir(tmp_path)


def put(root, name, volume):
    found = bids.entities(name)
    folders = [f"{key}-{found[key]}" for key in ("sub", "ses") if key in found]
    write_volume(root.joinpath(*folders, "anat", f"{name}.nii.gz"), volume)


def contrast(seed, suffix):
    image = subject(seed, SHAPE)[0]
    return Volume(-image.array, image.grid) if suffix == "T2w" else image


def scan(root, name, seed, suffixes=("T1w",)):
    for suffix in suffixes:
        put(root, f"{name}_{suffix}", contrast(seed, suffix))


def bids_set(suffixes):
    for seed in 1, 2, 3:
        scan(Path("set"), f"sub-a{seed}", seed, suffixes)
        put(Path("set/derivatives/drawn"), f"sub-a{seed}_desc-manual_dseg", subject(seed, SHAPE)[1])
    Path("set/derivatives/drawn/dseg.tsv").write_text(
        "index\tname\tcolor\n1\tGland_L\tn/a\n2\tGland_R\t#ff0000\n3\tJaw\tn/a\n"
    )


def batch(*more, atlases="set", status=0):
    inputs = "--targets", STUDY, "--atlases", atlases, "--registered", "--method", "lwv"
    return cli("batch", *inputs, "--format", "bids", "-o", OUT, *more, status=status)


def channels():
    return {
        each.name: [path.name.removesuffix(".nii.gz") for path in each.target] for each in list_results(OUT)
    }


def test_a_sessions_scans_become_the_atlases_channels():
    bids_set(("T2w", "T1w"))
    scan(STUDY, "sub-01_ses-a", 5, ("T1w", "T2w", "FLAIR", "defacemask"))
    for run in 1, 2:
        scan(STUDY, f"sub-01_ses-b_run-{run}", 5, ("T1w", "T2w"))
        scan(STUDY, f"sub-03_acq-x{run}", 7, ("T2w",))
    scan(STUDY, "sub-02", 6)
    scan(STUDY, "sub-03", 7)
    said = batch(status=1)
    assert "sub-02_T1w: its session has no T2w" in said and "acq-x1_T2w.nii.gz or" in said
    assert channels()["sub-01_ses-b_run-2_T1w"] == ["sub-01_ses-b_run-2_T1w", "sub-01_ses-b_run-2_T2w"]
    anat = STUDY / "sub-01/ses-a/anat"
    targets = "--target", anat / "sub-01_ses-a_T1w.nii.gz", "--target", anat / "sub-01_ses-a_T2w.nii.gz"
    cli("fuse", *targets, "--atlases", "set", "--method", "lwv", "-o", "one.nii.gz")
    assert (OUT / "sub-01/ses-a/anat/sub-01_ses-a_dseg.nii.gz").read_bytes() == Path(
        "one.nii.gz"
    ).read_bytes()
    batch("--participant", "sub-03", "--suffix", "acq-x2_T2w,T1w")
    batch("--participant", "02", "--suffix", "T1w")
    assert channels()["sub-03_T1w"] == ["sub-03_T1w", "sub-03_acq-x2_T2w"]
    assert list(statuses(OUT).values()) == ["done"] * 5
    assert (OUT / "dseg.tsv").read_text() == "index\tname\n1\tGland_L\n2\tGland_R\n3\tJaw\n"
    assert "holds the labels of sub-01_ses-a_T1w" in batch("--session", "a", "--suffix", "T2w", status=1)
    assert "sub-04" in batch("--participant", "01,04", status=1)


@pytest.mark.parametrize("order", [("T2w",), ("T2w", "T1w"), ("T1w", "T2w")])
@pytest.mark.parametrize("described", [True, False])
def test_channels_of_plain_atlases_are_known_by_nnunets_list_or_by_their_intensities(order, described):
    for seed in 1, 2:
        write_volume(Path(f"set/labels/a{seed}.nii.gz"), subject(seed, SHAPE)[1])
        for index, suffix in enumerate(order):
            write_volume(Path(f"set/images/a{seed}_{index:04}.nii.gz"), contrast(seed, suffix))
    if described:
        Path("set/dataset.json").write_text(
            json.dumps({"channel_names": dict(enumerate(s[:2] for s in order))})
        )
    scan(STUDY, "sub-01", 5, ("T1w", "T2w"))
    assert ("Taking the atlases' images for" in batch()) != described
    assert [*channels().values()] == [[f"sub-01_{suffix}" for suffix in order]]


def test_channels_in_doubt_are_asked_for():
    write_set(Path("set"), "ab", shifted=False)
    scan(STUDY, "sub-01", 5, ("PDw", "FLAIR"))
    assert "--suffix" in batch(status=2)
    batch("--suffix", "flair")


def test_the_validator_accepts_the_derivative():
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    if not validator:
        pytest.skip("needs bids-validator-deno")
    write_set(Path("set"), "ab", shifted=False)
    for name in "sub-01_ses-a", "sub-01_ses-b_acq-fast_run-01", "sub-02_ses-a_inv-1":
        scan(STUDY, name, 5)
    batch("--report", OUT / "reports", "--save-uncertainty", OUT, "--save-probabilities", OUT)
    done = subprocess.run([validator, "--format", "json", OUT], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert not [issue for issue in report["issues"]["issues"] if issue["severity"] == "error"]
    assert sorted(report["summary"]["subjects"]) == ["01", "02"]


def test_the_documented_study():
    write_set(Path("atlases"), "ab")
    for name, seed in ("sub-01_ses-1", 5), ("sub-01_ses-2", 5), ("sub-02_ses-1", 6), ("sub-03_ses-1", 7):
        scan(STUDY, name, seed)
        if name != "sub-01_ses-2":
            put(MANUAL, f"{name}_dseg", subject(seed, SHAPE)[1])
    page = (EXAMPLES.parent / "studies.md").read_text("utf-8")
    commands = page.split("```sh\n")[1].split("```")[0].replace("\\\n", "").splitlines()
    assert len(commands) <= 4
    for command in commands:
        cli(*shlex.split(command)[1:], *["--method", "lwv"] * (" batch " in command))  # for speed
    table = rows(Path("volumes.csv"))
    assert [(row["participant"], row["session"]) for row in table][:2] == [
        ("sub-01", "ses-1"),
        ("sub-01", "ses-2"),
    ]
    labels = open_image(OUT / "sub-03/ses-1/anat/sub-03_ses-1_dseg.nii.gz").read()
    assert float(table[3]["label_2"]) == pytest.approx(np.sum(labels.array == 2) * labels.grid.voxel_ml)
    assert Path("reports/index.html").read_text("utf-8").count("<img") >= 4
    assert "ICC" in Path("agreement.html").read_text("utf-8")
    assert np.mean([float(row["dice"]) for row in rows(Path("agreement.csv"))]) > 0.5


def test_other_data_sets_are_not_written_into():
    bids_set(("T1w",))
    scan(STUDY, "sub-01", 5)
    (STUDY / "dataset_description.json").write_text('{"Name": "raw"}')
    assert "did not make" in batch("-o", STUDY, status=1)
    assert "next run" in batch("-o", STUDY / "sub-01/anat", "--format", "nii", status=1)


def test_names_in_a_derivative():
    assert labels_path("case_0.1") == Path("sub-case01/anat/sub-case01_dseg.nii.gz")
    assert labels_path("sub-1_ses-a_run-2_inv-1_MP2RAGE").name == "sub-1_ses-a_run-2_desc-inv1_dseg.nii.gz"


def test_masks_as_atlases_and_runs_in_doubt():
    image, labels = subject(1, SHAPE)
    for session in "ab":
        put(STUDY, f"sub-01_ses-{session}_run-1_T1w", image)
        for side, value in ("L", 1), ("R", 2):
            mask = Volume(labels.array == value, labels.grid)
            put(MANUAL, f"sub-01_ses-{session}_hemi-{side}_label-Gland_mask", mask)
    first, second = open_atlases(MANUAL)
    assert first.subject == second.subject == "01" and first.images[0].name.endswith("a_run-1_T1w.nii.gz")
    assert [each.name for each in first.labels.read().structures.values()] == ["Gland_L", "Gland_R"]
    put(STUDY, "sub-01_ses-a_run-2_T1w", image)
    assert "could be the labels of" in cli(
        "fuse", "--atlases", STUDY, "--method", "mv", "-o", "x.nii", status=1
    )


@pytest.mark.parametrize("format", ["bids", "nrrd"])
@pytest.mark.parametrize("order", [(1, 2, 3), (3, 1, 2)])
def test_a_truth_is_paired_by_entities_and_its_structures_by_name(format, order):
    bids_set(("T1w",))
    for name in "sub-01_ses-a_run-1", "sub-01_ses-a_run-2", "sub-01_ses-b", "sub-02_acq-x":
        scan(STUDY, name, 5)
    batch("--format", format)
    truth = subject(5, SHAPE)[1]
    for name in "sub-01_ses-a_run-2_desc-manual_dseg", "sub-02_T1w_dseg":
        put(MANUAL, name, Volume(np.array([0, *order], np.uint8)[truth.array], truth.grid))
    lines = [f"{value}\t{name}\n" for value, name in zip(order, ("Gland_L", "Gland_R", "Jaw"), strict=True)]
    (MANUAL / "dseg.tsv").write_text("".join(["index\tname\n", *lines]))
    cli("evaluate", OUT, MANUAL, "-o", "scores.csv")
    table = rows(Path("scores.csv"))
    assert {row["case"] for row in table} == {"sub-01_ses-a_run-2", "sub-02_T1w"} and len(table) == 6
    assert min(float(row["dice"]) for row in table) > 0.3


@pytest.mark.parametrize(("name", "cause"), [("case-1", "both case-1 and case_1"), ("患者", "has none")])
def test_a_new_target_cannot_take_the_bids_name_of_a_finished_one(name, cause):
    write_set(Path("set"), "ab", shifted=False)
    write_set(STUDY, ["case_1"], 5, shifted=False)
    batch()
    before = (OUT / labels_path("case_1")).read_bytes()
    write_set(STUDY, [name], 6, shifted=False)
    assert cause in batch(status=1) and (OUT / labels_path("case_1")).read_bytes() == before


def test_copies_of_a_scan_are_no_further_targets():
    bids_set(("T1w",))
    scan(STUDY, "sub-01", 5, ("T1w", "T1w_brain", "space-MNI_T1w"))
    scan(STUDY, "sub-02_space-ACPC", 6)
    for more, expected in [
        ((), ["sub-01_T1w", "sub-02_space-ACPC_T1w"]),
        (("--suffix", "T1w_brain"), ["sub-01_T1w_brain"]),
        (("--suffix", "space-MNI_T1w"), ["sub-01_space-MNI_T1w"]),
    ]:
        lines = batch("--dry-run", *more).splitlines()
        assert [line.split(",")[0] for line in lines if ",fuse," in line] == expected


def test_what_a_user_adds_to_the_derivative_stays():
    write_set(Path("set"), "ab", shifted=False)
    scan(STUDY, "sub-01", 5)
    batch()
    (OUT / "dseg.tsv").write_text("index\tname\tcolor\n1\tGland\t#ff0000\n")
    description = json.loads((OUT / bids.DESCRIPTION).read_text())
    description["GeneratedBy"].append({"Name": "Manual"})
    (OUT / bids.DESCRIPTION).write_text(json.dumps(description))
    batch()
    assert json.loads((OUT / bids.DESCRIPTION).read_text()) == description
    assert (OUT / "dseg.tsv").read_text().splitlines()[1:3] == ["1\tGland\t#ff0000", "2\tLabel_2\tn/a"]
    assert "Give --format bids" in batch("--format", "nii.gz", status=1)
    assert f"Name {OUT}." in cli("volumes", STUDY, status=1)


def test_a_scan_that_was_not_fetched_costs_no_score():
    for root in OUT, MANUAL:
        put(root, "sub-01_dseg", subject(5, SHAPE)[1])
    (STUDY / "sub-01/anat").mkdir(parents=True)
    (STUDY / "sub-01/anat/sub-01_T1w.nii.gz").symlink_to("nowhere")
    assert "1.000" in cli("evaluate", OUT, MANUAL)
