"""A cohort's tables, for the terminal and for HTML, and its records for CSV and JSON."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

from atlasfuse import __version__
from atlasfuse.evaluate.cohort import Cohort, Row
from atlasfuse.evaluate.columns import CONVENTIONS, METRICS, rounded, size_text
from atlasfuse.evaluate.metrics import Measurement

FORMAT = 2  # of the JSON file; in format 1, no mean counts an invented structure
COLUMNS = "case", "label", "name", "status", *METRICS, "method", "convention", "tolerance", "invented"
BRIEF = "dice", "sensitivity", "hausdorff", "hd95", "modified_hausdorff", "assd", "surface_dice"
STATUSES = "ok", "missed", "extra", "absent", "invented"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # and the stray bytes of a file's name
_SUMMARISED = "dice", "sensitivity", "surface_dice", "hd95", "modified_hausdorff", "components"


def printable(value: object) -> str:
    """A name cannot send control codes to the terminal."""
    return _CONTROL.sub("?", normalize("NFC", str(value)))


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text: int  # how many columns, from the left, hold words
    flagged: Sequence[bool] = ()

    def __str__(self) -> str:
        """In aligned columns."""
        cells = [[*map(printable, row)] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        line = "  ".join(f"{{:{'<' if i < self.text else '>'}{width}}}" for i, width in enumerate(widths))
        return "\n".join(line.format(*row) for row in cells)


def definitions(cohort: Cohort) -> str:
    return (
        f"Distances follow the {cohort.convention} convention: {CONVENTIONS[cohort.convention]}. "
        f"Tolerance {cohort.tolerance:g} mm."
    )


def status_text(structure: Measurement) -> str:
    return "invented" if structure.invented else structure.status


def rows_table(cohort: Cohort, rows: Sequence[Row], metrics: Iterable[str] = BRIEF) -> Table:
    """One line for each structure. The method and the case are shown where there are several."""
    shown = [len(cohort.results) > 1, len(cohort.cases) > 1, True, any(r.structure.name for r in rows), True]

    def line(words: Sequence[object], numbers: Iterable[str]) -> list[str]:
        return [*(str(word) for word, show in zip(words, shown, strict=True) if show), *numbers]

    return Table(
        line(("Method", "Case", "Label", "Name", "Status"), (METRICS[m].title for m in metrics)),
        [
            line(
                (method, case, s.label, s.name, s.status),
                (METRICS[m].text(s.values[m]) for m in metrics),
            )
            for method, case, s in rows
        ],
        sum(shown),
        [row.structure.status in ("missed", "extra") for row in rows],
    )


def summary_table(cohort: Cohort, labels: Sequence[int | None] = (None,)) -> Table:
    """Mean (SD) over cases for each method, best first: of all structures, or of each of `labels`."""
    by_label, rows, flagged = None not in labels, [], []
    for label in labels:
        for method in cohort.ranking:
            counts = cohort.statuses(method, label)
            names = [method] if label is None else [cohort.structures[label], method]
            figures = [mean_and_sd(cohort, method, metric, label) for metric in _SUMMARISED]
            faults = counts["missed"], counts["invented"], counts["extra"] - counts["invented"]
            rows.append([*names, cohort.spread(method, "dice", label).n, *faults, *figures])
            flagged.append(any(faults[:2]))
    header = ["Structure"] * by_label + ["Method", "Cases", "Missed", "Invented", "Extra"]
    return Table(header + [METRICS[metric].title for metric in _SUMMARISED], rows, 1 + by_label, flagged)


def mean_and_sd(cohort: Cohort, method: str, metric: str, label: int | None = None) -> str:
    spread, text = cohort.spread(method, metric, label), METRICS[metric].text
    return text(spread.mean) + ("" if math.isnan(spread.sd) else f" ({text(spread.sd)})")


def comparison_table(cohort: Cohort, metrics: Sequence[str]) -> Table:
    rows = [
        [
            METRICS[c.metric].title,
            c.first,
            c.second,
            c.pairs,
            _signed(c.difference),
            f"{c.p:.3g}",
            f"{c.p_holm:.3g}",
        ]
        for c in cohort.comparisons
        if c.metric in metrics
    ]
    return Table(("Metric", "First", "Second", "Pairs", "First - second", "Wilcoxon p", "Holm p"), rows, 3)


def _signed(difference: float) -> str:
    return "+" * (difference >= 0) + size_text(difference, 4)


def remarks(cohort: Cohort) -> list[str]:
    """One sentence for each kind of structure that only one side has. Each structure is named once."""
    kinds: dict[str, Callable[[Measurement], bool]] = {
        "Missed, and counted as Dice 0": lambda s: s.status == "missed",
        "Invented, and counted as Dice 0": lambda s: s.invented,
        "Never contoured in the truth, and left out": lambda s: s.status == "extra" and not s.invented,
    }
    sentences = []
    for kind, applies in kinds.items():
        cases = defaultdict(set)
        for row in cohort.rows():
            if applies(row.structure):
                cases[row.structure.title].add(row.case)
        if cases:
            listed = (title + _in_cases(own) * (len(cohort.cases) > 1) for title, own in cases.items())
            sentences.append(f"{kind}: {', '.join(listed)}.")
    return sentences


def _in_cases(cases: Collection[str]) -> str:
    return f" ({', '.join(sorted(cases))})" if len(cases) <= 2 else f" ({len(cases)} cases)"


def summary_text(cohort: Cohort) -> str:
    """The ranked methods and their comparison by Dice."""
    parts = [f"Mean (SD) over cases, of the mean over structures:\n{summary_table(cohort)}"]
    if listed := remarks(cohort):
        parts.append("\n".join(map(printable, listed)))
    if cohort.comparisons:
        parts.append(str(comparison_table(cohort, ["dice"])))
    return "\n\n".join([*parts, definitions(cohort)])


def records(cohort: Cohort) -> list[list[Any]]:
    """The values of COLUMNS for each method, case and structure. What is undefined is None."""
    return [
        [
            case,
            s.label,
            s.name,
            s.status,
            *map(_rounded, s.values.values()),
            method,
            cohort.convention,
            cohort.tolerance,
            s.invented,
        ]
        for method, case, s in cohort.rows()
    ]


def cohort_json(cohort: Cohort, **more: Any) -> str:
    """Strict JSON, which has no infinity: that is the string "inf"."""

    def summary(method: str, label: int | None = None) -> dict[str, Any]:
        counts = cohort.statuses(method, label)
        spreads = {metric: cohort.spread(method, metric, label)._asdict() for metric in METRICS}
        return {"method": method} | {status: counts[status] for status in STATUSES} | spreads

    document = {
        "format": FORMAT,
        "version": __version__,
        "convention": cohort.convention,
        "tolerance": cohort.tolerance,
        **more,
        "problems": cohort.problems,
        "summary": [summary(method) for method in cohort.ranking],
        "structures": [
            {"label": label, "name": name} | summary(method, label)
            for label, name in cohort.structures.items()
            for method in cohort.ranking
        ],
        "comparisons": [comparison._asdict() for comparison in cohort.comparisons],
        "rows": [dict(zip(COLUMNS, record, strict=True)) for record in records(cohort)],
    }
    return json.dumps(_strict(document), indent=1, allow_nan=False) + "\n"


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
