"""Majority, globally weighted and locally weighted voting."""

from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.fusion.weights import atlas_weights
from atlasfuse.runtime.jit import summing_kernel
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i64_1d, u16_1d, u16_2d
from atlasfuse.runtime.workers import Workers


def vote(case: Case, *, weighting: str, **weight_settings: Any) -> LabelScores:
    """Each label scores the total weight of the atlases that give it."""
    region = case.region

    def scored(weights: Array | None) -> LabelScores:
        return region.scored(tally(region.votes, weights, region.starts, region.codes, case.workers))

    if weighting == "equal":  # the guards ask for the majority too
        return case.shared("majority", lambda: scored(None))
    return scored(atlas_weights(case, weighting, **weight_settings))


def tally(votes: Array, weights: Array | None, starts: Array, codes: Array, workers: Workers) -> Array:
    """(E,) the sum of the (V, N) weights behind each candidate; without weights, the exact count."""
    totals = np.empty(codes.size, np.float32)

    def add_up(a: int, b: int) -> None:
        part = np.ones(votes[a:b].shape, np.float32) if weights is None else weights[a:b]
        _tally(votes[a:b], part, starts[a : b + 1], codes, totals)

    workers.spans(add_up, len(votes))
    return totals


@summing_kernel
def _tally(votes: u16_2d, weights: f32_2d, starts: i64_1d, codes: u16_1d, totals: f32_1d) -> None:
    for v in range(votes.shape[0]):
        for e in range(starts[v], starts[v + 1]):
            total = np.float32(0)
            for atlas in range(votes.shape[1]):
                total += weights[v, atlas] * np.float32(votes[v, atlas] == codes[e])
            totals[e] = total
