"""Training tiny networks."""

import io
import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from network_cases import organs, random_model, tiny_plan
from scipy import special

from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Volume
from atlasfuse.learn.network import Scan, can_train, plan, predict, train, training
from atlasfuse.learn.network.scans import Image
from atlasfuse.runtime.workers import Workers

pytestmark = pytest.mark.skipif(not can_train(), reason="needs PyTorch, from the extra train")
ONE = Workers(1)
SCANS = [organs(seed) for seed in range(4)]
TARGET = organs(9)


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def worst_dice(model, target=TARGET):
    found = predict(model, target.channels, ONE)[0].code_map()
    return min(dice(found == code, target.codes[0].array == code) for code in (1, 2))


@pytest.mark.parametrize(("shape", "spacing"), [((24, 4, 24), (1, 5, 1)), ((1, 32, 32), (1, 1, 1))])
def test_a_planned_network_learns_thick_slices_and_2d(shape, spacing):
    scans = [organs(seed, shape, spacing) for seed in range(4)]
    model = train(scans, plan(scans, [3]), steps=70, workers=ONE)
    assert worst_dice(model, organs(9, shape, spacing)) > 0.85


def test_training_continues_from_given_weights():
    first = train(SCANS[:3], tiny_plan(), workers=ONE)
    continued, afresh = (train(SCANS, tiny_plan(), steps=8, start=s, workers=ONE) for s in (first, None))
    assert worst_dice(continued) > 0.85 > worst_dice(afresh)


def test_overlapping_structures_and_atlases_that_abstain():
    """Only one atlas of four draws the bright ball; the others must not teach that it is background."""
    scans = []
    for number in range(4):
        scan = organs(number, (1, 32, 32))
        codes = scan.codes[0].array
        both = Volume((codes > 0).astype(np.uint8), scan.grid).trimmed()
        drawn = [codes, codes % 2, codes % 2, np.where(codes == 2, ABSTAIN, codes)][number]
        groups = [Volume(drawn, scan.grid), both if number % 2 else None]
        scans.append(Scan(scan.channels, groups, [(0, 2)] if number in (1, 2) else []))
    flat = tiny_plan(classes=(3, 2), thick=True, patch=(1, 32, 32), depths=(1, 1), strides=(1, 1))
    model, target = train(scans, flat, steps=120, workers=ONE), organs(9, (1, 32, 32))
    assert worst_dice(model, target) > 0.9
    assert dice(predict(model, target.channels, ONE)[1].code_map() > 0, target.codes[0].array > 0) > 0.9


def test_a_resumed_run_ends_with_the_same_weights(monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    saved = []
    whole = train(SCANS, tiny_plan(), steps=8, checkpoint=saved.append, workers=ONE)
    np.savez(file := io.BytesIO(), **saved[3])
    resumed = train(SCANS, tiny_plan(), steps=8, resume=np.load(io.BytesIO(file.getvalue())), workers=ONE)
    other = train(SCANS, tiny_plan(), steps=8, seed=1, workers=ONE)
    assert all((resumed.weights[name] == array).all() for name, array in whole.weights.items())
    assert (other.weights["head0.matrix"] != whole.weights["head0.matrix"]).all()


def test_a_time_budget_runs_through_the_whole_schedule(monkeypatch):
    from atlasfuse.learn.network.learner import Learner

    rates, shown = [], []
    monkeypatch.setattr(training, "time", SimpleNamespace(monotonic=lambda: len(rates)))  # a second a step
    monkeypatch.setattr(Learner, "learn", lambda _, examples, step, rate, settled: rates.append(rate) or 0)
    train(SCANS, tiny_plan(), steps=10_000, seconds=50, workers=Workers(1, lambda *now: shown.append(now)))
    assert len(rates) == 50 and max(rates) == 1 and rates[-1] < 0.05
    assert shown[25] == ("training", 5000, 10_000) and shown[-1] == ("training", 10_000, 10_000)
    assert all(a < b for a, b in itertools.pairwise(shown))


def test_pytorch_computes_what_is_applied():
    import torch

    from atlasfuse.learn.network.learner import Learner

    model = random_model(tiny_plan())
    learner = Learner(model.plan, model.weights)
    learner.precision = torch.float32
    image = Image(TARGET.channels, model.plan).at(np.indices(TARGET.grid.shape))
    features = learner.features(image[None], True).detach().cpu().numpy()
    expected = special.softmax(features @ model.weights["head0.matrix"].T + model.weights["head0.bias"], 1)
    found = predict(model, TARGET.channels, ONE)[0].probability(1)
    np.testing.assert_allclose(found.ravel(), expected[:, 1], atol=0.011)


def test_a_gpu_that_cannot_be_used_leaves_the_work_to_the_processor(monkeypatch, caplog):
    import torch

    from atlasfuse.learn.network import learner

    def too_old(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    assert learner._hardware()[0].type == "cpu" and "no kernel image" in caplog.text


def test_applying_imports_no_pytorch():
    script = (
        "import sys, network_cases as c; from atlasfuse.learn.network import predict; "
        "from atlasfuse.runtime.workers import Workers; "
        "predict(c.random_model(c.tiny_plan()), c.organs(0).channels, Workers(1)); "
        "print('torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent).strip() == b"False"
    )
