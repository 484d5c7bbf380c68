"""How well two sets of volumes agree: Bland and Altman's limits, and the intraclass correlation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array

FEWEST_CASES = 3


class Agreement(NamedTuple):
    """Differences are the result minus the truth. Intervals are of 95%. What is undefined is NaN."""

    n: int
    truth_ml: float  # the mean
    bias_ml: float
    bias_interval_ml: tuple[float, float]
    bias_percent: float  # of the truth's mean
    limits_ml: tuple[float, float]  # of agreement: the bias and 1.96 SD to either side
    icc: float
    icc_interval: tuple[float, float]

    @classmethod
    def of(cls, result: Sequence[float], truth: Sequence[float]) -> Agreement:
        """From the volumes of at least two cases.

        >>> found = Agreement.of([2, 4, 6], [1, 2, 3])
        >>> found.bias_ml, found.bias_percent, round(found.limits_ml[1], 2), round(found.icc, 3)
        (2.0, 100.0, 3.96, 0.462)
        """
        from scipy.special import stdtrit

        differences = np.subtract(result, truth)
        n, mean = differences.size, float(np.mean(truth))
        bias, sd = float(differences.mean()), float(differences.std(ddof=1))
        margin = float(stdtrit(n - 1, 0.975)) * sd / math.sqrt(n)
        value, *interval = icc(np.column_stack([result, truth]))
        return cls(
            n,
            mean,
            bias,
            (bias - margin, bias + margin),
            100 * bias / mean,
            (bias - 1.96 * sd, bias + 1.96 * sd),
            value,
            (interval[0], interval[1]),
        )


def icc(ratings: Array) -> tuple[float, float, float]:
    """ICC(A,1) of (cases, raters) values, and its 95% interval, as McGraw and Wong (1996) give them.

    It is Shrout and Fleiss's ICC(2,1): absolute agreement of single ratings, which a constant bias lowers.
    """
    from scipy.special import fdtri

    n, k = ratings.shape
    if np.ptp(ratings) <= 1e-6 * np.abs(ratings).max():  # no more than the rounding of a header
        return math.nan, math.nan, math.nan
    if not np.ptp(ratings, axis=1).any():
        return 1.0, 1.0, 1.0
    centred = ratings - ratings.mean()
    of_cases, of_raters = centred.mean(1, keepdims=True), centred.mean(0)
    cases, raters = k * np.square(of_cases).sum() / (n - 1), n * np.square(of_raters).sum() / (k - 1)
    error = np.square(centred - of_cases - of_raters).sum() / ((n - 1) * (k - 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        value = (cases - error) / (cases + (k - 1) * error + k * (raters - error) / n)
        # Satterthwaite's degrees of freedom, with both terms multiplied by n (1 - value).
        a, b = k * value * raters, (n * (1 - value) + k * value * (n - 1)) * error
        freedom = (a + b) ** 2 / (a**2 / (k - 1) + b**2 / ((n - 1) * (k - 1)))
        low, high = fdtri(n - 1, freedom, 0.975), fdtri(freedom, n - 1, 0.975)
        noise = k * raters + (k * n - k - n) * error
        return (
            float(value),
            float(n * (cases - low * error) / (low * noise + n * cases)),
            float(n * (high * cases - error) / (noise + n * high * cases)),
        )
