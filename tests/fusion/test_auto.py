import json
import logging

import numpy as np
import pytest
from cases import blobs, fused, head, like, mean_dice, save
from scipy.stats import spearmanr

import atlasfuse
from atlasfuse import LabelScores
from atlasfuse.core.case import Case
from atlasfuse.core.volume import Grid
from atlasfuse.fusion.voting import vote
from atlasfuse.learn import auto
from atlasfuse.learn.auto import folds, network
from atlasfuse.learn.auto.decision import favour_dice
from atlasfuse.learn.auto.evidence import _STEPS, Evidence
from atlasfuse.learn.auto.expectation import expected_overlap


def random_examples(random, voxels=300, features=7):
    starts = np.append(0, np.cumsum(random.integers(2, 5, voxels)))
    codes = random.integers(0, 3, starts[-1]).astype(np.uint16)
    offsets, values = (
        random.standard_normal(starts[-1], np.float32),
        random.standard_normal((starts[-1], features), np.float32),
    )
    return network.Examples(starts, codes, offsets, values)


def slow_network(parameters, examples):
    second, (bias, output), rest = np.split(parameters.astype(float), [network.WIDTH, network.WIDTH + 2])
    first, embedding = np.split(rest, [examples.features.shape[1]])
    hidden = np.maximum(
        np.maximum(examples.features @ first + embedding[examples.codes], 0) @ second + bias, 0
    )
    odds = np.exp(examples.offsets + hidden @ output)
    return odds / np.repeat(np.add.reduceat(odds, examples.starts[:-1]), np.diff(examples.starts))


def test_the_network_and_its_gradient_follow_the_equation():
    random = np.random.default_rng(0)
    examples = random_examples(random)
    state = np.zeros((4, 34 + 7 + 3 + 3, 32), np.float32)
    state[0] = parameters = 0.15 * random.standard_normal(state.shape[1:], np.float32)
    assert np.allclose(network.predict(parameters, examples), slow_network(parameters, examples), atol=1e-5)
    truth, batch = examples.starts[:-1] + 1, np.arange(network.BATCH)
    network._train(examples, truth, batch[None], np.array([[0.0, 1.0]]), network._scratch(examples), state)
    for row in 3, 32, 33, 36, 42:  # W2, its bias, the output, W1, an embedding
        nudge = np.zeros(parameters.shape)
        nudge[row] = 1e-6 * random.standard_normal(32)
        up, down = (
            -np.log(slow_network(parameters + s * nudge, examples)[truth[batch]]).sum() for s in (1, -1)
        )
        assert np.sum(state[1] * nudge) == pytest.approx((up - down) / 2, rel=2e-3)


def test_the_network_learns_a_rule():
    examples = random_examples(np.random.default_rng(1), 3000)
    examples.offsets[:] = 0
    rule = np.abs(examples.features[:, 0]) * np.where(examples.codes == 1, 2, 1)

    def winners(values):
        return np.array(
            [a + values[a:b].argmax() for a, b in zip(examples.starts, examples.starts[1:], strict=False)]
        )

    learnt = network.predict(network.train(examples, winners(rule), 3, 800, 0), examples)
    assert np.mean(winners(learnt) == winners(rule)) > 0.9


