"""The one flow: align, prepare, score, judge. Every command and the Python API call `run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import overlaps
from atlasfuse.core.naming import unify
from atlasfuse.core.structures import Atlas, Structure
from atlasfuse.errors import UsageError, collected_warnings, log
from atlasfuse.pipeline.prepare import Prepared, needs, prepare
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.stages import score_case
from atlasfuse.quality.survey import Survey
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True, eq=False)
class Job:
    """One target and its atlases. Recipes that are run in turn and need the same share what was loaded."""

    inputs: Inputs
    workers: Workers
    alignment: Alignment | None = None  # None if the atlases are registered already
    models: Path | None = None  # a folder that keeps what is learnt from the atlases
    # Told of two structures that overlap, as early as can be, so that it may refuse them.
    on_overlap: Callable[[tuple[int, int], Mapping[int, Structure]], None] | None = None
    _loaded: dict[object, tuple[Prepared, list[str]]] = field(default_factory=dict, init=False)


def run(job: Job, recipe: Recipe) -> Result:
    """From the sources to a judged result."""
    if job.inputs.roi:
        from atlasfuse.register.locate import for_shifted_atlases

        recipe = for_shifted_atlases(recipe)
    key = needs(job.inputs, recipe), job.alignment and recipe.select
    if key not in job._loaded:
        job._loaded.clear()
        with collected_warnings() as earlier:
            job._loaded[key] = _aligned_and_prepared(job, recipe), earlier
    prepared, earlier = job._loaded[key]
    with collected_warnings() as warnings:
        misfit = next(filter(None, (Survey.of(case).misfit() for case in prepared.cases)), None)
        if misfit and recipe.method:
            log.warning(
                "THE ATLASES DO NOT FIT THIS TARGET: %s. Do not use the result; check the registration.",
                misfit,
            )
        pairs = zip_longest(prepared.cases, prepared.given)
        scores = [score_case(case, recipe, given, job.models) for case, given in pairs]
    return Result(prepared, recipe, scores, misfit, [*earlier, *warnings])


def _aligned_and_prepared(job: Job, recipe: Recipe) -> Prepared:
    inputs, registration = job.inputs, None
    if inputs.roi and job.alignment:
        raise UsageError("--roi is for atlases that are not registered. Leave out one or the other.")
    if inputs.roi or job.alignment:
        job.workers.map(lambda atlas: _report_overlaps(job, atlas), inputs.atlases if job.on_overlap else [])
    if inputs.roi:
        from atlasfuse.register.locate import shifted_atlases

        inputs = shifted_atlases(inputs, None if inputs.roi == "bone" else inputs.roi, job.workers)
    elif job.alignment:
        from atlasfuse.pipeline.align import align

        inputs, registration = align(inputs, job.alignment, recipe.select, job.workers)
    prepared = prepare(inputs, recipe, job.workers)
    if prepared.overlap and job.on_overlap:
        job.on_overlap(prepared.overlap, prepared.structures)
    return replace(prepared, registration=registration)


def _report_overlaps(job: Job, atlas: Atlas) -> None:
    """`prepare` would find them too, but only after the slow alignment."""
    if job.on_overlap and len((read := atlas.labels.read()).layers) > 1:
        [segmentation] = unify([read], job.inputs.table, job.inputs.aliases)
        for pair in overlaps(segmentation):
            job.on_overlap(pair, segmentation.structures)
