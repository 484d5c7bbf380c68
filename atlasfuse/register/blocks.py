"""Large movements: each block of the atlas tries every shift within reach, and neighbours must agree."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.register.filters import smoothed
from atlasfuse.register.matching import BARRED, STRETCH, correlate, cut_blocks, in_bytes, propagate
from atlasfuse.register.scan import Lattice
from atlasfuse.register.transform import Transform, cells, mapped, per_axis, scaling
from atlasfuse.register.view import View
from atlasfuse.runtime.jit.simd import LANES, aligned

SIDE = 4  # of a block, in voxels
ANCHOR = 1e-4  # the cost of a shift, per squared voxel: a block that sees nothing stays where it is
TRUST = 0.6  # in messages, which on a grid come round again
RIDGE = 0.08  # the share of the blocks' spread with which an affine keeps to its start


@dataclass(frozen=True, eq=False)
class Matches:
    """Where in the target the blocks of an atlas are found, once `start` has put the atlas there."""

    start: Transform
    found: Transform  # from the target's indices to the target's, with a node for each block
    weights: Array  # of each block: how well it matches
    score: float  # up to 1

    def deformed(self) -> Transform:
        """`start`, with every block in its new place."""
        found = Transform(self.found.matrix, smoothed(self.found.shifts, [0.5] * 3), self.found.lattice)
        split = np.array(found.nodes) > 1
        lattice, nodes = (
            scaling(1 + split, split) @ found.lattice,
            (found.nodes + split * (1 + np.array(found.nodes))),
        )
        return found.inverse(lattice, nodes.tolist(), 6).followed_by(self.start)

    def mean_shift(self) -> Array:
        """In the target's voxels."""
        return (
            (self.found.shifts * self.weights).sum((1, 2, 3))
            / self.weights.sum()
            / np.diag(self.found.lattice)[:3]
        )

    def affine(self, spacing: Array) -> Array:
        """The matrix that comes nearest. In directions where the blocks say little, it keeps to `start`."""
        to_mm = scaling(spacing) @ np.linalg.inv(self.found.lattice)
        points, weights = np.indices(self.found.nodes, float), self.weights.ravel() / self.weights.sum()
        before, after = (mapped(to_mm, each).reshape(3, -1) for each in (points, points + self.found.shifts))
        centres = [(each * weights).sum(1) for each in (before, after)]
        before, after = before - centres[0][:, None], after - centres[1][:, None]
        spread, shared = (np.einsum("an,bn,n->ab", each, before, weights) for each in (before, after))
        prior = RIDGE * (np.trace(spread) + spacing.min() ** 2) * np.eye(3)
        move = np.eye(4)
        move[:3, :3] = (shared + prior) @ np.linalg.inv(spread + prior)
        move[:3, 3] = centres[1] - move[:3, :3] @ centres[0]
        return self.start.matrix @ scaling(1 / spacing) @ np.linalg.inv(move) @ scaling(spacing)


