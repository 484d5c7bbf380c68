"""An atlas's points, seen through a transform. It leads from the target to the atlas, so it is inverted."""

import numpy as np

from atlasfuse.core.volume import Array, Box, Grid
from atlasfuse.register.transform import Transform, scaling

_FAR = 512  # voxels from a point, over which the atlas's indices are sampled


def moved_points(points: Array, transform: Transform, target: Grid, atlas: Grid) -> Array:
    """Where (N, 3) RAS points lie in the target. `transform` is between these grids' indices."""
    indices = np.linalg.solve(atlas.affine[:3, :3], (points - atlas.affine[:3, 3]).T).T
    found = np.array([_origin(index, transform) for index in indices])
    return found @ target.affine[:3, :3].T + target.affine[:3, 3]


def _origin(index: Array, transform: Transform) -> Array:
    """The voxel that lands nearest to an index, and from there one step of Newton's method."""
    # Linear interpolation is exact on a ramp, so these three give how far from `index` a voxel lands.
    ramps = (np.indices((2, 2, 2), np.float32) * 2 - 1) * _FAR
    to_ramp = transform.then(scaling(0.5 / _FAR, 0.5 - index * 0.5 / _FAR))

    def misses(box: Box) -> Array:
        return np.array([to_ramp.image(ramp, box) for ramp in ramps], float)

    box = transform.origin_of(tuple(slice(part - 1, part + 2) for part in index.round().astype(int).tolist()))
    distances = (misses(box) ** 2).sum(0)
    nearest = np.add(np.unravel_index(np.nanargmin(distances), distances.shape), [side.start for side in box])
    around = misses(tuple(slice(part - 1, part + 2) for part in nearest.tolist()))
    slopes = np.array([np.gradient(around, axis=axis)[:, 1, 1, 1] for axis in (1, 2, 3)]).T
    return nearest - np.linalg.lstsq(slopes, around[:, 1, 1, 1])[0].clip(-1, 1)
