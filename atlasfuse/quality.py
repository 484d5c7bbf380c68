"""How good a result is likely to be, without a truth."""

import numpy as np

from atlasfuse.scores import LabelScores
from atlasfuse.volume import Array


def expected_overlap(scores: LabelScores, labels: int) -> tuple[Array, Array, Array]:
    """For each code: the Dice to expect if the scores are true probabilities, its voxels, and its expected voxels."""
    flat = scores.base.ravel()
    certain = np.bincount(flat, minlength=labels) - np.bincount(flat[scores.voxels], minlength=labels)
    won = scores.codes[scores.winners]
    sizes = certain + np.bincount(won, minlength=labels)
    expected = certain + np.bincount(scores.codes, scores.scores, labels)
    right = certain + np.bincount(won, scores.scores[scores.winners], labels)
    return 2 * right / np.maximum(sizes + expected, 1e-9), sizes, expected
