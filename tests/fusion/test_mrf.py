import itertools

import numpy as np
import pytest
from cases import blobs, fuse, fused, head, like, probabilities
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from atlasfuse import Grid, Volume
from atlasfuse.fusion.mrf.energy import total_energy
from atlasfuse.fusion.mrf.expansion import expand
from atlasfuse.fusion.mrf.field import Terms, build_field
from atlasfuse.fusion.weights import weights_at
from atlasfuse.runtime.workers import Workers

SEEDS = st.integers(0, 9999)


def noisy(seed, shape, labels, spacing=(1, 1, 1)):
    """Atlases that agree in some voxels and are unruly in the rest."""
    random = np.random.default_rng(seed)
    grid = Grid(shape, np.diag([*spacing, 1.0]))
    common, agreed = random.integers(0, labels, shape), random.random(shape) < 0.25
    common.flat[0], agreed.flat[0] = 1, True
    maps = [np.where(agreed, common, random.integers(0, labels, shape)) for _ in range(5)]
    images = [Volume(random.normal(500, 50, shape), grid) for _ in range(6)]
    return images[5], [(image, Volume(labels, grid)) for image, labels in zip(images, maps, strict=False)]


def slow_energy(case, smooth, prior, neighbors=6, as_printed=False, data=1):
    """Eq. 1 for locally weighted voting, as a function of a labelling."""
    votes = case.codes.reshape(len(case.codes), -1).T.copy()
    weights = weights_at(case, np.arange(len(votes)), votes, "local").reshape(*case.shape, -1).astype(float)
    votes = votes.reshape(weights.shape)
    steps = [
        s
        for s in itertools.product((-1, 0, 1), repeat=3)
        if 0 < np.abs(s).sum() <= {6: 1, 18: 2, 26: 3}[neighbors]
    ]
    steps = [s for s in steps if all(size > 1 or not d for d, size in zip(s, case.shape, strict=True))]
    shares = np.array([1 if as_printed else 1 / np.linalg.norm(np.multiply(s, case.spacing)) for s in steps])

    def energy(labels):
        total = 0
        for p in np.ndindex(case.shape):
            backers = weights[p] * (votes[p] == labels[p])
            total += data * (1 - backers.sum())
            for step, share in zip(steps, shares / shares.sum(), strict=True):
                q = tuple(a + b for a, b in zip(p, step, strict=True))
                if all(0 <= at < size for at, size in zip(q, case.shape, strict=True)):
                    zeta = 1 - backers[votes[q] == labels[q]].sum() / backers.sum()
                    total += share * (smooth * (labels[p] != labels[q]) + prior * zeta)
        return total

    return energy


@given(SEEDS, st.sampled_from([6, 18, 26]), st.sampled_from(["scores", "paper"]), st.sampled_from([0, 0.7]))
def test_the_reported_energies_are_equation_1(seed, neighbors, scaling, prior):
    target, atlases = noisy(seed, (4, 3, 3), 3, (1, 2, 3.5))
    options = {"neighbors": neighbors, "scaling": scaling, "smooth_weight": 0.4, "prior_weight": prior}
    case, scores = fuse(target, atlases, method="lwv", mrf="full", edge_sensitivity=0, **options).groups()[0]
    energy = slow_energy(case, 0.4, prior, neighbors, scaling == "paper")
    before = fuse(target, atlases, method="lwv").scores[0].code_map()
    assert scores.details["mrf"]["energy_before"] == pytest.approx(energy(before), rel=1e-5)
    assert scores.details["mrf"]["energy_after"] == pytest.approx(energy(scores.code_map()), rel=1e-5)
    assert energy(scores.code_map()) <= energy(before)


@given(SEEDS)
def test_prior_alone_has_no_data_term(seed):
    case, scores = fuse(*noisy(seed, (4, 3, 2), 3), method="prior", preset="paper").groups()[0]
    energy = slow_energy(case, 0.5, 1.25, as_printed=True, data=0)
    assert scores.details["mrf"]["energy_after"] == pytest.approx(
        energy(scores.code_map()), rel=1e-5, abs=1e-5
    )


@given(SEEDS, st.sampled_from([0.2, 0.6, 2]))
def test_two_labels_with_smoothness_reach_the_global_minimum(seed, weight):
    target, atlases = noisy(seed, (2, 2, 2), 2)
    options = {"mrf": "smooth", "smooth_weight": weight, "edge_sensitivity": 0}
    case, scores = fuse(target, atlases, method="lwv", **options).groups()[0]
    energy = slow_energy(case, weight, 0)
    choices = [np.unique(votes) for votes in case.codes.reshape(5, -1).T]
    least = min(energy(np.reshape(labels, case.shape)) for labels in itertools.product(*choices))
    assert energy(scores.code_map()) == pytest.approx(least, abs=1e-5)


