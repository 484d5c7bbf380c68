"""What a library adds to the judgement of a result: a second opinion, and what its held-out scans showed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array

_BASE, _OF_ATLASES, _OF_AGREEMENT, _OF_EXPECTED = 0.09, 0.2, 0.2, 0.5
_DISCORD, _SLACK = 2.0, 0.04  # times the usual disagreement and a little more, for a flag


def uncalibrated(by_atlases: Array, agreement: Array, expected: Array) -> Array:
    """Dice, from a plain set's estimate and from what `Calibration` holds, which is NaN without a network."""
    joint = _BASE + _OF_ATLASES * by_atlases + _OF_AGREEMENT * agreement + _OF_EXPECTED * expected
    return np.where(np.isnan(joint), by_atlases, joint)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Arrays are by code, with NaN for what is not known."""

    agreement: Array  # the Dice of the network and the atlases, in this target
    expected: Array  # the result's Dice, if the truth were drawn from their mixed scores
    usual: Array  # the agreement in the held-out scans
    offsets: Array  # by how much the true Dice exceeded `uncalibrated` there

    def estimates(self, by_atlases: Array) -> Array:
        return uncalibrated(by_atlases, self.agreement, self.expected) + self.offsets

    def reasons(self, code: int) -> Iterator[str]:
        found, usual = self.agreement[code], self.usual[code]
        if 1 - found > _DISCORD * (1 - usual + _SLACK):
            yield f"the network and the atlases agree on it with Dice {found:.2f}, where {usual:.2f} is usual"
