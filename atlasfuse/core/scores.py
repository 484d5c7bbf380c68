"""LabelScores, the one type that all methods return and all later stages take."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from atlasfuse.core.entries import concatenated, joined, merged, normalised
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_1d, f32_1d, i64_1d, u16_1d
from atlasfuse.runtime.lazy import cached_property
from atlasfuse.runtime.workers import Workers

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
    costs: Array | None = None  # (E,) float32: the MRF paper's data term, where that is not 1 - score
    details: Mapping[str, Any] = field(default_factory=dict)  # facts for the provenance file
    maps: Mapping[str, Callable[[], Array]] = field(default_factory=dict)  # by-products, made on demand

    @classmethod
    def from_entries(cls, base: Array, voxels: Array, codes: Array, scores: Array) -> LabelScores:
        """Gather (flat voxel, code, positive score) triples, in any order, and normalise them per voxel."""
        listed = np.zeros(base.size, bool)
        listed[voxels] = True
        region = np.flatnonzero(listed)
        rows = rows_of(region, (base.size,))[voxels]
        return cls.from_parts(base, region, [(rows, np.asarray(codes, CODE), np.asarray(scores, np.float32))])

    @classmethod
    def from_parts(
        cls, base: Array, voxels: Array, parts: Sequence[tuple[Array, Array, Array]]
    ) -> LabelScores:
        """The same from several (int32 place in `voxels`, code, score) triples that cover every voxel."""
        starts, codes, scores = merged(voxels.size, parts)
        return cls(base, voxels, starts, codes, normalised(starts, scores))

    @classmethod
    def stacked(cls, slabs: Sequence[LabelScores]) -> LabelScores:
        """From those of consecutive planes."""
        firsts = np.cumsum([0, *(slab.base.size for slab in slabs)])
        parts = Workers.current().map(
            lambda i: (
                slabs[i].starts,
                slabs[i].base,
                slabs[i].voxels + firsts[i],
                slabs[i].codes,
                slabs[i].scores,
            ),
            range(len(slabs)),
        )
        starts, base, voxels, codes, scores = joined(parts)
        costs = [slab.costs for slab in slabs if slab.costs is not None]
        return cls(base, voxels, starts, codes, scores, concatenated(costs) if costs else None)

    def planes(self, first: int, stop: int) -> LabelScores:
        """Those of some planes alone, mostly as views."""
        size = self.base[0].size
        a, b = np.searchsorted(self.voxels, [first * size, stop * size])
        entries = slice(self.starts[a], self.starts[b])
        voxels, starts = self.voxels[a:b] - first * size, self.starts[a : b + 1] - self.starts[a]
        costs = None if self.costs is None else self.costs[entries]
        return LabelScores(
            self.base[first:stop], voxels, starts, self.codes[entries], self.scores[entries], costs
        )

    @cached_property
    def rows(self) -> Array:
        """(E,) the place in `voxels` that each entry belongs to."""
        return np.repeat(np.arange(self.voxels.size), np.diff(self.starts))

    @cached_property
    def winners(self) -> Array:
        """(V,) the winning entry of each voxel."""
        winners = np.empty(self.voxels.size, np.int64)
        Workers.current().spans(
            lambda a, b: _find_winners(self.starts[a : b + 1], self.scores, winners[a:b]), winners.size
        )
        return winners

    def row_map(self) -> Array:
        """(Z, Y, X) int32: each voxel's place in `voxels`, or -1."""
        return rows_of(self.voxels, self.base.shape)

    def code_map(self) -> Array:
        """(Z, Y, X) the winning codes."""
        labels, winners = np.empty(self.base.shape, CODE), self.winners

        def fill(first: int, stop: int) -> None:
            own = slice(*np.searchsorted(self.voxels, np.multiply([first, stop], labels[0].size)))
            labels[first:stop] = self.base[first:stop]
            labels.ravel()[self.voxels[own]] = self.codes[winners[own]]

        Workers.current().slabs(fill, labels.shape)
        return labels

    def lookup(self, voxels: Array, starts: Array, codes: Array) -> tuple[Array, Array]:
        """The scores of other voxels' candidates, and which entries hold them here, or -1."""
        scores, entries = np.empty(codes.size, np.float32), np.empty(codes.size, np.int64)
        own = self.base.ravel(), self.voxels, self.starts, self.codes, self.scores
        Workers.current().spans(
            lambda a, b: _lookup(
                *own,
                int(np.searchsorted(self.voxels, voxels[a])),
                voxels[a:b],
                starts[a : b + 1],
                codes,
                scores,
                entries,
            ),
            voxels.size,
        )
        return scores, entries

    def at(self, base: Array, voxels: Array, starts: Array, codes: Array) -> LabelScores:
        """These scores for another choice of voxels and candidates. A new candidate has the highest cost."""
        scores, entries = self.lookup(voxels, starts, codes)
        costs = None if self.costs is None else np.append(self.costs, self.costs.max(initial=0))[entries]
        return LabelScores(base, voxels, starts, codes, normalised(starts, scores), costs)

    def keeping(self, kept: Array) -> LabelScores:
        """Only the entries that are marked. A voxel that loses all of its own takes its code in `base`."""

        def keep(a: int, b: int) -> tuple[Array, ...]:
            room = np.count_nonzero(kept[self.starts[a] : self.starts[b]]) + 1
            voxels, starts = np.empty(b - a, np.int64), np.zeros(b - a + 1, np.int64)
            codes, scores = np.empty(room, CODE), np.empty(room, np.float32)
            own = self.voxels[a:b], self.starts[a : b + 1], self.codes, self.scores
            count = _keep(kept, *own, voxels, starts, codes, scores)
            return (
                starts[: count + 1],
                voxels[:count],
                codes[:-1],
                normalised(starts[: count + 1], scores[:-1]),
            )

        starts, voxels, codes, scores = joined(
            Workers.current().spans(keep, self.voxels.size) or [keep(0, 0)]
        )
        costs = None if self.costs is None else self.costs[kept]
        return replace(self, voxels=voxels, starts=starts, codes=codes, scores=scores, costs=costs)

    def map(self, name: str) -> Array:
        """(Z, Y, X) a by-product. Unless a stage gave its own, "uncertainty" is 1 less the winning score."""
        if name in self.maps or name != "uncertainty":
            return self.maps[name]()
        uncertainty = np.zeros(self.base.shape, np.float32)
        uncertainty.ravel()[self.voxels] = 1 - self.scores[self.winners]
        return uncertainty

    def probability(self, code: int) -> Array:
        """(Z, Y, X) the probability of one code."""
        probability = (self.base == code).astype(np.float32)
        entries = np.flatnonzero(self.codes == code)
        probability.ravel()[self.voxels] = 0
        probability.ravel()[self.voxels[self.rows[entries]]] = self.scores[entries]
        return probability


