import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from refinement_cases import all_probabilities, blobs, dice, make_case, run
from sklearn.neighbors import NearestNeighbors

from atlasfuse.catalog import Recipe
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.errors import UsageError
from atlasfuse.fusion.patches import forest, nlm
from atlasfuse.fusion.patches.regions import region_boxes


def patches_of(image, radius):
    """(Z, Y, X, P) from (C, Z, Y, X)."""
    padded = np.pad(image.astype(float), [(0, 0), *((r, r) for r in radius)], "edge")
    windows = sliding_window_view(padded, [2 * r + 1 for r in radius], (1, 2, 3))
    return np.moveaxis(windows, 0, 3).reshape(*image.shape[1:], -1)


def equation_1(squared, codes, power):
    weights = np.exp((squared.min() - squared) / squared.min() ** power)
    return np.bincount(codes, weights, 3) / weights.sum()


def noise_case(shape, atlases, channels=1, spread=300):
    random = np.random.default_rng(0)
    labels = random.integers(3, size=(atlases, *shape))
    labels[0, :, :2] = ABSTAIN
    intensities = random.normal(0, spread, (atlases + 1, channels, *shape))
    return make_case(intensities[0], labels, intensities[1:])


@pytest.mark.parametrize(
    ("shape", "atlases", "channels", "options", "patch", "search"),
    [
        ((3, 18, 6), 4, 1, {}, (1, 3, 3), (3, 3, 3)),
        ((9, 3, 26), 7, 2, {"patch_radius": "1x2x0", "search_radius": "2x1x1"}, (0, 2, 1), (1, 1, 2)),
        ((1, 8, 9), 3, 1, {"search_radius": 0, "bandwidth": "paper"}, (0, 3, 3), (0, 0, 0)),
    ],
)
def test_window_search_equals_equation_1(shape, atlases, channels, options, patch, search):
    case = noise_case(shape, atlases, channels)
    found = all_probabilities(run(case, "nlm", **options), 3)
    own, theirs = patches_of(case.target, patch), np.array([patches_of(i, patch) for i in case.images])
    for place in np.argwhere(case.region.mask()):
        window = (slice(None), *(slice(max(p - r, 0), p + r + 1) for p, r in zip(place, search, strict=True)))
        voting = case.codes[window] != ABSTAIN
        squared = ((theirs[window][voting] - own[*place]) ** 2).sum(1)
        nearest = np.argsort(squared)[:10]
        expected = equation_1(
            squared[nearest], case.codes[window][voting][nearest], 0.5 if "bandwidth" in options else 1
        )
        np.testing.assert_allclose(found[:, *place], expected, atol=1e-3)


def test_region_search_equals_scikit_learn():
    case = noise_case((9, 7, 26), 3)
    found = all_probabilities(run(case, "nlm", search="region", margin=1), 3).reshape(3, -1)
    voting = case.codes != ABSTAIN
    theirs = np.array([patches_of(image, (1, 3, 3)) for image in case.images])[voting]
    own = patches_of(case.target, (1, 3, 3)).reshape(-1, 147)
    distances, nearest = NearestNeighbors(n_neighbors=10).fit(theirs).kneighbors(own)
    expected = [equation_1(d**2, case.codes[voting][n], 1) for d, n in zip(distances, nearest, strict=True)]
    np.testing.assert_allclose(found.T, expected, atol=1e-3)


def test_the_papers_weights_do_not_underflow():
    weights = nlm.patch_weights(np.array([[1e10, 1e10 + 1e5, np.inf], [0, 0, 5]]), "paper")
    np.testing.assert_allclose(weights, [[1, np.exp(-1), 0], [1, 1, 0]])


def test_an_atlas_that_is_the_target_wins():
    case, _ = blobs(0)
    twin = make_case(case.images[2], case.codes, case.images)
    np.testing.assert_array_equal(run(twin, "nlm").code_map(), case.codes[2])


def test_an_endless_search_is_refused(monkeypatch):
    monkeypatch.setattr(nlm, "MAX_COMPARISONS", 1e3)
    with pytest.raises(UsageError, match="--search window"):
        run(blobs(0)[0], "nlm", search="region")


def test_separate_parts_get_separate_boxes():
    mask = np.zeros((4, 9, 12), bool)
    mask[1:3, 1:3, 1:4] = mask[1:4, 2:8, 7:9] = mask[1, 6, 2] = True
    assert region_boxes(mask) == [np.s_[1:3, 1:3, 1:4], np.s_[1:2, 6:7, 2:3], np.s_[1:4, 2:8, 7:9]]


@pytest.mark.parametrize(
    ("name", "options"), [("nlm", {}), ("rf", {"trees": 8}), ("rf", {"trees": 8, "context": False})]
)
def test_intensities_beat_voting(name, options):
    case, truth = blobs(1)
    assert dice(run(case, name, **options).code_map(), truth) > dice(run(case, "mv").code_map(), truth) + 0.05


@pytest.mark.parametrize("block", [200, 10_000])
def test_the_forest_depends_on_its_seed_and_not_on_threads(monkeypatch, block):
    monkeypatch.setattr(forest, "BLOCK_VOXELS", block)
    one, three, other = (
        all_probabilities(run(blobs(2, threads=threads)[0], "rf", trees=3, seed=seed), 3)
        for threads, seed in ((1, 0), (3, 0), (1, 1))
    )
    np.testing.assert_array_equal(one, three)
    assert not np.array_equal(one, other)
    np.testing.assert_allclose(one.sum(0), 1, atol=1e-6)


@pytest.mark.parametrize("name", ["nlm", "rf"])
def test_one_atlas_is_copied_unless_there_is_a_margin(name):
    case, truth = blobs(3, atlases=1)
    np.testing.assert_array_equal(run(case, name).code_map(), case.codes[0])
    assert dice(run(case, name, margin=2).code_map(), truth) > dice(case.codes[0], truth)


def test_the_papers_forest():
    recipe = Recipe("rf", preset="paper")
    settings = recipe.settings(recipe.stages[0])
    assert (settings["trees"], settings["features"], settings["context"]) == (500, 12, False)
