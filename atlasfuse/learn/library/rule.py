"""The network's weight for each structure, and what to expect of the result, from a few held-out scans.

So few scans would teach their own quirks. Each structure is therefore drawn toward the others, and all
toward a default.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.quality.calibration import uncalibrated

WEIGHTS = np.linspace(0, 1, 6)  # that are tried
_DEFAULT, _MOST = 0.53, 0.8  # above a half, for the final network has seen more than the one on trial
_PER_LEAD = 3  # how the default follows the network's lead in Dice over the atlases
_PULL = 0.25  # the Dice that one scan must gain to move a weight by 1, growing with the square
_FAR_BEHIND = 0.03  # in Dice: such a network must show a gain to be used at all
_OTHERS = 3  # scans that all structures together count for, beside those of one
_NO_OFFSET = 1  # scans that speak for the uncalibrated estimate


@dataclass(frozen=True)
class Outcome:
    """Of one structure in one held-out scan."""

    label: int
    dice: float | None  # None if it was rightly left empty
    curve: Sequence[float] = ()  # its Dice at each of WEIGHTS
    agreement: float | None = None  # of the network and the atlases
    expected: float | None = None  # as in `Calibration`
    by_atlases: float | None = None  # the estimate of Dice that a plain set gives


def learn_weights(scans: Sequence[Sequence[Outcome]], labels: Sequence[int]) -> dict[int, float]:
    """All are 0 if the network only does harm."""
    tried = [each for scan in scans for each in scan if len(each.curve)]
    if not tried:
        return dict.fromkeys(labels, _DEFAULT)
    common = np.mean([each.curve for each in tried], 0)
    if common[1:].max() < common[0] and common[-1] < common[0] - _FAR_BEHIND:
        return dict.fromkeys(labels, 0.0)

    def best(label: int) -> float:
        own = [each.curve for each in tried if each.label == label]
        curve = (np.sum(own, 0) + _OTHERS * common) / (len(own) + _OTHERS)
        fine = np.linspace(0, 1, 21)
        default = np.clip(_DEFAULT + _PER_LEAD * (curve[-1] - curve[0]), 0, _MOST)
        gains = np.interp(fine, WEIGHTS, curve) - _PULL / len(scans) * (fine - default) ** 2
        return round(float(fine[gains.argmax()]), 2)

    return {label: best(label) for label in labels}


def learn_normal(
    scans: Sequence[Sequence[Outcome]], labels: Sequence[int], *, with_network: bool
) -> dict[int, Mapping[str, float]]:
    """For each label, the `offset` of its estimated Dice, and the usual `agreement` if that was seen."""
    judged = [each for scan in scans for each in scan if each.by_atlases is not None and each.dice]
    columns = [
        np.array([getattr(each, name) for each in judged], float)
        for name in ("by_atlases", "agreement", "expected")
    ]
    columns[1] += 0 if with_network else np.nan
    errors = np.array([each.dice for each in judged]) - uncalibrated(*columns)
    common = _median(errors) * len(scans) / (len(scans) + _NO_OFFSET)
    normal: dict[int, Mapping[str, float]] = {}
    for label in labels:
        own = np.array([each.label == label for each in judged], bool)
        offset = common + (_median(errors[own]) - common) * own.sum() / (own.sum() + _OTHERS)
        agreements = columns[1][own & np.isfinite(columns[1])]
        usual = {"agreement": round(_median(agreements), 4)} if agreements.size else {}
        normal[label] = {"offset": round(float(offset), 4), **usual}
    return normal


def _median(values: Array) -> float:
    return float(np.median(values)) if values.size else 0.0
