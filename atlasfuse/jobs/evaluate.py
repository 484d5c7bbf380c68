"""Evaluation from file names to files: measures every pair, and writes CSV, JSON and HTML."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.evaluate.cohort import Cohort, Row
from atlasfuse.evaluate.columns import DEFAULT_TOLERANCE
from atlasfuse.evaluate.metrics import Measurement, absent, check_settings, measure
from atlasfuse.evaluate.runs import NO_RUNS, structure_runs
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.outputs import check_outputs, write_text
from atlasfuse.io.tables import write_table
from atlasfuse.jobs.evaluate_inputs import Pairing, Trial, pair_files
from atlasfuse.naming import name_key, unify
from atlasfuse.report.evaluation import RESULT_COLOR, TRUTH_COLOR, evaluation_report
from atlasfuse.report.page import Html
from atlasfuse.report.pictures import MOST_PICTURES, Contour, three_planes
from atlasfuse.report.tables import COLUMNS, cohort_json, records
from atlasfuse.structures import Segmentation, Structure
from atlasfuse.workers import Workers


@dataclass(frozen=True)
class Scoring:
    """How structures are matched and measured."""

    convention: str = "deepmind"
    tolerance: float = DEFAULT_TOLERANCE
    label_table: Path | None = None
    aliases: Path | None = None

    def __post_init__(self) -> None:
        check_settings(self.convention, self.tolerance)

    @cached_property
    def naming(self) -> tuple[Mapping[int, Structure], Mapping[str, str]]:
        table = read_label_table(self.label_table) if self.label_table else {}
        return table, read_aliases(self.aliases) if self.aliases else {}

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.label_table, self.aliases) if path]


def evaluate_files(
    results: Sequence[Path],
    truth: Path,
    target: Path | None,
    folders: str,
    scoring: Scoring,
    outputs: Sequence[Path],
    workers: Workers,
) -> Cohort:
    """Measure and save. Cases that cannot be measured are among the cohort's problems."""
    for path in outputs:
        if path.suffix.lower() not in (".csv", ".json", ".html"):
            raise UsageError(f"{path} names no format of a report. Use .csv, .json or .html.")
    pairing = pair_files(results, truth, target, folders)
    check_outputs(outputs, [*pairing.files, *scoring.files, *filter(None, [target])])
    cohort = measure_cohort(pairing, scoring, workers)
    save(cohort, pairing.trials, scoring, outputs, workers)
    return cohort


def check_complete(cohort: Cohort) -> None:
    if cohort.problems:
        raise AtlasfuseError("\n  ".join(["the results are incomplete:", *cohort.problems]))


def measure_cohort(pairing: Pairing, scoring: Scoring, workers: Workers) -> Cohort:
    """Threads take a case each, or share the structures if there is one case."""
    inner = workers if len(pairing.trials) == 1 else Workers(1)
    table, aliases = scoring.naming

    def one(trial: Trial) -> tuple[dict[str, tuple[bool, list[Measurement]]], list[str]]:
        found, problems, truth = {}, [], None
        for method, source in trial.results.items():
            try:
                if truth is None:
                    result, truth = inner.map(lambda side: side.read(), (source, trial.truth))
                else:
                    result = source.read()
                try:
                    pair = unify([result, truth], table, aliases)
                except AtlasfuseError as error:
                    raise AtlasfuseError(f"{source.name} against {trial.truth.name}: {error}") from None
                rows = measure(
                    *pair, convention=scoring.convention, tolerance=scoring.tolerance, workers=inner
                )
                found[method] = pair[0].named, rows
            except AtlasfuseError as error:
                problems.append(str(error))
        return found, problems

    done = workers.map(one, pairing.trials, "Measuring")
    problems = list(dict.fromkeys([*pairing.problems, *(problem for _, own in done for problem in own)]))
    measured = {
        (method, trial.case): rows
        for trial, (found, _) in zip(pairing.trials, done, strict=True)
        for method, rows in found.items()
    }
    if not measured:
        raise AtlasfuseError(
            ("\n  " if problems[1:] else "").join(["nothing could be measured: ", *problems])
        )
    results: dict[str, dict[str, list[Measurement]]] = {method: {} for method in pairing.methods}
    for (method, case), rows in _aligned(measured, table).items():
        results[method][case] = rows
    return Cohort(results, scoring.convention, scoring.tolerance, problems)


