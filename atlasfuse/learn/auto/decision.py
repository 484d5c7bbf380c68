"""From probabilities to the labels of highest expected mean Dice.

The likeliest label at each voxel gets the most voxels right, but wears small structures away. Giving a
voxel to structure l changes its expected Dice D by (2 p - D) / (its size + its expected true size), so
the label for which that is largest wins instead.
"""

from dataclasses import replace

import numpy as np

from atlasfuse.core.scores import LabelScores, normalised
from atlasfuse.learn.auto.expectation import expected_overlap

# Against background, the rule would lower the threshold from 1/2 to D/2, which swells structures when
# the atlases' are larger than the target's. This share of that drop is taken back.
_CAUTION = 0.5
_SHARPNESS = np.float32(1.25)  # averaging and smoothing leave the scores less sure than they should be


def favour_dice(scores: LabelScores, labels: int) -> LabelScores:
    """The scores, sharpened. Where the rule prefers a runner-up, it is put just ahead of the favourite."""
    dice, sizes, expected_sizes = expected_overlap(scores.code_map(), scores, labels)
    p, first = scores.scores, scores.starts[:-1]
    background = np.where(scores.codes[first] == 0, p[first], 0)[scores.rows]
    dice, weight = (a.astype(np.float32)[scores.codes] for a in (dice, 1 / (sizes + expected_sizes + 1)))
    gains = (p - dice / 2 - _CAUTION * background * (1 - dice)) * weight * (scores.codes != 0)
    chosen = replace(scores, scores=gains).winners
    level = (p[chosen] + p[scores.winners]) / 2
    tilted = np.minimum(p, level[scores.rows] * np.float32(0.999))
    tilted[chosen] = level
    return replace(scores, scores=normalised(scores.starts, tilted**_SHARPNESS))
