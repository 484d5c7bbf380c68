from dataclasses import replace

import numpy as np
import pytest
from registration_cases import as_atlas, dice, labels_of, motion, moved, restored, subject
from scipy import ndimage

from atlasfuse import api
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import label_map
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume, in_memory
from atlasfuse.errors import AtlasfuseError, collected_warnings
from atlasfuse.io import store
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.volumes import open_image
from atlasfuse.pipeline import align
from atlasfuse.register.pair import FAILED, Pair
from atlasfuse.register.settings import Alignment
from atlasfuse.register.transform import scaling, whole
from atlasfuse.runtime.workers import Workers

IMAGE, LABELS = subject(0)


def inputs(atlases, *target):
    return Inputs([in_memory(image, "target") for image in target or [IMAGE]], atlases)


def register(atlases, *target, threads=1, select=None, **options):
    return align.align(inputs(atlases, *target), Alignment(**options), select, Workers(threads))[0].atlases


def cropped(volumes, *box):
    return [volume.crop(tuple(slice(*side) for side in box)) for volume in volumes]


def with_values(array):
    return Volume(array, IMAGE.grid)


@pytest.mark.parametrize(("degrees", "inverted"), [(12, False), (100, True)])
def test_a_known_warp_is_recovered_to_half_a_voxel_without_folds(degrees, inverted):
    image, labels = (v.on(v.grid.canonical()) for v in subject(0, (50, 54, 38)))
    points = np.indices(image.grid.shape, float)
    points += 2.5 * np.sin(np.roll(points, 1, 0) / 9)
    target = ndimage.map_coordinates(image.array, points, float, order=1, mode="nearest")
    inside = ndimage.map_coordinates(labels.array, points, order=0) > 0
    atlas = as_atlas("a", *moved((image, labels), motion((300, -80, 45), degrees, 1.1)))
    given = inputs([atlas], Volume(2000 - target if inverted else target, image.grid))
    [kept], notes = align.register(given, Alignment(), None, Workers(1))
    own = Volume(image.array, atlas.images[0].grid)
    ramps = [Volume(ramp, own.grid).on(own.grid.canonical()).array for ramp in np.indices(image.grid.shape)]
    found = kept.final.transform.image(np.array(ramps), whole(image.grid.shape))
    assert np.linalg.norm(found - points, axis=0)[inside].mean() < 0.5
    assert notes["atlases"][0]["negative_jacobians"] == 0
    assert notes["atlases"][0]["other_contrast"] == [inverted]


def test_a_mouse_is_registered_as_a_person_is():
    def labels(scale):
        target = moved([IMAGE], motion(scale=scale))[0]
        return labels_of(register([as_atlas("a", *moved(subject(1), motion(scale=scale)))], target)[0])

    assert dice(labels(1 / 100), labels(1)) > 0.99


def test_atlases_of_another_contrast_are_fused_as_well_as_those_of_the_same():
    (image, labels), *atlases = (subject(seed, (50, 54, 38)) for seed in range(4))

    def score(array):
        result = api.fuse(Volume(array, image.grid), atlases, method="lwv", register=True)
        return dice(label_map(result.segmentation).on(labels.grid).array, labels.array)

    assert (
        score(np.interp(image.array, (-1000, -100, 60, 700), (0, 900, 400, 50))) > score(image.array) - 0.02
    )


def test_an_atlas_that_strays_is_brought_back_by_the_others(monkeypatch):
    place = Pair.place

    def misled(pair, **options):
        fit = place(pair, **options)
        if pair.guide or pair.atlas.digest != pair.target.digest:
            return fit
        return replace(fit, transform=fit.transform.then(scaling(1, (0, 14, 9))), similarity=0.3)

    monkeypatch.setattr(Pair, "place", misled)
    found, notes = align.align(
        inputs([as_atlas(str(s), *subject(s)) for s in range(4)]), Alignment(), None, Workers(1)
    )
    assert [each["retried"] for each in notes["atlases"]] == [True, False, False, False]
    assert dice(labels_of(found.atlases[0]), LABELS.array) > 0.95