def _aligned(
    measured: Mapping[tuple[str, str], tuple[bool, list[Measurement]]], table: Mapping[int, Structure]
) -> dict[tuple[str, str], list[Measurement]]:
    """Give each named structure one label in all cases, and each case a row for every structure."""
    own = {(name_key(row.name), row.label) for named, rows in measured.values() if named for row in rows}
    labels = dict(own)
    if not len(own) == len(labels) == len(set(labels.values())):
        taken = {*table, *(row.label for named, rows in measured.values() if not named for row in rows)}
        loose = sorted(key for key, label in labels.items() if label not in table)
        labels |= {key: label for label, key in enumerate(loose, max(taken, default=0) + 1)}
    by_label = {
        pair: {labels[name_key(row.name)] if named else row.label: row for row in rows}
        for pair, (named, rows) in measured.items()
    }
    names: dict[int, str] = {}
    for rows in by_label.values():
        names |= {label: names.get(label) or row.name for label, row in rows.items()}
    return {
        pair: [
            replace(rows[label], label=label, name=name) if label in rows else absent(label, name)
            for label, name in sorted(names.items())
        ]
        for pair, rows in by_label.items()
    }


def save(
    cohort: Cohort,
    trials: Sequence[Trial],
    scoring: Scoring,
    outputs: Sequence[Path],
    workers: Workers,
    **contest: Any,
) -> None:
    """Write each output in the format of its extension. `crossval` adds its `methods` and `command`."""
    for path in outputs:
        if path.suffix.lower() == ".csv":
            write_table(path, COLUMNS, records(cohort))
        elif path.suffix.lower() == ".json":
            write_text(path, cohort_json(cohort, **contest))
        else:
            pictured = cohort.ranking[: 1 if contest else MOST_PICTURES]
            worst = [row for m in pictured for row in cohort.worst(m)[: MOST_PICTURES // len(pictured)]]
            worst.sort(key=lambda row: row.structure.values["dice"])
            figures = _figures(worst, trials, scoring, workers)
            write_text(path, evaluation_report(cohort, figures, contest.get("command", "")))


def _figures(
    rows: Sequence[Row], trials: Sequence[Trial], scoring: Scoring, workers: Workers
) -> list[tuple[Row, Html]]:
    """Read again the few cases that are pictured, since a whole cohort would not fit in memory."""

    def draw(trial: Trial) -> dict[int, Html]:
        image, truth, drawn = trial.target.read() if trial.target else None, trial.truth.read(), {}
        grid = truth.grid.canonical()
        for method in {row.method for row in rows if row.case == trial.case}:
            pair = unify([truth, trial.results[method].read()], *scoring.naming)
            sides = [structure_runs(side, grid) for side in pair]
            for index, row in enumerate(rows):
                if (row.method, row.case) == (method, trial.case):
                    runs = [side.get(_own_label(pair[0], pair[1], row.structure), NO_RUNS) for side in sides]
                    drawn[index] = three_planes(
                        image, grid, [*map(Contour, runs, (TRUTH_COLOR, RESULT_COLOR))]
                    )
        return drawn

    shown = [trial for trial in trials if any(row.case == trial.case for row in rows)]
    pictures = {i: picture for drawn in workers.map(draw, shown, "Drawing") for i, picture in drawn.items()}
    return [(row, pictures[index]) for index, row in enumerate(rows)]


def _own_label(truth: Segmentation, result: Segmentation, structure: Measurement) -> int:
    """The label that a structure of the cohort has in one pair."""
    listed = {**truth.structures, **result.structures} if truth.named else {}
    return next(
        (v for v, own in listed.items() if name_key(own.name) == name_key(structure.name)), structure.label
    )
