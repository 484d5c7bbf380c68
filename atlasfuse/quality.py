"""How good a result is likely to be, without a truth."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from atlasfuse.case import Case
from atlasfuse.fusion.voting import vote
from atlasfuse.scores import LabelScores
from atlasfuse.structures import Structure
from atlasfuse.volume import Array

REVIEW_BELOW = 0.7  # estimated Dice


def expected_overlap(labels: Array, belief: LabelScores, count: int) -> tuple[Array, Array, Array]:
    """For each of `count` codes: the Dice of `labels` if the truth is drawn from `belief`, and both sizes."""
    flat, base = labels.ravel(), belief.base.ravel().copy()
    base[belief.voxels] = 0
    structure = np.flatnonzero(flat | base)  # most of a box is background, which has no Dice
    found, certain = flat[structure], base[structure]
    agreed = belief.scores * (belief.codes == flat[belief.voxels][belief.rows])
    right = np.bincount(found[found == certain], minlength=count) + np.bincount(belief.codes, agreed, count)
    expected = np.bincount(certain, minlength=count) + np.bincount(belief.codes, belief.scores, count)
    sizes = np.bincount(found, minlength=count)
    return 2 * right / np.maximum(sizes + expected, 1e-9), sizes, expected


def assess(
    case: Case, scores: LabelScores, names: Mapping[int, Structure], fits: bool
) -> list[dict[str, Any]]:
    """Each structure's volume, estimated Dice and review flag.

    Scores that are not calibrated give way to the atlases' votes. A single atlas allows no estimate.
    """
    belief = scores if scores.calibrated else vote(case, weighting="equal")
    dice, sizes, _ = expected_overlap(scores.labels(), belief, case.values.size)
    known = len(case.names) > 1
    return [
        {
            "label": label,
            "name": names[label].name if label in names else "",
            "volume_ml": round(int(sizes[code]) * case.grid.voxel_ml, 6),
            "estimated_dice": round(float(dice[code]), 3) if known and fits else None,
            "review": bool(not fits or not sizes[code] or (known and dice[code] < REVIEW_BELOW)),
        }
        for code, label in enumerate(case.values.tolist())
        if label
    ]
