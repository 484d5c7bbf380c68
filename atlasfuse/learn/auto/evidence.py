"""What the network is told about a candidate label: how simple votes score it, here and nearby, and
whether the target's intensity at the voxel is like its intensity where that label is likely.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.entries import ranges
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.looks import Looks
from atlasfuse.learn.auto.network import Examples
from atlasfuse.learn.auto.opinions import opinions
from atlasfuse.learn.auto.scene import (
    AROUND,
    PROBES,
    SURE,
    Probes,
    Scene,
    probe_intensities,
    probe_scores,
    probes_for,
    scene_of,
)
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import load, splat, total
from atlasfuse.runtime.jit.types import f32_2d, f32_3d, i64_1d

REACH = 4  # voxels
_STEPS = np.vstack([[0, 0, 0], AROUND, 2 * AROUND, REACH * AROUND[np.abs(AROUND).sum(1) == 1]])
_WIDTHS = (0.8, 1.5, 3.0)  # of three Gaussian windows, in voxels
_OF_WINDOW = 9  # features for each window and channel
_OF_SHAPE, _OF_CHANNEL = len(_WIDTHS), 1 + len(_WIDTHS) * _OF_WINDOW
_OF_MOVED = 0.75  # the matched patches' share of the starting scores
_UNLIKELY = 0.02  # added before a logarithm, so that the network can overrule a score of 0


class Evidence:
    """The votes on one case, and the features that follow from them."""

    def __init__(self, case: Case, looks: Array) -> None:
        """`looks` are the target's, from `Looks`."""
        self.opinions, region = opinions(case), case.region
        moved = 0.5 if case.images is None else _OF_MOVED
        self.start = region.scored(moved * self.opinions[0] + (1 - moved) * self.opinions[1])
        self.labels, self._looks = case.values.size, looks
        seen = replace(case, target=None) if case.images is None else case  # the atlases taught without one
        self._scene = scene_of(self.start, seen, _STEPS, _WIDTHS)
        self.features = _OF_SHAPE + len(self._scene.target) * _OF_CHANNEL + 2 * len(self.opinions)

    @classmethod
    def of(cls, case: Case) -> "Evidence":
        """For a case's own target."""
        return cls(case, Looks(case).of_target())

    def doubtful(self, first: int, stop: int) -> Array:
        """Those of these voxels of the region at which the start could be overruled."""
        starts = self.start.starts[first : stop + 1]
        best = np.maximum.reduceat(self.start.scores[starts[0] : starts[-1]], starts[:-1] - starts[0])
        return first + np.flatnonzero(best < SURE)

    def examples(self, rows: Array) -> tuple[Examples, Array]:
        """For these voxels of the region; and their entries in it."""
        start, own = self.start, len(self.opinions)
        counts = start.starts[rows + 1] - start.starts[rows]
        starts, entries = np.append(0, np.cumsum(counts)), ranges(start.starts[rows], counts)
        features = np.empty((entries.size, self.features), np.float32)
        _describe(self._scene, self._looks, rows, probes_for(self.labels, counts.max(initial=0)), features)
        opinions = self.opinions.take(entries, 1)
        features[:, -2 * own :] = np.vstack([opinions, np.log(opinions + _UNLIKELY)]).T
        offsets = np.log(start.scores[entries] + _UNLIKELY)
        return Examples(starts, start.codes[entries], offsets, features), entries


@kernel
def _describe(scene: Scene, looks: f32_3d, rows: i64_1d, probes: Probes, features: f32_2d) -> None:
    done = 0
    for row in rows:
        own = features[done : done + scene.starts[row + 1] - scene.starts[row]]
        probe_scores(scene, row, probes)
        for i in range(own.shape[0]):
            for w in range(_OF_SHAPE):
                own[i, w] = total(
                    load(scene.windows, (w, 0), PROBES) * load(probes.scores, (i + 1, 0), PROBES)
                )
        for c in range(scene.target.shape[0]):
            level, first = probe_intensities(scene, c, probes), _OF_SHAPE + c * _OF_CHANNEL
            for i in range(own.shape[0]):
                own[i, first] = level
            for w in range(_OF_SHAPE):
                _describe_intensity(scene, probes, w, level, own, first + 1 + w * _OF_WINDOW)
                _describe_likeness(
                    looks[c], scene.codes[scene.starts[row] :], own, first + 1 + w * _OF_WINDOW
                )
        done += own.shape[0]


@step
def _describe_intensity(scene: Scene, probes: Probes, w: int, level: Any, out: Array, first: int) -> None:
    """In one window, for all of a voxel's candidates."""
    window, difference = load(scene.windows, (w, 0), PROBES), load(probes.differences, (0,), PROBES)
    weighed = window * difference
    mean = total(weighed)
    variance = total(weighed * difference) - mean * mean + np.float32(0.003)
    alike = window / (splat(variance / 4, PROBES) + difference * difference)
    log_variance, deviation, all_alike = np.log(variance), np.sqrt(variance), total(alike)
    for i in range(out.shape[0]):
        likely, share, facts = load(probes.scores, (i + 1, 0), PROBES), out[i, w], out[i, first:]
        inside = total(weighed * likely)
        covariance = inside - share * mean
        gap = inside / (share + np.float32(_UNLIKELY))  # from the voxel to the label's local intensity
        facts[0], facts[1], facts[2], facts[3] = level + mean, log_variance, gap, abs(gap) / deviation
        facts[4] = covariance / deviation  # is the label the brighter or the darker side?
        facts[5] = min(max(-mean * covariance / variance, -1), 1)  # a guided filter's change to the score
        facts[6] = total(alike * likely) / all_alike  # the score of voxels that look like this one


@step
def _describe_likeness(looks: Array, codes: Array, out: Array, first: int) -> None:
    """How far a window's mean intensity lies from each candidate's in the whole scan, squeezed."""
    for i in range(out.shape[0]):
        apart = (out[i, first] - looks[codes[i], 0]) * looks[codes[i], 1]
        apart /= np.float32(1) + abs(apart) * np.float32(0.25)
        out[i, first + 7], out[i, first + 8] = apart, abs(apart)
