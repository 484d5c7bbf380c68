"""What a structure must reach to pass."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from atlasfuse.core.selection import Selection
from atlasfuse.core.structures import Structure
from atlasfuse.evaluate.columns import METRICS, Metric

# What a limit can be set on. It is a least value where higher is better, and else a greatest.
LIMITED = {name: metric for name, metric in METRICS.items() if metric.better} | {
    "volume_difference": Metric("Volume difference %", 1, -1)
}


@dataclass(frozen=True)
class Criterion:
    """One row of a table of criteria."""

    structure: str  # a name, a label value or a pattern
    tolerance: float | None = None  # mm
    limits: Mapping[str, float] = field(default_factory=dict)

    def applies_to(self, label: int, name: str) -> bool:
        return not Selection([self.structure]).left_out({label: Structure(name)})

    def failures(self, values: Mapping[str, float]) -> list[str]:
        """The limits that these measurements miss. A structure that only one side has misses all."""
        if not (values["result_ml"] and values["truth_ml"]):
            return list(self.limits)
        values = {**values, "volume_difference": 100 * abs(values["result_ml"] / values["truth_ml"] - 1)}
        return [
            name
            for name, limit in self.limits.items()
            # Two voxels of 1 mm meet a limit of 2 mm, however a header rounds the spacing.
            if LIMITED[name].better * (values[name] - limit) < 0
            and not math.isclose(values[name], limit, rel_tol=1e-6)
        ]

    def __str__(self) -> str:
        return ", ".join(
            f"{LIMITED[name].title} {'>=' if LIMITED[name].better > 0 else '<='} {limit:g}"
            for name, limit in self.limits.items()
        )


def criterion_for(label: int, name: str, criteria: Iterable[Criterion]) -> Criterion | None:
    """The row that names the structure, or else the narrowest pattern that fits it."""
    fitting = [each for each in criteria if each.applies_to(label, name)]
    return min(fitting, key=_breadth, default=None)


def _breadth(criterion: Criterion) -> tuple[bool, int]:
    text = "*" if criterion.structure.lower() == "all" else criterion.structure
    return bool(set(text) & set("*?[")), -len(text)


def tolerance_of(criterion: Criterion | None, default: float) -> float:
    return default if criterion is None or criterion.tolerance is None else criterion.tolerance
