"""`auto`: learns from the atlases how fixed methods err, and decides for Dice."""

from dataclasses import replace

from atlasfuse.catalog import REFINEMENTS, Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.errors import log
from atlasfuse.learn.auto.decision import favour_dice
from atlasfuse.learn.auto.evidence import Evidence
from atlasfuse.learn.auto.support import supported
from atlasfuse.learn.auto.training import Corrector, Model
from atlasfuse.refine.gp import gaussian_process

# An atlas is a blurrier and worse-aligned target than the real one, so the network is not believed wholly.
_TRUST = 0.75


def apply(model: Model, case: Case) -> LabelScores:
    """Label the target with what `training.fit` learnt. See docs/auto.md."""
    corrector = Corrector(**model) if model else None
    choice = "voting and shape averaging" if case.images is None else "joint fusion at two patch sizes"
    choice += (
        f", corrected by what {len(case.names)} atlases teach"
        if corrector
        else ", with too little to learn from"
    )
    log.info("auto chose %s.", choice)
    evidence = Evidence(case)
    scores = favour_dice(follow_contours(correct(evidence, corrector, case), case), case.values.size)
    scores = supported(scores, evidence.start, case)
    return replace(scores, details={"auto": choice})


def correct(evidence: Evidence, corrector: Corrector | None, case: Case) -> LabelScores:
    start = evidence.start
    if corrector is None:
        return start
    return replace(start, scores=_TRUST * corrector(evidence, case.workers) + (1 - _TRUST) * start.scores)


def follow_contours(scores: LabelScores, case: Case) -> LabelScores:
    """Half way to the Gaussian process's posterior, among the same candidates."""
    if case.target is None or not scores.voxels.size:
        return scores
    settings = Recipe(None, refine="gp", options={"balance": 0}).settings(REFINEMENTS["gp"])
    posterior = gaussian_process(scores, case, **settings)
    posterior = posterior.at(scores.base, scores.voxels, scores.starts, scores.codes)
    return replace(scores, scores=(scores.scores + posterior.scores) / 2)
