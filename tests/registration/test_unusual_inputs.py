import numpy as np
import pytest
from cases import cut_small
from registration_cases import as_atlas, dice, labels_of, subject

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.volume import Grid, Volume, in_memory
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.volumes import open_image
from atlasfuse.pipeline import align, handedness
from atlasfuse.register import descent
from atlasfuse.register.scan import Lattice, Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.register.transform import Transform, scaling, whole
from atlasfuse.register.view import View
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

IMAGE, LABELS = subject(0)


def aligned(target, atlases, threads=1):
    return align.align(Inputs([in_memory(target, "target")], atlases), Alignment(), None, Workers(threads))


def test_sections_far_apart_are_registered_as_thick_slices_are():
    def score(spacing):
        grid = Grid((50, 54, 12), scaling(spacing))
        (image, labels), atlas = ([Volume(v.array, grid) for v in subject(s, grid.shape)] for s in (0, 1))
        return dice(labels_of(aligned(image, [as_atlas("a", *atlas)])[0].atlases[0]), labels.array)

    assert score((0.01, 0.01, 10)) > score((1, 1, 6)) - 0.03


def test_structures_of_single_voxels_far_apart():
    image, labels = subject(0, (64, 70, 48))
    marks = np.zeros_like(labels.array)
    marks[9, 10, 6], marks[54, 60, 41] = 1, 2
    notes = aligned(image, [as_atlas(name, image, Volume(marks, image.grid)) for name in "abc"])[1]
    assert min(each["similarity"] for each in notes["atlases"]) > 0.8


def test_threads_to_spare_change_no_bit(monkeypatch):
    monkeypatch.setattr(descent, "_SLAB", 1)
    atlases = [as_atlas(str(seed), *subject(seed)) for seed in (1, 2, 3)]
    (one, notes), (many, again) = (aligned(IMAGE, atlases, threads) for threads in (1, 7))
    assert notes == again
    np.testing.assert_array_equal(
        one.atlases[0].images[0].read().array, many.atlases[0].images[0].read().array
    )


def test_forces_that_are_added_up_in_slabs_are_those_of_the_whole(monkeypatch):
    atlas = as_atlas("a", *subject(1))
    target, scan = Scan.of([in_memory(IMAGE, "target")]), Scan.of(atlas.images)
    view = View(target, scan, Zone.of(atlas.labels.read(), scan))
    lattice = Lattice.over(target, whole(target.grid.shape), target.spacing.max())

    def forces():
        level = descent.Level(view, lattice, Transform(np.eye(4)), last=True)
        return level.forces(level.shifts), len(level.slabs)

    expected, _ = forces()
    cut_small(monkeypatch)
    with Workers(3).as_current():
        found, slabs = forces()
    assert slabs > 2 and np.allclose(found, expected, atol=np.abs(expected).max() / 200)


def test_no_mirror_image_is_searched_for_where_none_could_convince(monkeypatch):
    monkeypatch.delattr(handedness, "mirrored")
    parotid = Volume((LABELS.array == 1).astype(np.uint8), LABELS.grid)
    assert aligned(IMAGE, [as_atlas("a", IMAGE, parotid)])[1]["misfit"] is None


@pytest.mark.parametrize(("cohort", "fits"), [("abdomen", False), ("heart", True)])
def test_hearts_do_not_fit_a_look_alike_in_the_abdomen(shared_data, cohort, fits):
    target = open_image(min((shared_data / cohort / "targets/images").iterdir())).read()
    misfit = aligned(target, open_atlases(shared_data / "heart/atlases")[:4])[1]["misfit"]
    assert misfit is None if fits else "around their structures" in misfit
