"""Do the atlases fit the target at all? Every length here follows the size of the anatomy."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.volume import Array
from atlasfuse.quality.likeness import Samples, Steps, cosine
from atlasfuse.quality.survey import FEWEST_POINTS, Survey

_STEP, _SCATTER = 0.04, 0.15  # of the anatomy's size: half a pair's length, and how far pairs stray from it
_OF_USUAL = 0.55  # the least share of the atlases' match with each other that a fitting target has
_NEEDED = 0.2, 0.45  # the bounds on that, for atlases may be unregistered, or near copies of each other
_ACROSS_CONTRASTS = 0.6  # of that again, since two contrasts do not show all the same edges
_USUAL_ALONE = 0.6  # stands in for that match where there is one atlas
_LEAST_OVERLAP = 0.35  # of the median atlas with the majority
_BEYOND_DOUBT = 0.7  # a lower match can come from bending the atlases onto anything
_TONES = 24


class Fit:
    """The edges of the target and of the atlases, in and around the structures of one case."""

    def __init__(self, case: Case, survey: Survey) -> None:
        self.case, self.survey = case, survey
        random, count = np.random.default_rng(0), survey.points.shape[1]
        solid = np.array(case.shape)[:, None] > 1
        in_voxels = survey.size / np.array(case.spacing)[:, None] * solid
        points = survey.points + np.rint(random.uniform(-1, 1, (3, count)) * _SCATTER * in_voxels).astype(int)
        self.step = np.maximum(np.rint(_STEP * in_voxels), solid).astype(int)
        along = np.arange(3)[:, None] == random.choice(np.flatnonzero(solid) if solid.any() else [0], count)
        self.ends = points - self.step * along, points + self.step * along

    def _voxels(self, move: Array | int = 0) -> list[Array]:
        return [np.ravel_multi_index(tuple(end + move), self.case.shape, "clip") for end in self.ends]

    @cached_property
    def _samples(self) -> list[Samples]:
        """At each end of the pairs."""
        return [Samples.at(self.case, voxels) for voxels in self._voxels()]

    @cached_property
    def _counted(self) -> Array:
        """Not outside the mask, nor where one side alone has been stripped, as of its skull."""
        case, counted = self.case, np.ones(self.ends[0].shape[1], bool)
        for voxels, seen in zip(self._voxels(), self._samples, strict=True):
            counted &= True if case.mask is None else case.mask.ravel()[voxels]
            if not case.hounsfield:
                stripped = np.mean(seen.atlases == seen.atlases.min(1, keepdims=True), 0) > 0.5
                counted &= stripped == (seen.target == seen.target.min())
        return counted

    def _steps(self, tones: Array | None) -> Steps:
        first, second = (
            seen if tones is None else replace(seen, target=tones[seen.target.astype(int)])
            for seen in self._samples
        )
        return Steps.between(first, second, self._counted)

    @cached_property
    def _plain(self) -> Steps:
        return self._steps(None)

    @cached_property
    def tones(self) -> Array | None:
        """If the target has another contrast than the atlases: theirs, for each of its intensities."""
        if self._plain.match > 0.85 * self.usual:
            return None
        sides = np.hstack([(seen.target, seen.atlases.mean(0)) for seen in self._samples])
        parts = np.array_split(np.argsort(sides[0], kind="stable"), _TONES)
        own, theirs = ([np.mean(side[part]) for part in parts] for side in sides)
        tones = np.interp(np.arange(65536).astype(np.int16), own, theirs).astype(np.float32)
        return tones if self._steps(tones).match > max(float(self._plain.match), 0) + 0.2 else None

    @cached_property
    def alone(self) -> bool:
        """Is there one atlas, or only copies of it?"""
        return bool(len(self.case.names) < 2 or self._plain.usual > 0.999)

    @cached_property
    def usual(self) -> float:
        return _USUAL_ALONE if self.alone else float(self._plain.usual)

    @cached_property
    def match(self) -> float:
        """With the atlases' mean; or with the best quarter of them, if the target is one of a minority."""
        steps = self._plain if self.tones is None else self._steps(self.tones)
        return float(max(steps.match, np.quantile(cosine(steps.atlases, steps.target), 0.75)))

    @property
    def needed(self) -> float:
        return float(np.clip(_OF_USUAL * self.usual, *_NEEDED)) * (
            1 if self.tones is None else _ACROSS_CONTRASTS
        )

    def best_move(self) -> tuple[float, float]:
        """The best match after the target is moved, and by how many mm."""
        ways = [way for way in itertools.product((-1, 0, 1), repeat=3) if any(way)]
        target, found = self.case.intensities()[0][0].ravel(), []
        for times, way in itertools.product((1, 2, 3, 4, 6, 9), ways):
            move = times * self.step * np.array(way)[:, None]
            first, second = (target[voxels].astype(np.float32) for voxels in self._voxels(move))
            match = cosine((first - second) * self._counted, self._plain.typical)
            found.append((float(match), math.hypot(*move[:, 0] * self.case.spacing)))
        return max(found)


def misfit(surveys: Sequence[Survey], fits: Sequence[Fit]) -> str | None:
    """Why the atlases do not fit, if they do not. Groups of structures count by their size."""
    if divided := next(filter(None, (survey.division() for survey in surveys)), None):
        return divided
    fits = [fit for fit in fits if fit.survey.consensus.size >= FEWEST_POINTS]
    largest = max(fits, key=lambda fit: fit.survey.size, default=None)
    if largest and _is_noise(largest):
        return "it shows noise where their structures lie. Check that the right scan was given"
    if largest and (compared := [fit for fit in fits if fit.case.images is not None]):
        weights = [fit.survey.size**2 for fit in compared]
        match, usual, needed = np.average([(f.match, f.usual, f.needed) for f in compared], 0, weights)
        if match < needed:
            return f"its edges match theirs by only {match:.2f}, where {usual:.2f} is usual. " + _cause(
                max(compared, key=lambda fit: fit.survey.size)
            )
        if match > _BEYOND_DOUBT:
            return None  # however they disagree about the labels
    overlap = max(survey.usual_overlap() for survey in surveys)
    if overlap < _LEAST_OVERLAP:
        return (
            f"they overlap their own majority with a Dice of only {overlap:.2f}. If they are not registered, "
            "use 'atlasfuse segment'; otherwise check the target's orientation and what it shows"
        )
    return None


def _cause(fit: Fit) -> str:
    moved, mm = fit.best_move()
    if moved > max(0.85 * fit.usual, fit.match + 0.2):
        return f"It matches better {mm:.2g} mm away: check its origin and orientation, or register again"
    return (
        "They may be registered to another scan, or not at all: use 'atlasfuse segment'. Or it shows "
        "another part of the body, or is stored upside down or back to front under its header"
    )


def _is_noise(fit: Fit) -> bool:
    """Is a voxel no more like its neighbour than like any other?"""
    assert fit.case.target is not None
    target, voxels = fit.case.target[0].ravel(), fit.survey.voxels
    strides = [math.prod(fit.case.shape[axis + 1 :]) for axis in range(3) if fit.case.shape[axis] > 1]
    own = target[voxels].astype(float)
    near = [np.abs(own - target[voxels - stride]).mean() for stride in strides]
    return min(near, default=0) > 0.96 * np.abs(own - np.random.default_rng(0).permutation(own)).mean()
