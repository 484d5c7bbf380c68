import itertools
from dataclasses import replace

import numpy as np
import pytest
from cases import blobs, fuse

from atlasfuse.core.scores import ABSTAIN
from atlasfuse.learn.auto.opinions import opinions
from atlasfuse.learn.auto.search import moves_for


def slow_votes(case, stride, radius):
    """(2, L, Z, Y, X) the weights behind each code: of the matched patches, and of those in place."""
    (moves, lengths), last = moves_for(case), np.subtract(case.shape, 1)
    disputed, patch = np.argwhere(case.region.mask()), np.argwhere(np.ones(2 * radius + 1)) - radius
    votes = np.zeros((2, case.values.size, *case.shape))

    def at(volumes, places):
        return volumes[..., *np.moveaxis(np.clip(places, 0, last), -1, 0)]

    firsts = disputed[0] % stride - stride
    for centre in map(np.array, itertools.product(*map(range, firsts, last + 2, stride))):
        if not (np.abs(disputed - centre) < stride).all(1).any():
            continue
        own, theirs = (
            at(case.target, centre + patch) * 1.0,
            at(case.images, centre + moves[:, None] + patch) * 1.0,
        )
        a, b = (each - each.mean(-1, keepdims=True) for each in (own[:, None], theirs))
        correlations = (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1) + 1e-9)
        errors = ((1 - correlations).sum(1) + 0.02) * (1 + 0.005 * lengths)
        weights = np.array([errors.min(1) ** -2, 1 / (((theirs[:, :, 0] - own) ** 2).mean(-1).sum(1) + 100)])
        weights *= at(case.codes, centre) != ABSTAIN
        weights = np.rint(255 * weights / weights.max(1, keepdims=True))
        voxels = (centre + patch)[((centre + patch >= 0) & (centre + patch <= last)).all(1)]
        for i, move in enumerate(moves[errors.argmin(1)]):
            for way, codes in enumerate((at(case.codes[i], voxels + move), at(case.codes[i], voxels))):
                votes[way, codes[codes != ABSTAIN], *voxels[codes != ABSTAIN].T] += weights[way, i]
    return votes


@pytest.mark.parametrize(
    ("shape", "spacing", "atlases", "channels", "stride", "radius"),
    [
        ((19, 8, 7), (1, 1, 1), 3, 1, (2, 2, 2), (2, 2, 2)),
        ((9, 8, 4), (1, 1, 5), 19, 1, (1, 2, 2), (1, 2, 2)),
        ((12, 20, 1), (1, 1, 1), 4, 2, (1, 2, 2), (0, 2, 2)),
    ],
)
def test_patch_votes_follow_the_equation(shape, spacing, atlases, channels, stride, radius):
    case = fuse(*blobs(3, shape, atlases, spacing=spacing), method="lwv").prepared.cases[0]
    codes, random = case.codes.copy(), np.random.default_rng(0)
    codes[0, :, :3] = ABSTAIN
    noise = random.integers(0, 900, (len(codes) + 1, channels, *case.shape), np.int16)
    case = replace(case, codes=codes, images=case.images + noise[1:], target=case.target + noise[0])
    region = case.region
    voxels = np.repeat(region.voxels, np.diff(region.starts))
    for found, votes in zip(
        opinions(case), slow_votes(case, np.array(stride), np.array(radius)), strict=False
    ):
        expected = region.scored(
            votes.reshape(len(votes), -1)[region.codes, voxels].astype("f") + 0.01
        ).scores
        assert np.mean(np.abs(found - expected) < 0.003) > 0.98  # a tie at an edge may go either way
