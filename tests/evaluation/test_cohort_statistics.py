import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from atlasfuse.evaluate.cohort import Cohort
from atlasfuse.evaluate.columns import METRICS
from atlasfuse.evaluate.metrics import Measurement, absent
from atlasfuse.evaluate.statistics import holm, wilcoxon


@pytest.mark.parametrize("count", [1, 6, 20, 50, 51, 400])
def test_wilcoxon_equals_scipy(count):
    first, second = np.random.default_rng(count).normal([[0.3], [0]], 1, (2, count))
    if count > 50:
        first, second = first.round(1) * 10, second.round(1) * 10 + 0.5  # ties
    assert wilcoxon(first, second) == pytest.approx(stats.wilcoxon(first, second).pvalue)


@given(st.lists(st.integers(-3, 3), max_size=10))
def test_wilcoxon_with_ties_and_zeros_counts_all_signs(differences):
    unequal = np.array([d for d in differences if d])
    ranks = stats.rankdata(np.abs(unequal))
    sums = [abs(ranks @ signs) for signs in itertools.product((-1, 1), repeat=ranks.size)]
    expected = np.mean(np.array(sums) >= abs(ranks @ np.sign(unequal)))
    assert wilcoxon(differences, [0] * len(differences)) == pytest.approx(expected)


def test_an_infinite_distance_is_the_largest_difference_and_two_are_a_draw():
    assert wilcoxon([math.inf, 1, 2, 3, math.inf], [1, 2, 4, 0, math.inf]) == wilcoxon(
        [99, -1, -2, 3], [0] * 4
    )


def test_holm_worked_by_hand():
    assert holm([0.04, 0.005, 0.03, 0.9]) == pytest.approx([0.09, 0.02, 0.09, 0.9])
    assert holm([0.6, 0.7]) == [1, 1]


def scored(label, dice, result=1, truth=1):
    values = {"dice": dice, "hd95": 1 if dice else math.inf, "result_ml": result, "truth_ml": truth}
    return Measurement(label, "", dict.fromkeys(METRICS, 1) | values)


def test_a_missed_structure_stays_in_the_mean_and_an_extra_one_is_counted():
    cases = {
        "a": [scored(1, 0.8), scored(2, 0, result=0), scored(3, 0, truth=0)],
        "b": [scored(1, 0.6), absent(2, ""), absent(3, "")],
        "c": [scored(1, 0.8), scored(2, 0.8), absent(3, "")],
    }
    cohort = Cohort({"m": cases})
    assert cohort.spread("m", "dice") == pytest.approx((0.6, 0.2, 0.6, 3))
    assert cohort.spread("m", "dice", 2).mean == 0.4
    assert (cohort.spread("m", "hd95").mean, cohort.spread("m", "hd95").median) == (math.inf, 1)
    assert cohort.statuses("m") == {"ok": 4, "missed": 1, "extra": 1, "absent": 3}


def test_a_method_cannot_win_by_failing_on_the_hard_case():
    easy, hard = [scored(1, 0.9)], [scored(1, 0.4)]
    assert Cohort({"fails": {"a": easy}, "tries": {"a": easy, "b": hard}}).ranking == ["tries", "fails"]


def test_inventing_in_a_case_whose_truth_is_empty_cannot_pay():
    invented = Measurement(1, "", scored(1, 0, truth=0).values, invented=True)
    results = {
        "invents": {"a": [scored(1, 0.81)], "b": [invented]},
        "plain": {"a": [scored(1, 0.8)], "b": [absent(1, "")]},
    }
    assert Cohort(results).ranking == ["plain", "invents"]


def test_rescans_make_one_pair():
    results = {
        m: {f"scan{i}": [scored(1, 0.5 + gain * i)] for i in range(1, 7)}
        for m, gain in (("a", 0), ("b", 0.01))
    }
    assert Cohort(results).comparisons[0][:4] == ("dice", "b", "a", 6)
    assert Cohort(results).comparisons[0].p == 2 / 2**6
    assert Cohort(results, subjects={"scan1": "x", "scan2": "x", "scan3": "x"}).comparisons[0].p == 2 / 2**4
