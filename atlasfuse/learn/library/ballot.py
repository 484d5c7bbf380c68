"""Joins a second opinion, such as a network's, to the atlases' scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from atlasfuse.core.pieces import Pieces
from atlasfuse.core.scores import CODE, LabelScores, normalised
from atlasfuse.core.volume import Array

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
    either = np.flatnonzero(first | second)
    a, b = first.ravel()[either], second.ravel()[either]
    sizes = np.bincount(a, minlength=count) + np.bincount(b, minlength=count)
    return 2 * np.bincount(a[a == b], minlength=count) / np.where(sizes, sizes, np.nan)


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
        theirs *= theirs == self.mixed(np.ones(self.count)).code_map()
        return dice_by_code(self.atlases.code_map(), theirs, self.count)

    def mixed(self, weights: Array) -> LabelScores:
        """`weights` is the other opinion's share for each code, from 0 to 1.

        Each voxel takes those of the structures that claim it, as far as they do.
        """
        both, own, theirs = self._candidates
        if not both.voxels.size:
            return both
        claims, firsts = (own + theirs + np.float32(1e-6)) * (both.codes != 0), both.starts[:-1]
        claimed = np.add.reduceat(claims * weights.astype(np.float32)[both.codes], firsts)
        share = (claimed / np.maximum(np.add.reduceat(claims, firsts), 1e-9))[both.rows]
        return self.supported(replace(both, scores=normalised(both.starts, own + share * (theirs - own))))

    @cached_property
    def _candidates(self) -> tuple[LabelScores, Array, Array]:
        """Those of either opinion, and what each gives them."""
        sides, base = (self.atlases, self.other), self.atlases.code_map()
        listed = (self.atlases.base != self.other.base).ravel()
        for side in sides:
            listed[side.voxels] = True
        voxels, parts = np.flatnonzero(listed), []
        for side in sides:
            rows = np.searchsorted(voxels, side.voxels).astype(np.int32)
            sure = np.delete(np.arange(voxels.size, dtype=np.int32), rows)
            parts.append((rows[side.rows], side.codes, side.scores))
            parts.append((sure, side.base.ravel()[voxels[sure]], np.ones(sure.size, np.float32)))
        both = LabelScores.from_parts(base, voxels, parts)
        own, theirs = (side.lookup(voxels, both.starts, both.codes)[0] for side in sides)
        return both, own, theirs

    def supported(self, scores: LabelScores) -> LabelScores:
        """Without the pieces that the atlases rule out."""
        for _ in range(_ROUNDS):
            if not scores.voxels.size or not (stray := self._stray(scores)).size:
                break
            kept = np.ones(scores.codes.size, bool)
            kept[stray] = False
            scores = scores.keeping(kept)
        return scores

    def _stray(self, scores: LabelScores) -> Array:
        """The winning entries of pieces where no atlas has the structure, and of lesser ones where few do.

        A structure's main piece is the one that the atlases back most, however large another is.
        """
        pieces = Pieces.of(scores.code_map())
        owners, winners = pieces.at(scores.voxels), scores.codes[scores.winners]
        own = self.atlases.lookup(scores.voxels, np.arange(winners.size + 1), winners)[0]
        backing = pieces.sizes - np.bincount(owners, 1 - own, pieces.sizes.size)
        most = np.zeros(self.count)
        np.maximum.at(most, pieces.codes, backing)
        weak = (backing < most[pieces.codes]) & (backing < _SUPPORT * pieces.sizes)
        return scores.winners[((weak | (backing < 1e-3)) & (pieces.codes > 0))[owners]]
