"""Finds atlases that belong neither with the others nor with the target.

It looks at a few thousand points in and around the structures, and at the same points moved a little:
what matches better after a move was out of place.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.intensity import sample_points
from atlasfuse.core.region import find_region
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.unit import mean_edge
from atlasfuse.core.volume import Array
from atlasfuse.fusion.voting import tally
from atlasfuse.quality.likeness import Samples, cosine

_POINTS, FEWEST_POINTS = 8000, 200  # a small mask may leave too few to judge by
_MOVE = 0.4  # of the size of a typical structure
_FEWEST = 4  # atlases, for the majority to be a judge
_MISMATCH_LEFT = 0.88  # a move that leaves less than this share of the mismatch shows a shift
_OF_USUAL_OVERLAP, _LEAST_LIKENESS = 0.55, 0.25
_SAME_WAY = 0.4  # the correlation of an atlas's and the target's departures from the rest, if they are alike


class Survey:
    """What the atlases show at the sample points."""

    def __init__(self, case: Case) -> None:
        self.case = case
        region = case.region
        foreground = (region.base != 0) | region.mask()
        points = np.array(sample_points(foreground, _POINTS))
        self.points = points if case.mask is None else points[:, case.mask[*points]]
        self.codes = np.ascontiguousarray(case.codes[:, *self.points])
        votes = find_region(self.codes[:, None, None], None, case.workers)
        counts = tally(votes.votes, None, votes.starts, votes.codes, case.workers)
        self.consensus = votes.scored(counts).code_map().ravel()
        self.voxels = np.ravel_multi_index(tuple(self.points), case.shape)
        self._root = 1 / max(sum(size > 1 for size in case.shape), 1)
        # Of the anatomy, in mm.
        self.size = np.count_nonzero(foreground) ** self._root * mean_edge(case.shape, case.spacing)

    @classmethod
    def of(cls, case: Case) -> "Survey":
        """The one survey of a case, for whoever asks."""
        return case.shared("survey", lambda: cls(case))

    @property
    def _can_judge(self) -> bool:
        return len(self.case.names) >= _FEWEST and self.consensus.size >= FEWEST_POINTS

    def usual_overlap(self) -> float:
        """The median atlas's Dice with the majority."""
        return float(np.median(self._overlap(self.codes))) if self._can_judge else 1.0

    def bad_atlases(self) -> dict[int, str]:
        """Why each should be left out. Never more than a minority, nor one that resembles the target."""
        if not self._can_judge:
            return {}
        mm = _MOVE * self.size / np.unique(self.consensus).size ** self._root
        moved = self._moved(mm)
        overlaps = np.array(
            self.case.workers.map(lambda own: self._overlap(own.ravel()[moved]), self.case.codes)
        )
        likeness, usual, found = self._likeness(), np.median(overlaps[:, 0]), self.swapped_atlases()
        for i, (own, *elsewhere) in enumerate(overlaps):
            if own < usual and 1 - max(elsewhere) < _MISMATCH_LEFT * (1 - own):
                reason = f"it fits the other atlases better when it is moved by {mm:.2g} mm"
            elif own < _OF_USUAL_OVERLAP * usual:
                reason = f"its labels overlap the majority's with Dice {own:.2f}, where {usual:.2f} is usual"
            elif np.median(likeness) > _LEAST_LIKENESS > likeness[i] / np.median(likeness):
                reason = "its image is unlike the other atlases'"
            else:
                continue
            if i not in found and not self._sides_with_target(i):
                found[i] = reason
        return found if 2 * len(found) < len(overlaps) else self.swapped_atlases()

    def swapped_atlases(self) -> dict[int, str]:
        """The minority that has two labels the other way round, as left and right may be."""
        if 2 * len(self._swaps) >= len(self.codes):
            return {}
        return {i: "its labels {} and {} are swapped".format(*pair) for i, pair in self._swaps.items()}

    def division(self) -> str | None:
        """Says so if half of the atlases have two labels the other way round, so that no vote can tell."""
        if 2 * len(self._swaps) < len(self.codes):
            return None
        names = ", ".join(sorted(self.case.names[i] for i in self._swaps))
        return (
            "labels {} and {} are swapped, ".format(*min(self._swaps.values()))
            + f"as left and right may be, between the other atlases and these: {names}. Correct one half"
        )

    @cached_property
    def _swaps(self) -> dict[int, Array]:
        """The atlases of the smaller camp, and the labels. Each is set beside one that has many labels."""
        if self.consensus.size < FEWEST_POINTS:
            return {}
        judge = max(self.codes, key=lambda codes: np.count_nonzero(np.bincount(codes[codes != ABSTAIN])))
        pairs = {i: pair for i, codes in enumerate(self.codes) if (pair := _swapped(codes, judge))}
        if 2 * len(pairs) > len(self.codes):
            judge = self.codes[min(pairs)]
            pairs = {i: pair for i, codes in enumerate(self.codes) if (pair := _swapped(codes, judge))}
        return {i: self.case.values[list(pair)].tolist() for i, pair in pairs.items()}

    def _moved(self, mm: float) -> Array:
        """The points' flat indices: in the first row as they are, then moved 26 ways."""
        steps = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
        per_mm = steps / np.linalg.norm(steps, axis=1, keepdims=True) / self.case.spacing
        moves = np.rint(np.vstack([[0, 0, 0], mm * per_mm])).astype(int)
        return np.ravel_multi_index(tuple(self.points[:, None] + moves.T[..., None]), self.case.shape, "clip")

    def _overlap(self, codes: Array) -> Array:
        """The Dice of each row with the consensus, pooled over structures, where the row has data."""
        has_data, structure = codes != ABSTAIN, self.consensus != 0
        sizes = np.sum(has_data & structure, 1) + np.sum(has_data & (codes != 0), 1)
        return (2 * np.sum((codes == self.consensus) & structure, 1) + 1) / (sizes + 1)

    @cached_property
    def _images(self) -> Array:
        """(1 + N, n) the target and the atlases at the points, as standard scores without the extremes."""
        seen = Samples.at(self.case, self.voxels)
        rows = np.vstack([seen.target, seen.atlases])
        rows = np.clip(rows, *np.quantile(rows[:, ::8], (0.1, 0.9), axis=1, keepdims=True))
        return (rows - rows.mean(1, keepdims=True)) / (rows.std(1, keepdims=True) + 1e-9)

    @cached_property
    def _typical(self) -> Array:
        return np.asarray(np.median(self._images[1:], 0))

    def _likeness(self) -> Array:
        """How each atlas's image correlates with the mean of the others'."""
        if self.case.images is None:
            return np.ones(len(self.codes))
        return cosine(self._images[1:], self._images[1:].sum(0) - self._images[1:])

    def _sides_with_target(self, atlas: int) -> bool:
        """Where its labels leave the majority, does its image depart from theirs as the target does?"""
        if self.case.images is None:
            return False
        apart = (self.codes[atlas] != self.consensus) & (self.codes[atlas] != ABSTAIN)
        target, own = self._images[0, apart], self._images[1 + atlas, apart]
        typical = self._typical[apart]
        nearer = np.abs(own - target).sum() < np.abs(typical - target).sum()
        return bool(nearer and cosine(own - typical, target - typical) > _SAME_WAY)


