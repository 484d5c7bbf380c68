"""Label maps drawn from an image's prior, as in the paper's Fig. 2."""

from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.intensity import Quantised, sample_points
from atlasfuse.core.scores import CODE
from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Volume
from atlasfuse.refine.gp import draw_samples
from atlasfuse.refine.prior import Prior
from atlasfuse.runtime.workers import Workers


def sample_prior(
    image: Volume,
    count: int = 1,
    *,
    seed: int = 0,
    preset: str = "default",
    threads: int | None = None,
    **options: Any,
) -> list[Volume]:
    """Samples of GP(0, K) on the image's grid: each has unit variance, and is smooth between contours.

    `options` are those of `gp`: rho, reach, contour_scale and across_slices. The covariance takes a byte for
    each voxel and neighbour, so crop a large image first.
    """
    recipe = Recipe(None, refine="gp", preset=preset, options=options, unit=unit_of(image.grid))
    settings, grid = recipe.settings(recipe.stages[0]), image.grid.canonical()
    target = np.empty((1, *grid.shape), np.int16)
    quantised = Quantised.of(image, grid, sample_points(np.ones(grid.shape, bool)))
    quantised.write(target[0])
    nobody = np.empty((0, *grid.shape), CODE)
    case = Case(
        grid, np.zeros(1, int), (), nobody, None, target, quantised.scale.hounsfield, workers=Workers(threads)
    )
    prior = Prior(
        case, None, *(settings[name] for name in ("rho", "reach", "contour_scale", "across_slices"))
    )
    samples = draw_samples(prior.covariance(), count, seed)
    return [Volume(sample.reshape(grid.shape), grid).on(image.grid) for sample in samples]
