import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from atlasfuse.fusion.patches.trees import Problem, class_fractions


def problem(examples, answers, questions, features, leaf):
    examples, questions = (np.ascontiguousarray(np.transpose(x), np.float32) for x in (examples, questions))
    return Problem(examples, np.array(answers, np.uint16), questions, features, leaf)


@given(st.integers(0, 9999))
def test_a_small_node_takes_the_split_of_least_gini_impurity(seed):
    """Sixteen examples are all tried as thresholds, and leaves of six allow one split."""
    random = np.random.default_rng([seed, 1])
    examples, answers, questions = random.random((60, 3)), np.arange(60) % 3, random.random((20, 3))
    found = class_fractions(problem(examples, answers, questions, 3, 6), 16, [seed])
    drawn = np.random.default_rng(seed).integers(60, size=16, dtype=np.int32)
    splits = []
    for feature, threshold in ((f, examples[i, f]) for f in range(3) for i in drawn):
        above = examples[drawn, feature] > threshold
        sides = np.array([np.bincount(answers[drawn][above == side], minlength=3) for side in (False, True)])
        if sides.sum(1).min() >= 6:
            shares = sides / sides.sum(1, keepdims=True)
            impurity = np.sum(sides * (1 - shares))
            splits.append((impurity, shares[(questions[:, feature] > threshold).astype(int)]))
    least = min(impurity for impurity, _ in splits)
    assert any(np.allclose(found, shares) for impurity, shares in splits if impurity < least + 1e-5)


def test_the_forest_is_close_to_scikit_learns():
    random = np.random.default_rng(0)
    points = random.normal(size=(3000, 9))
    truth = (points[:, 0] * points[:, 1] > 0) + 2 * (points[:, 2] + points[:, 3] > 1)
    answers = np.where(random.random(3000) < 0.1, random.integers(4, size=3000), truth)[:2000]
    ours = class_fractions(problem(points[:2000], answers, points[2000:], 3, 4), 2000, [*range(30)]) / 30
    peer = RandomForestClassifier(30, max_features=3, min_samples_leaf=4, random_state=0)
    theirs = peer.fit(points[:2000], answers).predict_proba(points[2000:])
    np.testing.assert_allclose(ours.sum(1), 1, atol=1e-5)
    assert np.abs(ours - theirs).mean() < 0.06
    assert np.mean(ours.argmax(1) == truth[2000:]) > np.mean(theirs.argmax(1) == truth[2000:]) - 0.04


def test_constant_features_neither_split_nor_use_up_a_try():
    examples = np.c_[np.zeros((40, 7)), np.arange(40) >= 20]
    found = class_fractions(problem(examples, examples[:, 7], examples[[0, 39]], 1, 1), 40, [0, 1, 2])
    np.testing.assert_array_equal(found, [[3, 0], [0, 3]])
    alike = class_fractions(problem(examples[:, :7], examples[:, 7], examples[:1, :7], 1, 1), 4000, [0])
    np.testing.assert_allclose(alike, 0.5, atol=0.03)