def screen(surveys: Sequence[Survey]) -> dict[str, str]:
    """The atlases to leave out, and why. One small structure that is off does not condemn an atlas."""
    against: defaultdict[str, float] = defaultdict(float)
    reasons: dict[str, str] = {}
    for survey in sorted(surveys, key=lambda survey: survey.size):
        bad, swapped = survey.bad_atlases(), survey.swapped_atlases()
        for i, name in enumerate(survey.case.names):
            against[name] += math.inf if i in swapped else survey.size if i in bad else -survey.size
        reasons |= {survey.case.names[i]: reason for i, reason in bad.items()}
    return {name: reason for name, reason in reasons.items() if against[name] > 0}


def _swapped(codes: Array, others: Array) -> tuple[int, int] | None:
    """Two codes of which each lies on the other's structure, and hardly on its own."""
    both = (codes != 0) & (codes != ABSTAIN) & (others != 0) & (others != ABSTAIN)
    pairs, counts = np.unique(codes[both].astype(int) << 16 | others[both], return_counts=True)
    first, second = np.divmod(pairs, 1 << 16)

    def count(a: Array, b: Array) -> Array:
        at = np.searchsorted(pairs, a << 16 | b).clip(max=pairs.size - 1)
        return counts[at] * (pairs[at] == a << 16 | b)

    crossed = np.minimum(counts, count(second, first)) > 10 * (
        1 + count(first, first) + count(second, second)
    )
    if not crossed.any():
        return None
    a, b = divmod(int(pairs[np.argmax(counts * crossed)]), 1 << 16)
    return min(a, b), max(a, b)
