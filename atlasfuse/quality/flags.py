"""Judges each structure of a result against what the atlases show to be normal for it, with reasons."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.pieces import Pieces
from atlasfuse.core.volume import Array, Volume
from atlasfuse.evaluate.columns import size_text
from atlasfuse.fusion.voting import vote
from atlasfuse.quality.agreement import Agreement, median_where
from atlasfuse.quality.appearance import Appearance
from atlasfuse.quality.calibration import Calibration
from atlasfuse.quality.extent import Native, cut_off
from atlasfuse.quality.fit import Fit

REVIEW_BELOW = 0.7  # estimated Dice
_FLOOR, _OF_FEW = 0.17, 0.1  # a fusion beats its median atlas, but few atlases agree with it by making it
# auto's own figure ranks sound results better, but it learnt from sound scans and is too sure on others.
_OF_EXPECTED, _MOST_ABOVE = 0.6, 0.12
_COST_OF_MISMATCH = 0.6  # in Dice, where the border matches nothing
_MISMATCH, _SLACK, _LEAST_OF_USUAL = 1.6, 0.03, 0.6
_VISIBLE, _MATCH_ALONE = 0.4, 0.7  # the least match at a border that shows; and of one good atlas
_FAINT, _LEVEL, _FOREIGN = 0.5, 4.5, 0.5
_VOLUME, _DEVIATIONS, _LEAST_DEVIATION = 1.5, 3.5, 0.15
_SHAPE = 0.8  # of the atlases' agreement with their majority
_THICK = 2.9  # times the finest edge
_PIECE = 0.1  # of the largest, for a piece to count


@dataclass(frozen=True, eq=False)
class Judge:
    """Of one case's result. Arrays are by code."""

    case: Case
    code_map: Array
    used: Sequence[str]  # the atlases that made it; none if the scores came from elsewhere
    fit: Fit | None  # if there is a target
    native: Mapping[int, Native]  # by label, if the atlases were seen before their registration
    calibration: Calibration | None = None  # from a library
    same_subject: bool = False  # is the atlas this patient's own earlier scan?
    expected: Mapping[str, float] | None = None  # by label: the Dice that `auto` expects of itself

    def measure(self) -> None:
        """Work out, side by side, what the reasons will ask for."""
        self.case.workers.together(
            lambda: self.appearance,
            lambda: self.used and self._usual_counts,
            lambda: (self.agreement, self._cut),
        )

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces.of(self.code_map)

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.pieces.codes, self.pieces.sizes, self.case.values.size).astype(int)

    @cached_property
    def agreement(self) -> Agreement:
        return Agreement.of(self.case, self.code_map)

    @cached_property
    def witnesses(self) -> Array:
        """(N, L) the atlases that have a say. Copies of one count once."""
        counts = np.hstack([self.agreement.own, self.agreement.common])
        used = np.flatnonzero(np.isin(self.case.names, self.used))
        distinct = np.zeros((len(counts), 1), bool)
        distinct[used[np.unique(counts[used], axis=0, return_index=True)[1]]] = True
        return distinct & self.agreement.voters

    @cached_property
    def appearance(self) -> Appearance | None:
        if self.fit is None or self.fit.case.images is None:
            return None
        return Appearance.of(self.fit.case, self.code_map, self.sizes, self.fit.tones)

    @cached_property
    def expected_match(self) -> Array:
        """At each border. Another contrast cannot match as the atlases match each other."""
        assert self.fit and self.appearance
        if self.fit.alone:
            return np.full(self.sizes.size, min(_MATCH_ALONE, self.fit.match))
        return self.appearance.usual * (
            1 if self.fit.tones is None else min(self.fit.match / self.fit.usual, 1)
        )

    @cached_property
    def overlap(self) -> Array:
        return median_where(self.agreement.dice, self.witnesses)

    @cached_property
    def estimates(self) -> Array:
        """Of Dice; NaN where there are not two atlases to compare."""
        count = self.witnesses.sum(0)
        dice = _FLOOR + (1 - _FLOOR) * self.overlap - _OF_FEW / np.maximum(count, 1)
        if self.expected:
            own = np.array([self.expected.get(str(label), 0) for label in self.case.values])
            dice += _OF_EXPECTED * np.minimum(own - dice, _MOST_ABOVE)
        if self.appearance:
            shortfall = np.maximum(self.expected_match - self.appearance.match, 0)
            dice -= _COST_OF_MISMATCH * np.maximum(shortfall - 0.1, 0)
        dice = self.calibration.estimates(dice) if self.calibration else dice
        return np.where(count > 1, dice.clip(0, 1) * (self.sizes > 0), np.nan)

    def reasons(self, code: int) -> Iterator[str]:
        """Why this structure should be reviewed."""
        having, voters = (
            np.sum(self.witnesses[:, code] & (self.agreement.own[:, code] > 0)),
            self.witnesses[:, code].sum(),
        )
        if 2 * having < voters:
            state = "drawn, though" if self.sizes[code] else "empty, for"
            yield f"it is {state} only {having} of {voters} atlases {'has' if having == 1 else 'have'} it"
        elif not self.sizes[code]:
            yield "it is empty"
        if not self.sizes[code]:
            return
        native = self.native.get(int(self.case.values[code]))
        usually = native.often_cut if native else self._stacked_axes
        if any((code, axis) in self._cut for axis in {0, 1, 2} - usually):
            yield "the scan cuts it off"
        if self.appearance:
            yield from self._looks(self.appearance, code)
        if self.used:
            yield from self._form(code, native)
        if self.calibration:
            yield from self.calibration.reasons(code)
        if self.estimates[code] < REVIEW_BELOW:
            yield f"its estimated Dice is only {self.estimates[code]:.2f}"
        elif self.used and voters < 2 and not self.same_subject:
            yield "it rests on one atlas, with no other to check it by"

    def _looks(self, seen: Appearance, code: int) -> Iterator[str]:
        match, usual = seen.match[code], self.expected_match[code]
        if usual > _VISIBLE and seen.contrast[code] < _FAINT:
            yield f"its border has {seen.contrast[code]:.0%} of the usual contrast"
        if 1 - match > _MISMATCH * (1 - usual + _SLACK) or (
            usual > _VISIBLE and match < _LEAST_OF_USUAL * usual
        ):
            yield f"the scan matches the atlases by {match:z.2f} at its border, where {usual:.2f} is usual"
        if abs(seen.level[code]) > _LEVEL or seen.foreign[code] > _FOREIGN:
            yield f"it is {'brighter' if seen.level[code] > 0 else 'darker'} inside than in the atlases"

    def _form(self, code: int, native: Native | None) -> Iterator[str]:
        ml, own = self.case.grid.voxel_ml, self.agreement.own[self.witnesses[:, code], code]
        for volumes in own[own > 0] * ml, native.volumes if native else ():
            if is_outlier(self.sizes[code] * ml, np.array(volumes)):
                low, high = size_text(min(volumes)), size_text(max(volumes))
                yield f"it holds {size_text(self.sizes[code] * ml)} ml, and {low} to {high} in the atlases"
                break
        if self.overlap[code] < _SHAPE and self.overlap[code] < _SHAPE * self._usual_overlap[code]:
            yield "its shape is unlike the atlases'"
        if (count := self._piece_counts[code]) > max(usual := self._usual_counts[code], 1):
            yield f"it is in {count} pieces, where the atlases' majority has {usual}"

    @cached_property
    def _majority(self) -> Array:
        return vote(self.case, weighting="equal").code_map()

    @cached_property
    def _piece_counts(self) -> Array:
        return _counts(self.pieces, self.sizes.size)

    @cached_property
    def _usual_counts(self) -> Array:
        if np.array_equal(self._majority, self.code_map):
            return self._piece_counts
        return _counts(Pieces.of(self._majority), self.sizes.size)

    @cached_property
    def _usual_overlap(self) -> Array:
        if np.array_equal(self._majority, self.code_map):
            return self.overlap
        return median_where(Agreement.of(self.case, self._majority).dice, self.witnesses)

    @cached_property
    def _cut(self) -> set[tuple[int, int]]:
        if self.fit is None or self.case.scan is None:
            return set()
        return cut_off(Volume(self.code_map, self.case.grid), self.case.scan, self.case.blank)

    @cached_property
    def _stacked_axes(self) -> frozenset[int]:
        """A stack of thick slices is planned to end where its organ does, unless some are blank."""
        spacing, blank = self.case.spacing, self.case.blank
        thick = [axis for axis, edge in enumerate(spacing) if edge > _THICK * min(spacing)]
        return frozenset(axis for axis in thick if blank is None or not blank[axis].any())


def is_outlier(value: float, usual: Array) -> bool:
    """On a logarithmic scale: far outside their spread, beyond their range, and by a factor that matters."""
    if usual.size < 3 or usual.min() <= value <= usual.max():
        return False
    logs = np.log(usual)
    gap = abs(np.log(value) - np.median(logs))
    deviation = max(1.5 * np.median(np.abs(logs - np.median(logs))), _LEAST_DEVIATION)
    return bool(gap > max(_DEVIATIONS * deviation, np.log(_VOLUME)))


def _counts(pieces: Pieces, codes: int) -> Array:
    """Of each code's pieces that count."""
    large = pieces.sizes >= _PIECE * pieces.largest(codes)[pieces.codes]
    return np.bincount(pieces.codes[large], minlength=codes)
