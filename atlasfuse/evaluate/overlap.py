"""Dice for every label of two label maps at once."""

import numpy as np

from atlasfuse.core.volume import Array


def dice_per_label(result: Array, truth: Array) -> dict[int, float]:
    """Dice of each non-zero label of `truth`, ascending; 0 where `result`, of the same shape, lacks it.

    >>> dice_per_label(np.array([1, 1, 0, 3]), np.array([1, 0, 2, 0]))
    {1: 0.6666666666666666, 2: 0.0}
    """
    if result.shape != truth.shape:
        raise ValueError(f"cannot compare arrays of shapes {result.shape} and {truth.shape}")
    found, true, common = (_counts(a) for a in (result, truth, truth[result == truth]))
    return {label: 2 * common.get(label, 0) / (size + found.get(label, 0)) for label, size in true.items()}


def _counts(labels: Array) -> dict[int, int]:
    values, counts = np.unique(labels[labels != 0], return_counts=True)
    return dict(zip(map(int, values), counts.tolist(), strict=True))
