"""Atlases that do not fit the target are a failure, and those that do are not."""

import json

import numpy as np
import pytest
from cases import blobs, head, like, mean_dice, save
from scipy import ndimage

import atlasfuse as api
from atlasfuse import AtlasfuseError, Grid, Volume

SPOILT = {
    "moved": (lambda a: np.roll(a, 6, 1), "mm away"),
    "upside down": (lambda a: a[:, :, ::-1], "upside down|orientation"),
    "back to front": (lambda a: a[:, ::-1], "do not fit"),
    "noise": (lambda a: np.random.default_rng(0).permuted(a), "noise"),
}


def scaled(volume, factor):
    return Volume(volume.array, Grid(volume.grid.shape, np.diag([*[factor] * 3, 1]) @ volume.grid.affine))


@pytest.mark.parametrize("factor", [1, 0.05])
@pytest.mark.parametrize("method", ["mv", "lwv"])
@pytest.mark.parametrize(("spoil", "cause"), SPOILT.values(), ids=SPOILT)
def test_a_misfit_is_refused_by_any_method_at_any_scale(spoil, cause, method, factor):
    target, _, atlases = head()
    target, atlases = scaled(target, factor), [[scaled(part, factor) for part in atlas] for atlas in atlases]
    assert api.fuse(target, atlases, method=method).quality["fits"]
    with pytest.raises(AtlasfuseError, match=cause):
        api.fuse(like(target, spoil(target.array)), atlases, method=method)


def test_a_misfit_leaves_a_picture_and_no_labels_unless_forced(tmp_path, atlasfuse):
    target, _, atlases = head(4)
    job = "fuse", *save(tmp_path, like(target, np.roll(target.array, 6, 1)), atlases), "--method", "mv"
    done = atlasfuse(*job, "-o", "out/x.nii", "--report", "out/x.html", status=1, cwd=tmp_path)
    assert "do not fit" in done.stderr and "--force" in done.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["x.html"]
    assert "mm away" in (page := (tmp_path / "out/x.html").read_text("utf-8")) and "<image" in page
    assert "DO NOT FIT" in atlasfuse(*job, "-o", "x.nii", "--force", cwd=tmp_path).stderr
    provenance = json.loads((tmp_path / "x.atlasfuse.json").read_text("utf-8"))
    assert provenance["fits"] is False
    assert all(row["review"] and row["estimated_dice"] is None for row in provenance["structures"])


def test_batch_fails_only_the_target_that_does_not_fit(tmp_path, atlasfuse):
    target, _, atlases = head(4)
    save(tmp_path, target, atlases)
    api.write(tmp_path / "scans/good.nii", target)
    api.write(tmp_path / "scans/bad.nii", like(target, target.array[:, :, ::-1]))
    job = "batch", "--targets", "scans", "--atlases", "set", "--registered", "--method", "mv", "-o", "out"
    assert "do not fit" in atlasfuse(*job, status=1, cwd=tmp_path).stderr
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["good.nii.gz"]


def test_another_contrast_fits():
    target, _, atlases = head()
    quality = api.fuse(like(target, 2000 - target.array), atlases, method="mv").quality
    assert quality["fits"] and not any("match" in "".join(row["reasons"]) for row in quality["structures"])


def test_noise_is_refused_where_the_atlases_have_no_images():
    target, _, atlases = head()
    alone = [(None, labels) for _, labels in atlases]
    assert api.fuse(target, alone, method="mv").quality["fits"]
    with pytest.raises(AtlasfuseError, match="noise"):
        api.fuse(like(target, SPOILT["noise"][0](target.array)), alone, method="mv")


def test_atlases_with_swapped_sides_are_named(caplog):
    target, _, atlases = head()
    swapped = [(image, like(labels, np.array([0, 2, 1, 3, 4, 5])[labels.array])) for image, labels in atlases]
    with pytest.raises(AtlasfuseError, match=r"labels 1 and 2 are swapped.*(1, 2, 3, 4|5, 6, 7, 8)\."):
        api.fuse(target, swapped[:4] + atlases[4:], method="mv")
    api.fuse(target, swapped[:1] + atlases[1:], method="mv")
    assert "atlas 1: its labels 1 and 2 are swapped" in caplog.text


def test_the_minority_that_resembles_the_target_is_kept():
    target, truth, atlases = head(10)
    near = ndimage.gaussian_filter(ndimage.binary_dilation(truth.array > 0, iterations=4) * 1.0, 1.5)
    places = np.indices(near.shape) - np.array([0, 3, 0])[:, None, None, None] * np.minimum(1.2 * near, 1)

    def moved(volume):
        return like(volume, ndimage.map_coordinates(volume.array, places, order=0, mode="nearest"))

    mixed = [tuple(map(moved, atlas)) for atlas in atlases[:3]] + atlases[3:]
    assert sorted(api.fuse(target, mixed).details["atlases_left_out"]) == ["1", "2", "3"]
    result = api.fuse(moved(target), mixed)
    assert not result.details["atlases_left_out"]
    assert mean_dice(result.labels.array, moved(truth).array) > 0.7


def test_given_probabilities_are_not_said_to_fit(tmp_path, atlasfuse):
    target, truth, _ = head()
    api.write(tmp_path / "target.nii", target)
    api.write(tmp_path / "p.nii", like(truth, (truth.array == 1).astype(np.float32) * 0.9))
    atlasfuse("refine", "--target", "target.nii", "--probabilities", "p.nii", "-o", "x.nii", cwd=tmp_path)
    assert json.loads((tmp_path / "x.atlasfuse.json").read_text("utf-8"))["fits"] is None


def test_registration_does_not_turn_a_flipped_scan_into_a_fit():
    target, _, atlases = head(3)
    assert api.fuse(target, atlases, method="mv", register=True).quality["fits"]
    with pytest.raises(AtlasfuseError, match="back to front"):
        api.fuse(like(target, target.array[:, ::-1]), atlases, method="mv", register=True)


def test_the_mirror_image_of_lopsided_anatomy_is_refused():
    target, atlases = blobs(5, (40, 40, 32), 3, disorder=0.1)
    assert api.fuse(target, atlases, method="mv", register=True).quality["fits"]
    with pytest.raises(AtlasfuseError, match="mirror images fit it better"):
        api.fuse(like(target, target.array[::-1]), atlases, method="mv", register=True)