@dataclass(frozen=True)
class Blocks:
    """One round of block matching."""

    across: int  # voxels across the structures
    radius: int  # the longest shift along an axis, in those voxels; at most 6
    stiffness: float  # the cost of a squared strain between two blocks, beside 1 for a perfect match
    reach: float  # as in `Zone.importance`

    def match(self, view: View, lattice: Lattice, start: Transform) -> Matches:
        ratio = lattice.edge / lattice.spacing  # below 1 across thick slices
        sides = np.clip(np.rint(SIDE * ratio), 1, lattice.shape).astype(int)
        radii = np.minimum(
            np.ceil(self.radius * np.minimum(ratio, 1) - 0.2), np.array(lattice.shape) // 2
        ).astype(int)
        extra = -np.array(lattice.shape) % sides
        lattice = lattice.grown(extra // 2, extra - extra // 2)
        template = view.template(start, lattice)
        weighted = template * (
            view.zone.importance(start.after(lattice.matrix), lattice.shape, self.reach) / float(sides.prod())
        )
        scores = block_scores(weighted, view.scene(lattice.grown(radii, radii)), sides, radii)
        penalties = self.stiffness / np.outer(sides / ratio, ratio) ** 2
        chosen = agreed_shifts(scores, radii, ANCHOR / ratio**2, penalties)
        own = scores[(*np.indices(scores.shape[:3]), *chosen)]
        strain = sum(
            float((np.diff(chosen, axis=1 + a) ** 2 * per_axis(penalties[a])).sum()) for a in range(3)
        )
        shifts = (chosen - per_axis(radii)) / per_axis(sides)
        found = Transform(np.eye(4), shifts.astype(np.float32), np.linalg.inv(lattice.matrix @ cells(sides)))
        score = (float(own.sum()) - strain) / (float((weighted * template).sum()) + 1e-9)
        return Matches(start, found, np.maximum(own, 0).astype(float) + 1e-9, score)


def block_scores(template: Array, scene: Array, sides: Array, radii: Array) -> Array:
    """For each block and each shift, the dot product with a scene that is `radii` wider all round.

    The result is (blocks along z, y, x, shifts along z, y, LANES); only the first 2 radii[2] + 1 lanes count.
    """
    counts, spans = template.shape[1:] // sides, 2 * radii[:2] + 1
    own, (origins, taps) = (_places(each.shape, sides, counts) for each in (template, scene))
    weights = np.empty((origins.size, taps.size), np.float32)
    cut_blocks(template.ravel(), *own, weights)
    scores = np.empty((len(weights), spans.prod(), LANES), np.float32)
    correlate(in_bytes(scene), origins, taps, weights, _offsets(scene.shape, (1, *spans, 1)), scores)
    return scores.reshape(*counts, *spans, LANES)


def _places(shape: tuple[int, ...], sides: Array, counts: Array) -> tuple[Array, Array]:
    """In a flat stack of this shape: where each block starts, and its values from there."""
    return _offsets(shape, (1, *counts), (1, *sides)), _offsets(shape, (shape[0], *sides))


def _offsets(shape: tuple[int, ...], counts: Iterable[int], steps: Iterable[int] = (1, 1, 1, 1)) -> Array:
    c, z, y, x = (np.arange(0, count * step, step) for count, step in zip(counts, steps, strict=True))
    return (((c[:, None] * shape[1] + z)[..., None] * shape[2] + y)[..., None] * shape[3] + x).ravel()


def agreed_shifts(scores: Array, radii: Array, anchors: Array, penalties: Array) -> Array:
    """(3, blocks...) indices of the shifts that score best together, by belief propagation.

    Between neighbours along axis a, a gap g in their shifts along axis b costs penalties[a, b] g².
    """
    counts, spans = scores.shape[:3], 2 * radii + 1
    # Barred rows end each plane of shifts, and barred lanes each row, so that none leaks into the next.
    barred = np.full((spans[0], spans[1] + STRETCH, LANES), BARRED, np.float32)
    barred[:, : spans[1], : spans[2]] = 0
    beliefs = aligned((*counts, *barred.shape))
    costs = ((np.indices((*spans[:2], LANES), np.float32) - per_axis(radii)) ** 2 * per_axis(anchors)).sum(0)
    np.subtract(scores, costs, out=beliefs[..., : spans[1], :])
    scratch = aligned((3 + max(counts), barred.size + 2 * STRETCH * barred[0].size))
    scratch[:2] = BARRED
    for axis in np.flatnonzero(np.array(counts) > 1):
        lines = beliefs.reshape(math.prod(counts[:axis]), counts[axis], -1, barred.size)
        propagate(lines, barred.ravel(), barred[0].size, (*penalties[axis],), TRUST, scratch)
    beliefs += barred
    return np.array(np.unravel_index(beliefs.reshape(*counts, -1).argmax(3), barred.shape))
