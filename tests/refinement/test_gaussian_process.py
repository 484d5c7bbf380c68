import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from refinement_cases import (
    ONE,
    all_probabilities,
    as_matrix,
    blobs,
    dense_scores,
    dice,
    make_case,
    run,
    twin_kernel,
)
from scipy.linalg import cho_factor, cho_solve
from scipy.ndimage import gaussian_filter

from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import UsageError
from atlasfuse.refine.covariance import Covariance
from atlasfuse.refine.gp import draw_samples, posterior_mean, posterior_variance
from atlasfuse.refine.prior import Prior
from atlasfuse.refine.sampling import sample_prior

GEOMETRIES = [
    ((1, 9, 19), (np.inf, 1, 1), 4.2),
    ((4, 5, 6), (1.5, 1, 0.8), 2.6),
    ((2, 3, 35), (np.inf, 1, 0.2), 4),
]


def random_kernel(shape, spacing, reach):
    random = np.random.default_rng(0)
    contours, region = random.random((3, *shape), np.float32) ** 4, random.random(shape) < 0.9
    fast = Covariance.build(contours, region, spacing, 0.3, reach, ONE)
    return fast, twin_kernel(contours, region, spacing, 0.3, reach), region


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_kernel_equals_its_definition(geometry):
    fast, twin, _ = random_kernel(*geometry)
    np.testing.assert_allclose(as_matrix(fast), twin, atol=1e-5)


@given(st.data(), st.floats(1e-3, 10), st.floats(0.5, 6), st.booleans())
def test_kernel_is_a_covariance_for_any_contour_map(data, rho, reach, coupled):
    shape = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 18)))
    contours = data.draw(arrays(np.float32, (3, *shape), elements=st.floats(0, 4, width=32)))
    region = data.draw(arrays(bool, shape, fill=st.just(True)))
    region[0, 0, 0] = True
    matrix = as_matrix(Covariance.build(contours, region, (1 if coupled else np.inf, 1, 1), rho, reach, ONE))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-5)
    np.testing.assert_allclose(np.diag(matrix), 1, atol=1e-5)
    assert np.linalg.eigvalsh(matrix).min() > -1e-4


@pytest.mark.parametrize("noise", [0.1, 1.0, 4.0])
@pytest.mark.parametrize("geometry", GEOMETRIES[:2])
def test_mean_and_variance_equal_dense_cholesky(geometry, noise):
    fast, k, region = random_kernel(*geometry)
    inside = fast.scales > 0
    observed = np.random.default_rng(1).random(inside.shape, np.float32) * inside
    factor = cho_factor(k + noise * np.eye(len(k)))
    mean = posterior_mean(fast.products(np.arange(len(inside)))[1], observed, noise, 1e-6)
    np.testing.assert_allclose(mean[inside], k @ cho_solve(factor, observed[inside]), atol=1e-4)
    variance = posterior_variance(fast, noise, ONE)
    np.testing.assert_allclose(variance[region], np.diag(k - k @ cho_solve(factor, k)), rtol=0.005)
    assert not variance[~region].any()


def test_few_probes_estimate_the_variance():
    case, _ = blobs(0, (8, 14, 14))
    kernel = Prior(case, None, 0.15, None, None, True).covariance()
    k = as_matrix(kernel)
    exact = 4 * np.diag(np.linalg.solve(k + 4 * np.eye(len(k)), k))
    errors = posterior_variance(kernel, 4, ONE, probes=125).ravel() / exact - 1
    assert 1e-4 < np.sqrt(np.mean(errors**2)) < 0.05


def test_the_stage_gives_eq_3_over_the_whole_slice():
    """It solves each label only near its own voxels, and stops early."""
    case, _ = blobs(1, (1, 24, 40))
    initial = run(case, "mv")
    prior = Prior(case, initial, 0.15, None, None, True)
    k = twin_kernel(prior.contours, prior.region, prior.spacing, 0.15, 2.5)
    observed = all_probabilities(initial, 3)[:, prior.region]
    means = np.maximum(k @ cho_solve(cho_factor(k + 4 * np.eye(len(k))), observed.T), 0).T
    found = all_probabilities(run(case, "gp", initial, balance=0, noise_variance=4), 3)
    np.testing.assert_allclose(found[:, prior.region], means / means.sum(0), atol=0.025)
    np.testing.assert_array_equal(found[:, ~prior.region], all_probabilities(initial, 3)[:, ~prior.region])


def test_balance_divides_each_map_by_a_power_of_its_sum():
    case, _ = blobs(1)
    initial = run(case, "mv")
    plain, balanced = (run(case, "gp", initial, balance=power) for power in (0, 0.2))
    expected = all_probabilities(plain, 3).reshape(3, -1)[:, plain.voxels]
    expected /= expected.sum(1, keepdims=True) ** 0.2
    found = all_probabilities(balanced, 3).reshape(3, -1)[:, plain.voxels]
    np.testing.assert_allclose(found, expected / expected.sum(0), atol=0.005)


