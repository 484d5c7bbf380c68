"""Planning and applying the network, which need no PyTorch."""

import json
from dataclasses import replace

import numpy as np
import pytest
from network_cases import grid, organs, random_model, reoriented, tiny_plan
from scipy import ndimage, special

from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.learn.network import Model, Plan, Scan, plan, predict
from atlasfuse.learn.network.patches import Teacher
from atlasfuse.learn.network.scans import Image
from atlasfuse.runtime.workers import Workers


def slow_logits(model, image):
    """The network from its definition, on a whole (C, Z, Y, X) array."""
    w = model.weights

    def convolve(x, layer):
        y = np.array(
            [
                sum(ndimage.correlate(a, k, mode="constant") for a, k in zip(x, kernels, strict=True))
                for kernels in w[f"{layer.name}.kernel"]
            ]
        )[:, :: layer.stride[0], :: layer.stride[1], :: layer.stride[2]]
        gain, bias, mean, variance = (
            w[f"{layer.name}.{part}"][:, None, None, None] for part in ("gain", "bias", "mean", "variance")
        )
        return np.maximum((y - mean) / np.sqrt(variance + 1e-5) * gain + bias, 0)

    def through(x, level, *below):
        x = convolve(convolve(x, level.enter), level.encode)
        if below:
            risen = np.einsum("izyx,ioabc->ozaybxc", through(x, *below), w[f"{below[0].rise}.kernel"])
            x = x + risen.reshape(x.shape)
        return convolve(x, level.decode)

    features = through(image.astype(float), *model.plan.levels)
    return np.einsum("kf,fzyx->kzyx", w["head0.matrix"], features) + w["head0.bias"][:, None, None, None]


def noise(shape, spacing=(1, 1, 1), seed=0):
    return Volume(np.random.default_rng(seed).random(shape, np.float32), grid(shape, spacing))


def dense(scores, classes):
    return np.array([scores.probability(code) for code in range(classes)])


@pytest.mark.parametrize(("depths", "strides"), [((3, 3, 3), (1, 2, 2)), ((1, 1, 3), (1, 1, 1))])
def test_probabilities_follow_the_definition(depths, strides):
    model = random_model(
        tiny_plan(widths=(16, 16, 32), depths=depths, strides=strides, hounsfield=(False, True))
    )
    channels = [noise((8, 12, 20)), noise((8, 12, 20), seed=1)]
    expected = special.softmax(slow_logits(model, Image(channels, model.plan).at(np.indices((8, 12, 20)))), 0)
    [scores] = predict(model, channels, Workers(1))
    assert (scores.code_map() == expected.argmax(0)).all() and scores.code_map().std() > 0
    np.testing.assert_allclose(dense(scores, 3), expected, atol=0.011)


def test_of_many_labels_the_likeliest_are_kept():
    model, image = random_model(tiny_plan(classes=(143,))), noise((4, 8, 8))
    logits = slow_logits(model, Image([image], model.plan).at(np.indices((4, 8, 8))))
    [scores] = predict(model, [image], Workers(1))
    wanted = (logits >= np.sort(logits, 0)[-6]) & (logits > logits.max(0) + np.log(0.005))
    assert ((dense(scores, 143) > 0) == wanted).all() and wanted.sum(0).max() == 6


def test_logits_are_interpolated_to_finer_voxels():
    model, image = random_model(tiny_plan(spacing=(2, 2, 2))), noise((8, 16, 24))
    coarse = slow_logits(model, Image([image], model.plan).at(np.indices((4, 8, 12)) * 2 + 0.5))
    expected = special.softmax(ndimage.zoom(coarse, (1, 2, 2, 2), order=1, mode="nearest", grid_mode=True), 0)
    np.testing.assert_allclose(dense(predict(model, [image], Workers(1))[0], 3), expected, atol=0.011)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_threads_storage_gain_and_a_box_change_nothing(axes, monkeypatch):
    monkeypatch.setattr("atlasfuse.learn.network.layers._PIECE", 500_000)
    model = random_model(tiny_plan(axes=axes, spacing=(1.2, 1.2, 1.2), classes=(3, 2)))
    image = noise((9, 45, 14))
    whole = predict(model, [image], Workers(1))
    other = predict(model, [reoriented(Volume(image.array * 64, image.grid))], Workers(3))
    for one, two, classes in zip(whole, other, (3, 2), strict=True):
        assert one.base.shape == (9, 45, 14) and (dense(one, classes) == dense(two, classes)).all()
    box = slice(2, 7), slice(20, 25), slice(0, 9)
    part = predict(model, [image], Workers(1), box)[0]
    np.testing.assert_allclose(dense(part, 3), dense(whole[0], 3)[:, *box], atol=0.02)


