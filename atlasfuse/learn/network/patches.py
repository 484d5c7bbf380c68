"""Training examples: patches of the atlases, warped and shaded at random."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.core.entries import group_by
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.volume import Array, bounding_box, grow_box
from atlasfuse.learn.network.model import Plan
from atlasfuse.learn.network.prior import Prior
from atlasfuse.learn.network.scans import DARKEST, RANGE, Image, Scan, neighbours
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, u16_1d, u16_3d

BATCH = 2
_ANYWHERE = 0.4  # of the batches have a patch from anywhere, so that no look-alike far away goes unseen
_UNWARPED = 0.15  # of the patches: interpolation blurs, and a target may need none
_KNOTS = (3, 4, 4)  # of the warp and the shading
_BEND = 1 / 40  # of the patch's width, at each knot
_MISPLACED = 0.8  # voxels, at each knot: an atlas is part of the template, and fits it better than a target


class Example(NamedTuple):
    image: Array  # (C, Z, Y, X) float32
    codes: Array  # (G, Z, Y, X) uint16
    undrawn: Array  # (G, most classes) bool
    candidates: Array  # (G, Z, Y, X, K) the prior's codes; K is 0 without one
    shares: Array  # (G, Z, Y, X, K)


class Teacher:
    """One atlas, ready to be sampled."""

    def __init__(self, scan: Scan, plan: Plan, prior: Prior | None = None) -> None:
        self.plan, self.prior = plan, prior
        self.image = Image(scan.channels, plan)
        maps = (scan.code_map(group, plan.axes) for group in range(len(plan.classes)))
        self.codes = {group: _cropped(codes) for group, codes in enumerate(maps) if codes is not None}
        self.undrawn = np.zeros((len(plan.classes), max(plan.classes)), bool)
        for place in scan.undrawn:
            self.undrawn[place] = True
        self.structures = [each + corner for codes, corner in self.codes.values() for each in _places(codes)]

    def example(self, random: np.random.Generator, anywhere: bool) -> Example:
        plan = self.plan
        mirrored = plan.mirror is not None and random.random() < 0.5
        points = self._points(random, self._centre(random, anywhere), mirrored)
        image = self.image.at(points)
        for channel, hounsfield in zip(image, plan.hounsfield, strict=True):
            channel[...] = _shaded(channel, hounsfield, random)
        example = Example(image, self._codes_at(points), self.undrawn, *self._prior_at(points, random))
        return _exchanged(example, plan.mirror) if mirrored and plan.mirror else example

    def _prior_at(self, points: Array, random: np.random.Generator) -> tuple[Array, ...]:
        groups = range(len(self.plan.classes))
        if self.prior is None:
            return tuple(np.empty((len(groups), *points.shape[1:], 0), kind) for kind in (CODE, np.float32))
        errors = random.normal(size=(3, *_KNOTS)) * _MISPLACED * self.image.stride.reshape(3, 1, 1, 1)
        errors[0] *= not self.plan.thick
        points = points + _spread(errors, self.plan.patch)
        return tuple(
            map(np.stack, zip(*(self.prior.at(points, self.plan.axes, g) for g in groups), strict=True))
        )

    def _codes_at(self, points: Array) -> Array:
        flat, tally = points.reshape(3, -1), np.zeros(ABSTAIN + 1, np.float32)
        codes = np.full((len(self.plan.classes), flat.shape[1]), ABSTAIN, CODE)
        for group, (own, corner) in self.codes.items():
            _vote(own, flat - corner[:, None].astype(np.float32), tally, codes[group])
        codes[:, ((flat < -0.5) | (flat > self.image.shape[:, None] - 0.5)).any(0)] = ABSTAIN
        return codes.reshape(-1, *points.shape[1:])

    def _centre(self, random: np.random.Generator, anywhere: bool) -> Array:
        last, size = self.image.shape - 1, self.plan.patch * self.image.stride
        if anywhere or not self.structures:
            centre = random.random(3) * last
        else:
            places = self.structures[random.integers(len(self.structures))]
            centre = places[random.integers(len(places))] + random.normal(size=3) * size / 8
        margin = np.minimum(0.4 * size, 0.45 * last)
        return centre.clip(margin, last - margin)

    def _points(self, random: np.random.Generator, centre: Array, mirrored: bool) -> Array:
        """(3, Z, Y, X) float32: where in the scan each voxel of a patch lies."""
        plan, image = self.plan, self.image
        half = (np.array(plan.patch) - 1) / 2 * image.stride
        centre = np.rint(centre - half) + half
        knots = np.stack(np.meshgrid(*map(np.linspace, -half, half, _KNOTS), indexing="ij"), -1)
        if mirrored:
            knots[..., plan.axes.index(2)] *= -1
        if random.random() >= _UNWARPED:
            warped = knots * image.spacing @ _distortion(plan, random).T
            warped += random.normal(size=knots.shape) * (_BEND * plan.patch[2] * plan.spacing[2])
            free = slice(int(plan.thick), 3)
            knots[..., free] = (warped / image.spacing)[..., free]
        return _spread(np.moveaxis(knots + centre, -1, 0), plan.patch)


def batch(teachers: Sequence[Teacher], random: np.random.Generator) -> Example:
    """Examples stacked along a first axis."""
    chosen = random.choice(len(teachers), BATCH, replace=len(teachers) < BATCH)
    examples = [
        teachers[atlas].example(random, number == 0 and random.random() < _ANYWHERE)
        for number, atlas in enumerate(chosen)
    ]
    return Example(*map(np.stack, zip(*examples, strict=True)))


def _exchanged(example: Example, mirror: Sequence[Sequence[int]]) -> Example:
    """Left for right. A mirror image says nothing of a structure that has no twin."""
    codes, undrawn, candidates = (
        example.codes.copy(),
        example.undrawn.copy(),
        np.empty_like(example.candidates),
    )
    for group, twins in enumerate(map(np.array, mirror)):
        table = np.full(ABSTAIN + 1, ABSTAIN, CODE)
        table[: twins.size] = twins
        codes[group], candidates[group] = table[codes[group]], table.take(example.candidates[group])
        undrawn[group, 1 : twins.size] = example.undrawn[group, twins[1:]] | (twins[1:] == 0)
    return example._replace(codes=codes, undrawn=undrawn, candidates=candidates)


def _cropped(codes: Array) -> tuple[Array, Array]:
    """The structures with a rim of background, which `_vote` continues outwards; and the first corner."""
    box = grow_box(bounding_box(codes) or (slice(0, 1),) * 3, (1, 1, 1), codes.shape)
    return codes[box].copy(), np.array([side.start for side in box])


def _places(codes: Array) -> list[Array]:
    """(n, 3) some voxels of each structure."""
    voxels = np.flatnonzero((codes != 0) & (codes != ABSTAIN))
    samples = (voxels[members[:: members.size // 500 + 1]] for members in group_by(codes.ravel()[voxels]))
    return [np.column_stack(np.unravel_index(sample, codes.shape)) for sample in samples]


def _distortion(plan: Plan, random: np.random.Generator) -> Array:
    """A random rotation and stretch."""
    matrix = np.diag(np.exp(random.normal() * (0.12 if plan.thick else 0.07) + random.normal(size=3) * 0.05))
    tilt = 0 if plan.thick else 0.1
    for plane, deviation in (((0, 1), tilt), ((0, 2), tilt), ((1, 2), plan.turn)):
        angle, turn = random.normal() * deviation, np.eye(3)
        turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        matrix = turn @ matrix
    return matrix


def _shaded(image: Array, hounsfield: bool, random: np.random.Generator) -> Array:
    if random.random() < 0.3:  # softer or sharper
        around = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")
        blurred = (
            around[:, 2:, 1:-1] + around[:, :-2, 1:-1] + around[:, 1:-1, 2:] + around[:, 1:-1, :-2]
        ) / 4
        image = image + random.uniform(-0.6, 0.8) * (blurred - image)
    if not hounsfield:
        bias = np.exp(_spread(random.normal(size=_KNOTS) * 0.1 + random.normal() * 0.12, image.shape))
        signal = np.maximum(image - DARKEST, 1e-4) / RANGE
        image = RANGE * signal ** float(np.exp(random.normal() * 0.25)) * bias + DARKEST
    noise = (random.random(image.shape, np.float32) - 0.5) * (0.3 * random.random() ** 2)
    return image * float(np.exp(random.normal() * 0.06)) + random.normal() * 0.06 + noise


def _spread(knots: Array, shape: Sequence[int]) -> Array:
    """Values at evenly spaced knots along the last three axes, interpolated to every voxel."""
    slices, rows, columns = map(_tents, shape, knots.shape[-3:])
    return rows @ np.einsum("zk,...kyx->...zyx", slices, knots.astype(np.float32)) @ columns.T


@functools.cache
def _tents(size: int, knots: int) -> Array:
    gaps = np.linspace(0, knots - 1, size)[:, None] - np.arange(knots)
    return np.maximum(1 - np.abs(gaps), 0).astype(np.float32)


@kernel
def _vote(codes: u16_3d, points: f32_2d, tally: f32_1d, out: u16_1d) -> None:
    """The code with most weight among the eight voxels around each point."""
    depth, height, width = codes.shape
    for v in range(out.size):
        z, y, x = points[0, v], points[1, v], points[2, v]
        z0, z1, up = neighbours(z, depth)
        y0, y1, down = neighbours(y, height)
        x0, x1, right = neighbours(x, width)
        near = codes[z0, y0, x0], codes[z0, y0, x1], codes[z0, y1, x0], codes[z0, y1, x1]
        around = near + (codes[z1, y0, x0], codes[z1, y0, x1], codes[z1, y1, x0], codes[z1, y1, x1])  # noqa: RUF005
        best, mixed = around[0], False
        for code in around:
            mixed |= code != best
        if mixed:
            for i in range(8):
                tally[around[i]] += (
                    (up if i & 4 else 1 - up)
                    * (down if i & 2 else 1 - down)
                    * (right if i & 1 else 1 - right)
                )
                if tally[around[i]] > tally[best]:
                    best = around[i]
            for code in around:
                tally[code] = 0
        out[v] = best
