"""ASHS manifests, and channels on grids of their own."""

import numpy as np
import pytest
from format_samples import UPRIGHT, blocks, box, ramp, refused, save
from scipy import ndimage

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.structures import Atlas, Structure
from atlasfuse.core.volume import Grid, Volume, in_memory
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.register.channels import on_first_grid, on_shared_grids

LINE = "s1 d/t1.nii d/t2.nii d/left.nii d/right.nii"


@pytest.fixture
def manifest(tmp_path):
    save(tmp_path / "d/t1.nii", ramp(), np.diag([3, 3, 3, 1]))
    save(tmp_path / "d/t2.nii", ramp())
    save(tmp_path / "d/left.nii", blocks((1, 7)))
    save(tmp_path / "d/right.nii", box((9, 11), (2, 5)))
    (tmp_path / "snaplabels.txt").write_text('1 255 0 0 1 1 1 "CA1"\n')
    return tmp_path / "manifest.txt"


@pytest.mark.parametrize(
    "text", [LINE, "\ufeff# mine\r\n\r\n " + LINE.replace(" ", " \t").replace("/", "\\") + "\r\n"]
)
def test_sides_that_share_values_become_structures_of_their_own(manifest, text):
    manifest.write_bytes(text.encode())
    [atlas] = open_atlases(manifest)
    labels = atlas.labels.read()
    assert atlas.name == "s1" and [image.files[0].name for image in atlas.images] == ["t2.nii", "t1.nii"]
    assert {label: each.name for label, each in labels.structures.items()} == {
        1001: "CA1_L",
        1007: "Label_7_L",
        2001: "CA1_R",
    }
    assert np.array_equal(labels.layers[0].array, blocks((1001, 1007), int) + 2001 * box((9, 11), (2, 5)))
    assert np.allclose(labels.grid.affine, UPRIGHT) and not labels.named
    assert open_atlases(manifest, (), {7: Structure("DG")})[0].labels.read().structures[1007].name == "DG_L"


@pytest.mark.parametrize(
    "text, file, cause",
    [
        (f"{LINE}\ns2 d/t1.nii d/t2.nii d/left.nii", "line 2", "4 fields"),
        (f"{LINE}\n{LINE}", "line 2", "used twice"),
        (LINE.replace("right", "left"), "left.nii", "same voxels"),
        (LINE.replace("right", "gone"), "gone.nii", "does not exist"),
    ],
)
def test_a_wrong_manifest_is_refused(manifest, text, file, cause):
    manifest.write_text(text)
    with refused(file, cause):
        open_atlases(manifest)[0].labels.read()


def test_the_published_training_set(shared_data):
    atlases = open_atlases(shared_data / "twocontrast/manifest.txt")
    labels = atlases[0].labels.read()
    [layer] = labels.layers
    left, right = (layer.grid.affine[0] @ [*np.argwhere(layer.array == v).mean(0), 1] for v in (1005, 2005))
    assert len(atlases) == 12 and labels.structures[1005].name == "HEAD_L" and left < right - 20


def scans(shift):
    """A slab of thick slices, and the whole in coarse voxels and inverse contrast, moved by `shift` mm."""
    world = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 80, 80)), 5).astype(np.float32)
    slab, whole = np.diag([1.0, 1, 4, 1]), np.diag([2.0, 2, 2, 1])
    slab[:3, 3], whole[:3, 3] = 16, shift
    arrays = world[16:64, 16:64, 16:64:4], -world[::2, ::2, ::2]
    return [
        in_memory(Volume(array, Grid(array.shape, affine)), name)
        for array, affine, name in zip(arrays, (slab, whole), ("slab", "whole"), strict=True)
    ]


def test_a_second_channel_is_aligned_to_the_first():
    first, second = on_first_grid(scans((2.5, -1.5, 1)))
    assert second.grid is first.grid
    assert np.corrcoef(first.read().array.ravel(), second.read().array.ravel())[0, 1] < -0.995


def test_channels_that_lie_apart_or_are_exchanged_are_refused():
    with refused("whole", "not channels of one session"):
        on_first_grid(scans(300.5))[1].read()
    slab, whole = scans(0)
    with refused("slab", "first --target"):
        on_shared_grids(Inputs([whole, slab], [Atlas("a", None, (slab, whole))]), atlases_too=True)
