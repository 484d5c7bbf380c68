"""Finds an atlas that is the very scan being segmented, however it was stored, cropped or resampled.

Each voxel of such a copy is one linear mix of the target's voxels around it, noise and all. No mix
gives the fine texture of another person's scan, however well that is registered.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.intensity import sample_points
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array, Source, Volume

_POINTS, _FEWEST_POINTS = 1500, 200
_UNEXPLAINED = 0.35  # resampled copies of real scans leave up to 0.27, and other people from 0.53


def same_as_target(cases: Iterable[Case]) -> list[str] | None:
    """The names of such atlases. None where there is no telling: no images, or none with any texture."""
    shares = defaultdict(list)
    for case in cases:
        for name, share in zip(case.names, _unexplained_texture(case), strict=True):
            if not np.isnan(share):
                shares[name].append(share)
    same = sorted(name for name, own in shares.items() if np.median(own) < _UNEXPLAINED)
    # Drawn phantoms, without noise, can all be mixed from each other.
    return None if not shares or (len(same) > 2 and 2 * len(same) > len(shares)) else same


def same_patient(target: Sequence[Source[Volume]], atlases: Sequence[Atlas]) -> list[str]:
    """The atlases that have the target's DICOM PatientID, unless an anonymiser gave that to most of them."""

    def patient(images: Sequence[Source[Volume]]) -> str:
        stack = getattr(images[0].grid, "stack", None) if images else None
        return stack.first.patient if stack else ""

    own = patient(target)
    names = [atlas.name for atlas in atlases if own and patient(atlas.images) == own]
    return names if 2 * len(names) <= len(atlases) else []


def _unexplained_texture(case: Case) -> Array:
    """For each atlas, what the best mix leaves, over the usual step between its neighbouring voxels."""
    shares = np.full(len(case.names), np.nan)
    if case.target is None or case.images is None:
        return shares
    points = np.array(sample_points((case.region.base != 0) | case.region.mask(), _POINTS))
    around = points[:, None] + np.indices((3, 3, 3)).reshape(3, -1, 1) - 1
    voxels = np.ravel_multi_index(tuple(around), case.shape, "clip")  # (27, n), with the centres in row 13
    target = case.target[0].ravel()[voxels].astype(float)
    for i, (codes, channels) in enumerate(zip(case.codes, case.images, strict=True)):
        seen = (codes.ravel()[voxels] != ABSTAIN).all(0)
        if np.count_nonzero(seen) >= _FEWEST_POINTS:
            own, terms = channels[0].ravel()[voxels[:, seen]].astype(float), target[:, seen]
            step = np.median(np.abs(own[[10, 12, 14, 16]] - own[13]).mean(0))
            wanted, terms = own[13] - own[13].mean(), terms - terms.mean(1, keepdims=True)
            mix = np.linalg.lstsq(terms @ terms.T, terms @ wanted)[0]
            shares[i] = np.median(np.abs(wanted - mix @ terms)) / (step or np.nan)
    return shares
