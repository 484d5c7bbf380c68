import json
import shlex
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from evaluation_files import blocks, cli, rows_of, save

from atlasfuse.evaluate.contest import LABELS_ONLY, WITH_IMAGES, Contest
from atlasfuse.jobs import spread
from atlasfuse.jobs.crossval import run as job
from atlasfuse.jobs.phantom import phantom, phantom_grid

SHIFTS = 0, 1, 1, 2, 5


@pytest.fixture(autouse=True)
def atlas_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, shift in enumerate(SHIFTS):
        labels = blocks(1, 2, shift=shift)
        save(Path(f"set/labels/s{index}.nii"), labels)
        save(
            Path(f"set/images/s{index}.nii"),
            100 * labels + np.random.default_rng(index).integers(0, 20, labels.shape),
        )


@pytest.fixture
def runs(monkeypatch):
    """The name of the recipe and the case of every fusion that is computed."""
    seen, run = [], job.run

    def watched(fusion, recipe, **keywords):
        result = run(fusion, recipe, **keywords)
        seen.append((recipe.name, result.prepared.cases[0]))
        return result

    monkeypatch.setattr(job, "run", watched)
    return seen


def crossval(*arguments, atlases="set", status=0):
    return cli("crossval", "--atlases", atlases, "-o", "out", *arguments, status=status)


def labels_of(path):
    return np.asarray(nibabel.load(path).dataobj)


def reports():
    return [Path("out", name).read_bytes() for name in job.REPORTS]


def test_each_fold_is_what_the_winning_command_gives_without_that_atlas():
    done = crossval("--methods", "mv", "lwv", "--gain", "3")
    command = done.stdout.splitlines()[-1]
    assert command == "atlasfuse fuse --target IMAGE --atlases set --method lwv --gain 3.0 -o LABELS"
    Path("set/images/s3.nii").rename("IMAGE.nii"), Path("set/labels/s3.nii").rename("truth.nii")
    cli(*(word + ".nii" * word.isupper() for word in shlex.split(command)[1:]))
    assert np.array_equal(labels_of("LABELS.nii"), labels_of("out/segmentations/lwv/s3.nii.gz"))
    rows = {(r["method"], r["case"], r["label"]): float(r["dice"]) for r in rows_of(Path("out/results.csv"))}
    assert len(rows) == 2 * 5 * 2
    assert rows["mv", "s4", "1"] == pytest.approx(2 / 6)  # the others agree on a shift of 1, and s4's is 5


def test_the_left_out_labels_reach_no_method(runs):
    for path in Path("set").rglob("*.nii"):
        save(path, np.pad(labels_of(path).copy(), ((0, 40), (0, 0), (0, 0))))
    labels = labels_of("set/labels/s0.nii").copy()
    labels[-1] = 4
    save(Path("set/labels/s0.nii"), labels)
    crossval("--methods", "lwv")
    case = runs[0][1]
    assert sorted(case.names) == ["s1", "s2", "s3", "s4"] and case.values.tolist() == [0, 1, 2]
    assert case.shape[2] < 56 == runs[1][1].shape[2]  # not even as the extent of the work box
    assert [r["status"] for r in rows_of(Path("out/results.csv"))][:3] == ["ok", "ok", "missed"]


def test_rescans_are_left_out_together(runs):
    subjects = "ann", "Bob", "bob", "", ""
    lines = [f"set/images/s{i}.nii,set/labels/s{i}.nii,{subject}" for i, subject in enumerate(subjects)]
    Path("set.csv").write_text("\n".join(["image,labels,subject", *lines]))
    crossval("--methods", "mv,lwv", atlases="set.csv")
    used = ["".join(sorted(case.names)).replace("s", "") for name, case in runs if name == "mv"]
    assert used == ["1234", "034", "034", "0124", "0123"]
    assert json.loads(Path("out/results.json").read_text("utf-8"))["comparisons"][0]["pairs"] == 4


