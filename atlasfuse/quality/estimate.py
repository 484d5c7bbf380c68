"""How good a result is likely to be, without a truth."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.structures import Structure
from atlasfuse.core.volume import Array
from atlasfuse.evaluate.columns import rounded
from atlasfuse.fusion.voting import vote
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f64_2d, i64_1d, u16_1d

REVIEW_BELOW = 0.7  # estimated Dice


def expected_overlap(labels: Array, belief: LabelScores, count: int) -> tuple[Array, Array, Array]:
    """For each of `count` codes but 0: the Dice of `labels` if `belief` is right, and both sizes."""
    right, sizes, expected = sums = np.zeros((3, count))
    scored = belief.base.ravel(), belief.voxels, belief.starts, belief.codes, belief.scores
    _add_up(labels.ravel(), *scored, sums)
    return 2 * right / np.maximum(sizes + expected, 1e-9), sizes, expected


def assess(
    case: Case, scores: LabelScores, names: Mapping[int, Structure], fits: bool
) -> list[dict[str, Any]]:
    """Each structure's volume, estimated Dice and review flag.

    Scores that are not calibrated give way to the atlases' votes. A single atlas allows no estimate.
    """
    belief = scores if scores.calibrated else vote(case, weighting="equal")
    dice, sizes, _ = expected_overlap(scores.code_map(), belief, case.values.size)
    known = len(case.names) > 1
    return [
        {
            "label": label,
            "name": names[label].name if label in names else "",
            "volume_ml": rounded(int(sizes[code]) * case.grid.voxel_ml),
            "estimated_dice": round(float(dice[code]), 3) if known and fits else None,
            "review": bool(not fits or not sizes[code] or (known and dice[code] < REVIEW_BELOW)),
        }
        for code, label in enumerate(case.values.tolist())
        if label
    ]


@kernel
def _add_up(
    labels: u16_1d, base: u16_1d, voxels: i64_1d, starts: i64_1d, codes: u16_1d, scores: f32_1d, sums: f64_2d
) -> None:
    """For each structure: the expected voxels in common, its voxels, and its expected voxels."""
    row = 0
    for v in range(labels.size):
        if labels[v]:
            sums[1, labels[v]] += 1
        if row < voxels.size and voxels[row] == v:
            for e in range(starts[row], starts[row + 1]):
                sums[0, codes[e]] += scores[e] * (codes[e] == labels[v])
                sums[2, codes[e]] += scores[e]
            row += 1
        elif base[v]:
            sums[0, base[v]] += base[v] == labels[v]
            sums[2, base[v]] += 1