def test_the_network_reads_its_own_axes():
    model, image = random_model(tiny_plan()), noise((6, 8, 10))
    turned = Volume(image.array.transpose(1, 2, 0), grid((8, 10, 6)))
    found = predict(Model(replace(model.plan, axes=(2, 0, 1)), model.weights), [turned], Workers(1))[0]
    expected = dense(predict(model, [image], Workers(1))[0], 3)
    assert (dense(found, 3) == expected.transpose(0, 2, 3, 1)).all()


def test_a_mirrored_scan_gets_mirrored_and_exchanged_labels():
    model, image = random_model(tiny_plan(mirror=((0, 2, 1),))), noise((4, 8, 12))
    plain, mirrored = (
        dense(predict(model, [Volume(array, image.grid)], Workers(1))[0], 3)
        for array in (image.array, image.array[..., ::-1])
    )
    np.testing.assert_allclose(mirrored[[0, 2, 1], ..., ::-1], plain, atol=1e-4)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_blank_and_missing_voxels_give_probabilities(value):
    image = noise((1, 5, 3))
    for array in (np.where(image.array > 0.5, value, image.array), np.full((1, 5, 3), value)):
        [scores] = predict(random_model(tiny_plan()), [Volume(array, image.grid)], Workers(1))
        np.testing.assert_allclose(dense(scores, 3).sum(0), 1, atol=1e-5)


def test_misfits_are_refused():
    model = random_model(tiny_plan())
    with pytest.raises(AtlasfuseError, match="do not fit"):
        Model(tiny_plan(classes=(4,)), model.weights)
    with pytest.raises(AtlasfuseError, match="the scan has 2"):
        predict(model, [noise((4, 4, 4))] * 2, Workers(1))
    with pytest.raises(AtlasfuseError, match="nothing to learn"):
        plan([Scan([noise((4, 4, 4))], [None])], [3])


@pytest.mark.parametrize(
    ("shape", "spacing", "first", "thick"),
    [
        ((20, 32, 32), (1, 1, 1), 0, False),
        ((6, 32, 32), (5, 1, 1), 0, True),
        ((32, 6, 32), (1, 5, 1), 1, True),
        ((32, 32, 1), (1, 1, 0.1), 2, True),
    ],
)
def test_the_plan_follows_the_voxels(shape, spacing, first, thick):
    found = plan([organs(seed, shape, spacing) for seed in range(3)], [3])
    assert (found.axes[0], found.thick, found.spacing[1:]) == (first, thick, (1, 1))
    assert found.depths[0] == (1 if thick else 3) and not np.mod(found.patch, found.unit).any()
    assert min(shape) > 1 or (set(found.depths) == {1} and found.patch[0] == 1)
    assert Plan.from_json(json.loads(json.dumps(found.to_json()))) == found


def test_large_structures_get_coarser_voxels():
    assert 1.2 < plan([organs(0, (1, 200, 200))], [3]).spacing[1] < 4


def test_only_symmetric_labels_are_mirrored():
    twins = [organs(seed, radii=(0.3, 0.3)) for seed in range(3)]
    assert plan(twins, [3]).mirror == ((0, 2, 1),)
    one_of_two = [Scan(s.channels, [Volume(s.codes[0].array % 2, s.grid)]) for s in twins]
    assert plan(one_of_two, [2]).mirror is None
    assert plan([organs(seed) for seed in range(3)], [3]).mirror is None


def test_turned_scans_widen_the_rotations():
    assert plan([organs(seed) for seed in range(3)], [3]).turn == 0.2
    turned = [organs(0, turn=angle) for angle in (-0.8, 0.8)]
    assert plan(turned, [3]).turn == pytest.approx(0.8, abs=0.08)


def test_patches_keep_labels_on_their_structures_and_sides():
    scan = organs(0, (12, 32, 32), (2, 1, 1), radii=(0.3, 0.3))
    teacher = Teacher(replace(scan, undrawn=[(0, 2)]), tiny_plan(patch=(16, 32, 32), mirror=((0, 2, 1),)))
    undrawn = set()
    for seed in range(12):
        image, [codes], hidden, *_ = teacher.example(np.random.default_rng(seed), False)
        assert set(np.unique(codes)) <= {0, 1, 2, ABSTAIN}
        assert np.nonzero(codes == 1)[2].mean() < np.nonzero(codes == 2)[2].mean()
        assert image[0][codes == hidden.argmax()].mean() > image[0][codes == 3 - hidden.argmax()].mean()
        assert np.percentile(image[0][codes == 1], 20) > np.percentile(image[0][codes == 0], 80)
        undrawn.add(hidden.argmax())
    assert undrawn == {1, 2}


def test_a_mirror_image_does_not_teach_a_structure_without_a_twin():
    teacher = Teacher(organs(0), tiny_plan(patch=(8, 32, 32), mirror=((0, 1, 0),)))
    examples = [teacher.example(np.random.default_rng(seed), False) for seed in range(8)]
    assert {(2 in each.codes, each.undrawn[0, 2]) for each in examples} == {(True, False), (False, True)}