def test_a_stripped_atlas_keeps_off_the_skin_of_a_whole_head():
    random, places = np.random.default_rng(0), np.indices((56, 56, 56)) - 27.5
    radius = np.linalg.norm(places / np.reshape([1, 1.1, 0.9], (3, 1, 1, 1)), axis=0)
    tissue = 100 + 300 * ndimage.gaussian_filter(random.normal(size=radius.shape), 2)
    skull = np.interp(radius, (19, 20, 21, 23, 24), (10, 10, 200, 200, 0)) + random.normal(0, 2, radius.shape)
    grid, brain = Grid(radius.shape, np.diag([3.0, 3, 3, 1])), radius < 19
    head, labels = Volume(np.where(brain, tissue, skull), grid), Volume(brain.astype(np.uint8), grid)
    stripped = Volume(tissue * brain, grid)
    for atlas, target in (stripped, head), (head, stripped):
        [found] = register([as_atlas("a", *moved((atlas, labels), motion(scale=1.15)))], target)
        assert dice(labels_of(found), labels.array) > 0.95


def test_a_target_of_other_anatomy_is_a_misfit():
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).random((60, 60, 50)), 1.5)
    target = Volume(blobs, Grid(blobs.shape, np.diag([4.0, 4, 4, 1])))
    with pytest.raises(AtlasfuseError, match="same part of the body"):
        api.fuse(target, [subject(seed, (50, 54, 38)) for seed in (1, 2, 3)], method="mv", register=True)


def test_a_target_mask_chooses_between_two_likenesses(tmp_path):
    grid = IMAGE.grid.crop((slice(0, 60), slice(0, 32), slice(0, 22)))
    twins, atlas = Volume(np.concatenate([IMAGE.array] * 2), grid), as_atlas("a", IMAGE, LABELS)
    for half in (slice(0, 30), slice(30, 60)):
        mask = Volume(np.zeros(grid.shape, np.uint8), grid)
        mask.array[half] = 1
        assert (
            dice(labels_of(register([atlas], twins, target_mask=mask, work=tmp_path)[0])[half], LABELS.array)
            > 0.9
        )
    with pytest.raises(AtlasfuseError, match="marks no voxel"):
        register([atlas], target_mask=with_values(0 * LABELS.array))


@pytest.mark.parametrize("named", [False, True])
def test_a_mirrored_atlas_has_its_sides_exchanged(named):
    names = {1: Structure("Lt Parotid"), 2: Structure("Parotid_R"), 3: Structure("Jaw")} if named else {}
    atlas = as_atlas("a", IMAGE, Segmentation(LABELS.grid, (LABELS,), names, named))
    target, truth = (with_values(volume.array[::-1]) for volume in (IMAGE, LABELS))
    found, notes = align.align(inputs([atlas], target), Alignment(mirror=True), None, Workers(1))
    assert [(each.name, each.subject) for each in found.atlases] == [("a", "a"), ("a_mirrored", "a")]
    assert notes["mirror"] == {1: 2, 2: 1, 3: 3}
    assert dice(labels_of(found.atlases[1]), np.array([0, 2, 1, 3])[truth.array]) > 0.95


def test_a_structure_on_one_side_only_is_not_mirrored():
    with pytest.raises(AtlasfuseError, match="nothing on the other side answers to label 1"):
        register([as_atlas("a", IMAGE, with_values(LABELS.array * (LABELS.array != 2)))], mirror=True)


def test_fields_of_view_may_differ_and_coverage_says_where_data_end():
    part = cropped((IMAGE, LABELS), (0, 17), (4, 32), (3, 22))
    [found] = register([as_atlas("part", *moved(part, motion((-90, 0, 200))))])
    inside = Volume(np.ones(part[0].grid.shape, bool), part[0].grid).on(IMAGE.grid).array
    covered = found.coverage.read().array
    assert np.mean(covered == inside) > 0.95
    np.testing.assert_array_equal(np.isfinite(found.images[0].read().array), covered)
    assert dice(labels_of(found), LABELS.array * inside) > 0.9
    [found] = register([as_atlas("whole", *moved((IMAGE, LABELS), motion((50, 0, 0))))], part[0])
    assert dice(labels_of(found), part[1].array) > 0.9


def test_storage_order_and_threads_change_no_bit():
    target = moved([IMAGE], motion((0.3, 7, 1), 9))[0]
    atlases = [moved(subject(seed), motion((11.1 * seed, 5, 0), 4 * seed)) for seed in (1, 2)]
    plain = register([as_atlas(str(i), *atlas) for i, atlas in enumerate(atlases)], target)
    turned = [
        as_atlas("x", restored(i, (2, 0, 1), (0,)), restored(s, (1, 0, 2), (1, 2))) for i, s in atlases[::-1]
    ]
    other = register(turned, restored(target, (1, 2, 0), (0, 1)), threads=2)[::-1]
    for a, b in zip(plain, other, strict=True):
        np.testing.assert_array_equal(a.images[0].read().array, b.images[0].read().on(target.grid).array)
        np.testing.assert_array_equal(labels_of(a), label_map(b.labels.read()).on(target.grid).array)


