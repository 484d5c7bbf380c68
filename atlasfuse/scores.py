"""LabelScores, the one type that all methods return and all later stages take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.jit import kernel
from atlasfuse.jit.types import f32_1d, i64_1d
from atlasfuse.volume import Array

# Algorithms work on codes: a label's place in the sorted list of label values, so code 0 is background.
CODE = np.uint16
ABSTAIN = 65535  # the code of an atlas that has no data at a voxel


@dataclass(frozen=True, eq=False)
class LabelScores:
    """For each voxel of a region, its few candidate labels and their probabilities.

    Voxel `voxels[v]` has the entries `starts[v]:starts[v + 1]` of `codes` and `scores`: at least one, in
    ascending order of code, with scores that sum to 1. Every other voxel is certain of its code in `base`.
    The highest score wins; of equal scores, the smallest label.
    """

    base: Array  # (Z, Y, X) uint16, C order
    voxels: Array  # (V,) int64 flat indices into `base`, ascending
    starts: Array  # (V + 1,) int64
    codes: Array  # (E,) uint16
    scores: Array  # (E,) float32
    details: Mapping[str, Any] = field(default_factory=dict)  # facts for the provenance file
    maps: Mapping[str, Array] = field(default_factory=dict)  # by-products, (Z, Y, X) float32

    @classmethod
    def from_entries(cls, base: Array, voxels: Array, codes: Array, scores: Array) -> LabelScores:
        """Gather (flat voxel, code, positive score) triples, in any order, and normalise them per voxel."""
        keys = voxels.astype(np.int64) << 16 | codes
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        distinct = _run_starts(keys)
        summed = np.add.reduceat(scores[order], distinct, dtype=np.float32)
        keys = keys[distinct]
        starts = np.append(_run_starts(keys >> 16), keys.size)
        return cls(base, keys[starts[:-1]] >> 16, starts, keys.astype(CODE), normalised(starts, summed))

    @cached_property
    def rows(self) -> Array:
        """(E,) the place in `voxels` that each entry belongs to."""
        return np.repeat(np.arange(self.voxels.size), np.diff(self.starts))

    @cached_property
    def winners(self) -> Array:
        """(V,) the winning entry of each voxel."""
        winners = np.empty(self.voxels.size, np.int64)
        _find_winners(self.starts, self.scores, winners)
        return winners

    def labels(self) -> Array:
        """(Z, Y, X) the winning codes."""
        labels = self.base.copy()
        labels.ravel()[self.voxels] = self.codes[self.winners]
        return labels

    def probability(self, code: int) -> Array:
        """(Z, Y, X) the probability of one code."""
        probability = (self.base == code).astype(np.float32)
        entries = np.flatnonzero(self.codes == code)
        probability.ravel()[self.voxels] = 0
        probability.ravel()[self.voxels[self.rows[entries]]] = self.scores[entries]
        return probability


def normalised(starts: Array, scores: Array) -> Array:
    """Non-negative float32 scores scaled to sum to 1 in each voxel; all equal where they are all 0."""
    out = np.empty_like(scores)
    _normalise(starts, scores, out)
    return out


def _run_starts(ascending: Array) -> Array:
    return np.flatnonzero(np.diff(ascending, prepend=-1))


@kernel
def _normalise(starts: i64_1d, scores: f32_1d, out: f32_1d) -> None:
    for v in range(starts.size - 1):
        total = 0.0
        for e in range(starts[v], starts[v + 1]):
            total += scores[e]
        for e in range(starts[v], starts[v + 1]):
            out[e] = scores[e] / total if total > 0 else 1 / (starts[v + 1] - starts[v])


@kernel
def _find_winners(starts: i64_1d, scores: f32_1d, winners: i64_1d) -> None:
    for v in range(winners.size):
        best = starts[v]
        for e in range(best + 1, starts[v + 1]):
            if scores[e] > scores[best]:
                best = e
        winners[v] = best
