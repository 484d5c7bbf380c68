import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import UsageError
from atlasfuse.evaluate.metrics import measure, measure_arrays
from atlasfuse.evaluate.nearest import NearestSearch
from atlasfuse.evaluate.runs import count_components, paint, runs_per_label
from atlasfuse.runtime.workers import Workers

seeds = st.integers(0, 10**6)


def segmentation(volume):
    return Segmentation(volume.grid, (volume,))


def noise(seed, shape=(7, 9, 11), values=(0, 0, 1, 2035, 70000)):
    return np.random.default_rng(seed).choice(np.array(values, np.uint32), shape)


def test_two_boxes_worked_by_hand():
    truth, result = np.zeros((2, 8, 12, 30), np.uint8)
    truth[2:4, 2:6, 2:12] = 1  # 80 voxels
    result[2:4, 2:6, 2:8] = 1  # 48 of them
    result[2, 2, 20] = 1
    found = measure_arrays(result, truth, (2.5, 1, 0.5), tolerance=0)[1]
    assert found["dice"] == pytest.approx(96 / 129)
    assert found["jaccard"] == pytest.approx(48 / 81)
    assert found["sensitivity"] == pytest.approx(48 / 80)
    assert found["precision"] == pytest.approx(48 / 49)
    assert (found["result_ml"], found["truth_ml"]) == pytest.approx((49 * 1.25e-3, 80 * 1.25e-3))
    assert (found["components"], found["truth_components"]) == (2, 1)
    assert found["hausdorff"] == pytest.approx(9 * 0.5)
    # In each of two slices: three steps along both sides, three along the end, and two cut corners.
    assert found["added_path_length"] == pytest.approx(2 * (2 * 3 * 0.5 + 3 + 2 * math.hypot(0.5, 0.25)))


def test_missed_extra_and_absent_structures_have_their_own_status():
    grid = Grid((4, 4, 4), np.eye(4))
    truth, result = np.zeros((2, 4, 4, 4), np.uint8)
    truth[0, 0, 0] = result[0, 0, 0] = 1
    truth[1, 1, 1], result[2, 2, 2] = 2, 3
    names = {label: Structure(name) for label, name in enumerate("abcd", 1)}
    rows = measure(*(Segmentation(grid, (Volume(a, grid),), names, named=True) for a in (result, truth)))
    assert [(row.name, row.status) for row in rows] == [
        ("a", "ok"),
        ("b", "missed"),
        ("c", "extra"),
        ("d", "absent"),
    ]
    for row in rows[1:3]:
        assert row.values["dice"] == row.values["surface_dice"] == 0
        assert {row.values[key] for key in ("hausdorff", "hd95", "modified_hausdorff", "assd")} == {math.inf}
    assert rows[1].values["added_path_length"] == pytest.approx(4 * math.sqrt(0.5))
    assert math.isnan(rows[3].values["dice"])


OBLIQUE = Rotation.from_euler("xyz", (20, -35, 10), degrees=True).as_matrix()
TILTED = np.array([[1, 0, 0], [0, 1, 0.7], [0, 0, 1]])


def ball(grid, radius, centre=(0, 0, 0)):
    points = np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.affine[:3, :3].T + grid.affine[:3, 3]
    inside = np.linalg.norm(points - centre, axis=-1) <= radius
    return segmentation(Volume(inside.astype(np.uint8), grid))


def centred_grid(axes, shape):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes, -axes @ (np.array(shape) / 2 + 0.13)
    return Grid(shape, affine)


