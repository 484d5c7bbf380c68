"""Joining a second opinion: the ballot against its equation, the rule, and `--opinion`."""

import nibabel
import numpy as np
import pytest
from cases import cut_small
from hypothesis import given
from hypothesis import strategies as st
from library_cases import GRID, dice, subject

import atlasfuse
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.learn.library.ballot import Ballot
from atlasfuse.learn.library.rule import Outcome, learn_normal, learn_weights


def sparse(dense):
    codes, voxels = np.nonzero(dense.reshape(len(dense), -1))
    values = dense.reshape(len(dense), -1)[codes, voxels]
    return LabelScores.from_entries(np.zeros(dense.shape[1:], CODE), voxels, codes, values)


def certain(codes):
    empty = np.empty(0, np.int64)
    return LabelScores(
        codes.astype(CODE), empty, np.zeros(1, np.int64), empty.astype(CODE), np.empty(0, np.float32)
    )


@given(st.integers(0, 1000))
def test_the_mix_follows_its_equation(seed):
    random = np.random.default_rng(seed)
    own, theirs = np.moveaxis(random.dirichlet(np.ones(3), (2, 1, 2, 2)), -1, 1)  # all four voxels touch
    weights = random.random(3)
    share = np.tensordot(weights[1:], (own + theirs)[1:], 1) / (own + theirs)[1:].sum(0)
    mixed = Ballot(sparse(own), sparse(theirs), 3).mixed(weights)
    assert np.allclose(
        [mixed.probability(c) for c in range(3)], (1 - share) * own + share * theirs, atol=1e-4
    )


def test_a_mix_in_many_pieces_is_that_of_the_whole(monkeypatch):
    dense = np.random.default_rng(0).dirichlet(np.full(4, 0.2), (2, 7, 9, 8))
    own, theirs = np.moveaxis(dense * (dense > 0.2), -1, 1)

    def outcome():
        ballot = Ballot(sparse(own), sparse(theirs), 4)
        mixed = ballot.mixed(np.array([0, 0.2, 0.5, 0.9]))
        return np.append([mixed.probability(code) for code in range(4)], ballot.agreement)

    whole = outcome()
    cut_small(monkeypatch)
    np.testing.assert_array_equal(outcome(), whole)


def test_the_atlases_rule_out_a_far_piece_however_large():
    own, theirs = np.zeros((2, 1, 1, 30), int)
    own[..., 2:6] = theirs[..., 3:8] = theirs[..., 15:28] = 1
    ballot = Ballot(certain(own), certain(theirs), 2)
    assert np.flatnonzero(ballot.mixed(np.ones(2)).code_map()).tolist() == [3, 4, 5, 6, 7]
    assert ballot.agreement[1] == pytest.approx(2 * 3 / 9)


def weights(*scans):
    """From each scan's gains of the mix over the atlases alone."""
    outcomes = [[Outcome(n, 0.8 + gain, 0.8) for n, gain in enumerate(gains)] for gains in scans]
    return [*learn_weights(outcomes, range(len(scans[0]) + 1)).values()]


def test_only_a_structure_that_the_network_always_harms_leaves_the_even_mix():
    assert weights((0.1, -0.05, -0.1, -0.01), (0.15, -0.04, 0.01, -0.01)) == [0.5, 0, 0.5, 0.5, 0.5]


def test_a_network_that_harms_on_the_whole_gets_no_weight():
    assert weights((0.01, -0.03), (0.01, -0.02)) == [0, 0, 0]


def test_inventing_a_structure_counts_as_harm():
    assert learn_weights([[Outcome(1, 0.9, 0.89), Outcome(2, 0, None)]], [1, 2]) == {1: 0, 2: 0}


def test_the_estimate_is_drawn_toward_the_true_dice():
    def offset(count):
        return learn_normal([[Outcome(1, 0.9, estimate=0.8)]] * count, [1])[1]["offset"]

    assert 0 < offset(1) < offset(4) < offset(100) == pytest.approx(0.1, abs=0.002)


ATLASES = [subject(seed) for seed in range(3)]
IMAGE, TRUTH = subject(20)
STACK = np.moveaxis(np.eye(4, dtype=np.float32)[TRUTH.array] * 0.96 + 0.01, -1, 0)  # (label, x, y, z)


def fused(opinion=None, **options):
    return atlasfuse.fuse(IMAGE, ATLASES, method="mv", opinion=opinion, threads=1, **options)


def npz(folder, stack, key="probabilities"):
    np.savez(folder / "case.npz", **{key: stack.transpose(0, 3, 2, 1)})
    return folder / "case.npz"


def test_a_good_opinion_helps_alike_in_every_layout(tmp_path):
    result = fused(npz(tmp_path, STACK))
    assert dice(result, TRUTH) > dice(fused(), TRUTH) + 0.05
    nibabel.Nifti1Image(np.moveaxis(STACK, 0, -1), GRID.affine).to_filename(tmp_path / "p.nii")
    assert np.array_equal(fused(tmp_path / "p.nii").labels.array, result.labels.array)
    again = fused(npz(tmp_path, STACK[[0, 3, 1, 2]], "softmax"), channel_labels=[0, 3, 1, 2])
    assert np.array_equal(again.labels.array, result.labels.array)


@pytest.mark.parametrize("key", ["probabilities", "softmax"])
def test_it_reads_what_nnunet_writes_of_a_scan_with_an_empty_rim(tmp_path, key):
    """Version 1 crops the rim away. Version 2 puts it back, and may leave even the background at 0 there."""
    box, image, stack = np.s_[1:-2, 2:-1, :], np.zeros_like(IMAGE.array), np.zeros_like(STACK)
    image[box], stack[:, *box] = IMAGE.array[box] + 2000, STACK[:, *box]
    file = npz(tmp_path, (stack[:, *box] if key == "softmax" else stack).astype(np.float16), key)
    result = atlasfuse.fuse(Volume(image, GRID), ATLASES, method="mv", opinion=file, force=True, threads=1)
    assert dice(result, TRUTH) > dice(fused(), TRUTH) + 0.05


def test_it_has_no_say_in_what_it_does_not_know(tmp_path):
    result = fused(npz(tmp_path, np.stack([1 - STACK[1], STACK[1]])), channel_labels=[0, 1], skip=[2])
    assert np.mean((result.labels.array == 3) != (fused().labels.array == 3)) < 0.001


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        (STACK[[0, 2, 1, 3]], "has label [12] where the atlases have [21]"),
        (STACK[:, :, ::-1], "Dice of only|where the atlases have"),
        (STACK[:, 1:], "was expected"),
        (STACK.astype(object), "no plain arrays"),
        (np.concatenate([STACK, 0 * STACK[:1]]), "has label 4"),
    ],
    ids=["sides", "flipped", "cropped", "pickled", "unknown"],
)
def test_a_wrong_opinion_is_refused(tmp_path, stack, message):
    with pytest.raises(AtlasfuseError, match=message):
        fused(npz(tmp_path, stack))
