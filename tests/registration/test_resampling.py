import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from registration_cases import subject
from scipy import ndimage

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import in_memory
from atlasfuse.register.contrast import matched
from atlasfuse.register.folds import faded, folded_share, jacobians, unfolded
from atlasfuse.register.sampling import BACKGROUND_WEIGHT
from atlasfuse.register.scan import Lattice, Scan, apply_window
from atlasfuse.register.transform import Transform, scaling, whole
from atlasfuse.register.zone import Zone

SHAPE = (7, 9, 8)


def random_transform(random):
    """A transform, and by scipy where it takes each index and whether that lies inside SHAPE."""
    matrix = np.eye(4)
    matrix[:3] += random.normal(0, (0.1, 0.1, 0.1, 1), (3, 4))
    shifts = random.normal(0, 0.35, (3, 5, 6, 5)).astype(np.float32)
    points = np.indices(SHAPE, float)
    points += [2 * ndimage.map_coordinates(shifts[a], points / 2 + 0.25, float, order=1) for a in range(3)]
    points = np.tensordot(matrix[:3, :3], points, 1) + matrix[:3, 3, None, None, None]
    inside = np.all([(at >= -0.5) & (at < size - 0.5) for at, size in zip(points, SHAPE, strict=True)], 0)
    return Transform(matrix, shifts, scaling(0.5, 0.25)), points, inside


@given(st.integers(0, 1000))
def test_images_equal_scipy_and_have_no_value_outside(seed):
    random = np.random.default_rng(seed)
    transform, points, inside = random_transform(random)
    image = random.normal(size=SHAPE)
    expected = np.where(inside, ndimage.map_coordinates(image, points, order=1, mode="nearest"), np.nan)
    np.testing.assert_allclose(transform.image(image, whole(SHAPE)), expected, atol=1e-4)
    np.testing.assert_array_equal(transform.lands_in(SHAPE, whole(SHAPE)), inside)


@given(st.integers(0, 1000))
def test_labels_go_to_the_mask_that_interpolates_highest(seed):
    random = np.random.default_rng(seed)
    transform, points, inside = random_transform(random)
    values = np.array([0, 3, 70000, 2**32 - 1], np.uint32)
    labels = random.choice(values, SHAPE)
    shares = [ndimage.map_coordinates(1.0 * (labels == v), points, order=1, mode="nearest") for v in values]
    shares[0] *= BACKGROUND_WEIGHT
    clear = np.diff(np.sort(shares, 0), axis=0)[-1] > 1e-4  # beyond the rounding of positions
    expected = values[np.argmax(shares, 0)] * inside
    np.testing.assert_array_equal(transform.labels(labels, whole(SHAPE))[clear], expected[clear])


def test_a_missing_voxel_does_not_spread():
    row = np.array([[[1, 3, np.nan, 7]]])
    found = Transform(scaling(1, (0, 0, 0.25))).image(row, whole(row.shape))
    np.testing.assert_array_equal(found.ravel(), [1.5, 3, np.nan, 7])


def smooth_transform(seed):
    random = np.random.default_rng(seed)
    matrix = np.eye(4)
    matrix[:3] += random.normal(0, (0.05, 0.05, 0.05, 1), (3, 4))
    shifts = ndimage.gaussian_filter(random.normal(0, 25, (3, 20, 20, 20)), (0, 3, 3, 3)).astype(np.float32)
    return Transform(matrix, shifts, scaling(0.5, 2))


def points_of(transform, box=(slice(8, 24),) * 3):
    """Where the indices of a box land: a linear image is interpolated exactly."""
    return transform.then(scaling(1, 20)).image(np.indices((70, 70, 70)) - 20, box)


@pytest.mark.parametrize("seed", range(3))
def test_transforms_compose_and_invert(seed):
    first, second = smooth_transform(seed), smooth_transform(seed + 10)
    onward = points_of(second, (slice(0, 32),) * 3)
    expected = [ndimage.map_coordinates(part, points_of(first), order=1) for part in onward]
    assert np.abs(points_of(first.followed_by(second)) - expected).max() < 0.3
    back = first.inverse(scaling(1, 4), (40, 40, 40))
    assert np.abs(points_of(first) - points_of(Transform(first.matrix))).max() > 1
    assert np.abs(points_of(first.followed_by(back)) - points_of(Transform(np.eye(4)))).max() < 0.3


