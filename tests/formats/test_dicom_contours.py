"""Polygons to pixels and back, against point-in-polygon tests and shapes whose outline is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage, special

from atlasfuse.io.dicom.contours import fill
from atlasfuse.io.dicom.outlines import outlines

SHAPE = (24, 24)


def square(low, high):
    return np.array([[low, low], [high, low], [high, high], [low, high]], float)


def block(low, high):
    mask = np.zeros(SHAPE, bool)
    mask[low : high + 1, low : high + 1] = True
    return mask


def length(polygon):
    return np.linalg.norm(polygon - np.roll(polygon, 1, axis=0), axis=1).sum()


@pytest.mark.parametrize(
    "polygons, expected",
    [
        ([square(3, 9)], block(3, 9)),
        ([square(3.004, 8.996)[::-1]], block(3, 9)),
        ([square(1.5, 9.5), square(6.5, 14.5)], block(2, 9) | block(7, 14)),
        ([square(1.5, 9.5), np.roll(square(1.5, 9.5), 1, axis=0)[::-1]], block(2, 9)),
        ([square(1, 20), square(4, 16), square(8, 10)], block(1, 20) & ~block(5, 15) | block(8, 10)),
        ([square(0.5, 20.5), square(4.5, 9.5), square(4.5, 9.5)], block(1, 20) & ~block(5, 9)),
        # A hole in one contour that another crosses, and a hole in both of two that cross.
        (
            [square(0.5, 12.5), square(4.5, 10.5), square(8.5, 20.5)],
            block(1, 12) & ~block(5, 10) | block(9, 20),
        ),
        (
            [square(0.5, 14.5), square(5.5, 20.5), square(7.5, 9.5)],
            (block(1, 14) | block(6, 20)) & ~block(8, 9),
        ),
        # A wall too thin to hold a centre, and a contour that sticks out between centres.
        ([square(1.2, 9.8), square(1.7, 9.3)], block(0, -1)),
        ([np.array([[0.5, 0.5], [9.8, 0.5], [9.2, 9.9], [0.5, 9.9]]), square(4.5, 9.6)], block(1, 9)),
        ([np.array([[4.0, 4]]), np.array([[6.0, 6], [8, 8]])], np.diag(np.isin(range(24), [4, 6, 7, 8]))),
        ([square(-5, 40)], block(0, 23)),
    ],
)
def test_cases_worked_by_hand(polygons, expected):
    assert np.array_equal(fill(polygons, SHAPE), expected)
    assert np.array_equal(fill(polygons[::-1], SHAPE), expected)


@given(st.integers(0, 999))
def test_filling_equals_a_point_in_polygon_test(seed):
    path = pytest.importorskip("matplotlib.path")
    polygons = np.random.default_rng(seed).integers(-40, 200, (2, 7, 2)) / 10 + [0.03141, 0.05772]
    centres = np.indices((15, 12)).reshape(2, -1).T
    first, second = (path.Path(polygon).contains_points(centres) for polygon in polygons)
    assert np.array_equal(fill(list(polygons), (15, 12), xor=True).ravel(), first ^ second)
    assert np.array_equal(fill(list(polygons[:1]), (15, 12)).ravel(), first)


@settings(max_examples=150)
@given(
    arrays(
        bool, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.booleans(), fill=st.nothing()
    ),
    st.integers(0, 3),
)
def test_each_island_is_one_polygon_that_fills_back_exactly(mask, seed):
    mask = np.pad(mask, 1, constant_values=mask[0, 0])
    probability = np.random.default_rng(seed).random((*mask.shape, 1)) if seed else None
    [polygons] = outlines(mask[..., None], probability)
    islands, count = ndimage.label(mask)
    filled = sorted(fill([polygon.round(3)], mask.shape).tobytes() for polygon in polygons)
    assert filled == sorted((islands == island + 1).tobytes() for island in range(count))
    assert not polygons or np.array_equal(fill(polygons, mask.shape), mask)


@pytest.mark.parametrize("radii", [(3.3, 3.3), (5.2, 8.6), (30.4, 12.1), (90, 70)])
def test_outlines_are_as_long_as_the_true_ones(radii):
    size, (a, b) = 2 * int(max(radii)) + 6, sorted(radii, reverse=True)
    centres = size / 2 + np.random.default_rng(0).random((2, 1, 1, 8))
    x, y = np.indices((size, size))[..., None] - centres
    u, v = (0.8 * x + 0.6 * y) / radii[0], (0.8 * y - 0.6 * x) / radii[1]
    true = 4 * a * special.ellipe(1 - (b / a) ** 2)
    lengths = [length(polygon) for [polygon] in outlines(np.hypot(u, v) < 1)]
    assert abs(np.mean(lengths) / true - 1) < 0.025


def test_probabilities_place_an_edge_between_the_centres():
    across = np.arange(40)[:, None, None] + np.zeros((1, 60, 1))
    probability = np.clip(0.5 + (20.2 - across) / 4, 0, 1)
    for given_, edge in ((probability, 20.2), (None, 20.5)):
        [[polygon]] = outlines(probability > 0.5, given_)
        middle = polygon[(polygon[:, 0] > 10) & (np.abs(polygon[:, 1] - 30) < 15)]
        assert middle.size and np.allclose(middle[:, 0], edge, atol=0.01)
