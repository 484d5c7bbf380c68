"""Joins a second opinion, such as a network's, to the atlases' scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.pieces import Pieces
from atlasfuse.core.scores import ABSTAIN, CODE, LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f32_1d, f64_1d, i64_1d, u16_1d
from atlasfuse.runtime.workers import Workers

_SUPPORT = 0.3  # the atlases' mean probability in a lesser piece, for it to stay
_ROUNDS = 3  # since a runner-up that takes over may be no better founded


def recoded(scores: LabelScores, codes: Array) -> LabelScores:
    """With `codes[c]` in place of each code c. Scores that come to share a code are added."""
    codes = codes.astype(CODE)
    if np.array_equal(codes, np.arange(codes.size)):
        return scores
    entries = scores.rows.astype(np.int32), codes[scores.codes], scores.scores
    return LabelScores.from_parts(codes[scores.base], scores.voxels, [entries])


def dice_by_code(first: Array, second: Array, count: int) -> Array:
    """Of two maps of `count` codes; NaN where neither has the code."""

    def counted(start: int, stop: int) -> list[Array]:
        either = start + np.flatnonzero(first.ravel()[start:stop] | second.ravel()[start:stop])
        a, b = first.ravel()[either], second.ravel()[either]
        return [np.bincount(codes, minlength=count) for codes in (a, b, a[a == b])]

    own, theirs, common = np.sum(Workers.current().slabs(counted, [first.size]), 0)
    return 2 * common / np.where(own + theirs, own + theirs, np.nan)


@dataclass(frozen=True, eq=False)
class Ballot:
    """Two opinions on one grid, with the same `count` codes."""

    atlases: LabelScores
    other: LabelScores
    count: int

    @cached_property
    def agreement(self) -> Array:
        """(L,) the Dice of the two, once the atlases have ruled out the other's far pieces."""
        theirs = self.other.code_map()
        theirs.ravel()[self._stray(theirs)] = 0
        return dice_by_code(self.atlases.code_map(), theirs, self.count)

    def mixed(self, weights: Array) -> LabelScores:
        """`weights` is the other opinion's share for each code, from 0 to 1.

        Each voxel takes those of the structures that claim it, as far as they do.
        """

        def mix(first: int, stop: int) -> LabelScores:
            return _mixed(self.atlases.planes(first, stop), self.other.planes(first, stop), weights)

        return self.supported(LabelScores.stacked(Workers.current().slabs(mix, self.atlases.base.shape)))

    def supported(self, scores: LabelScores) -> LabelScores:
        """Without the pieces that the atlases rule out."""
        for _ in range(_ROUNDS):
            stray = self._stray(scores.code_map())
            rows = np.searchsorted(scores.voxels, stray).clip(max=scores.voxels.size - 1)
            if not scores.voxels.size or not (rows := rows[scores.voxels[rows] == stray]).size:
                break
            kept = np.ones(scores.codes.size, bool)
            kept[scores.winners[rows]] = False
            scores = scores.keeping(kept)
        return scores

    def _stray(self, code_map: Array) -> Array:
        """The flat voxels of pieces where no atlas has the structure, and of lesser ones where few do.

        A structure's main piece is the one that the atlases back most, however large another is.
        """
        pieces = Pieces.of(code_map)
        of_runs = np.zeros(pieces.owners.size)
        atlases = _flat(self.atlases)

        def back(a: int, b: int) -> None:
            row = int(np.searchsorted(atlases.voxels, pieces.bounds[a]))
            _back(atlases, row, pieces.bounds[a : b + 1], pieces.codes[pieces.owners[a:b]], of_runs[a:b])

        Workers.current().spans(back, of_runs.size)
        backing = np.bincount(pieces.owners, of_runs)
        most = np.zeros(self.count)
        np.maximum.at(most, pieces.codes, backing)
        weak = (backing < most[pieces.codes]) & (backing < _SUPPORT * pieces.sizes)
        return pieces.voxels((weak | (backing < 1e-3)) & (pieces.codes > 0))[0]


def _mixed(own: LabelScores, other: LabelScores, weights: Array) -> LabelScores:
    listed = (own.base != other.base).ravel()
    listed[own.voxels] = listed[other.voxels] = True
    voxels = np.flatnonzero(listed)
    room = own.codes.size + other.codes.size + 2 * voxels.size - own.voxels.size - other.voxels.size
    starts, codes = np.zeros(voxels.size + 1, np.int64), np.empty(room, CODE)
    scores, theirs = np.empty((2, room), np.float32)
    _mix(_flat(own), _flat(other), weights.astype(np.float32), voxels, starts, codes, scores, theirs)
    entries = slice(0, starts[-1])
    return LabelScores(own.code_map(), voxels, starts, codes[entries], scores[entries])


class _Flat(NamedTuple):
    base: u16_1d
    voxels: i64_1d
    starts: i64_1d
    codes: u16_1d
    scores: f32_1d


def _flat(scores: LabelScores) -> _Flat:
    return _Flat(scores.base.ravel(), scores.voxels, scores.starts, scores.codes, scores.scores)


@step
def _entries(side: _Flat, row: int, voxel: int) -> tuple[int, int, int]:
    """The voxel's entries, with -1 for the one that a sure voxel has; and the row to look at next."""
    if row < side.voxels.size and side.voxels[row] == voxel:
        return side.starts[row], side.starts[row + 1], row + 1
    return -1, 0, row


@step
def _entry(side: _Flat, voxel: int, entry: int, stop: int) -> tuple[Any, Any]:
    if entry >= stop:
        return ABSTAIN, 0.0
    if entry < 0:
        return np.int64(side.base[voxel]), 1.0
    return np.int64(side.codes[entry]), np.float64(side.scores[entry])


@kernel
def _mix(
    own: _Flat,
    other: _Flat,
    weights: f32_1d,
    voxels: i64_1d,
    starts: i64_1d,
    codes: u16_1d,
    scores: f32_1d,
    theirs: f32_1d,
) -> None:
    own_row = other_row = used = 0
    for v in range(voxels.size):
        i, own_stop, own_row = _entries(own, own_row, voxels[v])
        j, other_stop, other_row = _entries(other, other_row, voxels[v])
        claims = claimed = 0.0
        while i < own_stop or j < other_stop:
            (a, p), (b, q) = _entry(own, voxels[v], i, own_stop), _entry(other, voxels[v], j, other_stop)
            p, q = p * (a <= b), q * (b <= a)
            codes[used], scores[used], theirs[used] = min(a, b), p, q
            claim = (p + q + 1e-6) * (min(a, b) != 0)
            claims, claimed = claims + claim, claimed + claim * weights[min(a, b)]
            i, j, used = i + (a <= b), j + (b <= a), used + 1
        share = claimed / max(claims, 1e-9)
        for e in range(starts[v], used):
            scores[e] += share * (theirs[e] - scores[e])
        starts[v + 1] = used


@kernel
def _back(atlases: _Flat, row: int, bounds: i64_1d, codes: u16_1d, backing: f64_1d) -> None:
    """Adds up, over each run of a structure, the probability that the atlases give it from this row on."""
    for run in range(codes.size):
        code, total = codes[run], 0.0
        for voxel in range(bounds[run], bounds[run + 1] if code else 0):
            while row < atlases.voxels.size and atlases.voxels[row] < voxel:
                row += 1
            first, stop, _ = _entries(atlases, row, voxel)
            for entry in range(first, stop):
                found, score = _entry(atlases, voxel, entry, stop)
                total += score * (found == code)
        backing[run] = total