@pytest.mark.parametrize("turn", [np.eye(3), OBLIQUE, TILTED], ids=["upright", "oblique", "sheared"])
def test_balls_agree_with_geometry_on_anisotropic_grids(turn):
    grid = centred_grid(turn * (0.4, 0.5, 0.9), (150, 150, 70))
    truth = ball(grid, 20)
    inner = measure(ball(grid, 12), truth)[0].values
    assert inner["truth_ml"] == pytest.approx(4 / 3 * math.pi * 8, rel=0.005)
    assert inner["dice"] == pytest.approx(2 * 12**3 / (12**3 + 20**3), rel=0.005)
    for key in "hausdorff", "hd95", "modified_hausdorff", "assd":
        assert inner[key] == pytest.approx(8, abs=0.75)  # within a voxel
    assert inner["surface_dice"] == 0
    # Distances between a sphere and its copy 8 mm away are spread evenly from 0 to 8 mm.
    for shift in (0, 8, 0), (0, 0, 8):
        moved = measure(ball(grid, 20, shift), truth, tolerance=4)[0].values
        assert moved["hausdorff"] == pytest.approx(8, abs=0.75)
        assert moved["hd95"] == pytest.approx(7.6, abs=0.5)
        assert moved["assd"] == pytest.approx(4, abs=0.5)
        assert moved["surface_dice"] == pytest.approx(0.5, abs=0.07)


def test_a_2d_image_is_measured_by_its_outline_in_any_plane():
    for shape in (200, 200, 1), (200, 1, 200):
        affine = np.diag([0.25, 0.25, 0.25, 1])
        affine[:3, 3] = [-25 if size > 1 else 0 for size in shape]
        grid = Grid(shape, affine)
        found = measure(ball(grid, 12), ball(grid, 20))[0].values
        assert found["assd"] == pytest.approx(8, abs=0.25)
        assert found["added_path_length"] == pytest.approx(2 * math.pi * 20, rel=0.06)


@given(seeds, st.sampled_from([0.002, 0.05, 0.5]), st.sampled_from([math.inf, 3.0, 15.0]))
def test_the_search_finds_what_comparing_all_pairs_finds(seed, density, limit):
    random = np.random.default_rng(seed)
    axes = np.diag(random.uniform(0.3, 4, 3)) + random.uniform(-0.1, 0.1, (3, 3))
    mine, other = random.random((2, 9, 14, 40)) < np.reshape([0.05, density], (2, 1, 1, 1))
    other[..., :25] = False
    other[0, 0, -1] = True
    expected = cdist(np.argwhere(mine) @ axes.T, np.argwhere(other) @ axes.T).min(1)
    found = NearestSearch(axes, limit).distances(np.flatnonzero(mine), np.flatnonzero(other), other.shape)
    np.testing.assert_allclose(found, np.where(expected <= limit, expected, np.inf))


@given(seeds, st.sampled_from([0.03, 0.1, 0.3]))
def test_runs_hold_the_mask_and_its_components(seed, density):
    mask = np.random.default_rng(seed).random((6, 7, 9)) < density
    mask[0, 0, 0] = True
    runs = runs_per_label(mask)[1]
    assert count_components(runs) == ndimage.label(mask, np.ones((3, 3, 3)))[1]
    box = slice(1, 4), slice(2, 7), slice(3, 6)
    assert np.array_equal(paint(runs, box), mask[box])


@given(seeds, st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_storage_order_crops_and_threads_change_nothing(seed, order, flips):
    grid = Grid((7, 9, 11), np.diag([0.75, 1.25, 2.5, 1]))
    result, truth = Volume(noise(seed), grid), Volume(noise(seed + 1), grid)
    truth.array[:2] = 0
    reindex = np.eye(4)[:, [*order, 3]]
    for new in itertools.compress(range(3), flips):
        reindex[order[new], [new, 3]] = -1, grid.shape[order[new]] - 1
    turned = Grid(tuple(grid.shape[axis] for axis in order), grid.affine @ reindex)
    expected = measure(segmentation(result), segmentation(truth))
    assert [row.label for row in expected] == [1, 2035, 70000]
    assert (
        measure(segmentation(result.on(turned)), segmentation(truth.trimmed()), workers=Workers(3))
        == expected
    )
    assert measure(segmentation(result), segmentation(truth.on(turned))) == expected


def test_a_distance_equal_to_the_tolerance_is_within_it_despite_rounding():
    truth = np.zeros((9, 9, 9), bool)
    truth[2:5, 2:5, 2:5] = True
    assert measure_arrays(np.roll(truth, 2, 2), truth, (1, 1, 1.0000001))[1]["surface_dice"] == 1


@pytest.mark.parametrize("settings", [{"tolerance": math.nan}, {"tolerance": -1}, {"convention": "other"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(UsageError):
        measure_arrays(noise(0), noise(1), **settings)
