"""`auto`: learns from the atlases how simple votes err, and decides for Dice."""

from dataclasses import replace
from typing import Any

from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.errors import log
from atlasfuse.learn.auto.decision import favour_dice
from atlasfuse.learn.auto.evidence import Evidence
from atlasfuse.learn.auto.expectation import expected_overlap
from atlasfuse.learn.auto.smoothing import follow_contours
from atlasfuse.learn.auto.support import supported
from atlasfuse.learn.auto.training import Corrector, Model, fit

# An atlas is a blurrier and worse-aligned target than the real one, so the network is not believed wholly.
_TRUST = 0.85


def apply(model: Model, case: Case) -> LabelScores:
    """Label the target with what `training.fit` learnt. See docs/auto.md."""
    evidence = Evidence.of(case)
    if model and model["mean"].size != evidence.features:
        model = fit(case.without_target())  # it was stored by another version
    corrector = Corrector(**model) if model else None
    choice = "voting and shape averaging" if case.images is None else "votes of matched patches"
    choice += (
        f", corrected by what {len(case.names)} atlases teach"
        if corrector
        else ", with too little to learn from"
    )
    log.info("auto chose %s.", choice)
    scores = follow_contours(correct(evidence, corrector, case), case)
    scores = supported(favour_dice(scores, case.values.size), evidence.start, case)
    details: dict[str, Any] = {"auto": choice}
    if corrector:  # only then are the scores probabilities
        expected = expected_overlap(scores.code_map(), scores, case.values.size)[0].round(4)
        details["expected_dice"] = dict(zip(map(str, case.values[1:]), expected[1:].tolist(), strict=True))
    return replace(scores, details=details)


def correct(evidence: Evidence, corrector: Corrector | None, case: Case) -> LabelScores:
    start = evidence.start
    if corrector is None:
        return start
    return replace(start, scores=_TRUST * corrector(evidence, case.workers) + (1 - _TRUST) * start.scores)