def test_contours_beat_a_blur():
    results = []
    for seed in range(3):
        case, truth = blobs(seed)
        initial = run(case, "mv")
        blurs = [run(case, "blur", initial, blur_sigma=sigma) for sigma in (0.5, 1, 1.5)]
        best = max(dice(scores.code_map(), truth) for scores in [initial, *blurs])
        results.append(dice(run(case, "gp", initial).code_map(), truth) - best)
    assert min(results) > 0 and np.mean(results) > 0.02


@pytest.mark.parametrize("name", ["gp", "spectral", "blur"])
def test_threads_change_nothing(name):
    cases = [blobs(2, (6, 24, 28), threads=threads)[0] for threads in (1, 3)]
    one, three = (run(case, name, run(case, "mv")) for case in cases)
    np.testing.assert_array_equal(all_probabilities(one, 3), all_probabilities(three, 3))
    for key in one.maps:
        np.testing.assert_array_equal(one.map(key), three.map(key))


@pytest.mark.parametrize("name", ["gp", "spectral", "blur"])
@pytest.mark.parametrize("shape", [(24, 1, 28), (24, 28, 1)])
def test_a_plane_of_any_orientation_is_a_slice(name, shape):
    axial, _ = blobs(4, (1, 24, 28))
    turned = make_case(axial.target.reshape(shape), axial.codes.reshape(-1, *shape))
    first, second = (run(case, name, run(case, "mv")).code_map().ravel() for case in (axial, turned))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("name", ["gp", "spectral", "blur"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 9), (3, 4, 5)])
def test_one_label_everywhere_stays(name, shape):
    case = make_case(np.zeros(shape), np.ones((1, *shape)))
    assert (run(case, name, run(case, "mv")).code_map() == 1).all()


def test_thick_slices_are_not_coupled():
    for thickness, coupled in (1.2, True), (6, False):
        case, _ = blobs(5, spacing=(thickness, 1, 1))
        assert run(case, "gp", run(case, "mv")).details["slices_coupled"] is coupled


@pytest.mark.parametrize(("edge", "reach"), [(0.08, 0.2), (0.6, 1.875), (0.9, 2.5), (4, 10)])
def test_the_default_reach_suits_any_voxel(edge, reach):
    case, _ = blobs(5, spacing=(edge,) * 3)
    assert run(case, "gp", run(case, "mv")).details["reach_mm"] == pytest.approx(reach)


def test_too_long_a_reach_is_refused():
    case, _ = blobs(5)
    with pytest.raises(UsageError, match="smaller --reach"):
        run(case, "gp", run(case, "mv"), reach=30)
    with pytest.raises(UsageError, match="limit is 100"):
        run(case, "blur", run(case, "mv"), blur_sigma=500)


def test_blur_equals_scipy_on_whole_volumes():
    case, _ = blobs(6, spacing=(2, 1, 1))
    initial = run(case, "mv")
    expected = gaussian_filter(all_probabilities(initial, 3), (0, 0.6, 1.2, 1.2), mode="nearest")
    found = run(case, "blur", initial, blur_sigma=1.2, balance=0)
    np.testing.assert_allclose(all_probabilities(found, 3), expected, atol=3e-3)


def test_spectral_regions_follow_contours_and_share_one_vote():
    random = np.random.default_rng(7)
    truth = (np.indices((1, 30, 30))[2] > 13).astype(int)
    noisy = np.clip(0.35 + 0.3 * truth + random.normal(0, 0.15, truth.shape), 0.01, 0.99)
    initial = dense_scores(np.array([1 - noisy, noisy], np.float32))
    case = make_case(1000 * truth + random.normal(0, 30, truth.shape), truth[None])
    voted = run(case, "spectral", initial, region_size=5)
    assert np.mean(voted.code_map() != truth) < np.mean(initial.code_map() != truth) / 2
    found = voted.probability(1)
    for value in np.unique(found):
        assert noisy[found == value].mean() == pytest.approx(value, abs=1e-5)


def test_samples_have_the_kernel_as_their_covariance():
    fast, twin, region = random_kernel((1, 5, 7), (np.inf, 1, 1), 3)
    samples = draw_samples(fast, 4000, 0)[:, region]
    np.testing.assert_allclose(samples.T @ samples / len(samples), twin, atol=0.08)


def test_prior_samples_jump_at_contours():
    image = Volume(100.0 * (np.indices((20, 16, 3))[0] > 9), Grid((20, 16, 3), np.diag([-1, 1, 1, 1])))
    samples = np.array([sample.array for sample in sample_prior(image, 40, seed=1, reach=4)])
    jumps = (np.diff(samples, axis=1) ** 2).mean((0, 2, 3))
    assert jumps[9] > 1.5 and jumps[3] < 0.4
    np.testing.assert_array_equal(sample_prior(image, seed=1, reach=4)[0].array, samples[0])
