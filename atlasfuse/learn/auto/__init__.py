"""`auto`: sets bad atlases aside, learns from the rest how fixed methods err, and decides for Dice."""

from dataclasses import replace

from atlasfuse.catalog import REFINEMENTS, Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.errors import log
from atlasfuse.learn.auto.calibration import Corrector, calibrate
from atlasfuse.learn.auto.decision import favour_dice
from atlasfuse.learn.auto.evidence import Evidence
from atlasfuse.quality.survey import Survey
from atlasfuse.refine.gp import gaussian_process

_FEWEST_TO_LEARN = 3  # atlases: one to play the target, and two to dispute it
# An atlas is a blurrier and worse-aligned target than the real one, so the network is not believed wholly.
_TRUST = 0.75


def auto(case: Case) -> LabelScores:
    """See docs/auto.md."""
    bad = Survey(case).bad_atlases()
    left_out = {case.names[i]: reason for i, reason in bad.items()}
    for name, reason in left_out.items():
        log.warning("Atlas %s is left out: %s.", name, reason)
    case = case.with_atlases([i for i in range(len(case.names)) if i not in bad])
    corrector = calibrate(case) if len(case.names) >= _FEWEST_TO_LEARN else None
    choice = "voting and shape averaging" if case.images is None else "joint fusion at two patch sizes"
    choice += (
        f", corrected by what {len(case.names)} atlases teach"
        if corrector
        else ", with too little to learn from"
    )
    log.info("auto chose %s.", choice)
    scores = favour_dice(follow_contours(correct(Evidence(case), corrector, case), case), case.values.size)
    return replace(
        scores, details={"auto": choice, "atlases_used": sorted(case.names), "atlases_left_out": left_out}
    )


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
    posterior = gaussian_process(scores, replace(case, wanted=frozenset()), **settings)
    posterior = posterior.at(scores.base, scores.voxels, scores.starts, scores.codes)
    return replace(scores, scores=(scores.scores + posterior.scores) / 2)