def test_jacobians_equal_determinants_of_the_cells_corners():
    shifts = np.random.default_rng(0).normal(0, 0.3, (3, 4, 5, 19)).astype(np.float32)
    steps = [
        np.diff(shifts, axis=a, prepend=shifts.take([0], a), append=shifts.take([-1], a)) for a in (1, 2, 3)
    ]
    corners = [
        np.linalg.det(
            np.eye(3)
            + np.stack(
                [steps[0][:, i : i + 4], steps[1][:, :, j : j + 5], steps[2][..., k : k + 19]]
            ).transpose(2, 3, 4, 1, 0)
        )
        for i, j, k in np.ndindex(2, 2, 2)
    ]
    np.testing.assert_allclose(jacobians(shifts), np.min(corners, 0), atol=1e-5)


def test_a_fold_is_smoothed_away_and_the_rest_is_left():
    shifts = smooth_transform(0).shifts / 3
    shifts[2, 3:6, 3:6, 4] += 4
    assert folded_share(Transform(np.eye(4), shifts)) > 0
    mended = unfolded(Transform(np.eye(4), shifts))
    assert folded_share(mended) == 0
    np.testing.assert_array_equal(mended.shifts[:, 14:], shifts[:, 14:])


def test_a_field_fades_to_nothing_without_folding():
    transform = Transform(np.eye(4), np.full((3, 6, 6, 16), 3, np.float32), scaling(0.5, -20))
    found = faded(transform, (slice(40, 50),) * 3, (100, 100, 100))
    assert folded_share(found) == 0
    assert not any(found.shifts.take(end, axis).any() for axis in (1, 2, 3) for end in (0, -1))
    np.testing.assert_allclose(
        found.image(np.indices((60, 60, 60)), (slice(44, 45),) * 3).ravel(), 50, atol=1e-4
    )


def test_the_window_equals_linear_interpolation():
    values = np.append(np.random.default_rng(0).normal(0, 900, 3000), np.nan).astype(np.float32)
    knots = (-1000, -200, 200, 1200), (0, 0.2, 0.65, 1)
    expected = np.interp(values, *knots)
    apply_window(values, *knots)
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_every_level_of_the_pyramid_lies_where_the_scan_does():
    grid = subject(0, (60, 64, 44))[0].grid.canonical()
    ramp = np.indices(grid.shape).sum(0).astype(np.float32)
    scan = Scan(grid, lambda: ramp[None])
    for factor in (1, 1.5, 2, 3):
        lattice = Lattice.over(
            scan, tuple(slice(14, size - 14) for size in grid.shape), factor * scan.spacing.min()
        )
        expected = Transform(lattice.matrix).image(ramp, whole(lattice.shape))
        np.testing.assert_allclose(scan.sample(Transform(np.eye(4)), lattice)[0], expected, atol=0.02)


def test_the_zone_equals_a_distance_transform():
    image, labels = subject(0)
    scan = Scan.of([in_memory(image, "scan")])
    zone = Zone.of(Segmentation(labels.grid, (labels,)), scan)
    distance = ndimage.distance_transform_edt(labels.on(scan.grid).array == 0, scan.spacing) / zone.size
    importance = zone.importance(Transform(np.eye(4)), scan.grid.shape, 0.2)
    np.testing.assert_allclose(importance, np.maximum(1 - distance / 0.2, 0), atol=1e-5)


def test_a_contrast_that_is_no_straight_line_is_matched():
    values = np.random.default_rng(0).random((20, 30, 30), np.float32)
    target = 500 * np.sin(5 * values)
    values[0, 0, 0] = np.nan
    found = matched(values, target, np.ones(values.shape, bool))
    assert np.isnan(found[0, 0, 0])
    assert np.nanmean(np.abs(found - target)) < 3
