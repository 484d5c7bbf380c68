"""Each convention against the library that it is named after."""

import numpy as np
import pytest
from scipy import ndimage

from atlasfuse.evaluate.elements import element_areas, element_lengths
from atlasfuse.evaluate.metrics import measure_arrays

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # the peers'


@pytest.fixture(params=range(6))
def pair(request):
    """Ragged masks that touch the edges, and their spacing. The last two are 2D."""
    random = np.random.default_rng(request.param)
    shape = (14, 25, 30) if request.param < 4 else (60, 70)
    common, first, second = ndimage.gaussian_filter(random.normal(size=(3, *shape)), (0, *[2] * len(shape)))
    result, truth = common + first / 2 > 0.03, common + second / 2 > 0.03
    result[..., : 5 * request.param] = False
    return result, truth, random.uniform(0.5, 3, len(shape)).tolist()


def ours(result, truth, spacing, convention):
    result, truth = (mask.reshape(-1, *mask.shape[-2:]) for mask in (result, truth))
    return measure_arrays(result, truth, [1, *spacing][-3:], convention=convention)[1]


def check(found, expected, rel=1e-9):
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=rel)


def deepmind(result, truth, spacing):
    peer = pytest.importorskip("surface_distance")
    found = peer.compute_surface_distances(truth, result, spacing)
    means = peer.compute_average_surface_distance(found)
    areas = found["surfel_areas_gt"].sum(), found["surfel_areas_pred"].sum()
    return {
        "dice": peer.compute_dice_coefficient(truth, result),
        "hausdorff": peer.compute_robust_hausdorff(found, 100),
        "hd95": peer.compute_robust_hausdorff(found, 95),
        "modified_hausdorff": max(means),
        "assd": np.average(means, weights=areas),
        "surface_dice": peer.compute_surface_dice_at_tolerance(found, 2),
    }


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2.5, 0.9, 0.6), (0.3, 4, 1.7)])
def test_all_surface_elements_have_the_size_that_surface_distance_gives_them(spacing):
    tables = pytest.importorskip("surface_distance.lookup_tables")
    for bits, sizes, expected in (
        (8, element_areas, tables.create_table_neighbour_code_to_surface_area(spacing)),
        (4, element_lengths, tables.create_table_neighbour_code_to_contour_length(spacing[1:])),
    ):
        their_codes = [int(f"{code:0{bits}b}"[::-1], 2) for code in range(1 << bits)]
        np.testing.assert_allclose(sizes(np.diag(spacing)), expected[their_codes])


def test_the_default_equals_surface_distance(pair):
    check(ours(*pair, "deepmind"), deepmind(*pair))


def test_added_path_length_is_the_unmatched_outline_of_each_slice(pair):
    peer = pytest.importorskip("surface_distance")
    result, truth, spacing = pair
    total = 0
    for found, true in zip(*(mask.reshape(-1, *mask.shape[-2:]) for mask in (result, truth)), strict=True):
        if true.any():
            slices = peer.compute_surface_distances(true, found if found.any() else true, spacing[-2:])
            total += slices["surfel_areas_gt"][(slices["distances_gt_to_pred"] > 2) | ~found.any()].sum()
    assert ours(*pair, "deepmind")["added_path_length"] == pytest.approx(total)


def test_medpy_equals_its_library(pair):
    peer = pytest.importorskip("medpy.metric.binary")
    result, truth, spacing = pair
    expected = {
        "dice": peer.dc(result, truth),
        "jaccard": peer.jc(result, truth),
        "sensitivity": peer.sensitivity(result, truth),
        "precision": peer.precision(result, truth),
        "hausdorff": peer.hd(*pair),
        "hd95": peer.hd95(*pair),
        "assd": peer.assd(*pair),
        "modified_hausdorff": max(peer.asd(*pair), peer.asd(truth, result, spacing)),
    }
    check(ours(*pair, "medpy"), expected)


def test_monai_equals_its_library(pair):
    peer, torch = pytest.importorskip("monai.metrics"), pytest.importorskip("torch")
    *masks, spacing = pair
    a, b = (torch.from_numpy(mask)[None, None] for mask in masks)
    same = {"include_background": True, "spacing": spacing}
    expected = {
        "hausdorff": peer.compute_hausdorff_distance(a, b, **same),
        "hd95": peer.compute_hausdorff_distance(a, b, percentile=95, **same),
        "assd": peer.compute_average_surface_distance(a, b, symmetric=True, **same),
        "modified_hausdorff": max(
            peer.compute_average_surface_distance(*p, **same) for p in ((a, b), (b, a))
        ),
        "surface_dice": peer.compute_surface_dice(a, b, [2.0], **same),
    }
    check(ours(*pair, "monai"), {key: float(value) for key, value in expected.items()}, rel=1e-5)
