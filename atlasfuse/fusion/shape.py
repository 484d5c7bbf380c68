"""Shape-based averaging, plain or weighted (Gorthi et al., 2013, eqs. 2 to 6).

The label of least mean signed distance wins. Background is a label like any other. An atlas that lacks a
label contributes the largest distance that the other atlases give it, and at least one voxel edge.

The result is that of whole-volume distance maps. Where the atlases agree, their label has the only
negative mean. Elsewhere, a label that no atlas gives a voxel is at least as far from it as the union of
its atlases' shapes is, so it is measured only where that bound leaves it a chance.
"""

from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.changes import SPAN, changes
from atlasfuse.core.distance import signed_distances
from atlasfuse.core.entries import group_by, merged, normalised
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.unit import mean_edge
from atlasfuse.core.volume import Array, Box, box_around, grow_box, shift_box, union_box
from atlasfuse.fusion.weights import atlas_weights
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import lowest_bit
from atlasfuse.runtime.jit.types import i32_3d, u16_3d

# A label with a thirtieth of much work, as white matter has, would keep the other threads waiting.
_LARGE, _FEW, _PARTS = 30, 100_000, 4


def average_shapes(case: Case, *, weighting: str, **weight_settings: Any) -> LabelScores:
    """Scores fall off with the mean distance over about a voxel; costs are eqs. 4 to 6."""
    region, workers = case.region, case.workers
    if not region.voxels.size:
        return region.scored(np.empty(0, np.float32))
    weights, own_rows = workers.together(
        lambda: atlas_weights(case, weighting, **weight_settings),
        lambda: np.repeat(np.arange(region.voxels.size, dtype=np.int32), np.diff(region.starts)),
    )
    shapes = _Shapes(case, weights)
    distances = shapes.mean_distances(own_rows, region.codes)
    least = workers.spans(lambda a, b: _least(region.starts[a : b + 1], distances), region.voxels.size)
    rows, codes = shapes.outsiders(np.concatenate(least))
    parts = [
        (own_rows, region.codes, distances),
        (rows.astype(np.int32), codes, shapes.mean_distances(rows, codes)),
    ]
    starts, codes, distances = merged(region.voxels.size, parts)
    scores, costs = np.empty_like(distances), np.empty_like(distances)
    softness, atlases = np.float32(mean_edge(case.shape, case.spacing)), len(case.names)

    def score(a: int, b: int) -> None:
        own, entries = starts[a : b + 1], slice(starts[a], starts[b])
        excess = distances[entries] - np.repeat(_least(own, distances), np.diff(own))
        scores[entries] = normalised(own - own[0], np.exp(-np.minimum(excess / softness, 60)))
        summed = distances[entries] * (atlases if weighting == "equal" else 1)  # eq. 4 sums; 5 and 6 average
        costs[entries] = (1 + np.tanh(summed / np.float32(2 * case.unit))) / np.float32(2 * atlases)

    workers.spans(score, region.voxels.size)
    return LabelScores(region.base, region.voxels, starts, codes, scores, costs)


def _least(starts: Array, distances: Array) -> Array:
    """Of the entries of each of some consecutive voxels."""
    return np.minimum.reduceat(distances[: starts[-1]], starts[:-1])


