"""Runs a recipe on one case: chooses the atlases, then the method, the MRF and the refinement."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from atlasfuse.catalog import METHODS, Recipe
from atlasfuse.catalog.base import Stage, load
from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.errors import log
from atlasfuse.fusion.constraints import constrain
from atlasfuse.fusion.weights import most_similar
from atlasfuse.io.store import remembered
from atlasfuse.quality.survey import Survey, screen


@dataclass(frozen=True)
class Aid:
    """What a library or a user's network gives the method, for one case."""

    model: Any  # what it would otherwise have to learn, or None
    combined: Callable[[LabelScores], LabelScores]  # joins other opinions to its scores


def score_cases(
    cases: Sequence[Case],
    recipe: Recipe,
    given: Sequence[LabelScores] = (),
    models: Path | None = None,
    aids: Sequence[Aid] = (),
) -> list[LabelScores]:
    """Start from the `given` scores if the recipe has no method."""
    surveys, details = [Survey.of(case) for case in cases], {}
    if recipe.stages[0].fit:  # a bad atlas would teach bad lessons
        details["atlases_left_out"] = bad = screen(surveys)
        for name, reason in bad.items():
            log.warning("Atlas %s is left out: %s.", name, reason)
        cases = [case.shared("screened", partial(_without, case, bad)) for case in cases]
    else:
        for survey in surveys:
            for i, reason in survey.swapped_atlases().items():
                log.warning("Check atlas %s: %s.", survey.case.names[i], reason)
    found = [
        score_case(case, recipe, scores, models, aid) for case, scores, aid in zip_longest(cases, given, aids)
    ]
    return [replace(scores, details={**scores.details, **details}) for scores in found]


def score_case(
    case: Case,
    recipe: Recipe,
    scores: LabelScores | None = None,
    models: Path | None = None,
    aid: Aid | None = None,
) -> LabelScores:
    """Recipes that start alike share that work."""
    if recipe.select and recipe.select < len(case.names):
        everyone, count = case, recipe.select
        case = case.shared(("select", count), lambda: everyone.with_atlases(most_similar(everyone, count)))
    history: tuple[Any, ...] = (scores,)
    for stage in recipe.stages:
        settings = recipe.settings(stage)
        history += (stage.name, *settings.items())
        scores = case.shared(history, partial(_run_stage, stage, settings, case, scores, models, aid))
    assert scores is not None
    used = {"atlases_used": sorted(case.names), "disputed_voxels": case.region.voxels.size}
    return replace(scores, details={**used, **scores.details})


def _without(case: Case, names: Collection[str]) -> Case:
    """A group that only these atlases have keeps them."""
    return case.with_atlases(
        [i for i, name in enumerate(case.names) if name not in names] or range(len(case.names))
    )


def _run_stage(
    stage: Stage,
    settings: Mapping[str, Any],
    case: Case,
    before: LabelScores | None,
    models: Path | None,
    aid: Aid | None,
) -> LabelScores:
    first = []
    if stage.fit:
        learnt = aid.model if aid else None
        first = [_model(stage.fit, case.without_target(), models) if learnt is None else learnt]
    arguments = (*first, case) if stage.name in METHODS else (before, case)
    after = constrain(load(stage.function)(*arguments, **stage.fixed, **settings), case)
    if before is None:
        return constrain(aid.combined(after), case) if aid else after
    return replace(after, details={**before.details, **after.details}, maps={**before.maps, **after.maps})


def _model(fit: str, atlases: Case, folder: Path | None) -> Any:
    if folder is None:
        return load(fit)(atlases)
    parts = [part for part in (atlases.codes, atlases.images, atlases.mask) if part is not None]
    digests = atlases.workers.map(lambda array: hashlib.sha256(array.data).hexdigest(), parts)
    key = fit, digests, atlases.shape, atlases.spacing, atlases.hounsfield
    return remembered(folder, key, lambda: load(fit)(atlases))
