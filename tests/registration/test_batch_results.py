"""What a batch's folder says of each target, through edits, failures and reruns."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from batch_cases import cli, in_this_process
from registration_cases import rows, statuses, write_set

from atlasfuse.core.volume import Volume
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.jobs.batch import executors, task
from atlasfuse.jobs.batch.results import list_results

OUT = Path("out")


@pytest.fixture(autouse=True)
def _cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(executors.Local, "run", in_this_process)
    monkeypatch.chdir(tmp_path)
    write_set(Path("atlases"), "abc", shifted=False)
    write_set(Path("targets"), "pq", 5, shifted=False)


def batch(*more, status=0):
    inputs = "--targets", "targets", "--atlases", "atlases", "--registered"
    return cli("batch", *inputs, "--method", "mv", "-o", OUT, *more, status=status)


def test_drawn_labels_fail_their_target_and_stay():
    OUT.mkdir()
    drawn = Path(shutil.copy("targets/labels/p.nii.gz", OUT)).read_bytes()
    assert "--force" in batch(status=1)
    assert statuses(OUT) == {"p": "failed", "q": "done"} and (OUT / "p.nii.gz").read_bytes() == drawn
    batch("--force")
    assert (OUT / "p.nii.gz").read_bytes() != drawn


def test_corrected_labels_are_kept_and_measured():
    batch()
    volume = open_image(OUT / "p.nii.gz").read()
    volume.array[:2, 0, 0] = 9
    write_volume(OUT / "p.nii.gz", volume)
    batch()
    [added] = [row for row in rows(OUT / "summary.csv") if row["label"] == "9"]
    assert added["status"] == "edited" and float(added["volume_ml"]) == pytest.approx(
        2 * volume.grid.voxel_ml
    )
    assert "was edited" in batch("--method", "staple", status=1)
    Path("targets/images/p.nii.gz").write_bytes(b"damaged")
    batch(status=1)
    assert open_image(OUT / "p.nii.gz").read().array.max() == 9


@pytest.mark.parametrize("name", ["out/p.nii.gz", "out/p.atlasfuse.json", "more/p_uncertainty.nii.gz"])
@pytest.mark.parametrize("kept", [0, 100])
def test_an_emptied_or_cut_output_is_made_again(name, kept):
    batch("--save-uncertainty", "more")
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[:kept])
    assert "1 of 2 target(s) are up to date" in batch("--save-uncertainty", "more")
    assert Path(name).read_bytes() == whole


def test_labels_that_were_wiped_are_no_result():
    batch()
    volume = open_image(OUT / "p.nii.gz").read()
    write_volume(OUT / "p.nii.gz", Volume(0 * volume.array, volume.grid))
    assert "no labels left" in batch(status=1)


@pytest.mark.parametrize("when", ["planning", "running"])
def test_a_target_that_has_since_failed_has_no_labels(when):
    batch("--save-probabilities", "more")
    scan = Path("targets/images/p.nii.gz")
    volume = open_image(scan).read()
    write_volume(scan, Volume(volume.array, volume.grid.__class__(volume.grid.shape, np.eye(4))))
    if when == "planning":
        scan.write_bytes(b"damaged")
    batch("--save-probabilities", "more", status=1)
    assert not [*OUT.glob("p.*"), *Path("more").glob("p_*")]
    assert [(each.name, each.valid) for each in list_results(OUT)] == [("p", False), ("q", True)]


def test_a_misfit_has_labels_only_while_it_is_forced():
    scan = open_image(Path("targets/images/p.nii.gz")).read()
    noise = np.random.default_rng(0).normal(0, 300, scan.grid.shape).astype(np.float32)
    write_volume(Path("targets/images/p.nii.gz"), Volume(noise, scan.grid))
    batch("--report", "pages", "--force")
    assert {row["fits"] for row in rows(OUT / "summary.csv") if row["case"] == "p"} == {"False"}
    assert "do not fit" in batch("--report", "pages", status=1)
    assert Path("pages/p.html").exists() and not (OUT / "p.nii.gz").exists()


def test_a_lack_of_memory_is_not_remembered(monkeypatch):
    def short(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(task, "fuse_files", short)
        assert "out of memory" in batch(status=1)
    batch()
    assert set(statuses(OUT).values()) == {"done"}


def test_the_summary_covers_the_folder():
    write_set(Path("targets"), "rs", 7, shifted=False)
    batch()
    summary = (OUT / "summary.csv").read_bytes()
    Path("one.csv").write_text("image\ntargets/images/p.nii.gz\n")
    (OUT / "p.nii.gz").unlink()
    batch("--targets", "one.csv")
    assert (OUT / "summary.csv").read_bytes() == summary
    Path("targets/images/q.nii.gz").rename("targets/images/r.nii.gz")
    batch("--targets", "one.csv")
    assert statuses(OUT) == {"p": "done", "q": "removed", "r": "outdated", "s": "done"}
    assert {row["case"] for row in rows(OUT / "summary.csv") if row["volume_ml"]} == {"p", "s"}


def test_a_row_that_is_taken_from_the_list_is_a_removed_target():
    def listing(*names):
        Path("list.csv").write_text("".join(["image\n", *(f"targets/images/{n}.nii.gz\n" for n in names)]))
        batch("--targets", "list.csv")
        return list(statuses(OUT).items())

    listing("p")
    assert sorted(listing("q")) == sorted(listing("p", "q")) == [("p", "done"), ("q", "done")]
    assert listing("p") == listing("p") == [("q", "removed"), ("p", "done")]
    assert dict(listing("p", "q"))["q"] == "done"


def test_a_value_means_one_structure_in_all_patients():
    labels = open_image(Path("atlases/labels/a.nii.gz")).read()

    def add(case, **structures):
        for name, value in structures.items():
            write_volume(
                Path(f"cases/{case}/labels/a/{name}.nii.gz"), Volume(labels.array == value, labels.grid)
            )
        shutil.copy("targets/images/p.nii.gz", f"cases/{case}/target.nii.gz")
        return cli("batch", "--targets", "cases", "--method", "mv", "-o", OUT)

    add("m", Gland_L=1, Jaw=3)
    add("n", Jaw=3, Stem=2)
    assert "2 of 3 target(s) are up to date" in add("a", Brain=2, L_Gland=1)
    values = {(row["name"], row["label"]) for row in rows(OUT / "summary.csv")}
    assert values == {("Gland_L", "1"), ("L_Gland", "1"), ("Jaw", "2"), ("Stem", "3"), ("Brain", "4")}
    assert np.array_equal(open_image(OUT / "n.nii.gz").read().array == 2, labels.array == 3)


def edit(name="p"):
    volume = open_image(OUT / f"{name}.nii.gz").read()
    volume.array[:2, 0, 0] = 9
    write_volume(OUT / f"{name}.nii.gz", volume)
    return (OUT / f"{name}.nii.gz").read_bytes()


def test_corrected_labels_are_their_scans_result_until_it_changes():
    batch()
    corrected = edit()
    assert "kept because they were edited: p." in batch("--report", "pages")
    assert Path("pages/index.html").read_text("utf-8").count("<img") == 2
    for other in ("--method", "staple"), ("--structures", "1"), ("--format", "nrrd"):
        assert "was edited" in batch(*other, status=1)
        assert statuses(OUT) == {"p": "edited", "q": "done"}
    shutil.copy("targets/images/q.nii.gz", "targets/images/p.nii.gz")
    for _ in range(2):
        assert "was edited" in batch(status=1) and statuses(OUT)["p"] == "failed"
    assert (OUT / "p.nii.gz").read_bytes() == corrected


def test_a_mistyped_option_costs_no_result(monkeypatch):
    batch("--save-probabilities", "more")
    summary = (OUT / "summary.csv").read_bytes()
    assert "nothing is called 'Lver'" in batch("--structures", "Lver", status=1)
    assert (OUT / "summary.csv").read_bytes() == summary
    batch("--save-probabilities", "more", "--mask", "atlases/labels", status=1)
    assert not [*OUT.glob("*.nii.gz"), *Path("more").iterdir()]
    monkeypatch.setattr(task, "fuse_files", pytest.fail)
    batch("--save-probabilities", "more")
    assert (OUT / "summary.csv").read_bytes() == summary and len([*Path("more").iterdir()]) == 2


def test_a_users_own_summary_and_index_stay():
    OUT.mkdir()
    for name in "summary.csv", "index.html":
        (OUT / name).write_text("mine")
    assert "summary.csv was not written by atlasfuse" in batch(status=1)
    (OUT / "summary.csv").unlink()
    assert all("index_.html shows" in batch("--report", OUT) for _ in range(2))
    assert (OUT / "index.html").read_text() == "mine"


def test_a_table_says_when_results_differ_in_their_making_and_has_no_volume_for_what_was_not_sought():
    assert "alike" not in batch()
    Path("one.csv").write_text("image\ntargets/images/q.nii.gz\n")
    assert "p and q differ in options" in batch(
        "--targets", "one.csv", "--method", "lwv", "--structures", "1"
    )
    shutil.copy("atlases/labels/a.nii.gz", OUT)
    said = cli("volumes", OUT, "-o", "v.csv")
    assert "p and q differ in options" in said and "left out: a.nii.gz" in said
    assert [bool(row["label_2"]) for row in rows(Path("v.csv"))] == [True, False]


@pytest.mark.parametrize("layout", ["npz", "nii.gz", "folders"])
def test_each_target_has_its_own_opinion(layout):
    def opine(name, sureness):
        labels = open_image(Path(f"targets/labels/{name}.nii.gz")).read()
        odds = np.stack([sureness * (labels.array == v) + (1 - sureness) / 4 for v in range(4)], dtype="f4")
        if layout == "npz":
            np.savez(path := Path(f"net/{name}.npz"), probabilities=odds.transpose(0, 3, 2, 1))
            write_volume(Path(f"net/{name}.nii.gz"), labels)  # as nnU-Net leaves it
        elif layout == "nii.gz":
            image = nibabel.Nifti1Image(np.moveaxis(odds, 0, -1), labels.grid.affine)
            nibabel.save(image, path := Path(f"net/{name}.nii.gz"))
        else:
            path = Path(f"net/{name}_probabilities")
            for value, own in enumerate(odds):
                write_volume(path / f"label_{value}.nii.gz", Volume(own, labels.grid))
        return path

    Path("net").mkdir()
    batch()
    alone, own = (OUT / "p.nii.gz").read_bytes(), opine("p", 0.9)
    assert "net has no q.npz" in batch("--opinion", "net", status=1)
    inputs = "--target", "targets/images/p.nii.gz", "--atlases", "atlases", "--method", "mv"
    cli("fuse", *inputs, "--opinion", own, "-o", "one.nii.gz")
    assert alone != (OUT / "p.nii.gz").read_bytes() == Path("one.nii.gz").read_bytes()
    opine("q", 0.9)
    assert "1 of 2 target(s) are up to date" in batch("--opinion", "net")
    opine("p", 0.8)
    assert "1 of 2 target(s) are up to date" in batch("--opinion", "net")
    assert "is for --opinion" in batch("--channel-labels", "0,1,2,3", status=2)


def test_an_opinions_numbers_are_not_guessed_from_the_names_of_the_atlases():
    for file in Path("atlases/labels").iterdir():
        labels = open_image(file).read()
        for value, name in enumerate(("Right", "Left", "Jaw"), 1):
            write_volume(
                file.parent / file.name[0] / f"{name}.nii", Volume(labels.array == value, labels.grid)
            )
        file.unlink()
    Path("net").mkdir()
    for name in "pq":
        truth = open_image(Path(f"targets/labels/{name}.nii.gz")).read().array
        np.savez(f"net/{name}.npz", probabilities=np.stack([v == truth.T for v in range(3)], dtype="f4"))
    assert "Give a --label-table" in batch("--opinion", "net", status=1)
    Path("names.csv").write_text("label,name\n1,Right\n2,Left\n")
    batch("--opinion", "net", "--label-table", "names.csv")
    assert np.mean(open_image(OUT / "q.nii.gz").read().array[truth == 1] == 1) > 0.8


def test_another_format_adds_no_second_row():
    batch()
    batch("--format", "bids")
    assert [each.labels.name for each in list_results(OUT)] == ["sub-p_dseg.nii.gz", "sub-q_dseg.nii.gz"]


def test_files_given_for_folders_are_refused():
    assert "is one scan" in batch("--targets", "targets/images/p.nii.gz", status=2)
    for option in ("-o", "labels.nii.gz"), ("--report", "report.html"):
        assert "Name a folder" in batch(*option, status=2)
    assert "two folders" in cli(
        "evaluate", *sorted(Path("targets/labels").iterdir()), "targets/labels", status=2
    )
