"""The volumes of many scans without a truth: which stand out from the rest, and which jump between sessions.

Both are judged on the logarithm of the volume, by the median and the median absolute deviation, so that a
few bad scans do not hide each other.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array

FEWEST = 8  # participants, or pairs of sessions, to tell what is usual
_LEAST_OUTLIER, _LEAST_JUMP = 0.2, 0.1  # a smaller difference is no finding, however alike the others are
_UNGAUGED_JUMP = 0.15  # where there are too few pairs of sessions


@dataclass(frozen=True)
class Scan:
    """One row of a study. Structures are known by their titles."""

    case: str
    status: str
    participant: str = ""
    session: str = ""
    message: str = ""  # why it has no volumes, or what else to know about it
    volumes: Mapping[str, float] = field(default_factory=dict)  # in ml; none if the scan failed
    flags: Mapping[str, Sequence[str]] | None = None  # the structures to review and why; None if not judged
    estimated_dice: float | None = None  # of its worst structure


class Finding(NamedTuple):
    scan: int  # its place in the study
    structure: str
    volume: float
    expected: float  # the cohort's median, or the volume in the `earlier` scan
    earlier: int | None = None

    @property
    def change(self) -> float:
        return self.volume / self.expected - 1 if self.expected else math.inf


@dataclass(frozen=True, eq=False)
class Study:
    scans: Sequence[Scan]
    structures: Sequence[str]

    @cached_property
    def volumes(self) -> Array:
        """(scans, structures), NaN where a scan has no such volume."""
        rows = [[scan.volumes.get(name, math.nan) for name in self.structures] for scan in self.scans]
        return np.array(rows, float).reshape(len(self.scans), len(self.structures))

    @cached_property
    def visits(self) -> list[list[int]]:
        """Each participant's scans that have volumes, in order of session, where ses-2 is before ses-10."""
        people = defaultdict(list)
        for index, scan in enumerate(self.scans):
            if scan.volumes:
                people[scan.participant or (index,)].append(index)
        return [
            sorted(own, key=lambda i: (_natural(self.scans[i].session), _natural(self.scans[i].case)))
            for own in people.values()
        ]

    @cached_property
    def outliers(self) -> list[Finding]:
        """Volumes far from the cohort's, furthest first. Each participant has one say in what is usual."""
        found = []
        firsts = self.volumes[[own[0] for own in self.visits]]
        for column, name in enumerate(self.structures):
            known = firsts[~np.isnan(firsts[:, column]), column]
            if known.size >= FEWEST and (median := float(np.median(known))):
                limit = self._limit(_log_ratios(known, median), _LEAST_OUTLIER)
                far = np.flatnonzero(np.abs(_log_ratios(self.volumes[:, column], median)) > limit)
                found += [Finding(i, name, float(self.volumes[i, column]), median) for i in far.tolist()]
        return _furthest_first(found)

    @cached_property
    def jumps(self) -> list[Finding]:
        """Changes from a participant's scan to the next that the other participants' make unlikely."""
        pairs = np.array([pair for own in self.visits for pair in itertools.pairwise(own)], int).reshape(
            -1, 2
        )
        found = []
        for name, (before, after) in zip(self.structures, self.volumes[pairs].T, strict=True):
            changes = _log_ratios(after, before)
            known = changes[np.isfinite(changes)]
            if known.size >= FEWEST:
                usual = np.median(known)  # such as growth, or a gland that shrinks under treatment
                far = np.abs(changes - usual) > self._limit(known - usual, _LEAST_JUMP)
                far &= np.abs(changes) > math.log1p(_LEAST_JUMP)
            else:
                far = np.abs(changes) > math.log1p(_UNGAUGED_JUMP)
            found += [
                Finding(int(pairs[i, 1]), name, float(after[i]), float(before[i]), int(pairs[i, 0]))
                for i in np.flatnonzero(far)
            ]
        return _furthest_first(found)

    def _limit(self, deviations: Array, least: float) -> float:
        """3.5 robust SD, or more where few values or many structures would flag too many sound scans."""
        from scipy.special import stdtrit

        share = float(np.clip(2 / deviations.size, 0.005, 0.05))  # of a large cohort, 5% is a long list
        # The median absolute deviation is as precise as a standard deviation of 37% as many values.
        multiple = max(3.5, stdtrit(0.37 * deviations.size, 1 - share / 2 / len(self.structures)))
        return max(math.log1p(least), float(multiple * 1.4826 * np.median(np.abs(deviations))))

    @cached_property
    def findings(self) -> Mapping[int, list[Finding]]:
        """Those about each scan. A jump is about both of its scans, since either may be the wrong one."""
        found = defaultdict(list)
        for finding in *self.outliers, *self.jumps:
            for index in {finding.scan, finding.earlier} - {None}:
                found[index or 0].append(finding)
        return dict(found)

    @cached_property
    def worst_first(self) -> list[int]:
        """Scans without volumes, then by how many structures are in doubt, then by estimated Dice."""

        def badness(index: int) -> tuple[bool, int, float]:
            scan = self.scans[index]
            doubts = len(scan.flags or ()) + len(self.findings.get(index, ()))
            return bool(scan.volumes), -doubts, 1 if scan.estimated_dice is None else scan.estimated_dice

        return sorted(range(len(self.scans)), key=badness)


def _log_ratios(volumes: Array, others: Array | float) -> Array:
    """Infinite where one of the two is 0, and NaN where both are."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(volumes / others)


def _furthest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda f: min(f.volume, f.expected) / max(f.volume, f.expected))


def _natural(text: str) -> list[str | int]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", text.casefold()))]
