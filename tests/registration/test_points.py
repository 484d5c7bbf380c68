import numpy as np
from scipy import ndimage

from atlasfuse.core.volume import Grid
from atlasfuse.register.points import moved_points
from atlasfuse.register.transform import Transform


def test_points_go_back_through_a_turn_and_a_stretch():
    matrix = np.array([[0.9, 0.2, 0, 3], [-0.2, 1.3, 0.1, -4.5], [0, 0, 0.7, 1], [0, 0, 0, 1]])
    target, atlas = Grid((20, 20, 20), np.diag([2.0, 1, 1, 1])), Grid((20, 20, 20), np.diag([1.0, 3, 1, 1]))
    indices = np.column_stack([np.random.default_rng(0).uniform(-10, 40, (5, 3)), np.ones(5)]).T
    points = (atlas.affine @ matrix @ indices)[:3].T
    assert np.allclose(
        moved_points(points, Transform(matrix), target, atlas), (target.affine @ indices)[:3].T, atol=0.01
    )


def test_points_go_back_through_a_deformation():
    shifts = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(0, 150, (3, 30, 30, 30)), (0, 5, 5, 5), mode="wrap"
    )
    grid, points = Grid((30, 30, 30), np.eye(4)), np.random.default_rng(1).uniform(5, 25, (8, 3))
    landed = points + np.array([ndimage.map_coordinates(each, points.T, order=1) for each in shifts]).T
    assert np.abs(landed - points).max() > 2
    found = moved_points(landed, Transform(np.eye(4), shifts.astype(np.float32)), grid, grid)
    assert np.allclose(found, points, atol=0.1)
