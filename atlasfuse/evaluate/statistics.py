"""Wilcoxon's signed-rank test and Holm's correction."""

import math
from collections.abc import Sequence

import numpy as np

EXACT_PAIRS = 50


def wilcoxon(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value of the signed-rank test. Equal pairs are dropped; inf ranks above all else.

    Exact up to 50 unequal pairs, ties included, where scipy would approximate or spend half a second on
    permutations. Beyond that it is the normal approximation, without continuity correction.

    >>> wilcoxon([1, 2, 3, 4, 5], [0, 0, 0, 0, 0])
    0.0625
    """
    # Rounded, so that differences which are equal on paper tie.
    differences = np.round([a - b for a, b in zip(first, second, strict=True) if a != b], 10)
    differences = differences[differences != 0]
    _, group, ties = np.unique(np.abs(differences), return_inverse=True, return_counts=True)
    ranks = (2 * np.cumsum(ties) - ties + 1)[group]  # twice the mid-ranks, which are whole numbers
    smaller = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    if ranks.size > EXACT_PAIRS:
        return math.erfc((ranks.sum() - 2 * smaller) / math.sqrt(2 * np.square(ranks, dtype=float).sum()))
    chances = np.zeros(ranks.sum() + 1)  # of each sum of ranks, when every sign is a coin's toss
    chances[0] = 1
    for rank in ranks:
        chances = (chances + np.roll(chances, rank)) / 2
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values of one family of tests, adjusted by Holm's step-down method.

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    adjusted, floor = list(p_values), 0.0
    for passed, test in enumerate(np.argsort(p_values, kind="stable")):
        floor = adjusted[test] = min(1.0, max(floor, (len(p_values) - passed) * p_values[test]))
    return adjusted
