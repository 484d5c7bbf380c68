"""Defaults follow the anatomy's size, so the unit of the header changes nothing."""

import numpy as np
import pytest
from refinement_cases import blobs, dice

import atlasfuse
from atlasfuse import Grid, Volume


def labelled(spacing, **recipe):
    """The labels and the truth of the same arrays, at any spacing."""
    case, truth = blobs(3, (8, 30, 32))
    grid = Grid(case.shape[::-1], np.diag([*spacing, 1.0]))
    pairs = zip(case.images[:, 0], case.codes, strict=True)
    atlases = [(Volume(image.T, grid), Volume(codes.T, grid)) for image, codes in pairs]
    return atlasfuse.fuse(Volume(case.target[0].T, grid), atlases, threads=1, **recipe).labels.array.T, truth


@pytest.mark.parametrize(
    "recipe",
    [
        {"method": "nlm"},
        {"method": "rf", "trees": 4},
        {"method": "mv", "mrf": "full"},
        {"method": "mv", "refine": "gp", "preset": "paper"},
        *({"method": "mv", "refine": name} for name in ("gp", "spectral", "blur")),
    ],
    ids=lambda recipe: "+".join(map(str, recipe.values())),
)
def test_a_mouse_and_a_giant_get_a_persons_labels(recipe):
    person, *others = (labelled((edge, edge, 1.5 * edge), **recipe)[0] for edge in (1, 0.1, 0.002, 20))
    for other in others:
        np.testing.assert_array_equal(other, person)


@pytest.mark.parametrize("name", ["gp", "spectral", "blur"])
def test_very_thick_slices_do_not_widen_the_smoothing(name):
    thick, usual = (dice(*labelled(s, method="mv", refine=name)) for s in ((0.01, 0.01, 10), (1, 1, 20)))
    assert thick == pytest.approx(usual, abs=0.01)
    assert thick > dice(*labelled((1, 1, 1), method="mv")) - 0.02