def test_mri_with_its_own_scale_missing_values_and_a_telling_second_channel():
    blank, mri = with_values(np.zeros(IMAGE.grid.shape)), np.clip(IMAGE.array + 200.0, 0, 600)
    holed = np.where(np.indices(mri.shape)[2] < 3, np.nan, 1e4 * mri)
    atlas = as_atlas("mri", *moved([blank, LABELS, with_values(holed)], motion((20, 0, 9), -10)))
    [found] = register([atlas], blank, with_values(mri))
    assert len(found.images) == 2
    assert dice(labels_of(found), LABELS.array) > 0.9


@pytest.mark.parametrize("slices", [1, 2, 5])
def test_a_slice_or_a_thin_slab(slices):
    image, labels = cropped(subject(0, (64, 70, 22)), (0, 64), (0, 70), (11, 11 + slices))
    [found] = register([as_atlas("slab", *moved((image, labels), motion((30, -12, 70), 10)))], image)
    assert dice(labels_of(found), labels.array) > 0.9


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sagittal_or_coronal_slice(axis):
    box = [(0, 64), (0, 70), (0, 60)]
    box[axis] = (16, 17) if axis == 0 else (34, 35)
    image, labels = cropped(subject(0, (64, 70, 60)), *box)
    [found] = register([as_atlas("slice", *moved((image, labels), motion((30, -12, 70))))], image)
    assert dice(labels_of(found), labels.array) > 0.9


def test_overlapping_named_structures_stay_whole():
    inner, outer = LABELS.array == 3, ndimage.binary_dilation(LABELS.array == 3)
    layers = moved(
        [with_values(inner * np.uint32(70000)).trimmed(), with_values(outer * np.uint8(2))], motion((9, 9, 9))
    )
    image = moved([IMAGE], motion((9, 9, 9)))[0]
    names = {70000: Structure("Jaw"), 2: Structure("Jaw_margin")}
    [found] = register([as_atlas("named", image, Segmentation(image.grid, tuple(layers), names, True))])
    result = found.labels.read()
    assert result.named and result.structures == names
    assert dice(label_map(result, [70000]).on(IMAGE.grid).array, inner * 70000) > 0.95
    assert dice(label_map(result, [2]).on(IMAGE.grid).array, outer * 2) > 0.95


def test_failures_are_retried_then_named_also_from_the_work_folder(tmp_path, monkeypatch):
    noise = with_values(np.random.default_rng(0).permutation(IMAGE.array.ravel()).reshape(IMAGE.grid.shape))
    atlases = [
        as_atlas("good", *subject(1)),
        as_atlas("prone", *moved((IMAGE, LABELS), motion(degrees=180))),
        as_atlas("noise", noise, LABELS),
        as_atlas("blank", with_values(0 * IMAGE.array), LABELS),
        as_atlas("unlabelled", IMAGE, with_values(0 * LABELS.array)),
    ]
    with collected_warnings() as first:
        found = register(atlases, work=tmp_path)
    assert [atlas.name for atlas in found] == ["good", "prone"]
    assert dice(labels_of(found[1]), LABELS.array) > 0.9
    assert [message.split()[1] for message in first] == ["prone", "noise", "blank", "unlabelled"]
    monkeypatch.delattr(Pair, "similarity")
    with collected_warnings() as again:
        kept = register(atlases, work=tmp_path)
    assert again == first
    np.testing.assert_array_equal(kept[0].images[0].read().array, found[0].images[0].read().array)
    monkeypatch.undo()
    with pytest.raises(AtlasfuseError, match="no atlas could be registered to target; of noise"):
        register(atlases[2:], work=tmp_path)