def test_a_rerun_does_only_what_is_missing_or_changed(runs, monkeypatch):
    crossval("--methods", "mv,lwv", "--threads", 1)
    complete = reports()
    shutil.rmtree("out")
    watched = job.run

    def interrupted(*arguments, **keywords):
        if len(runs) == 10 + 3:
            raise KeyboardInterrupt
        return watched(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(job, "run", interrupted)
        crossval("--methods", "mv,lwv", status=1)

    def computed(*arguments):
        runs.clear()
        crossval("--methods", *arguments)
        return [name for name, _ in runs]

    assert len(computed("mv,lwv", "--threads", 3)) == 7 and reports() == complete
    assert computed("mv,lwv", "--tolerance", 0) == [] and reports() != complete
    assert computed("mv,lwv", "--gain", 1) == ["lwv"] * 5
    Path("out/segmentations/mv/s1.nii.gz").write_bytes(b"damaged")
    Path("out/segmentations/mv/s2.atlasfuse.json").write_text("{")
    assert computed("mv") == ["mv"] * 2
    save(Path("set/labels/s0.nii"), blocks(1, 2, shift=1))
    assert computed("mv") == ["mv"] * 4  # s0's own fold does not depend on its labels
    assert rows_of(Path("out/results.csv"))[0]["dice"] == "0.909091"  # 5 of its 6 planes, up from 4


def test_a_folder_of_registered_cases_goes_on_past_a_bad_one():
    for case in "a", "b", "untrue", "off", "blind":
        shutil.copytree("set", f"cases/{case}")
        shutil.copy("set/images/s1.nii", f"cases/{case}/target.nii")
        save(Path(f"cases/{case}/truth.nii.gz"), blocks(1, 2, shift=1), (1 + (case == "off"), 1, 2))
    Path("cases/untrue/truth.nii.gz").unlink()
    Path("cases/blind/target.nii").unlink()
    done = crossval("--methods", "lwv", atlases="cases", status=1)
    assert "blind, lwv: " in done.stderr
    assert "untrue has no truth" in done.stderr and "off/truth.nii.gz is not on the grid" in done.stderr
    assert [(r["case"], r["dice"]) for r in rows_of(Path("out/results.csv"))] == [(c, "1.0") for c in "aabb"]


def test_structures_that_are_named_and_overlap():
    for index in range(3):
        save(Path(f"masks/labels/s{index}/Both.nii"), blocks(1, 2) > 0)
        save(Path(f"masks/labels/s{index}/One.nii"), blocks(1))
    crossval("--methods", "mv", atlases="masks")
    assert [(r["name"], r["dice"]) for r in rows_of(Path("out/results.csv"))] == [
        ("Both", "1.0"),
        ("One", "1.0"),
    ] * 3


def test_the_default_methods_follow_what_the_set_has():
    crossval()
    assert set(json.loads(Path("out/results.json").read_text("utf-8"))["methods"]) == set(WITH_IMAGES)
    shutil.rmtree("set/images")
    assert "--target" not in crossval().stdout
    assert set(json.loads(Path("out/results.json").read_text("utf-8"))["methods"]) == set(LABELS_ONLY)
    assert "set has no images, which jlf needs" in crossval("--methods", "mv,jlf", status=2).stderr


def test_crops_that_share_only_a_lattice_are_registered():
    grid = phantom_grid((48, 48, 24))
    image, labels = phantom(grid, 1, 3)
    for index in range(3):
        box = np.s_[3 * index :, 2 * index :, :]
        save(Path(f"raw/images/p{index}.nii"), image.array[box], grid.spacing)
        save(Path(f"raw/labels/p{index}.nii"), labels.array[box], grid.spacing)

    def dice():
        return json.loads(Path("out/results.json").read_text("utf-8"))["summary"][0]["dice"]["mean"]

    assert "atlasfuse segment" in crossval("--methods", "mv", atlases="raw").stdout
    assert dice() > 0.9 and list(Path("out").glob("registrations*/*"))
    crossval("--methods", "mv", "--no-register", atlases="raw")
    assert dice() < 0.5


def test_names_carry_settings_and_studies_expand():
    contest = Contest.parse(["JLF:patch-radius=1, lwv:gain=4 gwv"], gain="1")
    assert [recipe.arguments()[2:] for recipe in contest.recipes.values()] == [
        ["--patch-radius", "1"],
        ["--gain", "4.0"],
        ["--gain", "1.0"],
    ]
    for study, count in ("gorthi", 19), ("wachinger", 8):
        contest = Contest.parse([study], "paper")
        assert len(contest.recipes) == count
        assert {method for pair in contest.pairs for method in pair} <= set(contest.recipes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("best", "no method 'best'"),
        ("+smooth", "must start with a method"),
        (",", "names no method"),
        ("mv --beta 1", "--beta has no effect"),
        ("lwv:gain=much", "--gain"),
        ("lwv:speed=1", "no option 'speed'"),
    ],
)
def test_bad_methods_are_refused_before_any_work(arguments, message):
    assert message in crossval("--methods", *arguments.split(), status=2).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("command", ["crossval", "evaluate"])
def test_several_processes_give_the_bytes_and_messages_of_one(command, monkeypatch):
    save(Path("set/labels/s3.nii"), blocks(1, shift=1))
    save(Path("set/images/s4.nii"), np.zeros_like(blocks(1)))
    shutil.copytree("set/labels", "truth")
    save(Path("truth/s2.nii"), np.full(blocks(1).shape, -3, np.int16))
    words = ("set/labels", "truth", "-o", "out/results.json")
    words = ("--atlases", "set", "--methods", "mv,lwv", "-o", "out") if command == "crossval" else words
    started, original = [], spread.in_processes
    monkeypatch.setattr(spread, "_WORTH_STARTING", 0)
    monkeypatch.setattr(spread, "in_processes", lambda *given: started.append(given[1]) or original(*given))

    def outcome(threads):
        shutil.rmtree("out", ignore_errors=True)
        done = cli(command, *words, "--threads", threads, status=1)
        return done.output, {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}

    assert outcome(1) == outcome(2) and started == [2]
