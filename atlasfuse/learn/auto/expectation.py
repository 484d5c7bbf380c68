"""The Dice to expect of a labelling, if the truth were drawn from some scores."""

import numpy as np

from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f64_2d, i64_1d, u16_1d
from atlasfuse.runtime.workers import Workers


def expected_overlap(labels: Array, belief: LabelScores, count: int) -> tuple[Array, Array, Array]:
    """For each of `count` codes but 0: the Dice of `labels` if `belief` is right, and both sizes."""

    def add_up(first: int, stop: int) -> Array:
        sums, own = np.zeros((3, count)), belief.planes(first, stop)
        _add_up(
            labels[first:stop].ravel(), own.base.ravel(), own.voxels, own.starts, own.codes, own.scores, sums
        )
        return sums

    right, sizes, expected = np.sum(Workers.current().slabs(add_up, labels.shape), 0)
    return 2 * right / np.maximum(sizes + expected, 1e-9), sizes, expected


@kernel
def _add_up(
    labels: u16_1d, base: u16_1d, voxels: i64_1d, starts: i64_1d, codes: u16_1d, scores: f32_1d, sums: f64_2d
) -> None:
    """For each structure: the expected voxels in common, its voxels, and its expected voxels."""
    row = 0
    for v in range(labels.size):
        if labels[v]:
            sums[1, labels[v]] += 1
        if row < voxels.size and voxels[row] == v:
            for e in range(starts[row], starts[row + 1]):
                sums[0, codes[e]] += scores[e] * (codes[e] == labels[v])
                sums[2, codes[e]] += scores[e]
            row += 1
        elif base[v]:
            sums[0, base[v]] += base[v] == labels[v]
            sums[2, base[v]] += 1
