"""A cohort's records for CSV and JSON."""

import json
import math
from typing import Any

from atlasfuse import __version__
from atlasfuse.evaluate.cohort import Cohort
from atlasfuse.evaluate.columns import METRICS, rounded
from atlasfuse.evaluate.criteria import tolerance_of
from atlasfuse.report.findings import cautions, remarks

FORMAT = 2  # of the JSON file; in format 1, no mean counts an invented structure
COLUMNS = (
    *("case", "label", "name", "status", *METRICS, "method", "convention", "tolerance"),
    *("invented", "empty", "passed", "failed"),
)
_COUNTED = "ok", "missed", "extra", "absent", "invented"


def records(cohort: Cohort) -> list[list[Any]]:
    """The values of COLUMNS for each method, case and structure. What is undefined is None."""
    return [
        [
            *(case, s.label, s.name, s.status, *map(_rounded, s.values.values())),
            *(method, cohort.convention, tolerance_of(s.criterion, cohort.tolerance)),
            *(s.invented, " ".join(s.empty), s.passed, " ".join(s.failures)),
        ]
        for method, case, s in cohort.rows()
    ]


def cohort_json(cohort: Cohort, **more: Any) -> str:
    """Strict JSON, which has no infinity: that is the string "inf"."""

    def summary(method: str, label: int | None = None) -> dict[str, Any]:
        counts = cohort.statuses(method, label)
        spreads = {metric: cohort.spread(method, metric, label)._asdict() for metric in METRICS}
        verdicts = [row.structure.passed for row in cohort.judged(method, label)]
        passes = {"passed": verdicts.count(True), "failed": verdicts.count(False)}
        return {"method": method} | {status: counts[status] for status in _COUNTED} | passes | spreads

    document = {
        "format": FORMAT,
        "version": __version__,
        "convention": cohort.convention,
        "tolerance": cohort.tolerance,
        **more,
        "problems": cohort.problems,
        "warnings": cautions(cohort),
        "notes": remarks(cohort),
        "summary": [summary(method) for method in cohort.ranking],
        "structures": [
            {"label": label, "name": name} | summary(method, label)
            for label, name in cohort.structures.items()
            for method in cohort.ranking
        ],
        "comparisons": [comparison._asdict() for comparison in cohort.comparisons],
        "agreement": [
            {"label": label, "name": cohort.structures[label], "method": method} | agreement._asdict()
            for (method, label), agreement in cohort.agreements.items()
        ],
        "origins": [
            {"method": method, "case": case} | origin._asdict()
            for method, origins in cohort.origins.items()
            for case, origin in origins.items()
        ],
        "rows": [dict(zip(COLUMNS, record, strict=True)) for record in records(cohort)],
    }
    return (
        "{\n" + ",\n".join(f'"{key}": {_lines(_strict(value))}' for key, value in document.items()) + "\n}\n"
    )


def _lines(value: Any) -> str:
    """One for each record. With `indent`, json is five times slower."""
    if isinstance(value, list) and value:
        return "[\n " + ",\n ".join(map(json.dumps, value)) + "\n]"
    return json.dumps(value)


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else rounded(value)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
