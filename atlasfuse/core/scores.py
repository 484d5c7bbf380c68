"""LabelScores, the one type that all methods return and all later stages take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_1d, f32_1d, i32_1d, i64_1d, u16_1d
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
        counts = np.bincount(voxels, minlength=base.size)
        region = np.flatnonzero(counts)
        rows = np.empty(base.size, np.int32)
        rows[region] = np.arange(region.size)
        return cls.from_parts(base, region, [(rows[voxels], codes.astype(CODE), scores.astype(np.float32))])

    @classmethod
    def from_parts(
        cls,
        base: Array,
        voxels: Array,
        parts: Sequence[tuple[Array, Array, Array]],
        workers: Workers | None = None,
    ) -> LabelScores:
        """The same from several (int32 place in `voxels`, code, score) triples that cover every voxel."""
        starts, codes, scores = merged(voxels.size, parts, workers)
        return cls(base, voxels, starts, codes, normalised(starts, scores))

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

    def row_map(self) -> Array:
        """(Z, Y, X) int32: each voxel's place in `voxels`, or -1."""
        return rows_of(self.voxels, self.base.shape)

    def code_map(self) -> Array:
        """(Z, Y, X) the winning codes."""
        labels = self.base.copy()
        labels.ravel()[self.voxels] = self.codes[self.winners]
        return labels

    def lookup(self, voxels: Array, starts: Array, codes: Array) -> tuple[Array, Array]:
        """The scores of other voxels' candidates, and which entries hold them here, or -1."""
        scores, entries = np.empty(codes.size, np.float32), np.empty(codes.size, np.int64)
        own = self.base.ravel(), self.voxels, self.starts, self.codes, self.scores
        _lookup(*own, voxels, starts, codes, scores, entries)
        return scores, entries

    def at(self, base: Array, voxels: Array, starts: Array, codes: Array) -> LabelScores:
        """These scores for another choice of voxels and candidates. A new candidate has the highest cost."""
        scores, entries = self.lookup(voxels, starts, codes)
        costs = None if self.costs is None else np.append(self.costs, self.costs.max(initial=0))[entries]
        return LabelScores(base, voxels, starts, codes, normalised(starts, scores), costs)

    def keeping(self, kept: Array) -> LabelScores:
        """Only the entries that are marked. A voxel that loses all of its own takes its code in `base`."""
        voxels, starts = np.empty_like(self.voxels), np.zeros_like(self.starts)
        codes, scores = np.empty_like(self.codes), np.empty_like(self.scores)
        count = _keep(kept, self.voxels, self.starts, self.codes, self.scores, voxels, starts, codes, scores)
        voxels, starts, used = voxels[:count], starts[: count + 1], starts[count]
        _normalise(starts, scores, scores)
        costs = None if self.costs is None else self.costs[kept]
        return replace(
            self, voxels=voxels, starts=starts, codes=codes[:used], scores=scores[:used], costs=costs
        )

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


def merged(
    count: int, parts: Sequence[tuple[Array, Array, Array]], workers: Workers | None = None
) -> tuple[Array, Array, Array]:
    """The starts, codes and summed values of `count` voxels, from (int32 row, code, value) triples."""
    starts = np.zeros(count + 1, np.int64)
    for rows, _, _ in parts:
        _count(rows, starts[1:])
    np.cumsum(starts, out=starts)
    ends = starts[:-1].copy()
    codes, scores = np.empty(starts[-1], CODE), np.empty(starts[-1], np.float32)

    def fill(first: int, stop: int) -> None:
        for part in parts:
            _insert(*part, first, stop, starts, ends, codes, scores)

    workers = workers or Workers(1)
    workers.spans(fill, count, count // workers.threads + 1)  # a voxel's sums keep the order of the parts
    used = _close_gaps(starts, ends, codes, scores)
    return starts, codes[:used].copy(), scores[:used].copy()


def rows_of(voxels: Array, shape: tuple[int, ...]) -> Array:
    """An int32 volume of each voxel's place in `voxels`, or -1."""
    rows = np.full(shape, -1, np.int32)
    rows.ravel()[voxels] = np.arange(voxels.size, dtype=np.int32)
    return rows


def ranges(firsts: Array, counts: Array) -> Array:
    """`counts[i]` consecutive numbers from each of `firsts`, joined."""
    return np.arange(counts.sum()) + np.repeat(firsts + counts - np.cumsum(counts), counts)


def group_by(codes: Array) -> list[Array]:
    """The ascending indices of each code that occurs."""
    order = np.argsort(codes, kind="stable")
    ends = np.cumsum(np.bincount(codes))
    return [group for group in np.split(order, ends[:-1]) if group.size]


def normalised(starts: Array, scores: Array) -> Array:
    """Non-negative float32 scores scaled to sum to 1 in each voxel; all equal where they are all 0."""
    out = np.empty_like(scores)
    _normalise(starts, scores, out)
    return out


@kernel
def _count(rows: i32_1d, counts: i64_1d) -> None:
    for row in rows:
        counts[row] += 1


@kernel
def _insert(
    rows: i32_1d,
    new_codes: u16_1d,
    new_scores: f32_1d,
    first: int,
    stop: int,
    starts: i64_1d,
    ends: i64_1d,
    codes: u16_1d,
    scores: f32_1d,
) -> None:
    """Add each score to its voxel's entry for that code, making the entry in its sorted place if need be."""
    for i in range(rows.size):
        row, code = rows[i], new_codes[i]
        if not first <= row < stop:
            continue
        place = ends[row]
        while place > starts[row] and codes[place - 1] > code:
            place -= 1
        if place > starts[row] and codes[place - 1] == code:
            scores[place - 1] += new_scores[i]
            continue
        for e in range(ends[row], place, -1):
            codes[e], scores[e] = codes[e - 1], scores[e - 1]
        codes[place], scores[place] = code, new_scores[i]
        ends[row] += 1


@kernel
def _close_gaps(starts: i64_1d, ends: i64_1d, codes: u16_1d, scores: f32_1d) -> int:
    used = 0
    for v in range(ends.size):
        first, starts[v] = starts[v], used
        for e in range(first, ends[v]):
            codes[used], scores[used] = codes[e], scores[e]
            used += 1
    starts[ends.size] = used
    return used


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


@kernel
def _lookup(
    base: u16_1d,
    own_voxels: i64_1d,
    own_starts: i64_1d,
    own_codes: u16_1d,
    own_scores: f32_1d,
    voxels: i64_1d,
    starts: i64_1d,
    codes: u16_1d,
    scores: f32_1d,
    entries: i64_1d,
) -> None:
    row = 0
    for v in range(voxels.size):
        while row < own_voxels.size and own_voxels[row] < voxels[v]:
            row += 1
        listed = row < own_voxels.size and own_voxels[row] == voxels[v]
        for e in range(starts[v], starts[v + 1]):
            scores[e], entries[e] = not listed and base[voxels[v]] == codes[e], -1
            for own in range(own_starts[row], own_starts[row + 1] if listed else 0):
                if own_codes[own] == codes[e]:
                    scores[e], entries[e] = own_scores[own], own
