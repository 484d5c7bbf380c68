"""The same arrays at any spacing cost and score the same; people's scans keep their millimetres."""

import functools

import numpy as np
import pytest
from cases import fuse, head, mean_dice

from atlasfuse import Grid, Volume, compare
from atlasfuse.catalog import Recipe
from atlasfuse.catalog.base import Option
from atlasfuse.core.radius import Radius
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.unit import unit_of
from atlasfuse.errors import UsageError
from atlasfuse.evaluate.runs import structure_runs
from atlasfuse.report.pictures import Contour, cut_planes


def grid(shape, spacing):
    return Grid(shape, np.diag([*spacing, 1.0]).astype(np.float32))


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [
        ((35, 50, 35), (1, 1, 1)),  # a hippocampus
        ((448, 448, 30), (0.4, 0.4, 2)),  # a T2 slab
        ((90, 110, 20), (0.4, 0.4, 2)),  # a crop of it
        ((512, 512, 150), (0.49, 0.49, 0.5)),  # a CT of the head
        ((512, 512, 900), (1.37, 1.37, 2)),  # and of the whole body
        ((600, 600, 400), (0.15, 0.15, 0.15)),  # a cone-beam CT
        ((12, 10, 4), (0.98, 0.98, 2.5)),  # a mask cropped to a lens
        ((2048, 2048, 1), (0.14, 0.14, 1)),  # a radiograph
        ((128, 128, 200), (5.3, 5.3, 5)),  # PET
        ((1, 1, 1), (0.01, 0.01, 0.01)),
    ],
)
def test_a_persons_scan_keeps_its_millimetres(shape, spacing):
    assert unit_of(grid(shape, spacing)) == 1


@pytest.mark.parametrize(
    ("shape", "spacing", "unit"),
    [
        ((192, 192, 96), (0.1, 0.1, 0.1), 0.1),  # a mouse's brain
        ((200, 200, 500), (0.2, 0.2, 0.2), 0.2),  # and its whole body
        ((900, 1200, 600), (0.01, 0.01, 0.01), 0.03),
        ((35, 50, 35), (0.01, 0.01, 10), 0.01),  # sections
        ((100, 100, 1), (0.05, 0.05, 1), 0.05),
        ((35, 50, 35), (10, 10, 10), 10),
    ],
)
def test_other_sizes_have_a_unit_of_their_own(shape, spacing, unit):
    assert unit_of(grid(shape, spacing)) == pytest.approx(unit)


def test_defaults_follow_the_unit_and_stated_lengths_do_not():
    assert Recipe("nlm", unit=1e-5).describe()["search_radius"] == "3e-05mm"
    assert Recipe("nlm", options={"search_radius": "3mm"}, unit=0.05).describe()["search_radius"] == "3mm"
    assert Option("reach", float, "", length=True).default(18, 0.05) == 0.9
    assert Option("rho", float, "").default(18, 0.05) == 18


def test_a_default_radius_is_cut_to_the_limit_and_a_stated_one_is_refused():
    assert Radius("3mm").as_default(1).voxels((2, 0.2, 0.2), (2, 1, 0)) == (1, 10, 10)
    with pytest.raises(UsageError, match="15 voxels here"):
        Radius("3mm").voxels((2, 0.2, 0.2), (2, 1, 0))


@functools.cache
def outcome(name, spacing):
    """The labels, flags and surface Dice of one phantom's arrays at this spacing."""
    target, truth, atlases = head(4, (36, 40, 26))

    def scaled(volume):
        return Volume(volume.array, grid(volume.array.shape, spacing))

    recipe = Recipe.parse(name.removeprefix("segment "))
    stages = {"method": recipe.method, "mrf": recipe.mrf, "refine": recipe.refine}
    pairs = [tuple(map(scaled, atlas)) for atlas in atlases]
    result = fuse(scaled(target), pairs, register=name.startswith("segment"), **stages)
    flagged = {row["label"] for row in result.quality["structures"] if row["review"]}
    surface = np.mean([each.values["surface_dice"] for each in compare(result, scaled(truth))])
    return result.labels.array, (result.misfit, flagged), surface, mean_dice(result.labels.array, truth.array)


RECIPES = "auto", "nlm", "lwsba+full", "jlf", "mv+gp", "mv+blur", "segment lwv"


@pytest.mark.parametrize("edge", [0.01, 10])
@pytest.mark.parametrize("name", RECIPES)
def test_the_same_arrays_give_the_same_at_any_spacing(name, edge):
    (labels, flags, surface, _), person = outcome(name, (edge,) * 3), outcome(name, (1, 1, 1))
    assert mean_dice(labels, person[0]) > 0.99
    assert flags == person[1]
    assert surface == pytest.approx(person[2], abs=0.01)


@pytest.mark.parametrize("name", ["auto", "mv+gp", "mv+blur"])
def test_smoothing_does_not_wear_away_small_structures_in_thick_slices(name):
    (labels, *_, dice), (plain, *_, before) = outcome(name, (1, 1, 8)), outcome("mv", (1, 1, 8))
    assert dice > before or name == "mv+blur"  # which ignores the image
    assert all(np.sum(labels == label) > 0.8 * np.sum(plain == label) for label in np.unique(plain))


@pytest.mark.parametrize("name", RECIPES)
def test_sections_far_apart_lose_little(name):
    # The phantom's voxels are really cubes, so methods that search must lose what lies in other slices.
    person = (1, 1, 8) if name in ("nlm", "segment lwv") else (1, 1, 1)
    assert outcome(name, (0.01, 0.01, 10))[3] > outcome(name, person)[3] - 0.04


def test_sections_far_apart_are_pictured_in_their_own_plane_alone():
    stack = grid((20, 20, 20), (0.1, 0.1, 10)).canonical()
    runs = structure_runs(Segmentation(stack, (Volume(np.ones(stack.shape, np.uint8), stack),)), stack)[1]
    _, side_mm, masks, _ = cut_planes(None, stack, [Contour(runs, "")])
    assert list(masks) == [0] and 2 < side_mm < 5
