"""Dice for every label of two label maps at once."""

from collections import Counter

from atlasfuse.core.layers import label_sizes
from atlasfuse.core.volume import Array


def dice_per_label(result: Array, truth: Array) -> dict[int, float]:
    """Dice of each non-zero label of either array, ascending; 0 where it was missed or invented.

    >>> import numpy as np
    >>> dice_per_label(np.array([1, 1, 0, 3]), np.array([1, 0, 2, 0]))
    {1: 0.6666666666666666, 2: 0.0, 3: 0.0}
    """
    if result.shape != truth.shape:
        raise ValueError(f"cannot compare arrays of shapes {result.shape} and {truth.shape}")
    found, true, common = (Counter(label_sizes(a)) for a in (result, truth, truth[result == truth]))
    return {label: 2 * common[label] / size for label, size in sorted((found + true).items())}
