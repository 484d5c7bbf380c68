import numpy as np
import pytest
from registration_cases import motion, moved, subject
from scipy import ndimage

from atlasfuse.core.volume import Grid, Volume, in_memory
from atlasfuse.errors import AtlasfuseError
from atlasfuse.register.channels import on_first_grid
from atlasfuse.register.rigid import rigid_match
from atlasfuse.register.scan import Scan
from atlasfuse.register.transform import cells

HEAD = subject(0, (90, 100, 64))[0]


def session(matrix, scale=1):
    """A slab of thick slices, and the whole head in another contrast after a motion."""
    part = HEAD.crop((slice(0, 90), slice(0, 100), slice(16, 48)))
    thick = Grid((90, 100, 16), part.grid.affine @ cells((1, 1, 2)))
    slab = Volume(part.array.reshape(90, 100, 16, 2).mean(3), thick)
    other = np.interp(HEAD.array, (-1000, -100, 60, 700), (0, 900, 400, 50))
    [whole] = moved([Volume(ndimage.gaussian_filter(other, 0.5), HEAD.grid)], matrix)
    return [
        in_memory(v, name) for v, name in zip(moved([slab, whole], motion(scale=scale)), "ab", strict=True)
    ]


@pytest.mark.parametrize(("scale", "slab_first"), [(1, True), (1, False), (0.01, True)])
def test_a_known_motion_is_recovered_to_a_quarter_of_a_voxel(scale, slab_first):
    known = motion((5, -3, 2.5), 3)
    slab, whole = (Scan.of([image]) for image in session(known, scale))
    found = rigid_match(slab, whole)[0] if slab_first else np.linalg.inv(rigid_match(whole, slab)[0])
    known[:3, 3] *= scale
    true = np.linalg.solve(whole.grid.affine, known @ slab.grid.affine)
    assert np.linalg.norm((found - true) @ slab.grid.corners(), axis=0).mean() < 0.25


def test_a_resampled_channel_reaches_the_outer_faces_of_its_slices():
    slab, whole = session(np.eye(4))
    known = np.isfinite(on_first_grid([whole, slab])[1].read().array)
    assert np.flatnonzero(known.mean((0, 1)) > 0.5).tolist() == list(range(16, 48))


@pytest.mark.parametrize("scale", [1, 0.01])
def test_too_large_a_motion_is_refused_at_any_size(scale):
    with pytest.raises(AtlasfuseError, match="not channels of one session"):
        on_first_grid(session(motion((40, 25, 0)), scale))[1].read()


def test_a_scan_of_something_else_is_no_channel():
    slab, whole = session(np.eye(4))
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).random(whole.grid.shape), 2)
    with pytest.raises(AtlasfuseError, match="show different things"):
        on_first_grid([slab, in_memory(Volume(blobs, whole.grid), "blobs")])[1].read()