def test_the_work_folder_follows_content_and_options_and_mends_itself(tmp_path):
    def count(atlas, **options):
        register([atlas], work=tmp_path, **options)
        return len(list(tmp_path.rglob("*.npz")))

    image, labels = subject(1)
    steps = count(as_atlas("a", image, labels))
    sizes = {file: file.stat().st_size for file in tmp_path.rglob("*.npz")}
    assert count(as_atlas("renamed", restored(image, (2, 1, 0), (0,)), labels)) == steps
    assert count(as_atlas("a", image, labels), resolution=12) == steps + 1
    assert count(as_atlas("a", *subject(2))) == 2 * steps + 1
    for file in sizes:
        file.write_bytes(file.read_bytes()[:100])
    count(as_atlas("a", image, labels))
    assert {file: file.stat().st_size for file in sizes} == sizes


def test_selection_keeps_the_most_similar_and_deforms_no_other(tmp_path):
    atlases = [as_atlas(str(seed), *subject(seed)) for seed in (1, 0, 2)]
    assert [atlas.name for atlas in register(atlases, select=1, work=tmp_path)] == ["0"]
    assert sum(file.stat().st_size > 10_000 for file in tmp_path.rglob("*.npz")) == 1


def test_selection_loses_no_named_structure():
    def named(seed, name):
        image, labels = subject(seed)
        layer = Volume((labels.array == 3).astype(np.uint8), labels.grid)
        return as_atlas(str(seed), image, Segmentation(labels.grid, (layer,), {1: Structure(name)}, True))

    found = register([named(0, "Jaw"), named(1, "JAW"), named(2, "Rare")], select=1)
    assert [atlas.name for atlas in found] == ["0", "2"]


def test_an_atlas_that_fails_in_the_end_gives_way_to_the_next(monkeypatch):
    deform = Pair.deform
    monkeypatch.setattr(
        Pair, "deform", lambda p, *a: FAILED if p.atlas.digest == p.target.digest else deform(p, *a)
    )
    with collected_warnings() as warnings:
        found = register([as_atlas(str(seed), *subject(seed)) for seed in (0, 1)], select=1)
    assert [atlas.name for atlas in found] == ["1"]
    assert "Atlas 0 could not be registered: its similarity" in warnings[0]


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Pair, "refine", MemoryError()), (store.np, "savez", OSError(28, "No space"))],
)
def test_a_lack_of_resources_is_neither_blamed_on_an_atlas_nor_remembered(
    tmp_path, monkeypatch, owner, name, error
):
    def fail(*_, **__):
        raise error

    atlases = [as_atlas("a", *subject(1))]
    with monkeypatch.context() as patch, collected_warnings() as warnings:
        patch.setattr(owner, name, fail)
        with pytest.raises((type(error), AtlasfuseError), match=r"^$|No space"):
            register(atlases, work=tmp_path)
    assert not warnings
    after, clean = (register(atlases, work=work)[0].images[0].read().array for work in (tmp_path, None))
    np.testing.assert_array_equal(after, clean)


@pytest.mark.parametrize(
    ("atlas", "target", "message"),
    [
        (replace(as_atlas("a", IMAGE, LABELS), images=()), IMAGE, "atlas a has 0 image"),
        (
            as_atlas("a", IMAGE, *moved([LABELS], motion((2, 0, 0)))),
            IMAGE,
            "2 mm away. The files of one atlas",
        ),
        (as_atlas("a", *cropped((IMAGE, LABELS), (0, 30), (0, 32), (9, 10))), IMAGE, "both must be 3D"),
        (as_atlas("a", IMAGE, LABELS), with_values(np.full(IMAGE.grid.shape, np.nan)), "target is blank"),
        (as_atlas("a", IMAGE, LABELS), *moved([IMAGE], motion(scale=1e-3)), "check the voxel sizes"),
    ],
)
def test_refusals(atlas, target, message):
    with pytest.raises(AtlasfuseError, match=message):
        register([atlas], target)


@pytest.mark.parametrize(("cohort", "case"), [("hippocampus", "hippocampus_017"), ("headneck", "pt_030")])
def test_real_scans_fit_about_as_well_as_the_reference_registrations(shared_data, cohort, case):
    folder = shared_data / cohort / "registered" / case
    truth, target = open_image(folder / "truth.nii.gz").read().array, open_image(folder / "target.nii.gz")
    ours = register(open_atlases(shared_data / cohort / "atlases")[:3], target.read())
    scores = [
        [dice(labels_of(atlas), truth) for atlas in atlases] for atlases in (ours, open_atlases(folder)[:3])
    ]
    assert len(ours) == 3
    assert np.mean(scores[0]) > np.mean(scores[1]) - 0.01
