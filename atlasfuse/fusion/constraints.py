"""The user's word on where labels may be: `--mask` and `--exclude`."""

from dataclasses import replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array


def constrain(scores: LabelScores, case: Case) -> LabelScores:
    """Remove barred candidates. A voxel that has no other becomes background."""
    if case.mask is None and not case.excluded:
        return scores
    if case.mask is not None and not case.excluded and case.mask.ravel()[scores.voxels].all():
        return replace(scores, base=scores.base * case.mask)
    base = scores.base.copy()

    def allowed(first: int, stop: int) -> Array:
        own, codes = scores.planes(first, stop), base[first:stop]
        voxels, kept = own.voxels[own.rows], np.ones(own.codes.size, bool)
        if case.mask is not None:
            codes *= case.mask[first:stop]
            kept = case.mask[first:stop].ravel()[voxels]
        for code, zone in case.excluded.items():
            codes[zone[first:stop] & (codes == code)] = 0
            kept &= ~(zone[first:stop].ravel()[voxels] & (own.codes == code))
        codes.ravel()[own.voxels] = 0
        return kept

    return replace(scores, base=base).keeping(np.concatenate(case.workers.slabs(allowed, base.shape)))
