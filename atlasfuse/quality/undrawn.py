"""Tells a structure that a label map never drew from one that its patient truly lacks."""

from collections import Counter
from functools import partial

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.quality.likeness import Samples, departure
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_2d, u16_2d

_RARE = 0.25  # share of the atlases
_IN_ONE_PLACE = 0.4  # of a structure's usual size, that most atlases with it must have in common
_FEWEST_VOXELS = 20  # a smaller structure may have been lost in resampling
_UNLIKE = 3  # standard deviations


def never_drawn(case: Case) -> dict[int, list[int]]:
    """For each such label, the atlases that left it out.

    The atlases that have it agree on its place. There, such an atlas has background, and looks as they do.
    A rare structure is more likely a lesion, unless the same few atlases have others that the rest lack.
    """
    seen = np.zeros((len(case.names), case.values.size), bool)
    votes = case.region.votes
    case.workers.spans(lambda a, b: _mark(votes[a:b], seen), len(votes))
    codes = (1 + np.flatnonzero(seen[:, 1:].any(0) & ~seen[:, 1:].all(0))).tolist()
    found = {
        int(case.values[code]): (tuple(having.tolist()), np.flatnonzero(lacking).tolist())
        for code, (having, lacking) in zip(
            codes, case.workers.map(partial(_having_and_lacking, case), codes), strict=True
        )
        if lacking.any()
    }
    together = Counter(having for having, _ in found.values())
    return {
        label: lacking
        for label, (having, lacking) in found.items()
        if sum(having) >= min(2, len(having) / 2) and (np.mean(having) >= _RARE or together[having] > 1)
    }


def _having_and_lacking(case: Case, code: int) -> tuple[Array, Array]:
    region = case.region
    rows = np.searchsorted(region.starts, np.flatnonzero(region.codes == code), "right") - 1
    given = region.votes[rows] == code
    having = given.any(0)
    rows = rows[2 * given.sum(1) > having.sum()]
    if rows.size < _FEWEST_VOXELS or rows.size < _IN_ONE_PLACE * np.median(given.sum(0)[having]):
        return having, np.zeros_like(having)
    votes = region.votes[rows]
    lacking = ~having & (np.mean(votes == 0, 0) > 0.5 * np.mean(votes != ABSTAIN, 0).clip(0.5))
    if lacking.any() and np.sum(region.base == code) > np.sum(region.base.ravel()[region.voxels] == code):
        lacking[:] = False  # all agree on some of it, so these atlases only drew it smallest
    if lacking.any() and case.images is not None:
        inside = Samples.at(case, region.voxels[rows[:: 1 + rows.size // 2000]]).atlases
        lacking &= np.abs(departure(inside, inside[having])) < _UNLIKE
    return having, lacking


@kernel
def _mark(votes: u16_2d, seen: bool_2d) -> None:
    for v in range(votes.shape[0]):
        for atlas in range(votes.shape[1]):
            if votes[v, atlas] != ABSTAIN and not seen[atlas, votes[v, atlas]]:  # threads share `seen`
                seen[atlas, votes[v, atlas]] = True
