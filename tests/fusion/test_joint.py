import itertools
import logging

import numpy as np
import pytest
from cases import blobs, fuse, fused, head, like, mean_dice, probabilities, stack
from numpy.lib.stride_tricks import sliding_window_view

import atlasfuse
from atlasfuse.fusion.joint import Ballot, Matcher, Sizes, Weigher, Window, cover


def slow_joint_fusion(case, patch, search, alpha, beta):
    """Wang et al. (2013), voxel by voxel. Past the edge, intensities repeat and labels are background."""
    pad = [(p + s, p + s) for p, s in zip(patch, search, strict=True)]
    side = [2 * p + 1 for p in patch]

    def z_scored(images):  # (..., C, Z, Y, X) -> (..., C, Z', Y', X', P)
        padded = np.pad(images.astype(float), [(0, 0)] * (images.ndim - 3) + pad, "edge")
        patches = sliding_window_view(padded, side, (-3, -2, -1))
        patches = patches.reshape(*patches.shape[:-3], -1)
        spread = patches.std(-1, ddof=1, keepdims=True)
        return (patches - patches.mean(-1, keepdims=True)) / np.where(spread > 0, spread, 1)

    target, images = z_scored(case.target), z_scored(case.images)
    labels = sliding_window_view(np.pad(case.codes, [(0, 0), *pad]), side, (1, 2, 3))
    offsets = sorted(
        np.ndindex(*(2 * s + 1 for s in search)), key=lambda o: np.sum(np.subtract(o, search) ** 2)
    )
    totals = np.zeros((case.values.size, *np.add(case.shape, 2 * np.array(patch))))
    disputed = (case.codes != case.codes[0]).any(0)
    for centre in np.argwhere(disputed):
        own = target[:, *(centre + search)]
        places = centre + offsets
        best = [places[np.einsum("cop,cp->o", image[:, *places.T], own).argmax()] for image in images]
        errors = np.array(
            [np.abs(image[:, *at] - own).ravel() for image, at in zip(images, best, strict=True)]
        )
        matrix = (errors @ errors.T / (own.size - len(own))) ** beta + alpha * np.eye(len(images))
        weights = np.maximum(np.linalg.solve(matrix, np.ones(len(images))), 0)
        for atlas, (weight, at) in enumerate(zip(weights / weights.sum(), best, strict=True)):
            totals[labels[atlas, *at], *(np.indices(side) + centre[:, None, None, None])] += weight
    totals = totals[:, *(slice(p, p + n) for p, n in zip(patch, case.shape, strict=True))]
    agreed = case.codes[0] == np.arange(case.values.size)[:, None, None, None]
    return np.where(disputed, totals / np.maximum(totals.sum(0), 1e-30), agreed)


@pytest.mark.parametrize(
    ("shape", "atlases", "channels", "patch", "search", "alpha", "beta"),
    [
        ((12, 11, 10), 5, 1, (2, 2, 2), (3, 3, 3), 0.1, 2),
        ((37, 19, 18), 3, 1, (1, 1, 1), (1, 1, 1), 0.1, 2),  # several tiles along every axis
        ((12, 11, 6), 18, 1, (1, 2, 5), (0, 1, 2), 0.5, 1.5),
        ((12, 11, 8), 4, 2, (1, 1, 1), (2, 1, 1), 0.05, 1),
        ((20, 18, 1), 4, 1, (0, 2, 2), (0, 2, 2), 0.1, 2),
    ],
)
def test_equals_the_equations(shape, atlases, channels, patch, search, alpha, beta):
    target, pairs = blobs(4, shape, atlases)
    if channels == 2:
        second, others = blobs(5, shape, atlases)
        target, pairs = [target, second], [([a[0], b[0]], a[1]) for a, b in zip(pairs, others, strict=True)]
    radii = {"patch_radius": patch[::-1], "search_radius": search[::-1]}
    result = fuse(target, pairs, method="jlf", alpha=alpha, beta=beta, **radii)
    expected = slow_joint_fusion(result.prepared.cases[0], patch, search, alpha, beta)
    difference = np.abs(probabilities(result, range(4)) - expected.transpose(0, 3, 2, 1))
    # Now and then two offsets correlate alike to within float32, and one patch's votes differ.
    assert np.quantile(difference, 0.9) < 1e-4
    assert difference.max() < 0.03


def with_metal(image, labels, random):
    """A CT whose sums of products would overflow int32 as they are."""
    image = image - 600
    image[:3], image[random.random(image.shape) < 0.01] = random.normal(-1000, 20, image[:3].shape), 3000
    return np.rint(image), labels


def striped(image, labels, random):
    """Several offsets match exactly alike."""
    return image[np.arange(len(image)) % 2 + 5], labels


