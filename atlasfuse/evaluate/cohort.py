"""Measurements of several cases and methods, their summaries, and paired comparisons.

A case's score is the mean over the structures that its truth has, missed ones included; its overlap
scores take in the invented ones too. A method's score is the mean over cases.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from atlasfuse.core.structures import Structure
from atlasfuse.evaluate.agreement import FEWEST_CASES, Agreement
from atlasfuse.evaluate.columns import DEFAULT_TOLERANCE
from atlasfuse.evaluate.metrics import Measurement
from atlasfuse.evaluate.statistics import holm, wilcoxon

COMPARED = "dice", "surface_dice", "hd95", "modified_hausdorff"


def pooled(files: Iterable[Mapping[int, Structure]]) -> dict[int, Structure]:
    """The structures of several files. One whose value another has taken gets a negative one."""
    found: dict[int, Structure] = {}
    for label, own in {(label, s.name): (label, s) for file in files for label, s in file.items()}.values():
        found[-len(found) if label in found else label] = own
    return found


class Row(NamedTuple):
    method: str
    case: str
    structure: Measurement


class Spread(NamedTuple):
    """One infinite value makes the mean infinite. What cannot be computed is NaN."""

    mean: float
    sd: float
    median: float
    n: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        known = sorted(value for value in values if not math.isnan(value))
        if not known:
            return cls(math.nan, math.nan, math.nan, 0)
        n, mean = len(known), math.fsum(known) / len(known)
        sd = float(np.std(known, ddof=1)) if n > 1 and math.isfinite(mean) else math.nan
        return cls(mean, sd, (known[(n - 1) // 2] + known[n // 2]) / 2, n)


class Comparison(NamedTuple):
    metric: str
    first: str
    second: str
    pairs: int
    difference: float  # the mean of first minus second
    p: float
    p_holm: float  # within one metric's comparisons


class Origin(NamedTuple):
    """What made one result."""

    version: str
    recipe: str
    atlases: Sequence[str]
    same_as_target: Sequence[str]  # the atlases that are the very scan that was segmented
    checked: bool  # could every atlas be compared with it?
    same_patient: Sequence[str]  # the atlases that have its PatientID

    @property
    def leaks(self) -> bool:
        return bool(self.same_as_target or self.same_patient)


@dataclass(frozen=True, eq=False)
class Cohort:
    """A label stands for one structure throughout."""

    results: Mapping[str, Mapping[str, Sequence[Measurement]]]  # by method, then case
    convention: str = "deepmind"
    tolerance: float = DEFAULT_TOLERANCE
    problems: Sequence[str] = ()  # why cases are missing
    subjects: Mapping[str, str] = field(default_factory=dict)  # whose scan a case is, where that is known
    pairs: Sequence[tuple[str, str]] | None = None  # the methods to compare; None for all pairs
    origins: Mapping[str, Mapping[str, Origin]] = field(default_factory=dict)  # by method, then case
    warnings: Sequence[str] = ()  # what may make the scores mislead
    notes: Sequence[str] = ()  # what was left out on purpose

    def rows(self, method: str | None = None) -> list[Row]:
        methods = self.results if method is None else [method]
        return [Row(m, case, s) for m in methods for case, found in self.results[m].items() for s in found]

    @cached_property
    def cases(self) -> list[str]:
        return sorted({case for cases in self.results.values() for case in cases})

    @cached_property
    def structures(self) -> dict[int, str]:
        """What to call each label."""
        return dict(sorted({row.structure.label: row.structure.title for row in self.rows()}.items()))

    @cached_property
    def _rows_of(self) -> Mapping[tuple[str, int | None], list[Row]]:
        """By method and label, where None stands for all labels."""
        index = defaultdict(list)
        for row in self.rows():
            for label in None, row.structure.label:
                index[row.method, label].append(row)
        return index

    def scores(self, method: str, metric: str, label: int | None = None) -> dict[str, float]:
        """Each case's score, or its value for one label. A case with nothing to count is left out."""
        scored = defaultdict(list)
        for _, case, structure in self._rows_of[method, label]:
            if structure.counts_in(metric):
                scored[case].append(structure.values[metric])
        return {case: math.fsum(values) / len(values) for case, values in scored.items()}

    def spread(self, method: str, metric: str, label: int | None = None) -> Spread:
        return Spread.of(self.scores(method, metric, label).values())

    def statuses(self, method: str, label: int | None = None) -> Counter[str]:
        """How many structures have each status, and how many of the extra ones are "invented"."""
        found = [row.structure for row in self._rows_of[method, label]]
        return Counter([*(s.status for s in found), *("invented" for s in found if s.invented)])

    def judged(self, method: str, label: int | None = None) -> list[Row]:
        """The rows that have passed or failed."""
        return [row for row in self._rows_of[method, label] if row.structure.passed is not None]

    @cached_property
    def agreements(self) -> dict[tuple[str, int], Agreement]:
        """Of the volumes, by method and label, where enough cases have that structure in their truth."""
        found = {}
        for label, method in itertools.product(self.structures, self.ranking):
            result, truth = (
                [*self.scores(method, side, label).values()] for side in ("result_ml", "truth_ml")
            )
            if len(truth) >= FEWEST_CASES:
                found[method, label] = Agreement.of(result, truth)
        return found

    @cached_property
    def ranking(self) -> list[str]:
        """By mean Dice, best first. A case that a method lacks counts as 0, so that failing cannot pay."""

        def mean_dice(method: str) -> float:
            scores = self.scores(method, "dice")
            lacking = len(self.cases) - len(self.results[method])
            return math.fsum(scores.values()) / (len(scores) + lacking or 1)

        return sorted(self.results, key=mean_dice, reverse=True)

    def worst(self, method: str) -> list[Row]:
        """A method's rows from the lowest Dice up, then those never contoured. Absent ones are left out."""
        rows = [row for row in self.rows(method) if row.structure.status != "absent"]
        return sorted(rows, key=lambda row: row.structure.badness)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Signed-rank tests on the scores of the cases that both methods have."""
        pairs = list(itertools.combinations(self.ranking, 2)) if self.pairs is None else self.pairs
        found: list[Comparison] = []
        for metric in COMPARED:
            scores = {method: self.scores(method, metric) for method in self.results}
            samples = [self._paired(scores[first], scores[second]) for first, second in pairs]
            p_values = [wilcoxon(*sample) for sample in samples]
            for pair, (a, b), p, adjusted in zip(pairs, samples, p_values, holm(p_values), strict=True):
                differences = [0 if x == y else x - y for x, y in zip(a, b, strict=True)]
                mean = sum(differences) / len(a) if a else math.nan
                found.append(Comparison(metric, *pair, len(a), mean, p, adjusted))
        return found

    def _paired(self, first: Mapping[str, float], second: Mapping[str, float]) -> list[list[float]]:
        """One value for each person, because rescans are not independent."""
        people = defaultdict(list)
        for case in first:
            if case in second:
                people[self.subjects.get(case) or (case,)].append(case)
        return [
            [Spread.of(side[c] for c in cases).mean for cases in people.values()] for side in (first, second)
        ]
