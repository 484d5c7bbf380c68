"""`fuse`, `segment` and `refine`, from file names to files: open, check the outputs, run the flow, save."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.errors import collected_warnings, log
from atlasfuse.io.outputs import check_outputs
from atlasfuse.io.segmentations import check_overlap, holds_overlap
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths, describe, save
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers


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
    if alignment and alignment.work:
        from atlasfuse.pipeline.transform_cache import cache_folder

        check_outputs([*outputs.files(), cache_folder(alignment.work)], [])
    free = outputs.flatten or holds_overlap(outputs.output)
    job = Job(inputs, workers, alignment, models, None if free else partial(check_overlap, outputs.output))
    result = run(job, recipe)
    provenance = describe(result, request.describe(inputs), warnings) | dict(notes or {})
    save(result, provenance, request.scan, outputs, workers)
    if flagged := [
        row["name"] or f"label {row['label']}" for row in provenance["structures"] if row["review"]
    ]:
        log.info(
            "Review first: %s%s.",
            ", ".join(flagged[:10]),
            f", and {len(flagged) - 10} more" * (len(flagged) > 10),
        )
