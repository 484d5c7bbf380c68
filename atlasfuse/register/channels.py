"""One person's scans of one session as channels: each on the grid of the first."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Array, Source, Volume
from atlasfuse.errors import AtlasfuseError, GridError

_MOST_MOTION_MM = 15  # people move less between the scans of one session
_LEAST_SIMILARITY = 0.1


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
            return _resampled(source, channels[0])
        return source

    return tuple(map(placed, channels))


def _resampled(source: Source[Volume], first: Source[Volume]) -> Source[Volume]:
    # Every fusion imports this module, and few need the engine.
    from atlasfuse.register.scan import read_values
    from atlasfuse.register.transform import Transform, whole

    matrix, grid = functools.cache(lambda: _matched(first, source)), first.grid.canonical()

    def read() -> Volume:
        values = read_values(source, source.grid.canonical())
        return Volume(Transform(matrix()).image(values, whole(grid.shape)), grid).on(first.grid)

    return Source(source.name, first.grid, read, source.files)


def _matched(first: Source[Volume], other: Source[Volume]) -> Array:
    """The matrix between the indices of their canonical grids."""
    from atlasfuse.register.rigid import rigid_match
    from atlasfuse.register.scan import Scan

    scans = Scan.of([first]), Scan.of([other])
    matrix, similarity = rigid_match(*scans)
    own, theirs = (scan.grid for scan in scans)
    moved = np.linalg.norm((theirs.affine @ matrix - own.affine) @ own.corners(), axis=0).mean()
    if similarity < _LEAST_SIMILARITY:
        cause = "they show different things where their headers put them, or one is blank"
    elif moved > _MOST_MOTION_MM * unit_of(own):
        cause = f"they match best {moved:.3g} mm from where their headers put them"
    else:
        return matrix
    raise AtlasfuseError(
        f"{first.name} and {other.name} are not channels of one session: {cause}. "
        "If they show the same person, register the second to the first."
    )
