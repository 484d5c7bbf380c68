"""Runs a planned batch, and says what came of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.outputs import provenance_path, read_json
from atlasfuse.io.tables import format_table
from atlasfuse.jobs.batch.derivative import describe_derivative
from atlasfuse.jobs.batch.executors import Local
from atlasfuse.jobs.batch.plan import BatchCase
from atlasfuse.jobs.batch.records import STATE
from atlasfuse.jobs.batch.results import Outcome, list_results, warn_if_mixed, write_summary
from atlasfuse.jobs.batch.slurm import Slurm
from atlasfuse.jobs.batch.targets import Batch
from atlasfuse.runtime.workers import Workers

_REPEATS = 3  # of one warning, after which it is only counted
_MOST_FAILURES = 20  # in the last message


def run_batch(batch: Batch, cases: Sequence[BatchCase], executor: Local | Slurm, workers: Workers) -> None:
    """Run the cases that are not up to date, write the summary, and raise AtlasfuseError if any failed."""
    tasks = [case.task for case in cases if case.task and not case.done]
    log.info("%d of %d target(s) are up to date.", sum(case.done for case in cases), len(cases))
    said = Counter[str]()
    try:
        _summarise(batch)  # so that no earlier summary outlives a kill
        with closing(executor.run(tasks)) as endings:
            for count, (task, cause) in enumerate(endings, 1):
                if task.waiting() or not (task.error() or task.complete()):
                    task.fail(cause)
                provenance = read_json(provenance_path(task.outputs.output))
                for message in [f"failed: {e}"] if (e := task.error()) else provenance.get("warnings", ()):
                    said[message] += 1
                    if said[message] <= _REPEATS:
                        log.warning("%s: %s", task.name, message)
                if workers.progress:
                    workers.progress("Targets", count, len(tasks))
    finally:
        outcomes = _summarise(batch)
    for message, times in said.items():
        if times > _REPEATS:
            log.warning("%d more target(s): %s", times - _REPEATS, message)
    if batch.outputs.report:
        from atlasfuse.jobs.batch.cohort_page import write_batch_page

        log.info("%s shows the cohort.", write_batch_page(batch.outputs.report, outcomes, workers))
    _remark(batch, outcomes, {case.name for case in cases})
    errors = {each.name: each.message for each in outcomes if not each.valid}
    raise_failures(cases, errors, f" The others are complete; see {batch.summary}.")
    log.info("All are labelled. %s lists the structures, worst first.", batch.summary)


def _remark(batch: Batch, outcomes: Sequence[Outcome], names: set[str]) -> None:
    """`names` are the targets of this run."""
    if edited := [each.name for each in outcomes if each.status == "edited" and each.name in names]:
        log.info("%d result(s) were edited and are kept, such as %s.", len(edited), edited[0])
    if others := [each for each in outcomes if not each.valid and each.name not in names]:
        log.warning("%d earlier target(s) have no valid result; see %s.", len(others), batch.summary)
    warn_if_mixed(outcomes)
    left_out = {name for each in outcomes for name in each.provenance.get("structures_left_out", ())}
    if left_out:
        log.info("Structures that were left out: %s.", ", ".join(sorted(left_out)))
    if flagged := [each for each in outcomes if any(row["review"] for row in each.structures)]:
        log.warning("%d result(s) have structures to review; %s says why.", len(flagged), batch.summary)


def _summarise(batch: Batch) -> list[Outcome]:
    """In turn with other runs, for each task of a user's array may run `batch` on one participant."""
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # no locks on this file system, or out of patience
            stack.enter_context(FileLock(batch.folder / STATE / "summary.lock", timeout=60))
        outcomes = list_results(batch.folder)
        if batch.format == "bids":
            describe_derivative(batch.folder, outcomes, batch.outputs.extras())
        write_summary(outcomes, batch.summary)
    return outcomes


def preview(cases: Sequence[BatchCase]) -> str:
    """A CSV table of what `run_batch` would do."""

    def row(case: BatchCase) -> list[str]:
        if not case.task:
            return [case.name, "fail", ""]
        action = "up to date" if case.done else "segment" if case.task.alignment else "fuse"
        return [case.name, action, str(case.task.outputs.output)]

    return format_table(("case", "action", "output"), map(row, cases))


def raise_failures(cases: Sequence[BatchCase], errors: Mapping[str, str] = {}, remark: str = "") -> None:
    if failed := [f"{case.name}: {e}" for case in cases if (e := case.error or errors.get(case.name))]:
        heading = f"{len(failed)} of {len(cases)} target(s) failed.{remark * (len(failed) < len(cases))}"
        more = [f"And {len(failed) - _MOST_FAILURES} more."] * (len(failed) > _MOST_FAILURES)
        raise AtlasfuseError("\n  ".join([heading, *failed[:_MOST_FAILURES], *more]))