def test_features_are_window_means_of_scores_and_intensities():
    case = atlasfuse.fuse(*blobs(40), method="lwv").prepared.cases[0]
    evidence = Evidence.of(case)
    rows = np.arange(0, evidence.start.voxels.size, 37)
    examples = evidence.examples(rows)[0]
    voxels = np.repeat(evidence.start.voxels[rows], np.diff(examples.starts))
    windows = np.exp(-np.sum(_STEPS**2, 1) / (2 * np.square([[0.8], [1.5], [3]])))
    windows /= windows.sum(1, keepdims=True)
    majority = vote(case, weighting="equal").code_map()
    for voxel, code, features in zip(voxels, examples.codes, examples.features, strict=True):
        probes = tuple(np.clip(np.unravel_index(voxel, case.shape) + _STEPS, 0, np.subtract(case.shape, 1)).T)
        scores, intensities = evidence.start.probability(code)[probes], case.target[0][probes] / 1000
        assert np.allclose(features[:3], windows @ scores, atol=1e-5)
        assert np.allclose(features[4:31:9], windows @ intensities, atol=1e-4)
        gaps = windows @ (scores * (intensities - intensities[0])) / (windows @ scores + 0.02)
        assert np.allclose(features[6:31:9], gaps, atol=1e-4)
        inside = np.sort(case.target[0][majority == code]) / 1000
        low, middle, high = inside[inside.size * np.arange(1, 4) // 4]
        apart = (windows @ intensities - middle) / (high - low + 0.05) * (code > 0)
        assert np.allclose(features[11:31:9], apart / (1 + abs(apart) / 4), atol=1e-3)


def test_smoothing_keeps_to_an_edge_and_drops_a_speck():
    target = np.zeros((1, 1, 9, 10), np.int16)
    target[..., 5:] = 3000
    bright = np.where(target[0] > 0, 0.8, 0.2)
    bright[0, 4, 1] = bright[0, 4, 4] = 0.55
    voxels, codes = np.repeat(np.arange(90), 2), np.tile([0, 1], 90)
    base = np.zeros(bright.shape, np.uint16)
    scores = LabelScores.from_entries(base, voxels, codes, np.stack([1 - bright, bright], -1).ravel())
    case = Case(Grid(base.shape, np.eye(4)), np.arange(2), ("a",), base[None], target=target)
    smoothed = auto.smoothing.among_neighbors(scores, case)
    assert np.array_equal(smoothed.code_map(), target[0] > 0)
    assert smoothed.probability(1)[0, 0, 4] == pytest.approx(0.2, abs=0.02)


def test_expected_dice_by_hand():
    # Label 1 is certain in two voxels and has chances of 0.8 and 0.4 in two more.
    base = np.array([[[1, 1, 0, 0, 0]]], np.uint16)
    scores = LabelScores.from_entries(
        base, np.array([2, 2, 3, 3]), np.array([0, 1, 0, 1]), np.array([2, 8, 6, 4])
    )
    assert expected_overlap(scores.code_map(), scores, 2)[0][1] == pytest.approx(2 * 2.8 / (3 + 3.2))


def test_a_small_structure_wins_a_close_voxel_from_a_large_one():
    base = np.array([[[1] * 50 + [2] * 3 + [0] * 2]], np.uint16)
    scores = LabelScores.from_entries(
        base, np.array([53, 53, 54, 54]), np.array([1, 2, 1, 2]), np.array([52, 48, 80, 20])
    )
    assert scores.code_map()[0, 0, 53:].tolist() == [1, 1]
    assert favour_dice(scores, 3).code_map()[0, 0, 53:].tolist() == [2, 1]


@pytest.mark.parametrize("count", [2, 3, 8])
def test_no_fixed_method_does_better(count):
    target, truth, atlases = head()
    dice = {
        m: mean_dice(fused(target, atlases[:count], method=m), truth.array)
        for m in ("auto", "jlf", "lwv", "lwsba")
    }
    assert max(dice, key=dice.get) == "auto"


def test_it_says_what_it_chose_for_labels_alone():
    _, truth, atlases = head()
    alone = [(None, labels) for _, labels in atlases]
    result = atlasfuse.fuse(None, alone)
    assert "voting and shape averaging" in result.details["auto"]
    fixed = max(mean_dice(fused(None, alone, method=m), truth.array) for m in ("mv", "sba"))
    assert mean_dice(result.labels.array, truth.array) > fixed - 0.005


def test_bad_atlases_are_named_and_cost_little(caplog):
    target, truth, (blank, moved, swapped, *good) = head(12)
    bad = [
        (like(blank[0], 0 * blank[0].array), blank[1]),
        tuple(like(volume, np.roll(volume.array, 3, 0)) for volume in moved),
        (swapped[0], like(swapped[1], np.array([0, 2, 1, 3, 5, 4])[swapped[1].array])),
    ]
    with caplog.at_level(logging.WARNING, "atlasfuse"):
        result = atlasfuse.fuse(target, [*bad, *good])
    assert all(said in caplog.text for said in ("Atlas 1 is blank", "Atlas 2 is left out", "are swapped"))
    assert sorted(result.details["atlases_left_out"]) == ["2", "3"]
    assert mean_dice(result.labels.array, truth.array) > mean_dice(fused(target, good), truth.array) - 0.005


def test_batch_learns_once_and_agrees_with_fuse(tmp_path, atlasfuse):
    target, atlases = blobs(41, atlases=6)
    inputs = save(tmp_path, target, atlases[:5])
    save(tmp_path / "other", atlases[5][0], [])
    (tmp_path / "targets.csv").write_text("name,image\na,target.nii.gz\nb,other/target.nii.gz\n")
    atlasfuse(
        "batch",
        "--targets",
        tmp_path / "targets.csv",
        *inputs[2:],
        "--registered",
        "--jobs",
        1,
        "-o",
        tmp_path / "out",
    )
    assert len(list((tmp_path / "out").rglob("models/*.npz"))) == 1
    for name, scan in ("a", "target.nii.gz"), ("b", "other/target.nii.gz"):
        atlasfuse("fuse", "--target", tmp_path / scan, *inputs[2:], "-o", tmp_path / "x.nii.gz")
        assert (tmp_path / "x.nii.gz").read_bytes() == (tmp_path / "out" / f"{name}.nii.gz").read_bytes()
    estimates = [
        row["estimated_dice"]
        for row in json.loads((tmp_path / "x.atlasfuse.json").read_text("utf-8"))["structures"]
    ]
    assert estimates == sorted(estimates)
    assert str(estimates[0]) in (tmp_path / "out" / "summary.csv").read_text("utf-8")


def test_beats_ants_on_real_cohorts_and_ranks_its_results(shared_data):
    estimates = []
    for cohort in "hippocampus", "headneck":
        gains = []
        for case in sorted((shared_data / cohort / "registered").iterdir()):
            truth, ants = (atlasfuse.read_image(case / f"{name}.nii.gz") for name in ("truth", "ants_jlf"))
            result = atlasfuse.fuse(case / "target.nii.gz", case)
            assert result.quality["fits"]
            gains.append(mean_dice(result.labels.array, truth.array) - mean_dice(ants.array, truth.array))
            dice = {row.label: row.values["dice"] for row in atlasfuse.compare(result, truth)}
            estimates += [(row["estimated_dice"], dice[row["label"]]) for row in result.quality["structures"]]
        assert np.mean(gains) > 0.01
    assert spearmanr(estimates)[0] > 0.5


@pytest.mark.parametrize(("atlases", "width"), [(3, 30), (150, 30), (15, 160)])
def test_the_folds_are_bounded_and_no_block_has_an_atlas_twice(atlases, width):
    codes = np.zeros((2, *[width] * 3), np.uint16)
    codes[0] = 1
    case = Case(Grid(codes.shape[1:], np.eye(4)), np.arange(2), ("",) * atlases, codes)
    planned = [(atlas, str(block), codes[0][block].size) for atlas, block in folds._plan(case)[0]]
    assert len(set(planned)) == len(planned)
    assert len({atlas for atlas, _, _ in planned}) == min(atlases, 16)
    assert sum(size for _, _, size in planned) <= min(1.05 * folds._VOXELS, 16 * codes[0].size)


def test_a_model_with_other_features_is_learnt_again():
    target, _, atlases = head(4)
    case = atlasfuse.fuse(target, atlases, method="lwv").prepared.cases[0]
    model = auto.fit(case.without_target())
    stale = {**model, "mean": model["mean"][:-1]}
    assert np.array_equal(auto.apply(stale, case).scores, auto.apply(model, case).scores)
