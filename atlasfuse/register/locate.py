"""Regions of interest for patch methods without registration: each atlas is only shifted onto the target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.catalog.patches import MARGIN, METHODS
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.intensity import is_hounsfield
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array, Box, Source, Volume, bounding_box, clip_box, union_box
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.register.apply import warped_atlas
from atlasfuse.register.scan import Scan
from atlasfuse.register.search import best_shift, header_start
from atlasfuse.register.transform import Transform, mapped_box, scaling
from atlasfuse.runtime.workers import Workers

BONE = 200, 1000  # HU
CONTEXT_MM = 20.0  # around an atlas's structures, which makes its template
SLACK_MM = 10.0  # that the second, finer match may move it
MARGIN_MM = 4.0  # atlases that lie this loosely may all miss part of a structure


def for_shifted_atlases(recipe: Recipe) -> Recipe:
    """The recipe with a margin, unless the user chose one."""
    if recipe.method not in [stage.name for stage in METHODS]:
        raise UsageError(f"--roi is for nlm and rf. For {recipe.method}, register: use 'atlasfuse segment'.")
    return replace(recipe, options={MARGIN.name: MARGIN_MM, **recipe.options})


def shifted_atlases(inputs: Inputs, roi: Source[Volume] | None, workers: Workers) -> Inputs:
    """Put the atlases on the target's grid, each where the surroundings of its structures match best.

    Without `roi` its bone is matched over the whole target. With it, its image is matched in that mask, and
    nothing outside the mask is labelled.
    """
    if not inputs.target:
        raise UsageError("--roi needs --target.")
    grid = inputs.reference.grid
    target = _scan(inputs.target, bone=roi is None)
    given = None
    if roi is not None:
        roi.grid.check_on(grid, roi.name)
        if inputs.mask is not None:
            raise UsageError("a mask given as --roi is the mask too. Leave out --mask.")
        if (given := bounding_box(np.abs(roi.read().on(target.grid).array) > 0)) is None:
            raise AtlasfuseError(f"{roi.name} is empty. Mark the region that holds the structures.")

    def shift(atlas: Atlas) -> Atlas:
        if not atlas.images:
            raise AtlasfuseError(f"{atlas.labels.name} has no image, which --roi needs. Add the images.")
        scan = _scan(atlas.images, bone=roi is None)
        atlas.labels.grid.check_on(scan.grid, atlas.labels.name, atlas.images[0].name)
        layers = [layer.trimmed().grid.box_in(scan.grid) for layer in atlas.labels.read().layers]
        structures = (
            clip_box(union_box(layers or [(slice(0, 1),) * 3]), scan.grid.shape) or (slice(0, 1),) * 3
        )
        context, matrix = scan.around(structures, CONTEXT_MM), header_start(target, scan)
        near = given
        if near is None:
            matrix = best_shift(matrix, target, scan, context)[1]
            near = clip_box(mapped_box(np.linalg.inv(matrix), structures), target.grid.shape)
        if near is not None:
            matrix = _shift_within(matrix, target, target.around(near, CONTEXT_MM + SLACK_MM), scan, context)
        matrix[:3, 3] = np.rint(matrix[:3, 3])  # so that equal voxels are not interpolated
        return warped_atlas(atlas, Transform(matrix), grid)

    return replace(inputs, atlases=workers.map(shift, inputs.atlases, "Locating"), mask=inputs.mask or roi)


def _shift_within(matrix: Array, target: Scan, box: Box, atlas: Scan, context: Box) -> Array:
    part = Scan(target.grid.crop(box), tuple(np.ascontiguousarray(c[box]) for c in target.channels))
    vars(part)["windows"] = target.windows  # a part may not look like CT
    to_whole = scaling(1, [side.start for side in box])
    return best_shift(matrix @ to_whole, part, atlas, context)[1] @ np.linalg.inv(to_whole)


def _scan(images: Sequence[Source[Volume]], *, bone: bool) -> Scan:
    """The first channel, or only its bone."""
    scan = Scan.read(images[:1])
    if bone:
        if not is_hounsfield(Volume(scan.channels[0], scan.grid)) or not (scan.channels[0] > BONE[0]).any():
            raise AtlasfuseError(
                f"{images[0].name} is not a CT with bone in it, which '--roi bone' matches. "
                "Give a mask of the target's region as --roi, or use 'atlasfuse segment'."
            )
        np.clip(scan.channels[0], *BONE, out=scan.channels[0])
        vars(scan)["windows"] = [(BONE, (0, 1))]
    return scan
