"""A tiny library with a network, from the command line to labels."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from library_cases import GRID, dice, subject, write_set

import atlasfuse as api
from atlasfuse.core.volume import Volume
from atlasfuse.io.library import REPORT, open_library
from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.train.run import work_folder
from atlasfuse.learn import network
from atlasfuse.learn.network import training

pytest.importorskip("torch", reason="needs the extra 'train'")
SWAPPED = 5


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "guided"])
def trained(tmp_path_factory, request):
    """Killed in its second stage, and resumed. Also gives the scans and the step of each stage's start."""
    folder, calls = tmp_path_factory.mktemp("training"), []
    write_set(folder / "set", range(6))
    wrong = np.array([0, 2, 1, 3], np.uint8)[subject(SWAPPED)[1].array]
    write_volume(folder / f"set/labels/s{SWAPPED}.nii.gz", Volume(wrong, GRID))
    plan, train = network.plan, network.train

    def spied(scans, plan, *, checkpoint, resume, **keywords):
        calls.append(
            ([scan.channels[0].array.tobytes() for scan in scans], int(resume["step"]) if resume else 0)
        )

        def dying(arrays):
            checkpoint(arrays)
            raise KeyboardInterrupt

        return train(scans, plan, checkpoint=dying if len(calls) == 2 else None, resume=resume, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            network,
            "plan",
            lambda *given: replace(plan(*given), steps=150, guided=request.param),
        )
        patch.setattr(network, "train", spied)
        if request.param:  # as for large scans: routes are tried, and auto's stored model is used
            patch.setattr("atlasfuse.jobs.train.route._SOON_REGISTERED", 0)
            patch.setattr("atlasfuse.pipeline.library._SOON_LEARNT", 0)
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            api.train(folder / "set", folder / "library", threads=1)
        assert not (folder / "library").exists()
        report = api.train(folder / "set", folder / "library", threads=1)
    return folder / "library", report, calls


def test_it_resumes_where_it_was_killed(trained):
    library, _, calls = trained
    assert [step for _, step in calls] == [0, 0, 1]
    assert not work_folder(library).exists()


def test_the_network_on_trial_never_saw_the_held_out_scans(trained):
    _, report, ((first, _), (second, _), _) = trained
    seeds = {int(row["atlas"][1:]) for row in report.rows}
    spared = {subject(seed)[0].array.tobytes() for seed in seeds}
    assert len(spared) == 2 and set(second) - set(first) == spared


def test_wrong_labels_are_named_and_not_learnt(trained):
    library, report, calls = trained
    assert list(report.doubts) == [f"s{SWAPPED}"]
    assert f"s{SWAPPED}: its labels 1 and 2 are swapped" in (library / REPORT).read_text()
    assert not any(subject(SWAPPED)[0].array.tobytes() in scans for scans, _ in calls)


def test_it_labels_without_pytorch_alike_on_any_threads(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    image, truth = subject(20)
    one, two = (api.fuse(image, trained[0], threads=threads) for threads in (1, 2))
    assert np.array_equal(one.labels.array, two.labels.array)
    assert [row["label"] for row in one.details["network"] if row["agreement"] > 0.6] == [1, 2, 3]
    assert dice(one, truth) > 0.75


def test_another_contrast_falls_back_on_the_atlases(trained, caplog):
    image, truth = subject(20)
    result = api.fuse(Volume(3000 - image.array, GRID), trained[0], force=True, threads=1)
    assert "network" not in result.details and "another contrast" in caplog.text
    assert dice(result, truth) > 0.6


def test_a_prior_is_not_used_where_the_template_does_not_fit(trained, monkeypatch, caplog):
    monkeypatch.setattr("atlasfuse.pipeline.template._OF_USUAL", 9)
    image, truth = subject(20)
    result, guided = api.fuse(image, trained[0], threads=1), "prior" in open_library(trained[0]).parts
    assert ("network" not in result.details) == ("network is not used" in caplog.text) == guided
    assert dice(result, truth) > 0.7


def test_batch_takes_it_and_records_which(trained, atlasfuse, tmp_path):
    write_set(tmp_path / "new", [20])
    atlasfuse("batch", "--targets", tmp_path / "new/images", "--atlases", trained[0], "-o", tmp_path / "out")
    provenance = json.loads((tmp_path / "out/s20.atlasfuse.json").read_text())
    assert provenance["inputs"]["library"]["checksum"] == open_library(trained[0]).checksum
    assert provenance["details"]["network"]