class _Shapes:
    """The atlases' shapes of each label, measured from voxels of the region."""

    def __init__(self, case: Case, weights: Array) -> None:
        self.case, self.weights = case, weights
        voxels = case.region.voxels
        self.points = np.empty((voxels.size, 3), np.int32)
        case.workers.spans(
            lambda a, b: np.stack(np.unravel_index(voxels[a:b], case.shape), 1, self.points[a:b]), voxels.size
        )
        self.extents = case.shared(
            "label extents", lambda: np.stack(case.workers.map(self._extents, case.codes))
        )

    def _extents(self, labels: Array) -> Array:
        """(L, 2, 3): the first index of each label along each axis, and one past the last."""
        extents = np.zeros((self.case.values.size, 2, 3), np.int32)
        extents[:, 0] = labels.shape
        _find_extents(labels, extents)
        return extents

    def _box(self, code: int) -> Box:
        """Holds the label in every atlas."""
        extents = self.extents[:, code]
        return tuple(map(slice, extents[:, 0].min(0).tolist(), extents[:, 1].max(0).tolist()))

    def _box_with(self, code: int, points: Array) -> Box:
        return grow_box(union_box([self._box(code), box_around(points.T)]), (1, 1, 1), self.case.shape)

    def mean_distances(self, rows: Array, codes: Array) -> Array:
        """The weighted mean signed distance for each pair of a region voxel and a code."""
        case, means = self.case, np.empty(rows.size, np.float32)
        diagonal = np.float32(np.linalg.norm(np.multiply(case.shape, case.spacing)))

        def measure(entries: Array) -> None:
            code, points = int(codes[entries[0]]), self.points[rows[entries]]
            box, atlases = self._box_with(code, points), len(case.codes)
            share = -(-atlases // _PARTS) if entries.size * _LARGE > rows.size > _FEW else atlases
            distances = np.concatenate(
                case.workers.spans(
                    lambda a, b: signed_distances(case.codes[a:b], code, box, points, case.spacing),
                    atlases,
                    share,
                )
            )
            lacking = self.extents[:, code, 1, 0] == 0
            if lacking.any():
                distances[lacking] = np.maximum(distances[~lacking].max(0), min(case.spacing))
            np.maximum(distances, -diagonal, out=distances)  # an atlas of one label has no surface
            means[entries] = np.einsum("nv,vn->v", distances, self.weights[rows[entries]])

        case.workers.map(measure, sorted(group_by(codes), key=len, reverse=True), "Measuring shapes")
        return means

    def outsiders(self, least: Array) -> tuple[Array, Array]:
        """The rows and codes that no atlas proposes, but whose mean could be below the `least` so far."""
        case = self.case
        doubtful = np.flatnonzero(least > min(case.spacing))
        points, reach = self.points[doubtful], least[doubtful]

        def near(code: int) -> Array:
            low, high = np.array([(side.start, side.stop - 1) for side in self._box(code)], np.int32).T
            gaps = (np.clip(points, low, high) - points) * np.array(case.spacing, np.float32)
            close = np.flatnonzero(np.einsum("va,va->v", gaps, gaps) < reach**2)
            if not close.size:
                return close
            box = self._box_with(code, points[close])
            union = np.zeros([side.stop - side.start for side in box], bool)
            for labels in case.codes:
                union |= labels[box] == code
            origin = np.array([side.start for side in box], np.int32)
            whole = shift_box(box, (-origin).tolist())
            bound = signed_distances(
                union.astype(CODE)[None], 1, whole, points[close] - origin, case.spacing
            )[0]
            return doubtful[close[(bound > 0) & (bound < reach[close])]]

        present = np.flatnonzero(self.extents[:, :, 1, 0].any(0))
        rows = case.workers.map(near, present.tolist())
        return np.concatenate(rows), np.repeat(present, [part.size for part in rows]).astype(CODE)


@kernel
def _find_extents(labels: u16_3d, extents: i32_3d) -> None:
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            row, start = labels[z, y], 0
            for first in range(1, row.size, SPAN):
                ends = changes(row, first)
                while ends:
                    stop = first + lowest_bit(ends)
                    _extend(extents, row[start], z, y, start, stop)
                    start, ends = stop, ends & (ends - 1)
            _extend(extents, row[start], z, y, start, row.size)


@step
def _extend(extents: Array, code: int, z: int, y: int, start: int, stop: int) -> None:
    if code < extents.shape[0]:
        low, high = extents[code, 0], extents[code, 1]
        low[0], low[1], low[2] = min(low[0], z), min(low[1], y), min(low[2], start)
        high[0], high[1], high[2] = z + 1, max(high[1], y + 1), max(high[2], stop)
