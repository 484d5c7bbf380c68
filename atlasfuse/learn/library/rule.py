"""Where the network counts, and what to expect of the result, from a few held-out scans.

So few scans would teach their own quirks: weights that were fitted to them did no better on other patients
than an even mix. So a structure leaves the even mix only if the network clearly harms it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array

EVEN = 0.5
_HARM_TO_ALL, _HARM_TO_ONE = 0.005, 0.03  # in Dice
_OTHERS = 3  # scans that all structures together count for, beside those of one
_NO_OFFSET = 1  # scans that speak for the uncalibrated estimate


@dataclass(frozen=True)
class Outcome:
    """Of one structure in one held-out scan. A Dice is None if the structure was rightly left empty."""

    label: int
    dice: float | None
    atlases: float | None = None  # the Dice of the atlases alone
    agreement: float | None = None  # of the network and the atlases
    estimate: float | None = None  # of `dice`, without an offset


def learn_weights(scans: Sequence[Sequence[Outcome]], labels: Sequence[int]) -> dict[int, float]:
    """From the outcomes of an even mix. All are 0 if the network does harm on the whole."""
    gains: dict[int, list[float]] = {label: [] for label in labels}
    for each in (each for scan in scans for each in scan):
        mixed, alone = (1 if dice is None else dice for dice in (each.dice, each.atlases))
        gains[each.label].append(mixed - alone)
    if sum(gain + _HARM_TO_ALL for own in gains.values() for gain in own) < 0:
        return dict.fromkeys(labels, 0.0)
    harmed = {v for v, own in gains.items() if len(own) > 1 and max(own) < 0 and np.mean(own) < -_HARM_TO_ONE}
    return {label: EVEN * (label not in harmed) for label in labels}


def learn_normal(scans: Sequence[Sequence[Outcome]], labels: Sequence[int]) -> dict[int, Mapping[str, float]]:
    """For each label, the `offset` of its estimated Dice, and the usual `agreement` if that was seen."""
    judged = [each for scan in scans for each in scan if each.estimate is not None and each.dice]
    dice, estimates, agreements = (
        np.array([getattr(each, name) for each in judged], float)
        for name in ("dice", "estimate", "agreement")
    )
    errors = dice - estimates
    common = _median(errors) * len(scans) / (len(scans) + _NO_OFFSET)
    normal: dict[int, Mapping[str, float]] = {}
    for label in labels:
        own = np.array([each.label == label for each in judged], bool)
        offset = common + (_median(errors[own]) - common) * own.sum() / (own.sum() + _OTHERS)
        seen = agreements[own & np.isfinite(agreements)]
        usual = {"agreement": round(_median(seen), 4)} if seen.size else {}
        normal[label] = {"offset": round(float(offset), 4), **usual}
    return normal


def _median(values: Array) -> float:
    return float(np.median(values)) if values.size else 0.0
