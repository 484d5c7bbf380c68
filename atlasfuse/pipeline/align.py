"""The flow's first step: checks the inputs, registers, and puts the atlases on the target's grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.library import Part
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Grid, Source, Volume, in_memory
from atlasfuse.errors import AtlasfuseError, GridError, UsageError, log
from atlasfuse.io.outputs import check_outputs
from atlasfuse.io.volumes import open_image
from atlasfuse.pipeline.handedness import SUSPECT_TURN, wrong_hand
from atlasfuse.pipeline.mirrors import with_mirrors
from atlasfuse.pipeline.registration import Registration, other_anatomy
from atlasfuse.pipeline.template import register_library
from atlasfuse.pipeline.transform_cache import cache_folder
from atlasfuse.register.apply import in_contrast_of, turn, warped_atlas
from atlasfuse.register.contrast import SAME
from atlasfuse.register.folds import folded_share
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers


def align(
    inputs: Inputs, alignment: Alignment, select: int | None, workers: Workers
) -> tuple[Inputs, dict[str, Any]]:
    """The inputs with the atlases on the target's grid, and what became of each, for the provenance file."""
    for source in (inputs.mask, *(zone for _, zone in inputs.exclusions)):
        if source and inputs.target:
            source.grid.check_on(inputs.reference.grid, source.name)
    kept, notes, placement = _register(inputs, alignment, select, workers)
    return replace(inputs, atlases=[warped(each, inputs.target) for each in kept], placement=placement), notes


def register(
    inputs: Inputs, alignment: Alignment, select: int | None, workers: Workers
) -> tuple[list[Registration], dict[str, Any]]:
    """The atlases that could be registered and were selected, and what became of all."""
    return _register(inputs, alignment, select, workers)[:2]


def _register(
    inputs: Inputs, alignment: Alignment, select: int | None, workers: Workers
) -> tuple[list[Registration], dict[str, Any], Part | None]:
    _check(inputs.target, inputs.atlases, select, alignment.resolution)
    if alignment.work:
        check_outputs([cache_folder(alignment.work) / "any.npz"], [])
    mask, name = _target_mask(inputs.target[0], alignment.target_mask), inputs.target[0].name
    target = Scan.of(inputs.target, mask)
    if target.blank:
        raise AtlasfuseError(
            f"{name} is blank{f' in {mask.name}' if mask else ''}, so nothing can be registered to it."
        )
    atlases, partners = with_mirrors(inputs, workers) if alignment.mirror else (inputs.atlases, None)
    with workers.as_current():
        everyone, placement = register_library(target, atlases, inputs.library, alignment, select, workers)
    for each in everyone[len(everyone) // 2 :]:
        each.mirrored = alignment.mirror
    kept = [each for each in everyone if each.final]
    if not kept:
        best = max(everyone, key=lambda each: (bool(each.digest), each.affine.similarity))
        raise AtlasfuseError(
            f"no atlas could be registered to {name}; of {best.atlas.name}, {best.failure}. Check that the "
            "atlases show the same part of the body."
        )
    for each in everyone:
        _warn(each, target.grid)
    notes = {"select": select, "resolution": alignment.resolution, "target_mask": mask and mask.name}
    notes["misfit"] = wrong_hand(target, kept, alignment, workers) or other_anatomy(
        target, kept, len(everyone)
    )
    described = {"mirror": partners, "atlases": workers.map(_describe, everyone)}
    return kept, notes | described, vars(placement) if placement else None


def warped(registration: Registration, target: Sequence[Source[Volume]]) -> Atlas:
    """An atlas on the target's grid. Channels of another contrast get the target's."""
    fit, zone = registration.final, registration.zone
    assert fit and zone
    atlas = warped_atlas(registration.atlas, fit.transform, target[0].grid)
    images = (
        image if polarity >= SAME else in_contrast_of(channel, image, zone, fit.transform)
        for image, channel, polarity in zip(atlas.images, target, fit.polarities, strict=True)
    )
    return replace(atlas, images=tuple(images))


def _describe(each: Registration) -> dict[str, Any]:
    return {
        "name": each.atlas.name,
        "status": "registered" if each.final else "failed" if each.failure else "not selected",
        "retried": each.retried,
        "affine_similarity": each.affine.similarity,
        "similarity": each.final and each.final.similarity,
        "other_contrast": each.final and [polarity < SAME for polarity in each.final.polarities],
        "negative_jacobians": each.final and folded_share(each.final.transform),
    }


def _warn(each: Registration, target: Grid) -> None:
    if each.failure:
        log.warning("Atlas %s could not be registered: %s. It is left out.", each.atlas.name, each.failure)
    elif each.final and (angle := turn(each.final.transform.matrix, target, each.scan.grid)) > SUSPECT_TURN:
        log.warning(
            "Atlas %s fits only when it is turned by %.0f degrees. If its header or the target's is "
            "wrong, check that left and right are not swapped.",
            each.atlas.name,
            angle,
        )


def _target_mask(target: Source[Volume], given: Path | Volume | None) -> Source[Volume] | None:
    if given is None:
        return None
    source = in_memory(given, "the target's mask") if isinstance(given, Volume) else open_image(given)
    source.grid.check_on(target.grid, source.name, target.name)
    grid = target.grid.canonical()
    inside = abs(source.read().on(grid).array) > 0
    if not inside.any():
        raise AtlasfuseError(f"{source.name} marks no voxel of {target.name}. Mark the part to register on.")
    return in_memory(Volume(inside, grid), source.name)


def _check(
    target: Sequence[Source[Volume]], atlases: Sequence[Atlas], select: int | None, resolution: float | None
) -> None:
    """Refuse what the options and the headers show to be wrong."""
    if not target or not atlases:
        raise UsageError("registration needs --target, and --atlases SET or --atlas IMAGE LABELS.")
    if (select is not None and select < 1) or (resolution is not None and not 0 < resolution < 1000):
        raise UsageError("--select takes a count of at least 1, and --resolution a length in mm above 0.")
    flat = _flat_axes(target[0].grid)
    if len(flat) > 1:
        raise AtlasfuseError(
            f"{target[0].name} is a single row of voxels. Registration needs a 2D or 3D image."
        )
    for source in target[1:]:
        source.grid.check_on(target[0].grid, source.name, target[0].name)
    for atlas in atlases:
        if len(atlas.images) != len(target):
            raise AtlasfuseError(
                f"atlas {atlas.name} has {len(atlas.images)} image(s) and the target has {len(target)}. "
                "Registration needs as many channels for both."
            )
        first = atlas.images[0]
        if _flat_axes(first.grid) != flat:
            raise AtlasfuseError(
                f"{first.name} cannot be registered to {target[0].name}: both must be 3D, or both slices in "
                "the same plane."
            )
        for other in filter(None, (*atlas.images[1:], atlas.labels, atlas.coverage)):
            try:
                other.grid.check_on(first.grid, other.name, first.name)
            except GridError as error:
                raise AtlasfuseError(
                    f"{error.cause} The files of one atlas must share a grid; resample it."
                ) from None


def _flat_axes(grid: Grid) -> list[int]:
    return [axis for axis, size in enumerate(grid.canonical().shape) if size == 1]
