"""The atlases' scores of one case, with the opinions of networks on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.entries import normalised
from atlasfuse.core.layers import labels_in
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array, Grid
from atlasfuse.fusion.constraints import constrain
from atlasfuse.learn.auto.decision import favour_dice
from atlasfuse.learn.auto.expectation import expected_overlap
from atlasfuse.learn.library.ballot import Ballot, recoded

_HOPELESS = 0.03  # such candidates never win, and among many labels they take most of the time


@dataclass(frozen=True, eq=False)
class Opinion:
    """Scores on a case's grid and in its codes."""

    scores: LabelScores
    speaks: Array  # (L,) for which structures


def opinion_on(case: Case, scores: LabelScores, grid: Grid, values: Sequence[int]) -> Opinion | None:
    """From scores on a canonical grid around the case's, whose codes stand for `values`."""
    codes = np.array([case.values.tolist().index(v) if v in case.values else 0 for v in values])
    if not codes.any():
        return None
    if grid.shape != case.shape:
        box = case.grid.box_in(grid)
        inside = np.full(grid.shape, -1, np.int32)
        inside[box] = np.arange(inside[box].size).reshape(case.shape)
        scores = scores.keeping(inside.ravel()[scores.voxels][scores.rows] >= 0)
        voxels = inside.ravel()[scores.voxels].astype(np.int64)
        scores = replace(scores, base=np.ascontiguousarray(scores.base[box]), voxels=voxels)
    # A network that learnt from few scans is too sure of itself, and would win every dispute.
    scores = replace(scores, scores=normalised(scores.starts, np.sqrt(scores.scores)))
    speaks = np.isin(np.arange(case.values.size), codes[codes > 0])
    return Opinion(constrain(recoded(scores, codes), case), speaks)


class Panel:
    """Each opinion speaks for some of the case's structures. Arrays are by code."""

    def __init__(self, case: Case, atlases: LabelScores, opinions: Sequence[Opinion]) -> None:
        self.case, self.atlases, self.opinions = case, atlases, opinions
        self.ballots = [Ballot(atlases, each.scores, case.values.size) for each in opinions]

    def agreement(self) -> Array:
        """The Dice of the atlases and the opinion, or NaN."""
        return np.select([each.speaks for each in self.opinions], [b.agreement for b in self.ballots], np.nan)

    def alone(self) -> Array:
        """(Z, Y, X) the codes that the opinions give by themselves."""
        return self.mixed(np.ones(self.case.values.size)).code_map()

    def mixed(self, weights: Array) -> LabelScores:
        scores = self.atlases
        for ballot, opinion in zip(self.ballots, self.opinions, strict=True):
            if (own := weights * opinion.speaks).any():
                scores = (ballot if scores is self.atlases else replace(ballot, atlases=scores)).mixed(own)
        return scores

    def decided(self, weights: Array) -> tuple[LabelScores, Array]:
        """The mix, decided for Dice; and the Dice to expect if the mix is right."""
        scores = mix = self.mixed(weights)
        if mix is not self.atlases and mix.voxels.size:
            # The atlases have judged whether each structure is there at all, which a network cannot.
            there = np.isin(np.arange(weights.size), [0, *labels_in(self.atlases.code_map())])
            likely = mix.keeping((mix.scores > _HOPELESS) & there[mix.codes])
            scores = favour_dice(likely, self.case.values.size)
            scores = constrain(self.ballots[0].supported(scores), self.case)
        return scores, expected_overlap(scores.code_map(), mix, self.case.values.size)[0]
