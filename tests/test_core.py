import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atlasfuse import METHODS, AtlasfuseError, Grid, LabelScores, Volume
from atlasfuse.catalog import Recipe
from atlasfuse.catalog.base import load
from atlasfuse.core.radius import Radius
from atlasfuse.jobs.phantom import phantom, phantom_grid
from atlasfuse.runtime import limits
from atlasfuse.runtime.jit import kernel, simd, step
from atlasfuse.runtime.jit.types import f32_2d, i16_1d


@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
    st.tuples(*[st.integers(-4, 4)] * 3),
)
def test_a_voxel_keeps_its_place_in_the_world(axes, signs, shift):
    oblique = np.array([[0.9, 0.2, 0, 5], [-0.2, 1.1, 0.1, -7], [0, -0.1, 2.5, 30], [0, 0, 0, 1]])
    volume = Volume(np.arange(1, 61).reshape(3, 4, 5), Grid((3, 4, 5), oblique))
    reindex = np.eye(4)
    reindex[:3] = np.column_stack([np.eye(3)[:, axes] * signs, shift])
    moved = volume.on(Grid((6, 6, 6), oblique @ reindex)).array
    for index in np.ndindex(6, 6, 6):
        source = (reindex @ [*index, 1])[:3].astype(int)
        inside = np.all((source >= 0) & (source < (3, 4, 5)))
        assert moved[index] == (volume.array[tuple(source)] if inside else 0)


def test_another_lattice_is_refused_with_its_cause():
    with pytest.raises(AtlasfuseError, match=r"a.nii is not on the grid.* 1.25 x 1 x 1 mm, not 1 x 1 x 1"):
        Grid((11, 4, 4), np.diag([1.25, 1, 1, 1])).check_on(Grid((11, 4, 4), np.eye(4)), "a.nii")


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 4), st.integers(1, 9)), min_size=1))
def test_scores_gather_entries_in_any_order(entries):
    dense = np.zeros((5, 8))
    for voxel, code, score in entries:
        dense[code, voxel] += score
    dense[3, dense.sum(0) == 0] = 1
    scores = LabelScores.from_entries(np.full((2, 2, 2), 3, np.uint16), *np.array(entries).T)
    assert np.allclose([scores.probability(code).ravel() for code in range(5)], dense / dense.sum(0))
    assert np.array_equal(scores.code_map().ravel(), dense.argmax(0))


def test_radii():
    assert Radius("3mm").voxels((2.5, 0.9, 0.9), (2, 1, 0)) == (1, 3, 3)
    assert Radius("3x2x1").voxels((1, 1, 1), (2, 1, 0)) == (1, 2, 3)
    assert Radius("3x2").voxels((1, 1, 1), (2, 0, 1)) == (0, 3, 2)


def test_a_recipe_gives_its_command_line():
    recipe = Recipe("lwv", "smooth", options={"gain": "3", "window": (2, 2, 1)})
    assert " ".join(recipe.arguments()) == "--method lwv --mrf smooth --gain 3.0 --window 2x2x1"
    assert Recipe.parse("LWV+smooth").name == recipe.name
    assert all(callable(load(stage.function)) for stage in METHODS.values())


def test_threads_honour_slurm_and_cgroups(monkeypatch):
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(limits, "cgroup_settings", lambda *_: ["max 100000", "550000 100000", "-1"])
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert limits.available_threads() == 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert limits.available_threads() == 4


@step
def _exercise(values, out):
    a, b = simd.load(values, (1,), 16), simd.load(values, (20,), 16)
    simd.store(out, (0, 0), simd.multiply_add(a, b, simd.rotate(a)) / simd.splat(4, 16))
    simd.store(out, (1, 0), simd.if_greater(a, b, simd.fold(a, b), simd.inverse_root(simd.magnitude(a))))
    simd.store(out, (2, 0), simd.if_equal(a, b, a + b, a - b))
    out[3, 0], out[3, 1], out[3, 2] = simd.total(a), simd.largest(b), simd.less(a, b)
    simd.move(out, (0, 4), out, (3, 8), 8)


@kernel
def _compiled(values: i16_1d, out: f32_2d) -> None:
    _exercise(values, out)


def test_vector_instructions_do_what_their_definitions_say():
    values = np.random.default_rng(0).choice([-3, -1, 2, 5], 40).astype(np.int16)
    plain, compiled = np.zeros((2, 4, 16), np.float32)
    _exercise(values, plain)
    _compiled(values, compiled)
    assert np.allclose(plain, compiled)
    with pytest.raises(TypeError, match="C-ordered"):
        _compiled(values[::2], compiled)


def test_the_phantom_is_seeded_and_the_same_at_any_size():
    coarse, fine = phantom_grid((40, 44, 30)), phantom_grid((80, 88, 60))
    (image, labels), (again, _), (_, other) = phantom(coarse, 1), phantom(coarse, 1), phantom(coarse, 2)
    assert np.array_equal(image.array, again.array)
    assert not np.array_equal(labels.array, other.array)
    volumes = [np.bincount(v.array.ravel())[1:] * v.grid.voxel_ml for v in (labels, phantom(fine, 1)[1])]
    assert np.allclose(*volumes, rtol=0.2)
    assert np.median(image.array[labels.array == 3]) > 500 > 50 > np.median(image.array[labels.array == 1])
