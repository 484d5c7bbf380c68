"""What the network is told about a candidate label: how fixed methods score it, here and nearby, and
whether the target's intensity at the voxel is like its intensity where that label is likely.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.intensity import STEPS_PER_HU
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint import joint_fusion
from atlasfuse.fusion.shape import average_shapes
from atlasfuse.fusion.voting import vote
from atlasfuse.learn.auto.network import Examples
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import aligned, load, splat, store, total
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i32_1d, i32_2d, i32_3d, i64_1d, u16_1d, u16_3d, u16_4d

REACH = 4  # voxels
_PROBES = 64  # places around a voxel that are looked at, as one vector; the last few are idle
_AROUND = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
_STEPS = np.vstack([[0, 0, 0], _AROUND, 2 * _AROUND, REACH * _AROUND[np.abs(_AROUND).sum(1) == 1]]).astype(
    np.int32
)
_WIDTHS = (0.8, 1.5, 3.0)  # of three Gaussian windows, in voxels
_WINDOWS = np.zeros((len(_WIDTHS), _PROBES), np.float32)
_WINDOWS[:, : len(_STEPS)] = np.exp(-np.sum(_STEPS**2, 1) / (2 * np.square(_WIDTHS)[:, None]))
_WINDOWS /= _WINDOWS.sum(1, keepdims=True)
_OF_WINDOW = 7  # features for each window and channel
_OF_SHAPE, _OF_CHANNEL = len(_WIDTHS), 1 + len(_WIDTHS) * _OF_WINDOW
_UNLIKELY = 0.02  # added before a logarithm, so that the network can overrule a score of 0


def opinions(case: Case) -> list[LabelScores]:
    """The fixed methods' scores of the candidates. The mean of the first two is the starting point."""
    found = [vote(case, weighting="equal")]
    if case.images is None:
        found.append(average_shapes(case, weighting="equal"))
    else:
        coarse = joint_fusion(case, patch_radius=Radius("2"), search_radius=Radius("3"), alpha=0.1, beta=2)
        fine = joint_fusion(case, patch_radius=Radius("1"), search_radius=Radius("2"), alpha=0.1, beta=1)
        found = [coarse, fine, vote(case, weighting="local"), *found]
    region = case.region
    return [scores.at(region.base, region.voxels, region.starts, region.codes) for scores in found]


class _Scene(NamedTuple):
    rows: i32_3d
    base: u16_3d
    voxels: i64_1d
    starts: i64_1d
    codes: u16_1d
    scores: f32_1d
    target: u16_4d  # its bits, which index `tones`
    tones: f32_2d  # (C, 65536) intensities as the network sees them
    steps: i32_2d
    windows: f32_2d


class Evidence:
    """The fixed methods' opinions on one case, and the features that follow from them."""

    def __init__(self, case: Case) -> None:
        self.opinions = np.stack([scores.scores for scores in opinions(case)], 1)
        self.start = start = case.region.scored(self.opinions[:, :2].mean(1))
        self.labels = case.values.size
        target = np.empty((0, *case.shape), np.int16) if case.images is None else case.intensities()[0]
        tones = np.tile(np.arange(65536).astype(np.int16) / np.float32(1000), (len(target), 1))
        if case.hounsfield and len(target):  # bone and air must not dwarf soft tissue
            tones[0] = np.arcsinh(tones[0] * 1000 / (60 * STEPS_PER_HU))
        scored = start.base, start.voxels, start.starts, start.codes, start.scores
        self._scene = _Scene(case.region.rows(), *scored, target.view(np.uint16), tones, _STEPS, _WINDOWS)

    def examples(self, rows: Array) -> Examples:
        """For these voxels of the region."""
        start, own = self.start, 2 * self.opinions.shape[1]
        counts = start.starts[rows + 1] - start.starts[rows]
        starts = np.append(0, np.cumsum(counts))
        entries = np.arange(starts[-1]) + np.repeat(start.starts[rows] - starts[:-1], counts)
        features = np.empty(
            (entries.size, _OF_SHAPE + len(self._scene.target) * _OF_CHANNEL + own), np.float32
        )
        scratch = aligned((counts.max(initial=0) + 2, _PROBES))
        _describe(self._scene, rows, np.zeros(self.labels, np.int32), scratch, features)
        opinions = self.opinions[entries]
        features[:, -own:] = np.hstack([opinions, np.log(opinions + _UNLIKELY)])
        return Examples(starts, start.codes[entries], np.log(start.scores[entries] + _UNLIKELY), features)


