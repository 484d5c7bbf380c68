"""The work region: the voxels that the atlases dispute, and the labels in dispute at each."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.entries import concatenated, joined, normalised
from atlasfuse.core.scores import ABSTAIN, CODE, LabelScores, rows_of
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_1d, i64_1d, u16_1d, u16_2d
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True, eq=False)
class Region:
    """Laid out as LabelScores is; a voxel's candidates are the codes that some atlas gives it."""

    base: Array  # (Z, Y, X) uint16: the common code outside the region, background where nobody votes
    voxels: Array  # (V,) int64
    votes: Array  # (V, N) uint16: each atlas's code, or ABSTAIN
    starts: Array  # (V + 1,) int64
    codes: Array  # (E,) uint16

    def scored(self, scores: Array) -> LabelScores:
        """LabelScores from a non-negative float32 score for each candidate."""
        return LabelScores(self.base, self.voxels, self.starts, self.codes, normalised(self.starts, scores))

    def rows(self) -> Array:
        """(Z, Y, X) int32: each voxel's place in `voxels`, or -1."""
        return rows_of(self.voxels, self.base.shape)

    def mask(self) -> Array:
        """(Z, Y, X) bool."""
        mask = np.zeros(self.base.shape, bool)
        mask.ravel()[self.voxels] = True
        return mask


def find_region(labels: Array, mask: Array | None, workers: Workers) -> Region:
    """The voxels of `mask` where the (N, Z, Y, X) codes in `labels` differ, abstentions aside."""
    flat = labels.reshape(len(labels), -1)
    base = np.empty(labels.shape[1:], CODE)
    mask = None if mask is None else np.ascontiguousarray(mask)

    def disputed_in(first: int, stop: int) -> Array:
        own, disputed = base.ravel()[first:stop], np.zeros(stop - first, bool)
        _compare(flat, first, own, disputed)
        if mask is not None:
            disputed &= mask.ravel()[first:stop]
            own *= mask.ravel()[first:stop]
        return first + np.flatnonzero(disputed)

    voxels = concatenated(workers.slabs(disputed_in, [base.size]))
    votes = votes_at(labels, voxels, workers)

    def candidates(a: int, b: int) -> tuple[Array, Array]:
        counts, codes = np.zeros(b - a + 1, np.int64), np.empty(votes[a:b].size, CODE)
        used = _list_candidates(votes[a:b], counts[1:], codes)
        return np.cumsum(counts), codes[:used].copy()

    starts, codes = joined(workers.spans(candidates, voxels.size) or [candidates(0, 0)])
    return Region(base, voxels, votes, starts, codes)


def votes_at(labels: Array, voxels: Array, workers: Workers) -> Array:
    """(V, N) the atlases' codes at some flat indices."""
    flat, votes = labels.reshape(len(labels), -1), np.empty((voxels.size, len(labels)), CODE)
    workers.spans(lambda a, b: _gather(flat, voxels[a:b], votes[a:b]), voxels.size)
    return votes


@kernel
def _compare(labels: u16_2d, first: int, base: u16_1d, disputed: bool_1d) -> None:
    # ABSTAIN is the largest code, so the smallest is a real vote if there is any.
    base[:] = ABSTAIN
    for atlas in range(labels.shape[0]):
        codes = labels[atlas, first:]
        for v in range(base.size):
            code, smallest = codes[v], base[v]
            disputed[v] |= (code != smallest) & (max(code, smallest) != ABSTAIN)
            base[v] = min(code, smallest)
    for v in range(base.size):
        base[v] = 0 if base[v] == ABSTAIN else base[v]


@kernel
def _gather(labels: u16_2d, voxels: i64_1d, votes: u16_2d) -> None:
    for atlas in range(labels.shape[0]):
        for v in range(voxels.size):
            votes[v, atlas] = labels[atlas, voxels[v]]


@kernel
def _list_candidates(votes: u16_2d, counts: i64_1d, codes: u16_1d) -> int:
    used = 0
    for v in range(counts.size):
        floor = np.uint16(0)
        while True:
            # Unsigned subtraction wraps the codes already listed round to the top.
            gap = np.uint16(ABSTAIN - floor)
            for atlas in range(votes.shape[1]):
                gap = min(gap, np.uint16(votes[v, atlas] - floor))
            if floor + gap == ABSTAIN:
                break
            codes[used] = floor + gap
            floor = np.uint16(floor + gap + 1)
            used += 1
            counts[v] += 1
    return used
