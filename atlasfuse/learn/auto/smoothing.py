"""Smooths scores among neighbours that look alike, so that borders settle on the target's edges."""

from dataclasses import replace

import numpy as np

from atlasfuse.catalog import REFINEMENTS, Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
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
from atlasfuse.refine.gp import gaussian_process
from atlasfuse.refine.shrinkage import with_sizes_kept
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import load, multiply_add, splat, total
from atlasfuse.runtime.jit.types import f32_1d

_STEPS = np.vstack([[0, 0, 0], AROUND, 2 * AROUND[np.abs(AROUND).sum(1) == 1]])
_FEW = 50_000  # disputed voxels
_WIDTH, _SHARE = 1.2, 0.7  # of the window, in voxels; and of the smoothed scores in the result
_NOISE = 0.003  # a squared difference in intensity that is no edge, however flat the window


def follow_contours(scores: LabelScores, case: Case) -> LabelScores:
    """Among the same candidates. The Gaussian process is best at it, but would double a brain's time."""
    if case.target is None or not scores.voxels.size:
        return scores
    smooth = toward_posterior if scores.voxels.size <= _FEW else among_neighbors
    return with_sizes_kept(smooth(scores, case), scores)


def toward_posterior(scores: LabelScores, case: Case) -> LabelScores:
    settings = Recipe(None, refine="gp", options={"balance": 0}).settings(REFINEMENTS["gp"])
    posterior = gaussian_process(scores, case, **settings)
    posterior = posterior.at(scores.base, scores.voxels, scores.starts, scores.codes)
    return replace(scores, scores=(1 - _SHARE) * scores.scores + _SHARE * posterior.scores)


def among_neighbors(scores: LabelScores, case: Case) -> LabelScores:
    """A neighbour counts as 1 / (its squared difference + the usual one)^2."""
    scene, smoothed = scene_of(scores, case, _STEPS, (_WIDTH,)), scores.scores.copy()

    def smooth(first: int, stop: int) -> None:
        probes = probes_for(case.values.size, np.diff(scores.starts[first : stop + 1]).max())
        _smooth(scene, first, stop, probes, smoothed)

    case.workers.spans(smooth, scores.voxels.size, 8192)
    return replace(scores, scores=smoothed)


@kernel
def _smooth(scene: Scene, first: int, stop: int, probes: Probes, out: f32_1d) -> None:
    window = load(scene.windows, (0, 0), PROBES)
    for row in range(first, stop):
        own, best = out[scene.starts[row] : scene.starts[row + 1]], np.float32(0)
        for score in own:
            best = max(best, score)
        if best >= SURE:
            continue
        probe_scores(scene, row, probes)
        unlike = splat(0, PROBES)
        for c in range(scene.target.shape[0]):
            probe_intensities(scene, c, probes)
            difference = load(probes.differences, (0,), PROBES)
            unlike = multiply_add(difference, difference, unlike)
        unlike += splat(total(window * unlike) + _NOISE, PROBES)
        alike = window / (unlike * unlike)
        scale, everything = np.float32(_SHARE) / total(alike), np.float32(0)
        for i in range(own.size):
            around = scale * total(alike * load(probes.scores, (i + 1, 0), PROBES))
            own[i] = np.float32(1 - _SHARE) * own[i] + around
            everything += own[i]
        for i in range(own.size):
            own[i] /= everything
