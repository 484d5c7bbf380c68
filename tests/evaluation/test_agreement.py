import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from evaluation_files import blocks, cli, evaluated, save
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from atlasfuse.evaluate.agreement import Agreement, icc
from atlasfuse.report.plots import bland_altman


def test_the_icc_of_shrout_and_fleiss_s_example():
    ratings = np.array(
        [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7.0]]
    )
    assert icc(ratings) == pytest.approx((0.290, 0.019, 0.761), abs=5e-4)


def test_the_interval_of_the_icc_covers_the_true_value():
    random = np.random.default_rng(0)
    found = [icc(random.normal(0, 2, (20, 1)) + random.normal(0, 1, (20, 2))) for _ in range(1000)]
    assert np.mean([low <= 4 / 5 <= high for _, low, high in found]) == pytest.approx(0.95, abs=0.02)


@given(st.integers(0, 999), st.sampled_from([1e-9, 1, 1e3]))
def test_agreement_is_the_definition_at_any_scale(seed, scale):
    result, truth = np.random.default_rng(seed).uniform(1, 2, (2, 8))
    found = Agreement.of(result * scale, truth * scale)
    interval = stats.ttest_rel(result, truth).confidence_interval()
    assert np.divide(found.bias_interval_ml, scale) == pytest.approx(interval)
    assert np.ptp(found.limits_ml) / scale == pytest.approx(3.92 * np.std(result - truth, ddof=1))
    assert found.icc == pytest.approx(Agreement.of(truth, result).icc)


def test_equal_volumes_agree_and_constant_ones_have_no_icc():
    assert Agreement.of([1, 2, 3], [1, 2, 3])[2:] == (0, (0, 0), 0, (0, 0), 1, (1, 1))
    assert math.isnan(Agreement.of([2, 2, 2], [2, 2, 2]).icc)
    assert Agreement.of([3, 3, 3], [2, 2, 2]).icc == 0


def test_a_bland_altman_plot_places_each_case_and_the_three_lines():
    result, truth = {"a": 2, "b": 4, "c": 6}, {"a": 1, "b": 2, "c": 3}
    plot = ElementTree.fromstring(bland_altman("t", result, truth, Agreement.of([2, 4, 6], [1, 2, 3])))
    ticks = {float(t.text): float(t.get("y")) - 4 for t in plot.findall("text[@text-anchor='end']")}
    heights = [c.get("cy") for c in plot.findall("circle")] + [e.get("y1") for e in plot.findall("line")[-3:]]
    values = np.interp(-np.array(heights, float), np.negative([*ticks.values()]), [*ticks])
    assert values == pytest.approx([1, 2, 3, 0.04, 2, 3.96], abs=0.01)


def test_a_study_of_which_only_some_scans_have_manual_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for case in range(6):
        for folder, length in [("result", 4 + 2 * case), ("truth", 3 + case)][: 1 + (case < 3)]:
            labels = blocks()
            labels[:length, :10, :5] = 1  # 0.1 ml for each step of the length
            save(Path(f"{folder}/p{case}.nii"), labels)
    _, document, done = evaluated("result", "truth")
    (found,) = document["agreement"]
    assert [found[key] for key in ("n", "truth_ml", "bias_ml", "bias_percent")] == pytest.approx(
        [3, 0.4, 0.2, 50]
    )
    assert found["limits_ml"] == pytest.approx([0.004, 0.396])
    assert found["icc"] == pytest.approx(4 / (5 + 2 * 5.5 / 3))  # mean squares of 4.5, 6 and 0.5
    assert not document["problems"] and "Without a truth, and left out: p3, p4, p5." in done.stderr
    assert "Bland-Altman plot of label 1" in Path("out.html").read_text("utf-8")
    assert "+50.0" in cli("evaluate", "result", "truth").stdout