@given(SEEDS, st.sampled_from([0.3, 3, 30]))
def test_no_move_raises_the_energy(seed, prior):
    case, scores = fuse(*noisy(seed, (6, 5, 4), 4), method="lwv").groups()[0]
    field, nodes = build_field(scores, case, Terms(1, 0.1, prior, 18))
    chosen = np.random.default_rng(seed).integers(field.starts[:-1], field.starts[1:])
    energies = [total_energy(field, chosen)]
    for code in [0, 1, 2, 3] * 2:
        entries = np.flatnonzero(field.codes == code)
        promised = expand(
            field, chosen, nodes.rows[entries], entries, np.full(chosen.size, -1, np.int32), Workers(1)
        )
        energies.append(total_energy(field, chosen))
        assert energies[-1] <= energies[-2] - promised + 1e-6
    assert energies[-1] < energies[0]


@pytest.mark.parametrize("method", ["lwv", "sba", "jlf"])
def test_without_pairwise_weights_nothing_changes(method):
    target, atlases = blobs(11)
    plain, smoothed = (
        fuse(target, atlases, method=method, **more) for more in ({}, {"mrf": "smooth", "smooth_weight": 0})
    )
    assert np.array_equal(plain.labels.array, smoothed.labels.array)
    assert np.allclose(probabilities(plain, range(4)), probabilities(smoothed, range(4)), atol=1e-5)


def test_the_prior_allows_only_labels_that_an_atlas_gives_the_voxel():
    target, atlases = blobs(12, disorder=1.5)

    def proposed(**options):
        labels = fused(target, atlases, **options)
        return np.any([labels == atlas.array for _, atlas in atlases], 0).all()

    assert not proposed(method="jlf")
    assert proposed(method="jlf", mrf="full")


def test_smoothing_removes_islands():
    target, _, atlases = head(4)
    counts = [ndimage.label(fused(target, atlases, method="lwv", mrf=mrf))[1] for mrf in ("none", "smooth")]
    assert counts[1] < counts[0]


def test_edges_shelter_a_thin_structure_from_smoothing():
    grid = Grid((9, 9, 9), np.eye(4))
    sheet = Volume(np.zeros(grid.shape, np.uint8), grid)
    sheet.array[4] = 1
    atlases = [(None, sheet)] * 3 + [(None, like(sheet, np.roll(sheet.array, shift, 0))) for shift in (-3, 3)]
    options = {"method": "mv", "mrf": "smooth", "smooth_weight": 0.5}
    target = like(sheet, sheet.array * 100.0)
    assert not fused(target, atlases, edge_sensitivity=0, **options).any()
    assert np.array_equal(fused(target, atlases, **options), sheet.array)


def test_without_a_target_every_step_is_an_average_one():
    _, atlases = blobs(14)
    labels = [(None, labels) for _, labels in atlases]
    default, plain = (
        fuse(None, labels, method="mv", mrf="smooth", **options).details["mrf"]["energy_after"]
        for options in ({}, {"edge_sensitivity": 0, "smooth_weight": 0.4 / np.e**2})
    )
    assert default == pytest.approx(plain)


def test_bone_does_not_hide_the_edges_of_soft_tissue():
    grid = Grid((20, 9, 9), np.eye(4))
    sheet, hounsfield = np.zeros(grid.shape, np.uint8), np.zeros(grid.shape)
    sheet[4], hounsfield[4], hounsfield[:, :, 0], hounsfield[:, :, 8] = 1, 80, -1000, 1500
    atlases = [(None, Volume(np.roll(sheet, shift, 0), grid)) for shift in (0, 0, 0, -3, 3)]
    found = fused(Volume(hounsfield, grid), atlases, method="mv", mrf="smooth", smooth_weight=0.5)
    assert found[4, :, 1:-1].all()


def test_the_papers_smoothing_ignores_the_image():
    target, atlases = blobs(13)
    labels = [(None, labels) for _, labels in atlases]
    seeing, blind = (
        fused(image, labels, method="mv", mrf="smooth", preset="paper") for image in (target, None)
    )
    assert np.array_equal(seeing, blind)


def test_the_papers_weights_depend_on_the_method():
    target, atlases = blobs(13)
    for method, smooth in ("mv", 0.5), ("lwsba", 3.0):
        details = fuse(target, atlases, method=method, mrf="full", preset="paper").details["mrf"]
        assert (details["smooth_weight"], details["prior_weight"]) == (smooth, smooth / 0.4)
