import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from cases import blobs, fused, head, like, mean_dice, probabilities, stack
from hypothesis import given
from hypothesis import strategies as st

import atlasfuse
from atlasfuse import Grid, Volume
from atlasfuse.fusion.similarity import global_similarity, local_similarity


@given(st.integers(0, 999), st.integers(1, 9))
def test_majority_voting_equals_simpleitk_but_for_ties(seed, count):
    _, atlases = blobs(seed, atlases=count, values=(0, 3, 200, 2035))
    peer = sitk.GetArrayFromImage(sitk.LabelVoting([sitk.GetImageFromArray(a) for a in stack(atlases)], 9999))
    ours = fused(None, [(None, labels) for _, labels in atlases], method="mv")
    assert np.array_equal(ours[peer != 9999], peer[peer != 9999])


def test_a_tie_goes_to_the_smallest_of_the_tied_labels():
    grid = Grid((3, 1, 1), np.eye(4))
    rows = [[7, 0, 70000], [5, 7, 70000], [7, 7, 5], [5, 0, 5]]
    atlases = [(None, Volume(np.array(row).reshape(3, 1, 1), grid)) for row in rows]
    assert fused(None, atlases, method="mv").ravel().tolist() == [5, 0, 5]


def slow_similarity(measure, target, image):
    if measure == "msd":
        return 1 / (np.mean((target - image) ** 2) + 1)
    return max(np.corrcoef(target, image)[0, 1], 0) + 1e-6


@pytest.mark.parametrize("measure", ["msd", "ncc"])
@pytest.mark.parametrize("method", ["gwv", "lwv"])
def test_weighted_voting_follows_its_equation(method, measure):
    target, atlases = blobs(1, shape=(9, 8, 7))
    options = {"window": "2x1x1"} if method == "lwv" else {}
    result = atlasfuse.fuse(target, atlases, method=method, similarity=measure, gain=2.5, **options)
    case = result.prepared.cases[0]
    disputed = (case.codes != case.codes[0]).any(0)
    expected = (case.codes[0] == np.arange(4)[:, None, None, None]).astype(float)
    for z, y, x in np.argwhere(disputed):
        window = np.s_[max(z - 1, 0) : z + 2, max(y - 1, 0) : y + 2, max(x - 2, 0) : x + 3]
        over = window if method == "lwv" else disputed
        pairs = [(case.target[0][over].ravel() * 1.0, image[0][over].ravel() * 1.0) for image in case.images]
        weights = np.array([slow_similarity(measure, *pair) for pair in pairs]) ** 2.5
        expected[:, z, y, x] = np.bincount(case.codes[:, z, y, x], weights, 4) / weights.sum()
    assert np.allclose(probabilities(result, range(4)), expected.transpose(0, 3, 2, 1), atol=1e-4)


def test_mutual_information_of_hand_worked_images():
    halves = np.repeat([-5, 900], 32).astype(np.int16)
    stripes = np.tile([3, 40], 32).astype(np.int16)
    assert global_similarity("mi", halves, -halves) == pytest.approx(np.log(2))
    assert global_similarity("mi", halves, stripes) == pytest.approx(0, abs=1e-12)
    local = local_similarity("mi", halves.reshape(4, 4, 4), np.arange(64), (3, 3, 3))
    assert local(-halves.reshape(4, 4, 4)) == pytest.approx(np.log(2))
    assert local(stripes.reshape(4, 4, 4)) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("method", "measure"), [*itertools.product(["gwv", "lwv"], ["msd", "ncc", "mi"])])
def test_the_target_itself_outweighs_the_other_atlases(method, measure):
    _, atlases = blobs(2)
    result = fused(atlases[0][0], atlases, method=method, similarity=measure, gain=30)
    assert np.mean(result == atlases[0][1].array) > 0.99


def test_mri_is_matched_whatever_its_scale():
    target, atlases = blobs(3)
    scales = zip(atlases, (1e-3, 1, 40, 1e4), strict=True)
    rescaled = [(like(image, (image.array + 70) * scale), labels) for (image, labels), scale in scales]
    assert np.mean(fused(target, rescaled, method="lwv") == fused(target, atlases, method="lwv")) > 0.999


def test_hounsfield_units_are_left_as_they_are():
    target, _, atlases = head(2, (24, 24, 16))
    brighter = like(target, target.array + 50)
    case = atlasfuse.fuse(
        target, [(brighter, atlases[0][1]), (brighter, atlases[1][1])], method="lwv"
    ).prepared.cases[0]
    assert case.hounsfield
    assert np.all(case.images[0] - case.target == 50 * 8)


def test_select_keeps_the_most_similar_atlases():
    target, truth, atlases = head(5)
    result = atlasfuse.fuse(target, [*atlases, (target, truth)], method="mv", select=1)
    assert result.details["atlases_used"] == ["6"]
    assert mean_dice(result.labels.array, truth.array) == 1
