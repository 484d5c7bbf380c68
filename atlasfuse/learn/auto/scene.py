"""Looks around a voxel, with one vector of probes: at its candidates' scores, and at the target."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.intensity import STEPS_PER_HU
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.lattice import Steps, per_axis, steps_in, take_steps
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import aligned, splat, store
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i32_1d, i64_1d, u16_1d, u16_2d

PROBES = 64  # the last few are idle
SURE = 0.95  # a score that nothing around a voxel overrules
AROUND = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
_THICK = 3  # voxels that a thick slice counts as


class Scene(NamedTuple):
    steps: Steps  # to the probes; the first stays at the voxel
    windows: f32_2d  # (W, PROBES) Gaussian weights that sum to 1
    rows: i32_1d  # each voxel's place in `voxels`, or -1
    base: u16_1d
    voxels: i64_1d
    starts: i64_1d
    codes: u16_1d
    scores: f32_1d
    target: u16_2d  # (C, voxels) its bits, which index `tones`
    tones: f32_2d  # (C, 65536) intensities, in about standard deviations


class Probes(NamedTuple):
    """What the probes find around one voxel."""

    voxels: i64_1d
    line_of: i32_1d  # each code's line of `scores`; all 0 between voxels
    scores: f32_2d  # (1 + candidates, PROBES) the first line takes those of all other labels
    differences: f32_1d  # of their intensities from the voxel's


def scene_of(scores: LabelScores, case: Case, offsets: Array, widths: tuple[float, ...]) -> Scene:
    """Offsets and the windows' widths are in voxels."""
    windows = aligned((len(widths), PROBES))
    lengths = np.sum((offsets * per_axis(case, 1, _THICK)) ** 2, 1)
    windows[:, : len(offsets)] = np.exp(-np.minimum(lengths / (2 * np.square(widths)[:, None]), 20))
    windows /= windows.sum(1, keepdims=True)
    target = np.empty((0, *case.shape), np.int16) if case.target is None else case.target
    own = (
        scores.row_map().ravel(),
        scores.base.ravel(),
        scores.voxels,
        scores.starts,
        scores.codes,
        scores.scores,
    )
    bits = target.view(np.uint16).reshape(len(target), scores.base.size)
    return Scene(steps_in(case.shape, offsets), windows, *own, bits, tones_of(len(target), case.hounsfield))


def probes_for(labels: int, candidates: int) -> Probes:
    return Probes(
        np.empty(PROBES, np.int64),
        np.zeros(labels, np.int32),
        aligned((candidates + 1, PROBES)),
        aligned((PROBES,)),
    )


@functools.cache
def tones_of(channels: int, hounsfield: bool) -> Array:
    """(C, 65536) for the bits of each intensity."""
    tones = np.tile(np.arange(65536).astype(np.int16) / np.float32(1000), (channels, 1))
    if hounsfield and channels:  # bone and air must not dwarf soft tissue
        tones[0] = np.arcsinh(tones[0] * 1000 / (60 * STEPS_PER_HU))
    return tones


@step
def probe_scores(scene: Scene, row: int, probes: Probes) -> None:
    """Put the probes around a voxel, and its candidates' scores there in lines 1, 2, ..."""
    first, stop = scene.starts[row], scene.starts[row + 1]
    take_steps(scene.steps, scene.voxels[row], probes.voxels)
    for e in range(first, stop):
        probes.line_of[scene.codes[e]] = 1 + e - first
        store(probes.scores, (1 + e - first, 0), splat(0, PROBES))
    for k in range(scene.steps.flat.size):
        at = np.uint64(probes.voxels[k])  # unsigned indices spare a test for negative ones
        near = scene.rows[at]
        if near < 0:
            probes.scores[np.uint64(probes.line_of[scene.base[at]]), k] = 1
        else:
            for entry in range(np.uint64(scene.starts[near]), np.uint64(scene.starts[near + 1])):
                probes.scores[np.uint64(probes.line_of[scene.codes[entry]]), k] = scene.scores[entry]
    for e in range(first, stop):
        probes.line_of[scene.codes[e]] = 0


@step
def probe_intensities(scene: Scene, channel: int, probes: Probes) -> Any:
    """Returns the intensity of the voxel that the probes were put around."""
    level = scene.tones[channel, scene.target[channel, probes.voxels[0]]]
    for k in range(scene.steps.flat.size):
        probes.differences[k] = (
            scene.tones[channel, scene.target[channel, np.uint64(probes.voxels[k])]] - level
        )
    return level
