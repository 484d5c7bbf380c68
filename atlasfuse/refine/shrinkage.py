"""Keeps smoothing from wearing away structures that are small beside its reach, such as a lens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.entries import normalised
from atlasfuse.core.layers import label_sizes
from atlasfuse.core.masks import LabelMap, from_label_maps
from atlasfuse.core.scores import LabelScores
from atlasfuse.runtime.workers import Workers

KEPT = 0.9  # of its voxels. Where smoothing helps, a structure keeps more than this.


def balanced(before: LabelScores, maps: Sequence[LabelMap], balance: float) -> LabelScores:
    """Scores from the smoothed maps. With a `balance` of 0, they compete as they are."""
    smoothed = from_label_maps(before.code_map(), maps, balance)
    return with_sizes_kept(smoothed, before) if balance else smoothed


def with_sizes_kept(smoothed: LabelScores, before: LabelScores) -> LabelScores:
    """A structure that shrank by more has its scores raised, all by one factor, until it wins that much."""
    wanted, left = Workers.current().map(lambda each: label_sizes(each.code_map()), (before, smoothed))
    lacking = {code: int(KEPT * size) - left.get(code, 0) for code, size in wanted.items()}
    if max(lacking.values(), default=0) <= 0:
        return smoothed
    scores, winners = smoothed.scores.copy(), smoothed.winners
    for code in (code for code, count in lacking.items() if count > 0):
        own = np.flatnonzero((smoothed.codes == code) & (smoothed.scores > 0))
        rivals = winners[np.searchsorted(smoothed.starts, own, "right") - 1]
        factors = np.sort((smoothed.scores[rivals] / smoothed.scores[own])[rivals != own])
        scores[own] *= factors[: lacking[code]].max(initial=1) * 1.0001
    return replace(smoothed, scores=normalised(smoothed.starts, scores))
