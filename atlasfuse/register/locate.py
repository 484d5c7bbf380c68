"""Regions of interest for patch methods without registration: each atlas is only shifted onto the target."""

from dataclasses import replace

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.catalog.patches import MARGIN, METHODS
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.intensity import is_hounsfield
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Source, Volume, bounding_box
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.register.apply import warped_atlas
from atlasfuse.register.pair import Pair
from atlasfuse.register.scan import Scan, apply_window, read_values
from atlasfuse.register.search import dwarfs, header_start
from atlasfuse.register.transform import Transform, scaling, start_of, whole
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

BONE = 200, 1000  # HU
SLACK = 0.3  # of the structures' size: how far around a given region the target is looked at
MARGIN_MM = 4.0  # atlases that lie this loosely may all miss part of a structure


def for_shifted_atlases(recipe: Recipe) -> Recipe:
    """The recipe with a margin, unless the user chose one."""
    if recipe.method not in [stage.name for stage in METHODS]:
        raise UsageError(f"--roi is for nlm and rf. For {recipe.method}, register: use 'atlasfuse segment'.")
    return replace(recipe, options={MARGIN.name: MARGIN_MM * recipe.unit, **recipe.options})


def shifted_atlases(inputs: Inputs, roi: Source[Volume] | None, workers: Workers) -> Inputs:
    """Put the atlases on the target's grid, each where the surroundings of its structures match best.

    Without `roi` its bone is matched over the whole target. With it, its image is matched in that mask, and
    nothing outside the mask is labelled.
    """
    if not inputs.target:
        raise UsageError("--roi needs --target.")
    grid = inputs.reference.grid
    target = _scan(inputs.target[0], bone=roi is None)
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
        scan = _scan(atlas.images[0], bone=roi is None)
        atlas.labels.grid.check_on(scan.grid, atlas.labels.name, atlas.images[0].name)
        matrix = header_start(target, scan)
        if (zone := Zone.of(atlas.labels.read(), scan)) and not dwarfs(zone, target):
            box = target.around(given, SLACK * zone.size) if given else whole(target.grid.shape)
            part = (
                Scan(target.grid.crop(box), lambda: np.ascontiguousarray(target.channels[:, *box]))
                if given
                else target
            )
            matrix = Pair(part, scan, zone).shift() @ scaling(1, -start_of(box))
        matrix[:3, 3] = np.rint(matrix[:3, 3])  # so that equal voxels are not interpolated
        return warped_atlas(atlas, Transform(matrix), grid)

    return replace(inputs, atlases=workers.map(shift, inputs.atlases, "Locating"), mask=inputs.mask or roi)


def _scan(image: Source[Volume], *, bone: bool) -> Scan:
    """The image, or only its bone."""
    if not bone:
        return Scan.of([image])
    values = read_values(image, grid := image.grid.canonical())
    if not is_hounsfield(Volume(values, grid)) or not (values > BONE[0]).any():
        raise AtlasfuseError(
            f"{image.name} is not a CT with bone in it, which '--roi bone' matches. "
            "Give a mask of the target's region as --roi, or use 'atlasfuse segment'."
        )
    apply_window(values, BONE, (0, 1))
    return Scan(grid, lambda: values[None])
