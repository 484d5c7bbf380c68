"""The search gives what a table of all distances gives, and its memory follows the surfaces."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from atlasfuse import Grid, Volume
from atlasfuse.core.structures import Segmentation
from atlasfuse.evaluate.metrics import measure
from atlasfuse.evaluate.nearest import NearestSearch


@pytest.mark.parametrize("shear", [0, 0.8])
@pytest.mark.parametrize("limit", [0, 4.0, 20.0, np.inf])
@pytest.mark.parametrize("count", [0, 1, 17, 700])
def test_far_points(shear, limit, count):
    random, shape = np.random.default_rng(count), (60, 70, 50)
    axes = np.diag([2.3, 0.7, 1.1]) + shear * random.uniform(-0.5, 0.5, (3, 3))
    points, others = (np.unique(random.integers(np.prod(shape), size=size)) for size in (400, count))
    table = cdist(*(np.stack(np.unravel_index(each, shape), 1) @ axes.T for each in (points, others)))
    expected = table.min(1, initial=np.inf)
    found = NearestSearch(axes, limit).distances(points, others, shape)
    np.testing.assert_allclose(found, np.where(expected <= limit, expected, np.inf))


def test_a_stray_voxel_far_away_needs_no_mask_of_the_space_between():
    grid = Grid((500, 500, 500), np.eye(4))
    near, far = (grid.crop((slice(at, at + 1),) * 3) for at in (0, 499))
    result, truth = (Segmentation(grid, (Volume(np.ones((1, 1, 1), np.uint8), own),)) for own in (near, far))
    measure(truth, truth)  # loads the kernels
    tracemalloc.start()
    (found,) = measure(result, truth)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.values["hausdorff"] == pytest.approx(499 * 3**0.5) and peak < 20e6