@kernel
def _describe(scene: _Scene, rows: i64_1d, line_of: i32_1d, lines: f32_2d, features: f32_2d) -> None:
    """The `lines` hold what the probes find: other labels' scores, each candidate's, and intensities."""
    done = 0
    for row in rows:
        codes = scene.codes[scene.starts[row] : scene.starts[row + 1]]
        for i in range(codes.size):
            line_of[codes[i]] = i + 1
            store(lines, (i + 1, 0), splat(0, _PROBES))
        _probe_scores(scene, scene.voxels[row], line_of, lines)
        for i in range(codes.size):
            line_of[codes[i]] = 0
            _describe_shape(scene.windows, lines[i + 1], features[done + i])
        for c in range(scene.target.shape[0]):
            level = _probe_intensities(scene, scene.voxels[row], c, lines[-1])
            for i in range(codes.size):
                out = features[done + i, _OF_SHAPE + c * _OF_CHANNEL :]
                _describe_intensity(scene.windows, lines[i + 1], level, lines[-1], out)
        done += codes.size


@step
def _place(scene: _Scene, voxel: int) -> tuple[int, int, int]:
    _, height, width = scene.base.shape
    return voxel // (height * width), voxel // width % height, voxel % width


@step
def _probe(scene: _Scene, place: tuple[int, int, int], k: int) -> tuple[Any, Any, Any]:
    (z, y, x), (depth, height, width), steps = place, scene.base.shape, scene.steps[k]
    z, y = min(max(z + steps[0], 0), depth - 1), min(max(y + steps[1], 0), height - 1)
    return np.uint64(z), np.uint64(y), np.uint64(min(max(x + steps[2], 0), width - 1))


@step
def _probe_scores(scene: _Scene, voxel: int, line_of: Array, lines: Array) -> None:
    place = _place(scene, voxel)
    for k in range(scene.steps.shape[0]):
        at = _probe(scene, place, k)
        row = scene.rows[at]
        if row < 0:
            lines[line_of[scene.base[at]], k] = 1
        else:
            for e in range(scene.starts[row], scene.starts[row + 1]):
                lines[line_of[scene.codes[e]], k] = scene.scores[e]


@step
def _probe_intensities(scene: _Scene, voxel: int, channel: int, differences: Array) -> Any:
    """Returns the voxel's intensity, having put the probes' differences from it in `differences`."""
    place, image, tones = _place(scene, voxel), scene.target[channel], scene.tones[channel]
    level = tones[image[place]]
    for k in range(scene.steps.shape[0]):
        differences[k] = tones[image[_probe(scene, place, k)]] - level
    return level


@step
def _describe_shape(windows: Array, scores: Array, out: Array) -> None:
    for w in range(windows.shape[0]):
        out[w] = total(load(windows, (w, 0), _PROBES) * load(scores, (0,), _PROBES))


@step
def _describe_intensity(windows: Array, scores: Array, level: Any, differences: Array, out: Array) -> None:
    out[0] = level
    likely, difference = load(scores, (0,), _PROBES), load(differences, (0,), _PROBES)
    for w in range(windows.shape[0]):
        window, facts = load(windows, (w, 0), _PROBES), out[1 + _OF_WINDOW * w :]
        share, mean = total(window * likely), total(window * difference)
        variance = total(window * difference * difference) - mean * mean + np.float32(0.003)
        inside = total(window * likely * difference)
        covariance, gap = inside - share * mean, inside / (share + np.float32(_UNLIKELY))
        alike = window / (splat(variance / 4, _PROBES) + difference * difference)
        facts[0], facts[1] = level + mean, np.log(variance)
        facts[2], facts[3] = (
            gap,
            abs(gap) / np.sqrt(variance),
        )  # from the voxel to the label's local intensity
        facts[4] = covariance / np.sqrt(variance)  # is the label the brighter or the darker side?
        facts[5] = min(max(-mean * covariance / variance, -1), 1)  # a guided filter's change to the score
        facts[6] = total(alike * likely) / total(alike)  # the score of voxels that look like this one
