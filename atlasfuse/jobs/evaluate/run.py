"""Evaluation from file names to files: measures every pair, and writes CSV, JSON and HTML."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from atlasfuse.core.naming import name_key
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.evaluate.cohort import Cohort, Row
from atlasfuse.evaluate.metrics import Measurement, absent
from atlasfuse.evaluate.runs import NO_RUNS, structure_runs
from atlasfuse.io.outputs import check_outputs, write_text
from atlasfuse.io.tables import write_table
from atlasfuse.jobs.evaluate.inputs import Pairing, Trial, pair_files
from atlasfuse.jobs.evaluate.scoring import Scoring
from atlasfuse.report.evaluation import evaluation_report, picture
from atlasfuse.report.page import Html
from atlasfuse.report.pictures import MOST_PICTURES
from atlasfuse.report.tables import COLUMNS, cohort_json, records
from atlasfuse.runtime.workers import Workers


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
    return save(measure_cohort(pairing, scoring, workers), pairing.trials, scoring, outputs, workers)


def check_complete(cohort: Cohort) -> None:
    if cohort.problems:
        raise AtlasfuseError("\n  ".join(["the results are incomplete:", *cohort.problems]))


def measure_cohort(pairing: Pairing, scoring: Scoring, workers: Workers) -> Cohort:
    """Threads take a case each, or share the structures if there is one case."""
    inner = workers if len(pairing.trials) == 1 else Workers(1)
    table = scoring.naming[0]

    def one(trial: Trial) -> tuple[dict[str, tuple[bool, list[Measurement]]], list[str]]:
        found, problems, truth = {}, [], None
        for method, source in trial.results.items():
            try:
                if truth is None:
                    result, truth = inner.map(lambda side: side.read(), (source, trial.truth))
                else:
                    result = source.read()
                try:
                    found[method] = result.named or truth.named, scoring.measure(result, truth, inner)
                except AtlasfuseError as error:
                    raise AtlasfuseError(f"{source.name} against {trial.truth.name}: {error}") from None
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
) -> Cohort:
    """Write each output in the format of its extension. `crossval` adds its `methods` and `command`.

    Returns the cohort, with any image that could not be read among its problems.
    """
    figures: list[tuple[Row, Html]] = []
    if any(path.suffix.lower() == ".html" for path in outputs):
        pictured = cohort.ranking[: 1 if contest else MOST_PICTURES]
        worst = [row for m in pictured for row in cohort.worst(m)[: MOST_PICTURES // len(pictured)]]
        drawn = workers.map(lambda trial: _draw(trial, worst, scoring), trials, "Drawing")
        figures = [figure for own, _ in drawn for figure in own]
        figures.sort(key=lambda figure: figure[0].structure.badness)
        cohort = replace(cohort, problems=[*cohort.problems, *(text for _, own in drawn for text in own)])
    for path in outputs:
        if path.suffix.lower() == ".csv":
            write_table(path, COLUMNS, records(cohort))
        elif path.suffix.lower() == ".json":
            write_text(path, cohort_json(cohort, **contest))
        else:
            write_text(path, evaluation_report(cohort, figures, contest.get("command", "")))
    return cohort


def _draw(trial: Trial, rows: Sequence[Row], scoring: Scoring) -> tuple[list[tuple[Row, Html]], list[str]]:
    """Picture those of the rows that are this case's. It is read again: a cohort would not fit in memory."""
    rows = [row for row in rows if row.case == trial.case]
    if not rows:
        return [], []
    image, figures, problems = None, [], []
    try:
        image = trial.target.read() if trial.target else None
    except AtlasfuseError as error:
        problems.append(str(error))
    truth = trial.truth.read()
    grid = truth.grid.canonical()
    for method, own in itertools.groupby(rows, key=lambda row: row.method):
        pair = scoring.matched(trial.results[method].read(), truth)
        sides = [structure_runs(side, grid) for side in pair]
        for row in own:
            label = _own_label(pair, row.structure)
            figures.append((row, picture(image, grid, *(side.get(label, NO_RUNS) for side in sides))))
    return figures, problems


def _own_label(pair: Sequence[Segmentation], structure: Measurement) -> int:
    """The label that a structure of the cohort has in one pair."""
    listed = {label: own for side in pair if side.named for label, own in side.structures.items()}
    return next(
        (v for v, own in listed.items() if name_key(own.name) == name_key(structure.name)), structure.label
    )
