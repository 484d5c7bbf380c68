"""Evaluation from file names to files: measures every pair, and writes CSV, JSON and HTML."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse.core.naming import matching
from atlasfuse.core.selection import NOT_ASKED, SKIPPED
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.evaluate.cohort import Cohort, Origin, Row
from atlasfuse.evaluate.metrics import Measurement, absent, default_tolerance
from atlasfuse.evaluate.runs import NO_RUNS, structure_runs
from atlasfuse.io.bids import entities
from atlasfuse.io.outputs import check_outputs, write_text
from atlasfuse.io.tables import write_table
from atlasfuse.jobs.evaluate.inputs import Pairing, Trial, pair_files
from atlasfuse.jobs.evaluate.messages import grouped, held_warnings
from atlasfuse.jobs.evaluate.origins import Origins
from atlasfuse.jobs.evaluate.scoring import Scored, Scoring
from atlasfuse.jobs.spread import Cases, spread
from atlasfuse.report.evaluation import evaluation_report, picture
from atlasfuse.report.findings import cautions, some
from atlasfuse.report.page import Html
from atlasfuse.report.pictures import MOST_PICTURES
from atlasfuse.report.records import COLUMNS, cohort_json, records
from atlasfuse.report.tables import printable
from atlasfuse.runtime.workers import Workers

# One case's results, by method and case, and why any are lacking.
_Measured = tuple[dict[tuple[str, str], tuple[Scored, Origin | None]], list[str]]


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
    with held_warnings() as warnings:
        pairing = pair_files(results, truth, target, folders)
    pairing.warnings += warnings
    check_outputs(outputs, [*pairing.files, *scoring.files, *filter(None, [target])])
    cohort = measure_cohort(pairing, scoring, workers, partial(pair_files, results, truth, target, folders))
    return save(cohort, pairing.trials, scoring, outputs, workers)


def check_complete(cohort: Cohort) -> None:
    """The last word of a run, after its tables."""
    for caution in cautions(cohort):
        log.warning("%s", printable(caution))
    if cohort.problems:
        raise AtlasfuseError("\n  ".join(["the results are incomplete:", *cohort.problems]))


def measure_cohort(
    pairing: Pairing, scoring: Scoring, workers: Workers, pair_again: Callable[[], Pairing] | None = None
) -> Cohort:
    """`pair_again` lets other processes help."""
    sources = ((trial.truth, trial.target, *trial.results.values()) for trial in pairing.trials)
    grids = ([source.grid for source in own if source] for own in sources)
    tolerance = default_tolerance(grids) if scoring.tolerance is None else scoring.tolerance
    scoring = replace(scoring, tolerance=tolerance)
    table, rules, done = scoring.naming[0], scoring.rules, []
    reopen = pair_again and partial(_reopened, pair_again, scoring)
    with held_warnings() as warnings:
        for each in spread(_cases(pairing, scoring), reopen, workers):
            done.append(each)
            if workers.progress:
                workers.progress("Measuring", len(done), len(pairing.trials))
    problems = grouped([*pairing.problems, *(problem for _, own in done for problem in own)])
    measured = {pair: scored for found, _ in done for pair, (scored, _) in found.items()}
    if not measured:
        raise AtlasfuseError(
            ("\n  " if problems[1:] else "").join(["nothing could be measured: ", *problems])
        )
    scoring.check_choice(measured.values())
    results: dict[str, dict[str, list[Measurement]]] = {method: {} for method in pairing.methods}
    for (method, case), rows in _aligned(measured, table).items():
        results[method][case] = rows
    origins: dict[str, dict[str, Origin]] = {method: {} for method in pairing.methods}
    for (method, case), (_, origin) in (item for found, _ in done for item in found.items()):
        origins[method] |= {case: origin} if origin else {}
    counted = {(s.label, s.name) for each in measured.values() for s in each.rows if s.counts_in("dice")}
    if unused := [rule.structure for rule in rules if not any(rule.applies_to(*pair) for pair in counted)]:
        warnings.append(f"The criteria name {', '.join(unused)}, for which nothing was measured.")
    subjects = {trial.case: entities(trial.case).get("sub", "") for trial in pairing.trials}
    cohort = Cohort(results, scoring.convention, tolerance, problems, subjects, origins=origins)
    notes = [*pairing.notes, *_omissions(measured.values(), bool(rules))]
    return replace(cohort, warnings=grouped([*pairing.warnings, *sorted(warnings)]), notes=notes)


def _cases(pairing: Pairing, scoring: Scoring) -> Cases[_Measured]:
    origins = Origins()
    return [
        (repr((trial.case, *trial.results)), partial(_measure, trial, scoring, origins))
        for trial in pairing.trials
    ]


def _reopened(pair_again: Callable[[], Pairing], scoring: Scoring) -> Cases[_Measured]:
    return _cases(pair_again(), scoring)


def _measure(trial: Trial, scoring: Scoring, origins: Origins, workers: Workers) -> _Measured:
    found, problems, truth = {}, [], None
    for method, source in trial.results.items():
        try:
            if truth is None:
                result, truth = workers.map(lambda side: side.read(), (source, trial.truth))
            else:
                result = source.read()
            try:
                scored = scoring.measure(result, truth, workers)
            except AtlasfuseError as error:
                raise AtlasfuseError(f"{source.name} against {trial.truth.name}: {error}") from None
            found[method, trial.case] = scored, origins.of(Path(source.name), truth)
        except AtlasfuseError as error:
            problems.append(str(error))
    return found, problems


def _omissions(scored: Collection[Scored], criteria: bool) -> Iterator[str]:
    """The structures that were not measured, and those that were not judged."""
    names = defaultdict(set)
    for each in scored:
        for label, reason in each.left_out.items():
            why = reason if reason in (SKIPPED, NOT_ASKED) else "not anatomy (--structures can ask for them)"
            names[f"Left out, as {why}"].add(each.structures[label].name or f"label {label}")
        for row in each.rows:
            if criteria and row.counts_in("dice") and not row.criterion:
                names["Not among the criteria"].add(row.title)
    return (f"{heading}: {some(sorted(own), 40)}." for heading, own in sorted(names.items()))


def _aligned(
    measured: Mapping[tuple[str, str], Scored], table: Mapping[int, Structure]
) -> dict[tuple[str, str], list[Measurement]]:
    """Give each named structure one label in all cases, and each case a row for every structure."""
    files = [each.rows for each in measured.values() if each.named]
    key = matching([[row.name for row in rows] for rows in files])
    own = {(key(row.name), row.label) for rows in files for row in rows}
    labels = dict(sorted(own))
    if not len(own) == len(labels) == len(set(labels.values())):
        taken = {*table, *(row.label for each in measured.values() if not each.named for row in each.rows)}
        loose = [name for name, label in labels.items() if label not in table]
        labels |= {name: label for label, name in enumerate(loose, max(taken, default=0) + 1)}
    by_label = {
        pair: {labels[key(row.name)] if named else row.label: row for row in rows}
        for pair, (rows, named, *_) in measured.items()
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
        with held_warnings():  # which the first reading gave
            drawn = workers.map(lambda trial: _draw(trial, worst, scoring), trials, "Drawing")
        figures = [figure for own, _ in drawn for figure in own]
        figures.sort(key=lambda figure: figure[0].structure.badness)
        unread = grouped(text for _, own in drawn for text in own)
        cohort = replace(cohort, problems=[*cohort.problems, *unread])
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
    names = {label: own.name for side in pair if side.named for label, own in side.structures.items()}
    key = matching([[*names.values()], [structure.name]])
    return next((label for label in names if key(names[label]) == key(structure.name)), structure.label)
