"""What must hold for every entry of the method table."""

import numpy as np
import pytest
from cases import blobs, cut_small, fused, like, probabilities, stack
from hypothesis import given, settings
from hypothesis import strategies as st

import atlasfuse
from atlasfuse import METHODS, Grid, Volume

RECIPES = [{"method": name} for name in METHODS]
RECIPES += [
    {"method": "lwv", "mrf": "smooth"},
    {"method": "sba", "mrf": "full"},
    {"method": "lwv", "refine": "gp"},
]
every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: "+".join(recipe.values()))
few = settings(max_examples=2)
SEEDS = st.integers(0, 999)


def turned(volume, axes, flips):
    """The same voxels in the same places, stored otherwise."""
    array, affine = volume.array.transpose(axes), volume.grid.affine[:, [*axes, 3]]
    for axis in np.flatnonzero(flips):
        affine[:, 3] += affine[:, axis] * (array.shape[axis] - 1)
        affine[:, axis] *= -1
        array = np.flip(array, axis)
    return Volume(array, Grid(array.shape, affine))


@every_recipe
@few
@given(SEEDS, st.permutations(range(6)))
def test_atlas_order_and_threads_change_no_bit(recipe, seed, order):
    target, atlases = blobs(seed, (34, 18, 9), 6)
    atlases[1] = atlases[1][0], atlases[0][1]  # the same labels with another image
    first = atlasfuse.fuse(target, atlases, threads=1, **recipe)
    second = atlasfuse.fuse(target, [atlases[i] for i in order[::-1]], threads=3, **recipe)
    values = first.prepared.cases[0].values
    assert np.array_equal(probabilities(first, values), probabilities(second, values))
    assert np.allclose(probabilities(first, values).sum(0), 1, atol=1e-5)
    assert np.array_equal(values[probabilities(first, values).argmax(0)], first.labels.array)


@every_recipe
def test_the_size_of_the_pieces_of_work_changes_nothing(recipe, monkeypatch):
    target, atlases = blobs(5, (24, 18, 9), 6)
    barred = like(target, np.indices(target.grid.shape).sum(0) % 7 == 0)
    options = {"exclude": {1: barred}, "mask": like(target, np.indices(target.grid.shape)[0] > 5), **recipe}
    whole = atlasfuse.fuse(target, atlases, **options)
    cut_small(monkeypatch)
    cut = atlasfuse.fuse(target, atlases, threads=3, **options)
    values = whole.prepared.cases[0].values
    assert np.allclose(probabilities(whole, values), probabilities(cut, values), atol=1e-4)
    assert whole.quality == cut.quality


@every_recipe
@few
@given(SEEDS)
def test_stored_orientation_and_label_values_change_nothing(recipe, seed):
    random = np.random.default_rng(seed)
    target, atlases = blobs(seed, spacing=(1, 1.2, 2), atlases=6)
    values = np.array([0, 17, 2035, 70000], np.uint32)

    def turn(volume):
        return turned(volume, random.permutation(3), random.integers(0, 2, 3))

    others = [(turn(image), turn(like(labels, values[labels.array]))) for image, labels in atlases]
    result = atlasfuse.fuse(turn(target), others, **recipe).labels
    assert np.array_equal(result.on(target.grid).array, values[fused(target, atlases, **recipe)])


@every_recipe
def test_exclusion_and_mask_hold(recipe):
    target, atlases = blobs(20, atlases=6)
    zone, mask = np.zeros((2, *target.grid.shape), np.uint8)
    zone[:7], mask[:, :8] = 1, 1
    assert np.any(stack(atlases)[:, :7, :8] == 2)
    result = atlasfuse.fuse(
        target, atlases, exclude={2: like(target, zone)}, mask=like(target, mask), **recipe
    )
    assert not result.probability(2).array[:7].any()
    assert not result.labels.array[:, 8:].any()
    assert result.labels.array[:7, :8].any()
    assert np.allclose(probabilities(result, range(4)).sum(0), 1, atol=1e-5)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("nlm", "rf")])
@pytest.mark.parametrize("mrf", ["none", "full"])
def test_atlases_that_agree_are_copied(method, mrf):
    target, atlases = blobs(21)
    for count in 1, 3:
        assert np.array_equal(fused(target, atlases[:1] * count, method=method, mrf=mrf), atlases[0][1].array)


@pytest.mark.parametrize("method", ["mv", "gwv", "lwv", "sba", "staple", "jlf"])
def test_a_cropped_atlas_abstains_elsewhere(method):
    target, atlases = blobs(22, (30, 12, 10))
    left = np.s_[0:8, 0:12, 0:10]
    cropped = [(image.crop(left), labels.crop(left)) for image, labels in atlases[1:]]
    assert np.array_equal(fused(target, [atlases[0], *cropped], method=method)[8:], atlases[0][1].array[8:])


@every_recipe
def test_a_single_slice_is_fused(recipe):
    target, atlases = blobs(23, (30, 28, 1), 6, disorder=0.2)
    assert np.mean(fused(target, atlases, **recipe) == fused(target, atlases, method="mv")) > 0.85
