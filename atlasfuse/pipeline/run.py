"""The one flow: align, prepare, score, judge. Every command and the Python API call `run`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.catalog.base import load
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import overlaps
from atlasfuse.core.selection import EVERYTHING
from atlasfuse.core.structures import Structure
from atlasfuse.core.unit import unit_of
from atlasfuse.errors import MisfitError, UsageError, collected_warnings
from atlasfuse.pipeline.labels import read_labels, with_labels
from atlasfuse.pipeline.prepare import Prepared, needs, prepare
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.stages import score_cases
from atlasfuse.quality.extent import Native, native_facts
from atlasfuse.quality.fit import Fit, misfit
from atlasfuse.quality.survey import Survey
from atlasfuse.register.channels import on_shared_grids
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

    def __post_init__(self) -> None:
        inputs = self.inputs
        if inputs.library and inputs.target and not inputs.roi:  # its atlases never lie on a target
            from atlasfuse.pipeline.library import with_matching_channels

            object.__setattr__(self, "inputs", with_matching_channels(inputs))
            object.__setattr__(self, "alignment", self.alignment or Alignment())


def run(job: Job, recipe: Recipe, *, force: bool = False) -> Result:
    """From the sources to a judged result. Unless `force`, atlases that do not fit raise MisfitError."""
    with job.workers.as_current():
        return _run(job, recipe, force)


def _run(job: Job, recipe: Recipe, force: bool) -> Result:
    if job.inputs.target or job.inputs.atlases:
        recipe = replace(recipe, unit=unit_of(job.inputs.reference.grid))
    if job.inputs.roi:
        from atlasfuse.register.locate import for_shifted_atlases

        recipe = for_shifted_atlases(recipe)
    for stage in recipe.stages:
        load(stage.function)  # if it lacks a library, say so before the work
    key = needs(job.inputs, recipe), job.alignment and recipe.select
    if key not in job._loaded:
        job._loaded.clear()
        with collected_warnings() as earlier:
            job._loaded[key] = _aligned_and_prepared(job, recipe), earlier
    prepared, earlier = job._loaded[key]
    surveys = [Survey.of(case) for case in prepared.cases]
    fits = [
        view.shared("fit", partial(Fit, view, survey))
        for view, survey in zip(prepared.views, surveys, strict=False)
    ]
    cause = prepared.notes.get("registration", {}).get("misfit") or misfit(surveys, fits)
    if cause and not force:
        raise MisfitError(cause)
    with collected_warnings() as warnings:
        if job.inputs.library or job.inputs.opinions:
            from atlasfuse.pipeline.opinions import score_with_opinions

            scores, calibrations = score_with_opinions(job.inputs, prepared, recipe, job.models)
        else:
            scores, calibrations = score_cases(prepared.cases, recipe, prepared.given, job.models), []
    return Result(prepared, recipe, scores, fits, cause, [*earlier, *warnings], calibrations)


def _aligned_and_prepared(job: Job, recipe: Recipe) -> Prepared:
    inputs, notes, native = job.inputs, dict[str, Any](), dict[int, Native]()
    if inputs.roi and job.alignment:
        raise UsageError("--roi is for atlases that are not registered. Leave out one or the other.")
    if (inputs.roi or job.alignment) and inputs.target and inputs.atlases:
        inputs, notes, native = _with_chosen_structures(job)
    inputs = on_shared_grids(inputs, atlases_too=bool(inputs.roi or job.alignment))
    if inputs.roi:
        from atlasfuse.register.locate import shifted_atlases

        inputs = shifted_atlases(inputs, None if inputs.roi == "bone" else inputs.roi, job.workers)
    elif job.alignment:
        from atlasfuse.pipeline.align import align

        inputs, notes["registration"] = align(inputs, job.alignment, recipe.select, job.workers)
    prepared = prepare(inputs, recipe, job.workers)
    if prepared.overlap and job.on_overlap:
        job.on_overlap(prepared.overlap, prepared.structures)
    prepared = replace(
        prepared,
        notes={**prepared.notes, **notes},
        native=native,
        same_subject=inputs.same_subject,
        placement=inputs.placement,
    )
    for case in {*prepared.cases, *prepared.views}:
        weakref.finalize(prepared, case.forget)
    return prepared


def _with_chosen_structures(job: Job) -> tuple[Inputs, dict[str, Any], dict[int, Native]]:
    """Before the slow alignment, which a couch should not steer, and after which a refusal would be late."""
    atlases, segmentations, left_out = read_labels(job.inputs, job.workers)
    for each in segmentations:
        if job.on_overlap and (pairs := overlaps(each)):
            job.on_overlap(pairs[0], each.structures)
    scans = [(atlas.images or [atlas.labels])[0].grid for atlas in atlases]
    native = native_facts(segmentations, scans, job.workers)
    if not segmentations[0].named:  # all labels guide the alignment, so that one comes out the same alone
        return replace(job.inputs, atlases=atlases), {}, native
    atlases = with_labels(atlases, segmentations)
    return (
        replace(job.inputs, atlases=atlases, selection=EVERYTHING),
        {"structures_left_out": left_out},
        native,
    )
