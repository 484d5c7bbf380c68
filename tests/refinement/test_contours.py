import numpy as np
import pytest
from refinement_cases import ONE

from atlasfuse.refine.contours import contour_map, strongest_face
from atlasfuse.refine.half_discs import add_gradients
from atlasfuse.refine.textons import filter_bank, textons


def contours_of(image, spacing=(1, 1, 1), scale=1.0, **settings):
    channels = np.asarray(image, np.int16)[None]
    return contour_map(channels, np.ones(image.shape, bool), spacing, scale=scale, workers=ONE, **settings)


@pytest.mark.parametrize("spacing", [(1, 1), (0.7, 1.3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_are_chi_squared_distances_of_half_discs(spacing, axis):
    random = np.random.default_rng(0)
    classes = random.integers(5, size=(1, 7, 40), dtype=np.uint8)
    bins = random.multinomial(100, np.ones(6) / 6, 5).astype(np.int16)
    needed = random.random(classes.shape) < 0.9
    needed[0, 3] = True  # longer than one chunk
    discs = [(2.0, 22.5), (3.1, -22.5), (3.0, 0)]
    found = np.zeros(classes.shape, np.float32)
    add_gradients(classes, bins, needed, spacing, discs, 1.0, {axis: found}, ONE)

    expected, padded = np.zeros(classes.shape), bins[np.pad(classes[0], 8, "edge")]
    for _, y, x in np.argwhere(needed):
        centre = np.array([y, x]) + 8 + np.eye(2)[axis] / 2
        mm = (np.moveaxis(np.indices(padded.shape[:2]), 0, -1) - centre) * spacing
        for radius, turn in discs:
            angle = np.radians(turn + 90 * (axis == 0))
            side = (mm @ [np.sin(angle), np.cos(angle)]) * (np.linalg.norm(mm, axis=-1) <= radius)
            g, h = (padded[half].sum(0) / padded[half].sum() for half in (side < -1e-9, side > 1e-9))
            expected[0, y, x] += 0.5 * np.sum((g - h) ** 2 / (g + h)) / len(discs)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("axis", range(3))
def test_a_step_is_strongest_on_its_own_face(axis):
    image = np.random.default_rng(1).normal(0, 20, (12, 12, 12)) + 500 * (np.indices((12, 12, 12))[axis] > 6)
    contours = contours_of(image)
    assert (contours[axis].argmax(axis) == 6).all()
    assert contours.min() >= 0 and contours.max() <= 1
    assert set(np.argsort(np.moveaxis(strongest_face(contours), axis, 0).mean((1, 2)))[-2:]) == {6, 7}


def test_slices_stay_apart_unless_they_are_coupled():
    image = 500 * (np.indices((6, 8, 8))[0] > 2)
    assert not contours_of(image, across_slices=False).any()


def test_texture_alone_makes_a_contour():
    y, x = np.indices((48, 48))
    stripes = 1000 * (np.where(x < 24, y, x) % 2)  # the same histogram on both sides
    profile = contours_of(stripes[None], scale=3.0)[2, 0, 12:-12].mean(0)
    assert abs(profile[8:-8].argmax() + 8 - 23) <= 2
    assert profile[23] > 3 * max(profile[10], profile[37])


def test_bone_and_air_do_not_flatten_soft_tissue():
    soft = np.random.default_rng(2).normal(0, 5, (1, 40, 20)) + 40 * (np.arange(20) > 9)
    with_bone = np.concatenate([soft, np.full((1, 40, 25), 1200), np.full((1, 40, 25), -1000)], 2)
    alone, beside = (contours_of(8 * hu, hounsfield=True)[2, 0, :, 9].mean() for hu in (soft, with_bone))
    assert beside == pytest.approx(alone, rel=0.1) and alone > 0.3


def test_scales_are_in_millimetres():
    def width(edge):
        image = 500 * (np.arange(round(40 / edge)) * edge >= 20) * np.ones((1, 30, 1))
        return contours_of(image, (1, edge, edge), scale=2.0)[2, 0, 15].sum() * edge

    assert width(0.625) == pytest.approx(width(1), rel=0.15)


def test_seventeen_filters_make_sixty_four_textons():
    bank = filter_bank((0.5, 0.9))
    assert len(bank) == 17 and np.allclose(bank.sum((1, 2)), 0, atol=1e-6)
    noise = np.random.default_rng(3).integers(256, size=(2, 40, 40), dtype=np.uint8)
    everywhere = np.ones(noise.shape, bool)
    assert np.unique(textons(noise, everywhere, everywhere, (1, 1, 1), ONE)).tolist() == list(range(64))
