"""Finds atlases that do not belong with the others, and targets that the atlases do not fit.

Both look at a few thousand points in and around the structures, and at the same points moved a little:
what matches better after a move was out of place.
"""

import itertools
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.intensity import sample_points
from atlasfuse.core.region import find_region
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.fusion.voting import tally

_POINTS, _FEWEST_POINTS = 8000, 200  # a small mask may leave too few to judge by
_MOVE, _FAR_MOVE = 9.0, 20.0  # mm
_FEWEST = 4  # atlases, for the majority to be a judge
_MISMATCH_LEFT = 0.88  # a move that leaves less than this share of the mismatch shows a shift
_MISMATCH_LEFT_IN_TARGET = 0.75  # stricter, since intensities peak less sharply than labels
_OF_USUAL_OVERLAP, _OF_USUAL_LIKENESS = 0.55, 0.5  # below these shares of the median, something is wrong
_LEAST_OVERLAP, _LEAST_LIKENESS = 0.35, 0.25  # and below these, whatever the median


class Survey:
    """What the atlases and the target show at the sample points."""

    def __init__(self, case: Case) -> None:
        self.case = case
        region = case.region
        points = np.array(sample_points((region.base != 0) | region.mask(), _POINTS))
        self.points = points if case.mask is None else points[:, case.mask[*points]]
        self.labels = np.ascontiguousarray(case.codes[:, *self.points])
        votes = find_region(self.labels[:, None, None], None, case.workers)
        self.consensus = (
            votes.scored(tally(votes.votes, None, votes.starts, votes.codes, case.workers)).code_map().ravel()
        )
        self.voxels = np.ravel_multi_index(tuple(self.points), case.shape)

    @classmethod
    def of(cls, case: Case) -> "Survey":
        """The one survey of a case, for whoever asks."""
        return case.shared("survey", lambda: cls(case))

    def _moved(self, *distances: float) -> Array:
        """The points' flat indices: in the first row as they are, then moved 26 ways by each distance."""
        steps = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
        per_mm = steps / np.linalg.norm(steps, axis=1, keepdims=True) / self.case.spacing
        moves = np.rint(np.vstack([[0, 0, 0], *(distance * per_mm for distance in distances)])).astype(int)
        return np.ravel_multi_index(tuple(self.points[:, None] + moves.T[..., None]), self.case.shape, "clip")

    def bad_atlases(self) -> dict[int, str]:
        """Why each should be left out. Never more than a minority."""
        case = self.case
        if len(case.names) < _FEWEST or self.consensus.size < _FEWEST_POINTS:
            return {}
        moved = self._moved(_MOVE)
        overlaps = np.array([self._overlap(labels.ravel()[moved]) for labels in case.codes])
        likeness = np.ones(len(overlaps)) if case.images is None else self._atlas_likeness()
        usual, found = np.median(overlaps[:, 0]), {}
        for i, (own, *elsewhere) in enumerate(overlaps):
            if swapped := self._swapped(self.labels[i]):
                found[i] = "its labels {} and {} are swapped".format(*case.values[list(swapped)])
            elif own < usual and 1 - max(elsewhere) < _MISMATCH_LEFT * (1 - own):
                found[i] = f"it fits the other atlases better when it is moved by {_MOVE:g} mm"
            elif own < _OF_USUAL_OVERLAP * usual:
                found[i] = (
                    f"its labels overlap the majority's with Dice {own:.2f}, where {usual:.2f} is usual"
                )
            elif np.median(likeness) > _LEAST_LIKENESS > likeness[i] / np.median(likeness):
                found[i] = "its image is unlike the other atlases'"
        return found if 2 * len(found) < len(overlaps) else {}

    def misfit(self) -> str | None:
        """Why the atlases do not fit the target, if they do not."""
        case = self.case
        if self.consensus.size < _FEWEST_POINTS:
            return None
        overlap = np.median(self._overlap(self.labels))
        if len(case.names) >= _FEWEST and overlap < _LEAST_OVERLAP:
            return f"they overlap each other's majority with a Dice of only {overlap:.2f}"
        if case.images is None or case.target is None:
            return None
        typical = self._images.mean(0)
        own, *elsewhere = _correlations(case.target[0].ravel()[self._moved(_MOVE, _FAR_MOVE)], typical)
        usual = np.median(self._atlas_likeness()) if len(case.names) > 1 else 0
        if own < max(_OF_USUAL_LIKENESS * usual, min(_LEAST_LIKENESS, usual) or _LEAST_LIKENESS):
            return f"its intensities correlate with theirs by only {own:.2f}"
        if 1 - max(elsewhere) < _MISMATCH_LEFT_IN_TARGET * (1 - own):
            return "it matches them better when it is moved"
        return None

    @cached_property
    def _images(self) -> Array:
        """(N, n) the atlases' first channel at the points, standardised."""
        return _standard_scores(
            np.array([image[0].ravel()[self.voxels] for image in self.case.intensities()[1]])
        )

    def _overlap(self, labels: Array) -> Array:
        """The Dice of each row with the consensus, pooled over structures, where the row has data."""
        has_data, structure = labels != ABSTAIN, self.consensus != 0
        sizes = np.sum(has_data & structure, 1) + np.sum(has_data & (labels != 0), 1)
        return (2 * np.sum((labels == self.consensus) & structure, 1) + 1) / (sizes + 1)

    def _swapped(self, labels: Array) -> tuple[int, int] | None:
        """Two labels of which each lies on the other's structure, and hardly on its own."""
        both = (labels != 0) & (labels != ABSTAIN) & (self.consensus != 0)
        pairs, counts = np.unique(labels[both].astype(int) << 16 | self.consensus[both], return_counts=True)
        count = {divmod(pair, 1 << 16): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)}
        for a, b in sorted(count, key=count.__getitem__, reverse=True):
            if min(count[a, b], count.get((b, a), 0)) > 10 * (
                1 + count.get((a, a), 0) + count.get((b, b), 0)
            ):
                return min(a, b), max(a, b)
        return None

    def _atlas_likeness(self) -> Array:
        """How each atlas's image correlates with the mean of the others'."""
        images = self._images
        return np.array([_correlations(image[None], images.sum(0) - image)[0] for image in images])


def _standard_scores(samples: Array) -> Array:
    """Of each row, with its extremes pulled in so that bone and air do not decide everything."""
    samples = np.clip(samples, *np.quantile(samples[..., ::8], (0.1, 0.9), axis=-1, keepdims=True))
    return (samples - samples.mean(-1, keepdims=True)) / (samples.std(-1, keepdims=True) + 1e-9)


def _correlations(rows: Array, reference: Array) -> Array:
    return np.mean(_standard_scores(rows) * _standard_scores(reference), 1)
