"""A cohort's tables, for the terminal and for HTML."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize

from atlasfuse.evaluate.cohort import Cohort, Row
from atlasfuse.evaluate.columns import CONVENTIONS, METRICS, size_text
from atlasfuse.evaluate.criteria import LIMITED, tolerance_of
from atlasfuse.evaluate.metrics import Measurement
from atlasfuse.report.findings import remarks, some

BRIEF = (
    *("dice", "sensitivity", "hausdorff", "hd95", "modified_hausdorff", "assd", "surface_dice"),
    "added_path_length",
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # and the stray bytes of a file's name
_SUMMARISED = (
    "dice",
    "sensitivity",
    "surface_dice",
    "hd95",
    "modified_hausdorff",
    "added_path_length",
    "components",
)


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
    own = any(
        tolerance_of(r.structure.criterion, cohort.tolerance) != cohort.tolerance for r in cohort.rows()
    )
    return (
        f"Distances follow the {cohort.convention} convention: {CONVENTIONS[cohort.convention]}. "
        f"Tolerance {cohort.tolerance:g} mm{', or as the criteria give it' * own}."
    )


def _verdict(structure: Measurement) -> str:
    words = [f"empty {side}" for side in structure.empty]
    if structure.passed is not None:
        failed = " and ".join(LIMITED[metric].title for metric in structure.failures)
        words.append(f"fails {failed}" if failed else "passes")
    return ", ".join(words)


def rows_table(cohort: Cohort, rows: Sequence[Row], metrics: Iterable[str] = BRIEF) -> Table:
    """One line for each structure. The method and the case are shown where there are several."""
    shown = [len(cohort.results) > 1, len(cohort.cases) > 1, True, any(r.structure.name for r in rows), True]
    shown += [any(_verdict(row.structure) for row in rows)]

    def line(words: Sequence[object], numbers: Iterable[str]) -> list[str]:
        return [*(str(word) for word, show in zip(words, shown, strict=True) if show), *numbers]

    return Table(
        line(("Method", "Case", "Label", "Name", "Status", "Flag"), (METRICS[m].title for m in metrics)),
        [
            line(
                (method, case, s.label, s.name, s.status, _verdict(s)),
                (METRICS[m].text(s.values[m]) for m in metrics),
            )
            for method, case, s in rows
        ],
        sum(shown),
        [s.status in ("missed", "extra") or bool(s.empty or s.failures) for *_, s in rows],
    )


def summary_table(cohort: Cohort, labels: Sequence[int | None] = (None,)) -> Table:
    """Mean (SD) over cases for each method, best first: of all structures, or of each of `labels`."""
    by_label, rows, flagged = None not in labels, [], []
    shown = slice(not by_label, 1 if by_label and len(cohort.results) == 1 else 2)
    for label in labels:
        for method in cohort.ranking:
            counts = cohort.statuses(method, label)
            names = [cohort.structures.get(label or 0), method][shown]
            figures = [mean_and_sd(cohort, method, metric, label) for metric in _SUMMARISED]
            faults = counts["missed"], counts["invented"], counts["extra"] - counts["invented"]
            rows.append([*names, cohort.spread(method, "dice", label).n, *faults, *figures])
            flagged.append(any(faults[:2]))
    words = ["Structure", "Method"][shown]
    header = [*words, "Cases", "Missed", "Invented", "Extra", *(METRICS[m].title for m in _SUMMARISED)]
    return Table(header, rows, len(words), flagged)


def mean_and_sd(cohort: Cohort, method: str, metric: str, label: int | None = None) -> str:
    spread, text = cohort.spread(method, metric, label), METRICS[metric].text
    return text(spread.mean) + ("" if math.isnan(spread.sd) else f" ({text(spread.sd)})")


def comparison_table(cohort: Cohort, metrics: Sequence[str]) -> Table:
    rows = [
        [METRICS[c.metric].title, *c[1:4], _signed(c.difference), f"{c.p:.3g}", f"{c.p_holm:.3g}"]
        for c in cohort.comparisons
        if c.metric in metrics
    ]
    return Table(("Metric", "First", "Second", "Pairs", "First - second", "Wilcoxon p", "Holm p"), rows, 3)


def _signed(difference: float) -> str:
    return "+" * (difference >= 0) + size_text(difference, 4)


def criteria_table(cohort: Cohort) -> Table:
    """How many cases pass, for each structure that has a criterion; the lowest share first."""
    rules = {s.label: s.criterion for *_, s in cohort.rows() if s.criterion and s.counts_in("dice")}
    lines = []
    for (label, rule), method in itertools.product(rules.items(), cohort.ranking):
        judged = cohort.judged(method, label)
        failed = [row.case for row in judged if not row.structure.passed]
        line = [cohort.structures[label], method, str(rule), some(failed, 3)]
        line += [f"{tolerance_of(rule, cohort.tolerance):g}", passes(judged) if judged else "-"]
        lines.append((len(failed) / (len(judged) or 1), line))
    lines.sort(key=lambda line: -line[0])
    header = "Structure", "Method", "Criteria", "Failed in", "Tolerance mm", "Passed"
    return Table(header, [line for _, line in lines], 4, [share > 0 for share, _ in lines])


def passes(rows: Sequence[Row]) -> str:
    return f"{sum(bool(row.structure.passed) for row in rows)} of {len(rows)}"


def agreement_table(cohort: Cohort) -> Table:
    def span(pair: Iterable[float], text: Callable[[float], str] = size_text) -> str:
        return " to ".join(map(text, pair))

    ratio = METRICS["dice"].text
    rows = [
        [
            *(cohort.structures[label], method, a.n, size_text(a.truth_ml)),
            *(size_text(a.bias_ml), span(a.bias_interval_ml), f"{a.bias_percent:+.1f}", span(a.limits_ml)),
            *(ratio(a.icc), span(a.icc_interval, ratio)),
        ]
        for (method, label), a in cohort.agreements.items()
    ]
    bias = "Bias ml", "95% CI", "Bias %", "Limits ml"
    return Table(("Structure", "Method", "Cases", "Truth ml", *bias, "ICC", "95% CI"), rows, 2)


def summary_text(cohort: Cohort) -> str:
    """The ranked methods and their comparison by Dice."""
    parts = [f"Mean (SD) over cases, of the mean over structures:\n{summary_table(cohort)}"]
    if (criteria := criteria_table(cohort)).rows:
        parts.append(str(criteria))
    if listed := remarks(cohort):
        parts.append("\n".join(map(printable, listed)))
    if cohort.comparisons:
        parts.append(str(comparison_table(cohort, ["dice"])))
    return "\n\n".join([*parts, definitions(cohort)])
