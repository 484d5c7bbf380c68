"""A network that is told where the atlases put the structures."""

from dataclasses import replace

import numpy as np
import pytest
from cases import cut_small
from network_cases import organs, random_model, tiny_plan
from scipy import ndimage, special

from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.learn.network import Prior, can_train, predict
from atlasfuse.learn.network.patches import Teacher
from atlasfuse.learn.network.prior import MOST, odds, tallied
from atlasfuse.learn.network.scans import Image
from atlasfuse.register.transform import Transform, scaling, whole
from atlasfuse.runtime.workers import Workers

SCAN = organs(0)
POINTS = np.indices(SCAN.grid.shape, np.float32)


def dense(candidates, classes):
    return np.array([(candidates.shares * (candidates.codes == code)).sum(-1) for code in range(classes)])


def prior_of(ballots):
    return Prior(tallied([np.array(ballots, CODE)], np.eye(4)), Transform(np.eye(4)))


@pytest.mark.parametrize("classes", [5, 40])
def test_shares_are_those_of_the_votes_seen_through_the_transform(classes):
    random = np.random.default_rng(classes)
    ballots = random.integers(classes, size=(6, 4, 7, 9)).astype(CODE)
    shifts = random.normal(size=(3, 3, 5, 6)).astype(np.float32) / 4
    transform = Transform(
        np.eye(4) + np.pad(random.normal(size=(3, 4)) / 20, [(0, 1), (0, 0)]), shifts, scaling(0.2)
    )
    to_cells = scaling([0.5, 0.25, 0.3], -0.2)
    votes = np.array([(ballots == code).mean(0) for code in range(classes)])
    expected = transform.then(to_cells).image(votes, whole(SCAN.grid.shape), extend=True)
    found = dense(Prior(tallied([ballots], to_cells), transform).at(POINTS[[1, 2, 0]], (1, 2, 0), 0), classes)
    np.testing.assert_allclose(found, expected * (found > 0), atol=1e-4)
    assert (expected * (found == 0) <= np.sort(expected, 0)[-min(MOST, classes)] + 1e-4).all()


@pytest.mark.parametrize("codes", [[0, 1, 2], [0, 2]], ids=["all", "some"])
def test_a_joined_prior_is_the_mean_of_the_two(codes, monkeypatch):
    cut_small(monkeypatch)
    random, box = np.random.default_rng(0), np.s_[2:8, 4:30, 6:20]
    ballots = random.integers(3, size=(5, *SCAN.grid.shape))
    theirs = np.moveaxis(random.dirichlet(np.ones(len(codes)), POINTS[0][box].shape), -1, 0)
    numbers, voxels = np.nonzero(theirs.reshape(len(codes), -1))
    scores = LabelScores.from_entries(np.zeros(theirs.shape[1:], CODE), voxels, numbers, theirs.ravel())
    joined = prior_of(ballots).joined(scores, np.array(codes, CODE), np.array([2, 4, 6]), np.array([1, 1, 1]))
    found = dense(joined.at(POINTS[:, *box], (0, 1, 2), 0), 3)
    np.testing.assert_allclose(found[2], ((ballots == 2).mean(0)[box] + theirs[-1]) / 2, atol=1e-4)
    if len(codes) == 2:  # what the scores call background may be the structure that they lack
        both = (ballots != 2).any(0)[box]
        shares = (ballots == 1).sum(0)[box][both] / (ballots != 2).sum(0)[box][both]
        np.testing.assert_allclose(found[1][both], shares * (1 - found[2][both]), atol=1e-4)


def test_patches_keep_the_prior_on_its_structures_and_sides():
    plan = tiny_plan(guided=True, mirror=((0, 2, 1),), patch=(8, 32, 32))
    teacher = Teacher(SCAN, plan, prior_of([SCAN.codes[0].array]))
    for seed in range(8):
        example = teacher.example(np.random.default_rng(seed), False)
        best = np.take_along_axis(example.candidates, example.shares.argmax(-1)[..., None], -1)[..., 0]
        assert all(np.mean(best[example.codes == code] == code) > 0.7 for code in (1, 2))


def test_only_what_the_prior_allows_is_drawn_on_any_threads_and_box(monkeypatch):
    monkeypatch.setattr("atlasfuse.learn.network.prediction._BAND", 100)
    codes, model = SCAN.codes[0].array, random_model(tiny_plan(guided=True))
    prior, box = prior_of([codes, np.roll(codes, 2, 1)]), np.s_[2:7, 3:20, 9:30]
    everywhere = predict(model, SCAN.channels, Workers(1), None, prior)[0]
    assert not (everywhere.code_map() * ~ndimage.binary_dilation(codes, iterations=3)).any()
    part = predict(model, SCAN.channels, Workers(2), box, prior)[0]
    assert np.array_equal(part.probability(1), everywhere.probability(1)[box])


@pytest.mark.skipif(not can_train(), reason="needs PyTorch, from the extra train")
def test_pytorch_computes_what_is_applied():
    import torch

    from atlasfuse.learn.network.learner import Learner

    model = random_model(replace(tiny_plan(), guided=True))
    prior = prior_of(np.random.default_rng(0).integers(3, size=(40, *SCAN.grid.shape)))
    learner, candidates = Learner(model.plan, model.weights), prior.at(POINTS, (0, 1, 2), 0)
    learner.precision = torch.float32
    hints = learner.hints(*(each[None, None] for each in candidates))
    features = learner.features(Image(SCAN.channels, model.plan).at(POINTS)[None], True, hints)
    logits = features.detach().cpu().numpy() @ model.weights["head0.matrix"].T + model.weights["head0.bias"]
    expected = special.softmax(logits + np.log(odds(dense(candidates, 3))).reshape(3, -1).T, 1)
    found = predict(model, SCAN.channels, Workers(1), None, prior)[0].probability(1)
    np.testing.assert_allclose(found.ravel(), expected[:, 1], atol=0.011)
