"""The MRF of Gorthi et al. (2013): a data term, Potts smoothness (eq. 9) and a neighbour prior (eq. 8)."""

from dataclasses import replace
from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.fusion.constraints import constrain
from atlasfuse.fusion.mrf.energy import conditional_scores, total_energy
from atlasfuse.fusion.mrf.expansion import minimise
from atlasfuse.fusion.mrf.field import Terms, build_field
from atlasfuse.fusion.voting import vote

# The paper's lambda for voting and for shape averaging, and its ratio of lambda to beta.
_PAPER_VOTING, _PAPER_SHAPE, _PAPER_RATIO = 0.5, 3.0, 0.4


def regularise(
    scores: LabelScores,
    case: Case,
    *,
    neighbors: str,
    scaling: str,
    edge_sensitivity: float,
    smooth_weight: float | None,
    prior_weight: float | None = 0.0,
    data_weight: float = 1.0,
) -> LabelScores:
    """Lower eq. 1 by graph cuts, from the labels that `scores` give. A weight of None is the paper's.

    The new scores are each voxel's given its neighbours' final labels.
    """
    if smooth_weight is None:
        smooth_weight = _PAPER_VOTING if scores.costs is None else _PAPER_SHAPE
    if prior_weight is None:
        prior_weight = smooth_weight / _PAPER_RATIO
    terms = Terms(
        data_weight, smooth_weight, prior_weight, int(neighbors), scaling == "paper", edge_sensitivity
    )
    field, start = build_field(scores, case, terms)
    chosen = start.winners.copy()
    minimise(field, chosen, case.workers)
    before, after = total_energy(field, start.winners), total_energy(field, chosen)
    details = {"energy_before": before, "energy_after": after}
    details |= {"smooth_weight": smooth_weight, "prior_weight": prior_weight}
    conditional = np.empty_like(start.scores)
    case.workers.spans(lambda a, b: conditional_scores(field, chosen, a, b, conditional), chosen.size)
    return replace(start, scores=conditional, costs=None, details={"mrf": details})


def pairwise_only(case: Case, **settings: Any) -> LabelScores:
    """The last row of the paper's Table I: no data term. The search starts from majority voting."""
    return regularise(constrain(vote(case, weighting="equal"), case), case, data_weight=0.0, **settings)
