"""The user's word on where labels may be: `--mask` and `--exclude`."""

from dataclasses import replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores


def constrain(scores: LabelScores, case: Case) -> LabelScores:
    """Remove barred candidates. A voxel that has no other becomes background."""
    if case.mask is None and not case.excluded:
        return scores
    if case.mask is not None and not case.excluded and case.mask.ravel()[scores.voxels].all():
        return replace(scores, base=scores.base * case.mask)
    base = scores.base.copy()
    voxels = scores.voxels[scores.rows]
    allowed = np.ones(scores.codes.size, bool)
    if case.mask is not None:
        base *= case.mask
        allowed = case.mask.ravel()[voxels]
    for code, zone in case.excluded.items():
        base[zone & (base == code)] = 0
        allowed &= ~(zone.ravel()[voxels] & (scores.codes == code))
    base.ravel()[scores.voxels] = 0
    return replace(scores, base=base).keeping(allowed)
