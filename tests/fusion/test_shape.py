import numpy as np
import pytest
from cases import blobs, fused, like, stack
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt

import atlasfuse
from atlasfuse import Grid, Volume
from atlasfuse.core.distance import signed_distances
from atlasfuse.fusion.weights import atlas_weights

SPACINGS = st.sampled_from([(1, 1, 1), (0.9, 0.9, 2.5), (3, 0.5, 1.25)])


def slow_signed(mask, spacing):
    return distance_transform_edt(~mask, spacing) - distance_transform_edt(mask, spacing)


def assert_least(labels, values, means):
    chosen = np.take_along_axis(means, np.searchsorted(values, labels)[None], 0)[0]
    assert np.all(chosen <= means.min(0) + 1e-4)


@given(
    st.integers(0, 999), st.tuples(*[st.integers(1, 37)] * 3), SPACINGS, st.sampled_from([0.002, 0.5, 0.99])
)
def test_distances_equal_scipys(seed, shape, spacing, density):
    mask = np.random.default_rng(seed).random(shape) < density
    points = np.argwhere(np.ones(shape)).astype(np.int32, order="C")
    ours = signed_distances(
        mask[None].astype(np.uint16), 1, tuple(map(slice, (0, 0, 0), shape)), points, spacing
    )
    expected = slow_signed(mask, spacing) if 0 < mask.sum() < mask.size else np.where(mask, -np.inf, np.inf)
    assert np.allclose(ours.reshape(shape), expected, rtol=1e-5)


@given(st.integers(0, 999), SPACINGS, st.sampled_from([0.3, 3]))
def test_sba_is_equation_2_on_whole_volumes(seed, spacing, disorder):
    values = (0, 1, 2, 9, 300, 70000)
    _, atlases = blobs(seed, (22, 17, 12), 4, values, spacing, disorder)
    padded = np.pad(stack(atlases), [(0, 0), (0, 30), (0, 0), (0, 0)])  # so that the work box is a crop
    values = np.unique(padded)
    means = []
    for value in values:
        maps = [slow_signed(labels == value, spacing) for labels in padded if np.any(labels == value)]
        lacking = [np.maximum(np.max(maps, 0), min(spacing))] * (len(padded) - len(maps))
        means.append(np.mean(maps + lacking, 0))
    grid = Grid(padded.shape[1:], atlases[0][1].grid.affine)
    assert_least(
        fused(None, [(None, Volume(a, grid)) for a in padded], method="sba"), values, np.array(means)
    )


def test_a_label_that_no_atlas_gives_a_voxel_can_win_it():
    grid = Grid((13, 1, 1), np.eye(4))
    rows = [[1] * 7 + [3] + [2] * 5, [1] * 5 + [3] + [2] * 7]
    rows += [
        [1] * 7 + [3] + [2] * 5,
        [1] * 5 + [3] + [2] * 7,
        [1] * 7 + [3] * 5 + [2],
        [1] + [3] * 5 + [2] * 7,
    ]
    atlases = [(None, Volume(np.array(row).reshape(13, 1, 1), grid)) for row in rows]
    # At the middle voxel label 3 is 1 mm away in every atlas; labels 1 and 2 average 0.5 mm + 4 / 6.
    assert fused(None, atlases, method="sba").ravel()[6] == 3


@pytest.mark.parametrize(("method", "weighting"), [("gwsba", "global"), ("lwsba", "local")])
def test_weighted_shapes_follow_equations_5_and_6(method, weighting):
    target, atlases = blobs(7, spacing=(1, 1.5, 2))
    result = atlasfuse.fuse(target, atlases, method=method, gain=3)
    case, scores = result.groups()[0]
    weights = np.full(case.codes.shape, 0.25)
    weights.reshape(4, -1)[:, case.region.voxels] = atlas_weights(case, weighting, gain=3).T
    signed = np.array(
        [[slow_signed(labels == code, case.spacing) for labels in case.codes] for code in range(4)]
    )
    means = (signed * weights).sum(1)
    assert_least(scores.code_map(), np.arange(4), means)
    at_entries = means.reshape(4, -1)[scores.codes, scores.voxels[scores.rows]]
    assert np.allclose(scores.costs, 1 / (1 + np.exp(-at_entries)) / 4, atol=1e-5)


def test_a_structure_survives_one_atlas_that_lacks_it():
    _, atlases = blobs(8, atlases=7, disorder=0.2)
    image, labels = atlases[0]
    lacking = [(image, like(labels, np.where(labels.array == 2, 0, labels.array))), *atlases[1:]]
    assert np.sum(fused(None, lacking, method="sba") == 2) > 0.6 * np.sum(
        fused(None, atlases, method="sba") == 2
    )
