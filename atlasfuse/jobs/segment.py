"""`segment`: registration, then fusion."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.io.outputs import check_outputs
from atlasfuse.jobs.fuse import InputPaths, OutputPaths, fuse_files
from atlasfuse.pipeline.align import describe, register, warped
from atlasfuse.pipeline.transform_cache import cache_folder
from atlasfuse.runtime.workers import Workers


def segment_files(
    paths: InputPaths,
    recipe: Recipe,
    outputs: OutputPaths,
    workers: Workers,
    *,
    work: Path | None = None,
    resolution: float | None = None,
    notes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Register, fuse and save. Returns the provenance, which `notes` join."""
    notes = dict(notes or {})

    def align(inputs: Inputs) -> Inputs:
        if work:
            check_outputs([*outputs.files(), cache_folder(work)], [])
        for source in (inputs.mask, *(zone for _, zone in inputs.exclusions)):
            if source and inputs.target:
                source.grid.check_on(inputs.reference.grid, source.name)
        done = register(
            inputs.target,
            inputs.atlases,
            work=work,
            workers=workers,
            select=recipe.select,
            resolution=resolution,
        )
        notes["registration"] = describe(done, recipe.select, resolution)
        return replace(inputs, atlases=warped(done, inputs.reference.grid))

    return fuse_files(paths, recipe, outputs, workers, align, notes)
