import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from registration_cases import subject
from scipy import ndimage

from atlasfuse.core.volume import Volume, in_memory
from atlasfuse.register.pair import local_correlation
from atlasfuse.register.scan import Lattice, Scan
from atlasfuse.register.search import shifted_correlations
from atlasfuse.register.transform import BACKGROUND_WEIGHT, Transform, scaling, whole
from atlasfuse.register.zone import Zone

SHAPE = (7, 9, 8)


def random_transform(random):
    """A transform, and by scipy where it takes each index and whether that lies inside SHAPE."""
    matrix = np.eye(4)
    matrix[:3] += random.normal(0, (0.1, 0.1, 0.1, 1), (3, 4))
    shifts = random.normal(0, 0.7, (5, 6, 5, 3)).astype(np.float32)
    points = np.indices(SHAPE, float)
    points += [ndimage.map_coordinates(shifts[..., a], points / 2 + 0.25, float, order=1) for a in range(3)]
    points = np.tensordot(matrix[:3, :3], points, 1) + matrix[:3, 3, None, None, None]
    inside = np.all([(at >= -0.5) & (at < size - 0.5) for at, size in zip(points, SHAPE, strict=True)], 0)
    return Transform(matrix, shifts, scaling(0.5, 0.25)), points, inside


@given(st.integers(0, 1000))
def test_images_equal_scipy_and_have_no_value_outside(seed):
    random = np.random.default_rng(seed)
    transform, points, inside = random_transform(random)
    image = random.normal(size=SHAPE)
    expected = np.where(inside, ndimage.map_coordinates(image, points, order=1, mode="nearest"), np.nan)
    np.testing.assert_allclose(transform.image(image, whole(SHAPE)), expected, atol=1e-5)


@given(st.integers(0, 1000))
def test_labels_go_to_the_mask_that_interpolates_highest(seed):
    random = np.random.default_rng(seed)
    transform, points, inside = random_transform(random)
    values = np.array([0, 3, 70000, 2**32 - 1], np.uint32)
    labels = random.choice(values, SHAPE)
    shares = [ndimage.map_coordinates(1.0 * (labels == v), points, order=1, mode="nearest") for v in values]
    shares[0] *= BACKGROUND_WEIGHT
    np.testing.assert_array_equal(
        transform.labels(labels, whole(SHAPE)), values[np.argmax(shares, 0)] * inside
    )


def test_a_missing_voxel_does_not_spread():
    row = np.array([[[1, 3, np.nan, 7]]])
    found = Transform(scaling(1, (0, 0, 0.25))).image(row, whole(row.shape))
    np.testing.assert_array_equal(found.ravel(), [1.5, 3, np.nan, 7])


def test_the_search_equals_a_correlation_at_each_shift():
    random = np.random.default_rng(0)
    image = random.random((1, 6, 7, 8))
    template = image[:, 1:5, 3:6, 2:7].copy()
    template[0, 0, 0, 0] = np.nan
    merit = shifted_correlations(image, template)
    assert np.unravel_index(merit.argmax(), merit.shape) == (4, 5, 6)
    other = np.corrcoef(image[0, :4, :3, :5].ravel()[1:], template.ravel()[1:])[0, 1]
    assert merit[3, 2, 4] == pytest.approx(other, abs=1e-3)


def test_similarity_ignores_gain_and_each_blocks_offset():
    image = np.random.default_rng(0).random((1, 8, 8, 8))
    biased = 5 * image + 100 * (np.arange(8) >= 4)
    assert local_correlation(image, biased) == pytest.approx(1)
    assert local_correlation(image, np.ones_like(image)) == 0


def test_a_coarse_lattice_averages_the_voxels_that_it_covers():
    image = subject(0)[0]
    scan = Scan.read([in_memory(Volume(np.abs(image.array), image.grid), "scan")])
    sampled = scan.sample(Lattice.over(scan, whole(scan.grid.shape), 12.3).matrix, (11, 16, 15))
    means = scan.channels[0].reshape(11, 2, 16, 2, 15, 2).mean((1, 3, 5))
    np.testing.assert_allclose(sampled[0], np.interp(means, *scan.windows[0]), atol=1e-5)


def test_the_zone_equals_a_distance_transform():
    image, labels = subject(0)
    scan = Scan.read([in_memory(image, "scan")])
    zone = Zone.of([labels], scan)
    distance = ndimage.distance_transform_edt(labels.on(scan.grid).array == 0, scan.spacing)
    np.testing.assert_array_equal(zone.holds(np.eye(4), scan.grid.shape), distance <= zone.reach)
