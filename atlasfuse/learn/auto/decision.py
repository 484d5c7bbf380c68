"""From probabilities to the labels of highest expected mean Dice.

The likeliest label at each voxel gets the most voxels right, but wears small structures away. Giving a
voxel to structure l changes its expected Dice D by (2 p - D) / (its size + its expected true size), so
the label for which that is largest wins instead.
"""

from dataclasses import replace

import numpy as np

from atlasfuse.core.scores import LabelScores
from atlasfuse.learn.auto.expectation import expected_overlap
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f64_1d, i64_1d, u16_1d
from atlasfuse.runtime.workers import Workers

# Against background, the rule would lower the threshold from 1/2 to D/2, which swells structures when
# the atlases' are larger than the target's. This share of that drop is taken back.
_CAUTION = 0.7


def favour_dice(scores: LabelScores, labels: int) -> LabelScores:
    """The scores, sharpened. Where the rule prefers a runner-up, it is put just ahead of the favourite."""
    dice, sizes, expected_sizes = expected_overlap(scores.code_map(), scores, labels)
    worth, out = 1 / (sizes + expected_sizes + 1), np.empty_like(scores.scores)
    worth[0] = 0

    def tilt(a: int, b: int) -> None:
        _tilt(scores.starts[a : b + 1], scores.codes, scores.scores, dice, worth, out)

    Workers.current().spans(tilt, scores.voxels.size)
    return replace(scores, scores=out)


@kernel
def _tilt(starts: i64_1d, codes: u16_1d, p: f32_1d, dice: f64_1d, worth: f64_1d, out: f32_1d) -> None:
    for v in range(starts.size - 1):
        first, stop = starts[v], starts[v + 1]
        background = _CAUTION * p[first] if codes[first] == 0 else 0.0
        chosen, most, likeliest = first, -np.inf, np.float32(0)
        for e in range(first, stop):
            gain = (p[e] - dice[codes[e]] / 2 - background * (1 - dice[codes[e]])) * worth[codes[e]]
            chosen, most, likeliest = e if gain > most else chosen, max(gain, most), max(p[e], likeliest)
        level, everything = (p[chosen] + likeliest) / 2, 0.0
        for e in range(first, stop):
            score = level if e == chosen else min(p[e], 0.999 * level)
            # To the power 1.25, as averaging and smoothing leave the scores less sure than they should be.
            out[e] = score * np.sqrt(np.sqrt(np.float32(score)))
            everything += out[e]
        for e in range(first, stop):
            out[e] /= everything
