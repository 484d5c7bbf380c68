"""`fuse`, `segment` and `refine`, from file names to files: open, check the outputs, run the flow, save."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.errors import MisfitError, collected_warnings, log
from atlasfuse.io.outputs import check_outputs
from atlasfuse.io.segmentations import check_overlap, holds_overlap
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths, describe, save, save_report
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers

if TYPE_CHECKING:
    from atlasfuse.jobs.replan import Replan

_MOST_SHOWN = 10
_WORTH_TRAINING = 8  # atlases


def replanned(
    request: Request, inputs: Inputs, recipe: Recipe, *, force: bool
) -> tuple[Inputs, Recipe, Replan | None]:
    """What `--same-subject` makes of the inputs and the recipe, if it is given."""
    if not request.same_subject:
        return inputs, recipe, None
    from atlasfuse.jobs.replan import Replan

    replan = Replan.of(inputs, recipe, force=force)
    return replan.inputs, replan.recipe, replan


def fuse_files(
    request: Request,
    recipe: Recipe,
    outputs: OutputPaths,
    workers: Workers,
    alignment: Alignment | None = None,
    notes: Mapping[str, Any] | None = None,
    models: Path | None = None,
) -> None:
    """`notes` join the provenance. `alignment` and `models` are as in `Job`."""
    with collected_warnings() as warnings:
        inputs = request.open()
        outputs.check(request, inputs, recipe)
        inputs, recipe, replan = replanned(request, inputs, recipe, force=outputs.force)
    if alignment and alignment.work:
        from atlasfuse.pipeline.transform_cache import cache_folder

        check_outputs([*outputs.files(), cache_folder(alignment.work)], [])
    free = outputs.flatten or holds_overlap(outputs.output)
    job = Job(inputs, workers, alignment, models, None if free else partial(check_overlap, outputs.output))

    def described(result: Result) -> dict[str, Any]:
        return describe(result, request.describe(inputs), warnings) | dict(notes or {})

    try:
        result = run(job, recipe, force=outputs.force)
    except MisfitError:
        if outputs.report:
            result = run(job, recipe, force=True)
            save_report(outputs.report, result, described(result), request.scan)
        raise
    changes = replan.report(result.segmentation, outputs.output) if replan else {}
    save(result, described(result) | changes, request.scan, outputs, workers)
    flagged = [row for row in result.quality["structures"] if row["review"] and not result.misfit]
    for row in flagged[:_MOST_SHOWN]:
        log.warning("Review %s: %s.", row["name"] or f"label {row['label']}", "; ".join(row["reasons"]))
    if len(flagged) > _MOST_SHOWN:
        log.warning("Review %d more, which the provenance file lists.", len(flagged) - _MOST_SHOWN)
    plain = alignment and recipe.method == "auto" and not (inputs.library or notes or result.misfit)
    if plain and len(inputs.atlases) >= _WORTH_TRAINING:
        log.info("For more scans, 'atlasfuse train' makes a library of these atlases: often more accurate.")
    if result.misfit:
        log.warning("THE ATLASES DO NOT FIT THIS TARGET: %s.", result.misfit)
