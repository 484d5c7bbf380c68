"""Each kernel of the registration engine beside a slow twin."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from atlasfuse.register import descriptors
from atlasfuse.register.blocks import agreed_shifts, block_scores
from atlasfuse.register.correlation import add_forces, add_moments, derive
from atlasfuse.register.descent import _advance
from atlasfuse.register.filters import Band, filtered, interpolation, smoothed
from atlasfuse.register.scan import Lattice
from atlasfuse.register.transform import all_rows, scaling
from atlasfuse.runtime.workers import Workers


@given(st.integers(0, 1000))
def test_a_filter_is_a_matrix_on_each_axis(seed):
    random = np.random.default_rng(seed)
    old, new = random.integers(1, 40, (2, 3))
    array = random.normal(size=(2, *old))
    matrices = [
        random.normal(size=(m, n)) * (random.random((m, n)) < 0.2) for m, n in zip(new, old, strict=True)
    ]
    bands = [*map(Band.of, matrices)]
    for axis in np.flatnonzero(random.random(3) < 0.3):
        matrices[axis], bands[axis] = np.eye(old[axis]), None
    expected = np.einsum("czyx,iz,jy,kx->cijk", array, *matrices, optimize=True)
    with pytest.MonkeyPatch.context() as patch, Workers(3).as_current():
        patch.setattr("atlasfuse.runtime.workers._SLAB", seed * 10)
        np.testing.assert_allclose(filtered(array, bands), expected, atol=1e-3)


def test_smoothing_equals_scipy_away_from_the_edges():
    array = np.random.default_rng(0).normal(size=(14, 20, 30))
    expected = ndimage.gaussian_filter(array, (1.2, 0, 2), truncate=2.5)
    np.testing.assert_allclose(
        smoothed(array, (1.2, 0, 2))[3:-3, :, 5:-5], expected[3:-3, :, 5:-5], atol=1e-5
    )


def test_descriptors_follow_their_definition_and_ignore_inversion():
    image = np.random.default_rng(0).random((1, 7, 8, 9)).astype(np.float32)
    lattice = Lattice(image.shape[1:], np.ones(3), np.eye(4), 1)
    taps = np.array([0.5, 1 / descriptors.PATCH**2 - 1, 0.5]) * descriptors.PATCH**2
    gaps = np.array(
        [
            (np.roll(image[0], -first, axis) - np.roll(image[0], -second, (axis + 1) % 3)) ** 2
            for axis, second, first in itertools.product(range(3), (1, -1), (1, -1))
        ]
    )
    for axis in (1, 2, 3):
        gaps = ndimage.correlate1d(gaps, taps, axis)
    alike = (1 + gaps / (gaps.mean(0) + descriptors.NOISE) / 4) ** -4
    alike -= alike.mean(0)
    expected = alike / np.sqrt((alike**2).sum(0) + descriptors.FLAT)
    inner = (slice(None), *[slice(2, -2)] * 3)
    np.testing.assert_allclose(descriptors.describe(image, lattice)[inner], expected[inner], atol=1e-5)
    np.testing.assert_allclose(descriptors.describe(1 - image, lattice)[inner], expected[inner], atol=1e-5)
    image[0, 3, 3, 3] = np.nan
    holed = descriptors.describe(image, lattice, slopes=True)
    assert np.isfinite(holed).all() and not holed[:, 3, 3, 3].any()


def test_block_scores_are_dot_products():
    random, sides, radii = np.random.default_rng(0), np.array([1, 2, 3]), np.array([1, 2, 3])
    template, scene = random.random((2, 2, 4, 6), np.float32), random.random((2, 4, 8, 12), np.float32)
    scene = scene.round(2)  # as bytes hold it
    scores = block_scores(template, scene, sides, radii)
    for block, shift in itertools.product(np.ndindex(2, 2, 2), np.ndindex(3, 5, 7)):
        first, second = (
            [slice(a, a + n) for a, n in zip(at, sides, strict=True)]
            for at in (block * sides, block * sides + shift)
        )
        assert scores[(*block, *shift)] == pytest.approx(
            (template[:, *first] * scene[:, *second]).sum(), abs=1e-4
        )


@pytest.mark.parametrize("axis", range(3))
def test_belief_propagation_finds_the_best_shifts_of_a_chain(axis, monkeypatch):
    monkeypatch.setattr("atlasfuse.register.blocks.TRUST", 1.0)  # without loops, messages are exact
    random, radii = np.random.default_rng(axis), np.array([1, 1, 2])
    scores, penalties = random.random((3, 3, 3, 16), np.float32), random.random((3, 3)) / 4
    shifts = np.array(list(np.ndindex(3, 3, 5)))
    own = scores[:, *shifts.T] - 0.01 * ((shifts - radii) ** 2).sum(1)
    gaps = shifts[:, None] - shifts
    pair = np.where(np.abs(gaps).max(2) > 2, np.inf, (gaps**2 * penalties[axis]).sum(2))
    totals = own[0][:, None, None] + own[1][:, None] + own[2] - pair[..., None] - pair
    chain = scores.reshape(*np.where(np.arange(3) == axis, 3, 1), 3, 3, 16)
    found = agreed_shifts(chain, radii, np.full(3, 0.01), penalties).reshape(3, 3).T
    np.testing.assert_array_equal(found, shifts[list(np.unravel_index(totals.argmax(), totals.shape))])


@pytest.mark.parametrize(("shape", "halved"), [((5, 7, 16), False), ((3, 5, 48), True)])
def test_the_force_is_the_derivative_of_the_local_correlations(shape, halved):
    """Nodes on every second plane and row, and on every column or every second."""
    strides, random, noise = np.array([2, 2, 1 + halved]), np.random.default_rng(0), 1e-3
    nodes = shape[0] // 2 + 1, shape[1] // 2 + 1, 16 + 16 * halved
    row, lattice = np.zeros((6, 16 + 2 * nodes[2]), np.float32), scaling(1 / strides)
    fixed, moving = random.random((2, *shape), np.float32)
    moving[..., -1] = fixed[2, 3, 4] = np.nan
    importance, rows = random.random(nodes, np.float32), all_rows(lattice, shape)
    rows.spans[..., 1] -= 1  # the last column, which has no value
    tents = [interpolation(np.arange(shape[a]) / strides[a], nodes[a]) for a in range(3)]

    order = ["einsum_path", (0, 3), (0, 2), (0, 1)]

    def gathered(values):
        return np.einsum("zyx,zi,yj,xk->ijk", values, *tents, optimize=order)

    def merit(moving):
        known = np.isfinite(fixed + moving)
        f, m, count = np.where(known, fixed, 0), np.where(known, moving, 0), gathered(known)
        ef, em, eff, emm, efm = (gathered(v) / np.maximum(count, 1e-9) for v in (f, m, f * f, m * m, f * m))
        return (
            importance * count * (efm - ef * em) ** 2 / (eff - ef**2 + noise) / (emm - em**2 + noise)
        ).sum() / 2

    sums, terms, forces = (np.zeros((parts, *nodes), np.float32) for parts in (6, 3, 3))
    add_moments(fixed, moving, rows, halved, row, sums)
    found = derive(
        sums.reshape(6, -1), importance.ravel(), noise, (1, 0), terms.reshape(3, -1), 0, importance.size
    )
    assert found == pytest.approx(merit(moving.astype(float)), rel=1e-4)
    framed = np.pad(moving, [(1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    add_forces(fixed, framed, rows, (terms @ tents[2].T).astype(np.float32), halved, row, forces)
    nudges = 1e-6 * np.eye(moving.size).reshape(-1, *shape)
    derivative = np.reshape(
        [(merit(moving + nudge) - merit(moving - nudge)) / 2e-6 for nudge in nudges], shape
    )
    framed = np.pad(moving[..., :-1], [(1, 1), (1, 1), (1, 2)], "edge")
    for force, slope in zip(forces, np.gradient(framed), strict=True):
        np.testing.assert_allclose(force, gathered(derivative * slope[1:-1, 1:-1, 1:-1]), atol=2e-3)


def test_a_step_is_adams():
    random = np.random.default_rng(0)
    forces, state = random.normal(size=(3, 32)).astype(np.float32), random.random((4, 32), np.float32)
    scaled, update = forces * [[1], [2], [3]], np.empty_like(forces)
    mean, squared = 0.6 * state[:3] + 0.4 * scaled, 0.9 * state[3] + 0.1 * (scaled**2).sum(0)
    _advance(forces, (1, 2, 3), (4, 5, 6), 0.6, 0.1, 0.5, state, update, 0, 32)
    np.testing.assert_allclose(state, [*mean, squared], atol=1e-5)
    np.testing.assert_allclose(update, mean / np.sqrt(squared + 0.5) * [[4], [5], [6]], atol=1e-5)
