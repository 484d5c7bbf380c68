"""Which voxels a stage works on, and what the scores say there."""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.entries import concatenated, group_by
from atlasfuse.core.scores import CODE, LabelScores, rows_of
from atlasfuse.core.volume import Array, Box
from atlasfuse.runtime.workers import Workers

CERTAIN = 0.995
_SMALLEST = 1e-3  # of the largest label; smaller ones gain no more from balancing
LabelMap = tuple[int, Array, Array]  # a code, flat voxels, and its float32 value at each


def voxels_in(mm: float, spacing: Sequence[float]) -> tuple[int, ...]:
    """How many voxels along each axis it takes to cover a length."""
    return tuple(int(np.ceil(mm / edge - 1e-6)) for edge in spacing)


def corner_of(box: Box) -> Array:
    """(3, 1) the first voxel of a box."""
    return np.array([[side.start] for side in box])


def places_in(mask: Array, box: Box) -> Array:
    """(3, n) the indices of the marked voxels that lie in a box."""
    return np.array(np.nonzero(mask[box])) + corner_of(box)


def dilated(mask: Array, radius: Sequence[int]) -> Array:
    """A new mask, grown by a box."""
    mask = mask.copy()
    for axis, steps in enumerate(radius):
        view = mask.swapaxes(0, axis)
        for _ in range(steps):
            before = view.copy("K")
            view[1:] |= before[:-1]
            view[:-1] |= before[1:]
    return mask


def undecided(scores: LabelScores) -> Array:
    """(Z, Y, X) bool: the voxels whose label is in doubt, or differs from a neighbour's."""
    labels = scores.code_map()
    mask = np.zeros(labels.shape, bool)
    mask.ravel()[scores.voxels[scores.scores[scores.winners] < CERTAIN]] = True
    for axis in range(3):
        view, marks = labels.swapaxes(0, axis), mask.swapaxes(0, axis)
        differs = view[1:] != view[:-1]
        marks[1:] |= differs
        marks[:-1] |= differs
    return mask


def label_maps(scores: LabelScores, region: Array) -> list[LabelMap]:
    """The probabilities in `region` that are not 0, label by label."""

    def listed(first: int, stop: int) -> tuple[Array, Array, Array]:
        own, certain = scores.planes(first, stop), region.reshape(scores.base.shape)[first:stop].flatten()
        kept = certain[own.voxels][own.rows] & (own.scores > 0)
        certain[own.voxels] = False
        sure = np.flatnonzero(certain)
        return (
            np.concatenate([own.voxels[own.rows[kept]], sure]) + first * own.base[0].size,
            np.concatenate([own.codes[kept], own.base.ravel()[sure]]),
            np.concatenate([own.scores[kept], np.ones(sure.size, np.float32)]),
        )

    workers = Workers.current()
    voxels, codes, values = map(concatenated, zip(*workers.slabs(listed, scores.base.shape), strict=True))
    return workers.map(lambda group: (int(codes[group[0]]), voxels[group], values[group]), group_by(codes))


def from_label_maps(base: Array, maps: Sequence[LabelMap], balance: float = 0) -> LabelScores:
    """Normalised scores from positive maps. A voxel that is in none of them keeps its code in `base`.

    Smoothing lets large labels eat into small ones. So each map is divided by the power `balance`
    of its sum over the voxels that it shares.
    """
    base = base.copy()
    seen, shared = np.zeros((2, base.size), bool)
    for code, own, _ in maps:
        base.ravel()[own] = code
        shared[own] = seen[own]
        seen[own] = True
    voxels = np.flatnonzero(shared)
    rows = rows_of(voxels, shared.shape)

    def contested(label: LabelMap) -> tuple[Array, Array, Array]:
        code, own, values = label
        rivals = shared[own]
        return rows[own[rivals]], np.full(np.count_nonzero(rivals), code, CODE), values[rivals]

    parts = Workers.current().map(contested, sorted(maps, key=lambda label: label[0]))
    sums = [float(values.sum()) for _, _, values in parts]
    for (_, _, values), own_sum in zip(parts, sums, strict=True):
        values *= max(own_sum / (max(sums) or 1), _SMALLEST) ** -balance
    return LabelScores.from_parts(base, voxels, parts)
