"""Each structure's flag, and its reasons."""

import numpy as np
import pytest
from cases import head, like
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import atlasfuse as api
from atlasfuse.core.pieces import Pieces
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.quality.agreement import Agreement, median_where


def reasons(target, atlases, method="lwv", **options):
    rows = api.fuse(target, atlases, method=method, **options).quality["structures"]
    assert all(row["review"] == bool(row["reasons"]) for row in rows)
    return {row["label"]: "; ".join(row["reasons"]) for row in rows if row["review"]}


@pytest.mark.parametrize("method", ["mv", "lwv"])
def test_a_resected_gland_is_flagged_and_its_fellow_is_not(method):
    target, truth, atlases = head()
    gone = ndimage.binary_dilation(truth.array == 1)
    around = np.median(target.array[ndimage.binary_dilation(gone, iterations=2) & ~gone])
    assert not reasons(target, atlases, method).keys() & {1, 2}
    found = reasons(like(target, np.where(gone, around, target.array)), atlases, method)
    assert "border" in found[1] and 2 not in found


def test_blank_slices_get_no_labels_and_cut_a_structure_off():
    target, truth, atlases = head()
    middle = int(np.median(np.nonzero(truth.array == 1)[2]))
    blanked = np.where(np.arange(target.grid.shape[2]) >= middle, 0, target.array)
    for method in "mv", "lwv":
        assert not api.fuse(like(target, blanked), atlases, method=method).labels.array[..., middle:].any()
        assert "cuts it off" in reasons(like(target, blanked), atlases, method)[1]
    short = target.crop((slice(0, 48), slice(0, 52), slice(0, middle)))
    assert "cuts it off" in reasons(short, atlases)[1]


def test_copies_of_one_atlas_count_as_one():
    target, _, atlases = head()
    once, often = (api.fuse(target, atlases[:1] * n, method="lwv").quality["structures"] for n in (1, 6))
    assert once == often and all(row["estimated_dice"] is None for row in once)
    assert "one atlas" in reasons(None, [(None, atlases[0][1])] * 6, "mv")[1]


def test_the_left_gland_on_the_right_is_flagged(tmp_path):
    target, truth, atlases = head()
    first_is_left = (
        np.diff([truth.grid.affine[0, :3] @ np.argwhere(truth.array == v).mean(0) for v in (1, 2)]) > 0
    )
    for names in ("Gland_L", "Gland_R"), ("Gland_R", "Gland_L"):
        (tmp_path / "names.csv").write_text("label,name\n1,{}\n2,{}\n".format(*names))
        found = reasons(target, atlases, label_table=tmp_path / "names.csv")
        assert ("patient's right" in found.get(1, "")) == (first_is_left != names[0].endswith("L"))


def test_a_structure_that_falls_apart_is_flagged():
    target, truth, atlases = head()
    wall = np.zeros(truth.grid.shape, np.uint8)
    wall[:, int(np.median(np.nonzero(truth.array == 1)[1]))] = 1
    assert "2 pieces" in reasons(target, atlases, exclude={1: like(truth, wall)})[1]


@given(st.integers(0, 999), st.tuples(*[st.integers(1, 6)] * 3))
def test_pieces_are_scipys(seed, shape):
    codes = np.random.default_rng(seed).choice(4, shape, p=[0.55, 0.2, 0.15, 0.1]).astype(np.uint16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("atlasfuse.runtime.workers._SLAB", seed % 60)
        pieces = Pieces.of(codes)
    for code in 1, 2, 3:
        theirs, count = ndimage.label(codes == code, np.ones((3, 3, 3)))
        voxels = np.flatnonzero(theirs)
        assert len({*zip(pieces.at(voxels), theirs.ravel()[voxels], strict=True)}) == count
        assert sorted(pieces.sizes[pieces.codes == code]) == sorted(np.bincount(theirs.ravel())[1:])


def test_agreement_is_dice_where_an_atlas_has_data():
    _, _, atlases = head(3)
    half = (slice(0, 48), slice(0, 26), slice(0, 32))
    case, scores = api.fuse(None, [(None, atlases[0][1].crop(half)), *atlases[1:]], method="mv").groups()[0]
    result, dice = scores.code_map(), Agreement.of(case, scores.code_map()).dice
    assert (case.codes == ABSTAIN).any()
    for i, codes in enumerate(case.codes):
        for code in range(1, 6):
            own, found = codes == code, (result == code) & (codes != ABSTAIN)
            assert dice[i, code] == pytest.approx(2 * np.sum(own & found) / max(own.sum() + found.sum(), 1))
    values = np.array([[1.0, 5, 2], [3, 7, 4], [9, 6, 8]])
    assert median_where(values, np.array([[1, 1, 0], [1, 1, 0], [0, 1, 0]], bool)).tolist() == [2, 6, 0]