def parcelled(image, labels, random):
    """More labels than a tile has room for at first."""
    return image, labels + 4 * (np.arange(labels.size, dtype=np.uint32).reshape(labels.shape) // 30)


@pytest.mark.parametrize("change", [with_metal, striped, parcelled])
def test_equals_the_equations_on_awkward_scans(change):
    random, (target, pairs) = np.random.default_rng(0), blobs(7, (12, 11, 10), 3)
    target, *pairs = (
        [like(image, array) for array in change(image.array, labels.array, random)]
        for image, labels in [(target, pairs[0][1]), *pairs]
    )
    result = fuse(target[0], pairs, method="jlf")
    [case] = result.prepared.cases
    assert case.hounsfield == (change is with_metal)
    expected = slow_joint_fusion(case, (2, 2, 2), (3, 3, 3), 0.1, 2).transpose(0, 3, 2, 1)
    difference = np.abs(probabilities(result, case.values) - expected).max(0)
    assert np.median(difference[difference > 0]) < 1e-4 and difference.max() < 0.03


def test_a_tile_is_not_swayed_by_the_one_before():
    """Which that is depends on the threads."""
    target, pairs = blobs(8, (40, 22, 19), 3)
    [case] = fuse(target, pairs, method="mv").prepared.views
    sizes = Sizes.of((2, 2, 2), (3, 3, 3), 1)
    window = Window.of(sizes, 3)
    match, weigh = Matcher(sizes, window), Weigher(sizes, window, 0.1, 2)
    vote = Ballot(sizes, window, case.region.rows(), 4)

    def votes(tile):
        window.move_to(tile, case, sizes)
        matches = match(tile)
        return np.concatenate(vote(tile, matches.corners, weigh(tile, matches))[1:]).tolist()

    tiles = cover(case.region.mask(), sizes.patch, case.workers)
    assert len(tiles) > 4 and [*map(votes, tiles)] == [*map(votes, tiles[::-1])][::-1]


def test_the_search_undoes_a_shift():
    target, truth, _ = head(0)
    shifts = [(3, 0, 0), (0, 3, 1), (1, -2, 0), (-2, 2, -1)]
    atlases = [tuple(like(v, np.roll(v.array, s, (0, 1, 2))) for v in (target, truth)) for s in shifts]
    disputed = np.ptp(stack(atlases), axis=0) > 0
    voted, joint = (fused(target, atlases, method=method)[disputed] for method in ("mv", "jlf"))
    assert mean_dice(voted, truth.array[disputed]) < 0.7
    assert mean_dice(joint, truth.array[disputed]) > 0.95


@pytest.mark.parametrize(("blank_image", "blank_labels"), [*itertools.product([True, False], repeat=2)][:3])
def test_a_blank_atlas_is_named_and_costs_nothing(blank_image, blank_labels, caplog):
    target, truth, (*atlases, (image, labels)) = head(6)
    blank = like(image, image.array * (not blank_image)), like(labels, labels.array * (not blank_labels))
    with caplog.at_level(logging.WARNING, "atlasfuse"):
        dice = mean_dice(fused(target, [*atlases, blank], method="jlf"), truth.array)
    assert "Atlas 6 is blank" in caplog.text
    assert dice > mean_dice(fused(target, atlases, method="jlf"), truth.array) - 0.003


def test_the_zeros_outside_a_warped_atlas_are_no_match():
    target, (*atlases, (image, labels)) = blobs(14, (30, 12, 10), 5)
    kept = (np.arange(30) < 6)[:, None, None]
    cut = like(image, image.array * kept), like(labels, np.where(kept, labels.array, 9))
    assert not fuse(target, [*atlases, cut], method="jlf").probability(9).array[13:].any()


def test_identical_atlases_without_a_ridge_still_vote():
    target, atlases = blobs(6)
    result = fuse(target, [atlases[0]] * 3 + atlases[1:2], method="jlf", alpha=0)
    assert np.allclose(probabilities(result, np.unique(result.prepared.cases[0].values)).sum(0), 1, atol=1e-5)


@pytest.mark.parametrize("cohort", ["hippocampus", "headneck", "brain"])
def test_keeps_up_with_ants_on_real_cohorts(shared_data, cohort):
    gaps = []
    for case in sorted((shared_data / cohort / "registered").iterdir()):
        truth, ants = (atlasfuse.read_image(case / f"{name}.nii.gz").array for name in ("truth", "ants_jlf"))
        ours = fused(case / "target.nii.gz", case, method="jlf", threads=2)
        assert np.mean(ours == ants) > 0.999
        gaps.append(mean_dice(ours, truth) - mean_dice(ants, truth))
    assert np.mean(gaps) > -0.002
