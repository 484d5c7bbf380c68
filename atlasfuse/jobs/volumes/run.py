"""`volumes`: a row for each scan and a column for each structure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atlasfuse.core.selection import Selection
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.evaluate.study import Scan, Study
from atlasfuse.io.outputs import check_outputs
from atlasfuse.io.tables import write_table
from atlasfuse.jobs.batch.cohort import FACTS, study_of
from atlasfuse.jobs.batch.records import STATE
from atlasfuse.jobs.batch.results import warn_if_mixed
from atlasfuse.jobs.evaluate.messages import grouped
from atlasfuse.jobs.evaluate.scoring import Scoring
from atlasfuse.jobs.volumes.inputs import UNREADABLE, list_outcomes
from atlasfuse.report.findings import some
from atlasfuse.report.study import flag_sentences
from atlasfuse.runtime.workers import Workers


def measure_volumes(
    labels: Sequence[Path], folders: str, scoring: Scoring, outputs: Sequence[Path], workers: Workers
) -> Study:
    """Measure, and write each output in the format of its extension."""
    for path in outputs:
        if path.suffix.lower() not in (".csv", ".tsv", ".html"):
            raise UsageError(f"{path} names no format of a table of volumes. Use .csv, .tsv or .html.")
    # The summary of a batch is that batch's to write.
    summaries = [path / "summary.csv" for path in labels if (path / STATE).is_dir()]
    check_outputs(outputs, [*labels, *summaries, *scoring.files])
    table, aliases = scoring.naming
    outcomes = list_outcomes(labels, folders, workers)
    if all(each.status == UNREADABLE for each in outcomes):
        raise AtlasfuseError("\n  ".join(grouped(each.message for each in outcomes)))
    warn_if_mixed(outcomes)
    selection = Selection(scoring.structures or ["all"], scoring.skip)
    study = study_of(outcomes, workers, table, aliases, selection)
    for path in outputs:
        if path.suffix.lower() == ".html":
            from atlasfuse.jobs.batch.cohort_page import write_page

            write_page(path, study, outcomes, workers)
        else:
            write_table(path, *volume_table(study))
    return study


def volume_table(study: Study) -> tuple[list[str], list[list[Any]]]:
    """The header and the rows. Volumes are in ml, and what is not known is None."""

    def row(scan: Scan) -> list[Any]:
        review = None if scan.flags is None else bool(scan.flags)
        message = " ".join(filter(None, [*flag_sentences(scan, len(study.structures)), scan.message]))
        facts = scan.case, scan.participant, scan.session, scan.status, review
        return [*facts, *map(scan.volumes.get, study.structures), message]

    return [*FACTS[:-1], *study.structures, FACTS[-1]], [*map(row, study.scans)]


def check_complete(study: Study) -> None:
    """A scan that `batch` could not label is a fact of the study; labels that cannot be read are a fault."""
    if blank := [scan.case for scan in study.scans if not scan.volumes]:
        log.warning("%d of %d scans have a blank row: %s.", len(blank), len(study.scans), some(blank))
    if flagged := [scan.case for scan in study.scans if scan.flags]:
        log.info("Review before use: %s.", some(flagged))
    if problems := [scan.message for scan in study.scans if scan.status == UNREADABLE]:
        raise AtlasfuseError("\n  ".join(["the table is incomplete:", *grouped(problems)]))
