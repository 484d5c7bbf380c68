"""Runs a recipe on one case: chooses the atlases, then the method, the MRF and the refinement."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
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
from atlasfuse.quality.survey import Survey


def score_case(
    case: Case, recipe: Recipe, scores: LabelScores | None = None, models: Path | None = None
) -> LabelScores:
    """Start from `scores` if the recipe has no method. Recipes that start alike share that work."""
    details: dict[str, Any] = {}
    if recipe.select and recipe.select < len(case.names):
        everyone, count = case, recipe.select
        case = case.shared(("select", count), lambda: everyone.with_atlases(most_similar(everyone, count)))
    if recipe.stages[0].fit:  # a bad atlas would teach bad lessons
        case, details["atlases_left_out"] = case.shared("screened", partial(_screened, case))
        for name, reason in details["atlases_left_out"].items():
            log.warning("Atlas %s is left out: %s.", name, reason)
    else:
        for i, reason in Survey.of(case).swapped_atlases().items():
            log.warning("Check atlas %s: %s.", case.names[i], reason)
    history: tuple[Any, ...] = (scores,)
    for stage in recipe.stages:
        settings = recipe.settings(stage)
        history += (stage.name, *settings.items())
        scores = case.shared(history, partial(_run_stage, stage, settings, case, scores, models))
    assert scores is not None
    used = {"atlases_used": sorted(case.names), "disputed_voxels": case.region.voxels.size}
    return replace(scores, details={**used, **scores.details, **details})


def _screened(case: Case) -> tuple[Case, dict[str, str]]:
    bad = Survey.of(case).bad_atlases()
    kept = case.with_atlases([i for i in range(len(case.names)) if i not in bad])
    return kept, {case.names[i]: reason for i, reason in bad.items()}


def _run_stage(
    stage: Stage, settings: Mapping[str, Any], case: Case, before: LabelScores | None, models: Path | None
) -> LabelScores:
    first = [_model(stage.fit, case.without_target(), models)] if stage.fit else []
    arguments = (*first, case) if stage.name in METHODS else (before, case)
    after = constrain(load(stage.function)(*arguments, **stage.fixed, **settings), case)
    if before is None:
        return after
    return replace(after, details={**before.details, **after.details}, maps={**before.maps, **after.maps})


def _model(fit: str, atlases: Case, folder: Path | None) -> Any:
    if folder is None:
        return load(fit)(atlases)
    parts = [part for part in (atlases.codes, atlases.images, atlases.mask) if part is not None]
    digests = atlases.workers.map(lambda array: hashlib.sha256(array.data).hexdigest(), parts)
    key = fit, digests, atlases.shape, atlases.spacing, atlases.hounsfield
    return remembered(folder, key, lambda: load(fit)(atlases))
