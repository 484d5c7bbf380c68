"""Runs a planned batch, and says what came of it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.tables import format_table, write_table
from atlasfuse.jobs.batch.executors import Executor
from atlasfuse.jobs.batch.plan import BatchCase
from atlasfuse.runtime.workers import Workers

COLUMNS = ("case", "status", "fits", "label", "name", "volume_ml", "estimated_dice", "review", "message")


def run_batch(cases: Sequence[BatchCase], summary: Path, executor: Executor, workers: Workers) -> None:
    """Run the cases that are not up to date, write the summary, and raise AtlasfuseError if any failed."""
    by_name = {case.name: case for case in cases}
    tasks = [case.task for case in cases if case.task and not case.provenance]
    log.info("%d of %d target(s) are up to date.", sum(bool(case.provenance) for case in cases), len(cases))
    for task in tasks:
        task.record.unlink(missing_ok=True)
    try:
        write_summary(cases, summary)  # so that no earlier summary outlives a kill
        with closing(executor.run(tasks)) as endings:
            for count, (task, cause) in enumerate(endings, 1):
                case = by_name[task.name]
                case.provenance = task.provenance()
                case.error = None if case.provenance else task.error() or cause
                for message in case.provenance["warnings"] if case.provenance else [f"failed: {case.error}"]:
                    log.warning("%s: %s", case.name, message)
                if workers.progress:
                    workers.progress("Targets", count, len(tasks))
    finally:
        write_summary(cases, summary)
    raise_failures(cases, f" The others are complete; see {summary}.")
    log.info("All are labelled. %s lists the structures, worst first.", summary)


def preview(cases: Sequence[BatchCase]) -> str:
    """A CSV table of what `run_batch` would do."""

    def row(case: BatchCase) -> list[str]:
        if not case.task:
            return [case.name, "fail", ""]
        action = "up to date" if case.provenance else "segment" if case.task.alignment else "fuse"
        return [case.name, action, str(case.task.outputs.output)]

    return format_table(("case", "action", "output"), map(row, cases))


def raise_failures(cases: Sequence[BatchCase], remark: str = "") -> None:
    if failed := [case for case in cases if case.error]:
        heading = f"{len(failed)} of {len(cases)} target(s) failed.{remark * (len(failed) < len(cases))}"
        raise AtlasfuseError("\n  ".join([heading, *(f"{case.name}: {case.error}" for case in failed)]))


def write_summary(cases: Sequence[BatchCase], summary: Path) -> None:
    """A row for each structure of each case: failures first, then misfits, then by estimated Dice."""
    rows: list[dict[str, Any]] = []
    for case in cases:
        if case.provenance:
            message = " ".join(case.provenance["warnings"])
            row = {"case": case.name, "status": "done", "fits": case.provenance["fits"], "message": message}
            rows += [row | structure for structure in case.provenance["structures"] or [{}]]
        else:
            rows.append(
                {"case": case.name, "status": "failed" if case.error else "pending", "message": case.error}
            )

    def badness(row: dict[str, Any]) -> tuple[Any, ...]:
        estimate = row.get("estimated_dice")
        place = ("failed", "pending", "done").index(row["status"])
        return place, bool(row.get("fits")), not row.get("review"), 1 if estimate is None else estimate

    write_table(summary, COLUMNS, sorted(rows, key=badness))
