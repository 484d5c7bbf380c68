"""How bright each structure is in a scan, taken from where most atlases put it.

Organs differ in brightness from scan to scan, and a window inside a misplaced part sees no edge to go by.
"""

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.fusion.voting import vote
from atlasfuse.learn.auto.scene import tones_of

_SAMPLES = 60_000
_FEWEST = 4  # of a structure
_LEAST_SPREAD = 0.05


class Looks:
    """Each is (C, L, 2) float32: the median, and 1 over the interquartile range, or 0 if that is unknown."""

    def __init__(self, case: Case) -> None:
        majority = vote(case, weighting="equal").code_map().ravel()
        voxels = np.flatnonzero(majority)
        self._case, self._voxels = case, voxels[:: 1 + voxels.size // _SAMPLES].copy()
        self._codes = majority[self._voxels].astype(np.int64)

    def of_target(self) -> Array:
        return self._of(() if self._case.images is None else self._case.intensities()[0], slice(None))

    def of_atlas(self, atlas: int) -> Array:
        known = self._case.codes[atlas].ravel()[self._voxels] != ABSTAIN
        return self._of(() if self._case.images is None else self._case.images[atlas], known)

    def _of(self, channels: Array | tuple[()], known: Array | slice) -> Array:
        voxels, codes, labels = self._voxels[known], self._codes[known], self._case.values.size
        counts, looks = np.bincount(codes, minlength=labels), np.zeros((len(channels), labels, 2), np.float32)
        seen = counts >= _FEWEST
        quartiles = (np.cumsum(counts) - counts + counts * np.arange(1, 4)[:, None] // 4)[:, seen]
        for image, tones, own in zip(
            channels, tones_of(len(channels), self._case.hounsfield), looks, strict=True
        ):
            ranked = np.sort((codes << 16) + image.ravel()[voxels])  # by code, then by intensity
            low, middle, high = tones[ranked[quartiles] & 0xFFFF]
            own[seen] = np.stack([middle, 1 / (high - low + _LEAST_SPREAD)], 1)
        return looks
