"""One person's scans of one session as channels: each on the grid of the first."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError, GridError

_SAMPLES = 20_000
_MOST_MOTION_MM = 15  # people move less between the scans of one session


def on_shared_grids(inputs: Inputs, *, atlases_too: bool) -> Inputs:
    """The target's channels on one grid, and each atlas's if it is still to be registered."""
    if not atlases_too:
        return replace(inputs, target=on_first_grid(inputs.target)) if inputs.target[1:] else inputs
    for atlas in inputs.atlases[:1]:
        check_channel_order(inputs.target, atlas.images)
    atlases = [replace(atlas, images=on_first_grid(atlas.images)) for atlas in inputs.atlases]
    return replace(inputs, target=on_first_grid(inputs.target), atlases=atlases)


def check_channel_order(target: Sequence[Source[Volume]], atlas: Sequence[Source[Volume]]) -> None:
    """Channels of very different voxels can be recognised by them."""
    if len(target) == len(atlas) == 2:
        own, theirs = (np.log([sorted(image.grid.spacing) for image in each]) for each in (target, atlas))
        if np.abs(own - theirs).max() > np.abs(own[::-1] - theirs).max() + np.log(1.5):
            raise AtlasfuseError(
                f"{target[1].name} has voxels like those of {atlas[0].name}, the atlases' first channel. "
                "Give it as the first --target."
            )


def on_first_grid(channels: Sequence[Source[Volume]]) -> tuple[Source[Volume], ...]:
    """A channel on a lattice of its own is aligned rigidly and resampled when it is read."""

    def placed(source: Source[Volume]) -> Source[Volume]:
        try:
            source.grid.index_map(channels[0].grid, source.name, channels[0].name)
        except GridError:
            if min(*source.grid.shape, *channels[0].grid.shape) == 1:
                raise
            motion = functools.cache(lambda: _motion(channels[0], source))
            grid = channels[0].grid
            return Source(source.name, grid, lambda: _resampled(source.read(), motion(), grid), source.files)
        return source

    return tuple(map(placed, channels))


def _resampled(volume: Volume, motion: Array, grid: Grid) -> Volume:
    from scipy import ndimage

    matrix = np.linalg.solve(volume.grid.affine, motion @ grid.affine)
    values = volume.array.astype(np.float32, copy=False)
    return Volume(ndimage.affine_transform(values, matrix, 0, grid.shape, order=1, cval=np.nan), grid)


def _motion(first: Source[Volume], other: Source[Volume]) -> Array:
    """The rigid 4 x 4 matrix between the two worlds that maximises mutual information."""
    import SimpleITK as sitk

    centre = first.grid.affine @ first.grid.corners().mean(1)
    rigid = sitk.Euler3DTransform(centre[:3].tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # its sums depend on their number
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, _SAMPLES / math.prod(first.grid.shape)), seed=1)
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.02, 100, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(rigid, inPlace=True)
    matrix = np.eye(4)
    try:
        method.Execute(_itk_image(first.read()), _itk_image(other.read()))
    except RuntimeError as error:
        if "alloc" in str(error).lower():  # how ITK says that memory ran out
            raise MemoryError from None
        cause = "they hardly overlap, or one is blank"
    else:
        matrix[:3] = np.column_stack([np.reshape(rigid.GetMatrix(), (3, 3)), rigid.TransformPoint((0, 0, 0))])
        moved = np.linalg.norm((matrix - np.eye(4)) @ first.grid.affine @ first.grid.corners(), axis=0).mean()
        if moved <= _MOST_MOTION_MM:
            return matrix
        cause = f"they match best {moved:.0f} mm from where their headers put them"
    raise AtlasfuseError(
        f"{first.name} and {other.name} are not channels of one session: {cause}. "
        "If they show the same person, register the second to the first."
    )


def _itk_image(volume: Volume) -> Any:
    import SimpleITK as sitk

    grid = volume.grid.canonical()
    image = sitk.GetImageFromArray(np.nan_to_num(volume.on(grid).array.astype(np.float32)).T)
    image.SetSpacing(grid.spacing)
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing).ravel().tolist())
    return image
