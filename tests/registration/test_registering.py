import signal
from dataclasses import replace

import numpy as np
import pytest
from registration_cases import as_atlas, dice, labels_of, motion, moved, restored, subject
from scipy import ndimage

from atlasfuse.core.layers import label_map
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Volume, in_memory
from atlasfuse.errors import AtlasfuseError, collected_warnings
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.volumes import open_image
from atlasfuse.pipeline import align
from atlasfuse.register.greedy import Greedy
from atlasfuse.register.pair import FAILED, Pair
from atlasfuse.runtime.workers import Workers

IMAGE, LABELS = subject(0)


def register(atlases, *target, threads=1, **options):
    channels = [in_memory(image, "target") for image in target or [IMAGE]]
    return align.warped(
        align.register(channels, atlases, workers=Workers(threads), **options), channels[0].grid
    )


def cropped(volumes, *box):
    return [volume.crop(tuple(slice(*side) for side in box)) for volume in volumes]


def with_values(array):
    return Volume(array, IMAGE.grid)


def test_a_known_deformation_is_undone():
    image, labels = subject(0, (40, 44, 30))
    points = np.indices(image.grid.shape, float)
    points += 1.6 * np.sin(np.roll(points, 1, 0) / 5)
    bent = [
        Volume(ndimage.map_coordinates(v.array, points, order=order, mode="nearest"), v.grid)
        for v, order in ((image, 1), (labels, 0))
    ]
    assert dice(bent[1].array, labels.array) < 0.7
    [found] = register([as_atlas("bent", *moved(bent, motion((300, -80, 45), 12, 1.1)))], image)
    assert dice(labels_of(found), labels.array) > 0.85


def test_fields_of_view_may_differ_and_coverage_says_where_data_end():
    part = cropped((IMAGE, LABELS), (0, 17), (4, 32), (3, 22))
    [found] = register([as_atlas("part", *moved(part, motion((-90, 0, 200))))])
    inside = Volume(np.ones(part[0].grid.shape, bool), part[0].grid).on(IMAGE.grid).array
    covered = found.coverage.read().array
    assert np.mean(covered == inside) > 0.97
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
    assert dice(result.layers[0].on(IMAGE.grid).array, inner * 70000) > 0.95
    assert dice(result.layers[1].on(IMAGE.grid).array, outer * 2) > 0.95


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
    monkeypatch.delattr(Greedy, "_start")
    with collected_warnings() as again:
        kept = register(atlases, work=tmp_path)
    assert again == first
    np.testing.assert_array_equal(kept[0].images[0].read().array, found[0].images[0].read().array)
    with pytest.raises(AtlasfuseError, match="no atlas could be registered to target; of noise"):
        register(atlases[2:], work=tmp_path)


def test_the_work_folder_follows_content_and_options_and_mends_itself(tmp_path):
    def count(atlas, **options):
        register([atlas], work=tmp_path, **options)
        return len(list(tmp_path.rglob("*.npz")))

    image, labels = subject(1)
    assert count(as_atlas("a", image, labels)) == 2
    assert count(as_atlas("renamed", restored(image, (2, 1, 0), (0,)), labels)) == 2
    assert count(as_atlas("a", image, labels), resolution=12) == 3
    assert count(as_atlas("a", *subject(2))) == 5
    sizes = {file: file.stat().st_size for file in tmp_path.rglob("*.npz")}
    for file in sizes:
        file.write_bytes(file.read_bytes()[:100])
    count(as_atlas("a", image, labels))
    assert sum(file.stat().st_size == size for file, size in sizes.items()) == 2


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


def test_an_atlas_whose_deformable_step_breaks_down_gives_way_to_the_next(monkeypatch):
    deform = Pair.deform
    monkeypatch.setattr(
        Pair, "deform", lambda p, *a: FAILED if p.atlas.digest == p.target.digest else deform(p, *a)
    )
    with collected_warnings() as warnings:
        found = register([as_atlas(str(seed), *subject(seed)) for seed in (0, 1)], select=1)
    assert [atlas.name for atlas in found] == ["1"]
    assert "Atlas 0 could not be registered: the deformable step" in warnings[0]


@pytest.mark.parametrize("ending", [signal.SIGSEGV, signal.SIGKILL])
def test_a_crash_in_the_library_is_survived_but_a_kill_drops_no_atlas(monkeypatch, ending):
    start = Greedy._start

    def doomed(greedy):
        monkeypatch.undo()
        process = start(greedy)
        process.send_signal(ending)
        return process

    monkeypatch.setattr(Greedy, "_start", doomed)
    if ending == signal.SIGKILL:
        with pytest.raises(AtlasfuseError, match="ran out of memory"):
            register([as_atlas("a", IMAGE, LABELS)])
    else:
        assert dice(labels_of(register([as_atlas("a", IMAGE, LABELS)])[0]), LABELS.array) > 0.9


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