def rows_of(voxels: Array, shape: tuple[int, ...]) -> Array:
    """An int32 volume of each voxel's place in `voxels`, or -1."""
    rows = np.empty(math.prod(shape), np.int32)

    def fill(first: int, stop: int) -> None:
        a, b = np.searchsorted(voxels, [first, stop])
        rows[first:stop] = -1
        rows[voxels[a:b]] = np.arange(a, b, dtype=np.int32)

    Workers.current().slabs(fill, rows.shape)
    return rows.reshape(shape)


@kernel
def _keep(
    kept: bool_1d,
    voxels: i64_1d,
    starts: i64_1d,
    codes: u16_1d,
    scores: f32_1d,
    new_voxels: i64_1d,
    new_starts: i64_1d,
    new_codes: u16_1d,
    new_scores: f32_1d,
) -> int:
    count = used = 0
    for v in range(voxels.size):
        for e in range(starts[v], starts[v + 1]):
            new_codes[used], new_scores[used] = codes[e], scores[e]
            used += kept[e]
        new_voxels[count], new_starts[count + 1] = voxels[v], used
        count += used > new_starts[count]
    return count


@kernel
def _find_winners(starts: i64_1d, scores: f32_1d, winners: i64_1d) -> None:
    for v in range(winners.size):
        best, most = starts[v], np.float32(-np.inf)
        for e in range(np.uint64(starts[v]), np.uint64(starts[v + 1])):
            best, most = np.int64(e) if scores[e] > most else best, max(scores[e], most)
        winners[v] = best


@kernel
def _lookup(
    base: u16_1d,
    own_voxels: i64_1d,
    own_starts: i64_1d,
    own_codes: u16_1d,
    own_scores: f32_1d,
    row: int,
    voxels: i64_1d,
    starts: i64_1d,
    codes: u16_1d,
    scores: f32_1d,
    entries: i64_1d,
) -> None:
    for v in range(voxels.size):
        while row < own_voxels.size and own_voxels[row] < voxels[v]:
            row += 1
        listed = row < own_voxels.size and own_voxels[row] == voxels[v]
        for e in range(starts[v], starts[v + 1]):
            scores[e], entries[e] = not listed and base[voxels[v]] == codes[e], -1
            for own in range(own_starts[row], own_starts[row + 1] if listed else 0):
                if own_codes[own] == codes[e]:
                    scores[e], entries[e] = own_scores[own], own
