"""Takes back what neither the atlases nor the image support: invented structures, and stray islands."""

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.pieces import Pieces
from atlasfuse.core.scores import ABSTAIN, LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.expectation import expected_overlap
from atlasfuse.quality.agreement import Agreement

_HARM = 0.7  # of inventing a structure: its Dice of 0 takes the place of about this much in a mean
_CONVINCING = 0.5  # of a structure's usual size: a minority that wins this much by its looks is right
_ROUNDS = 3  # since a runner-up that takes over may be no better founded


def supported(scores: LabelScores, weighed: LabelScores, case: Case) -> LabelScores:
    """`weighed` are the same candidates' votes, weighted by how like the target each atlas looks there."""
    if (unfounded := _unfounded(scores, weighed, case)).any():
        scores = scores.keeping(~unfounded[scores.codes])
    for _ in range(_ROUNDS):
        if not scores.voxels.size or not (stray := _stray(scores, weighed, case)).size:
            break
        kept = np.ones(scores.codes.size, bool)
        kept[stray] = False
        scores = scores.keeping(kept)
    return scores


def _unfounded(scores: LabelScores, weighed: LabelScores, case: Case) -> Array:
    """(L,) is the Dice to be gained if the structure is there less than the harm done if it is not?

    The chance that it is there is the share of atlases that have it, or more where those that look like
    the target outvote the rest.
    """
    code_map, count = scores.code_map(), case.values.size
    agreement, (dice, won, _), (decided, _, _) = case.workers.together(
        lambda: Agreement.of(case, code_map),
        lambda: expected_overlap(weighed.code_map(), weighed, count),
        lambda: expected_overlap(code_map, weighed, count),
    )
    chance = np.clip(won / np.maximum(_CONVINCING * agreement.usual_size, 1), agreement.share, 1)
    dice = np.maximum(dice, decided)
    return (chance * dice < (1 - chance) * _HARM) & (np.arange(count) > 0)


def _stray(scores: LabelScores, weighed: LabelScores, case: Case) -> Array:
    """The winning entries of the lesser pieces that under half of the atlases reach, weighted or not."""
    pieces = Pieces.of(scores.code_map())
    lesser = (pieces.sizes < pieces.largest(case.values.size)[pieces.codes]) & (pieces.codes > 0)
    voxels, owners = pieces.voxels(lesser)
    rows = np.minimum(np.searchsorted(scores.voxels, voxels), scores.voxels.size - 1)
    lesser[owners[scores.voxels[rows] != voxels]] = False  # all agree on a part of it
    rows, owners = rows[lesser[owners]], owners[lesser[owners]]
    numbers, owners = np.unique(owners, return_inverse=True)
    voxels, codes = scores.voxels[rows], scores.codes[scores.winners[rows]]
    votes = case.codes.reshape(len(case.names), -1)[:, voxels].T
    reach, speak = np.zeros((2, numbers.size, len(case.names)), bool)
    np.logical_or.at(reach, owners, votes == codes[:, None])
    np.logical_or.at(speak, owners, votes != ABSTAIN)
    weights = np.bincount(owners, weighed.lookup(voxels, np.arange(rows.size + 1), codes)[0])
    stray = (2 * reach.sum(1) <= speak.sum(1)) & (2 * weights <= pieces.sizes[numbers])
    return scores.winners[rows[stray[owners]]]
