"""Outliers and jumps, and the page that shows them."""

import base64
import io
import re

import numpy as np
import pytest
from browser import shown
from cases import head
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from atlasfuse import Grid, Segmentation, Structure, Volume
from atlasfuse.evaluate.study import Scan, Study
from atlasfuse.report.study import study_report
from atlasfuse.report.thumbnails import SIDE, thumbnail


def sound(people, structures=2, sessions=2, seed=0, ml=3):
    """(people, sessions, structures) volumes that vary by 10% between people and 2% between sessions."""
    random = np.random.default_rng(seed)
    sizes = random.normal(0, 0.1, (people, 1, structures))
    return ml * np.exp(sizes + random.normal(0, 0.02, (people, sessions, structures)))


def study(volumes, *more):
    names = [f"s{index}" for index in range(volumes.shape[2])]
    scans = [
        Scan(
            f"p{p}_{s}",
            "done",
            f"p{p}",
            f"m{6 * s}",
            "",
            dict(zip(names, volumes[p, s].tolist(), strict=True)),
        )
        for p, s in np.ndindex(volumes.shape[:2])
    ]
    return Study([*scans, *more], names)


@given(st.integers(0, 99), st.sampled_from([3, 3e-9]))
def test_planted_faults_are_found_at_any_scale_and_come_first(seed, ml):
    volumes = sound(40, sessions=3, seed=seed, ml=ml)
    volumes[5, :, 0] *= 0.35
    volumes[9, 2, 1] *= 1.35
    volumes[20, 0, 1] = 0
    found = study(volumes)
    assert {(15, "s0"), (16, "s0"), (17, "s0"), (60, "s1")} <= {f[:2] for f in found.outliers}
    assert [(f.earlier, f.scan, f.structure) for f in found.jumps[:2]] == [(60, 61, "s1"), (28, 29, "s1")]
    assert found.worst_first[0] in (60, 29)


@pytest.mark.parametrize(("people", "structures"), [(8, 2), (12, 140), (60, 20), (500, 4)])
def test_sound_scans_are_seldom_called_odd(people, structures):
    studies = [study(sound(people, structures, seed=seed)) for seed in range(1000 // people // 5 + 2)]
    assert np.mean([len(each.findings) / len(each.scans) for each in studies]) < 0.06


def test_a_change_that_everyone_shares_is_no_jump_and_a_few_participants_are_enough_for_one():
    volumes = sound(20)
    volumes[:, 1] *= 0.75
    assert not study(volumes).jumps
    few = np.array([[[2.0], [2.1]], [[2.0], [1.5]]])
    assert [(f.scan, f.change) for f in study(few).jumps] == [(3, -0.25)] and not study(few).outliers


def test_a_thumbnail_is_to_scale_and_has_the_patient_s_right_on_the_left():
    grid = Grid((60, 30, 20), np.diag([1.0, 2, 3, 1]))
    labels = np.zeros(grid.shape, np.uint8)
    labels[18:42, 9:21, 6:14] = 1  # 24 mm each way, in a view of 1.1 * 24 + 6 mm
    result = Segmentation(grid, (Volume(labels, grid),), {1: Structure("a", (0, 255, 0))})
    pixels = np.asarray(
        Image.open(io.BytesIO(thumbnail(Volume(np.indices(grid.shape)[0], grid), result))), int
    )
    for plane in np.split(pixels, 3, axis=1):
        green = np.argwhere(plane[..., 1] - plane[..., 0] > 90)
        assert np.ptp(green, axis=0) == pytest.approx([SIDE * 24 / 32.4] * 2, abs=4)
    assert pixels[3, 3, 0] > pixels[3, SIDE - 3, 0] + 150


def test_a_browser_shows_2000_scans_worst_first_and_runs_nothing(tmp_path):
    target, truth, _ = head(1)
    green = {label: Structure("", (0, 255, 0)) for label in range(9)}
    picture = thumbnail(target, Segmentation(truth.grid, (truth,), green))
    hostile = "<script>document.title='ran'</script>"
    flags = {"s0": ["The scan cuts it off."], "s1": [hostile], "s2": []}
    cohort = study(
        sound(999),
        Scan(hostile, "failed", message="Its header is damaged."),
        Scan("cut", "done", volumes={"s0": 0.5, "s1": 3}, flags=flags, estimated_dice=0.5),
    )
    page = study_report(cohort, {scan.case: picture for scan in cohort.scans}, {"cut": "cut.html"})
    assert len(page) < 2000 * (len(base64.b64encode(picture)) + 400) < 20e6
    dom, pixels = shown(page, tmp_path, height=2000)
    assert "<title>Cohort report</title>" in dom and "<script" not in dom and dom.count("<img") == 1999
    first = re.search("<figure.*?</figure>", dom)[0]
    assert 'href="cut.html"' in first and "s0: The scan cuts it off." in first and "s0: -83% against" in first
    assert dom.index("Its header is damaged.") < dom.index("<figure")
    assert (pixels[..., 1] - pixels[..., 0] > 60).sum() > 1000  # the outlines were decoded and drawn
