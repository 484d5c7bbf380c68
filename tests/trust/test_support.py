"""Structures that only some atlases have: never drawn, truly absent, or rare."""

import numpy as np
import pytest
from cases import head, like, mean_dice
from scipy import ndimage

import atlasfuse as api


def ball(shape, centre, radius):
    return radius**2 >= ((np.indices(shape).T - centre) ** 2).sum(-1).T


@pytest.mark.parametrize("method", ["auto", "mv", "sba", "jlf"])
def test_a_map_abstains_for_what_was_never_drawn_in_it(method):
    target, truth, atlases = head()
    partial = [(image, like(labels, labels.array * (labels.array == 1))) for image, labels in atlases[:5]]
    result = api.fuse(target, partial + atlases[5:], method=method)
    from_three = api.fuse(target, atlases[5:], method=method).labels.array
    assert mean_dice(result.labels.array, truth.array) > mean_dice(from_three, truth.array) - 0.02
    assert any("1, 2, 3, 4, 5 abstain" in warning for warning in result.warnings)


def test_a_map_whose_patient_lacks_the_organ_votes_against_it():
    target, truth, atlases = head()

    def resected(image, labels):
        gone = ndimage.binary_dilation(labels.array == 1)
        return like(image, np.where(gone, -600, image.array)), like(
            labels, labels.array * (labels.array != 1)
        )

    mixed = [resected(*atlas) for atlas in atlases[:5]] + atlases[5:]
    without, whole = (api.fuse(scan, mixed) for scan in (resected(target, truth)[0], target))
    assert not without.warnings and 1 not in without.labels.array
    assert mean_dice(whole.labels.array == 1, truth.array == 1) > 0.7


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("count", [1, 2])
def test_a_rare_lesion_is_not_invented(count, inside):
    target, truth, atlases = head(10)
    lesion = ball(
        truth.grid.shape, np.add(np.argwhere(truth.array == 1).mean(0), [0, 8 * (not inside), 0]), 3
    )
    marked = [(image, like(labels, np.where(lesion, 77, labels.array))) for image, labels in atlases[:count]]
    result = api.fuse(target, marked + atlases[count:])
    assert 77 not in result.labels.array
    (row,) = (row for row in result.quality["structures"] if row["label"] == 77)
    assert f"only {count} of 10 atlases" in row["reasons"][0]


def test_a_structure_of_two_pieces_keeps_both():
    target, truth, atlases = head()
    both = [
        (image, like(labels, np.isin(labels.array, (1, 2)).astype(np.uint8))) for image, labels in atlases
    ]
    result = api.fuse(target, both)
    pieces, count = ndimage.label(result.labels.array, np.ones((3, 3, 3)))
    assert count == 2 and not result.quality["structures"][0]["review"]
    assert all(np.mean(pieces[truth.array == side] > 0) > 0.65 for side in (1, 2))


def test_the_smallest_drawing_of_a_structure_is_a_drawing():
    grid = api.Grid((24, 24, 24), np.eye(4))
    balls = [(None, api.Volume(ball(grid.shape, 12, radius).astype(np.uint8), grid)) for radius in (4, 7, 9)]
    result = api.fuse(None, balls, method="mv")
    assert not result.warnings and np.array_equal(result.labels.array, balls[1][1].array)
