"""Goes through the cases of a cohort: here while that is quick, and otherwise in several processes."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from atlasfuse.errors import log
from atlasfuse.runtime.limits import available_memory, used_memory
from atlasfuse.runtime.processes import Death, in_processes
from atlasfuse.runtime.workers import Workers

R = TypeVar("R")
Cases = Sequence[tuple[str, Callable[[Workers], R]]]  # the name of each, and its work

_WORTH_STARTING = 1.5  # seconds that the remaining cases would take here
_HEADROOM = 2  # a later case may need so many times the memory of those so far

_reopened: list[Cases[Any]] = []  # in a worker process


def spread(cases: Cases[R], reopen: Callable[[], Cases[R]] | None, workers: Workers) -> Iterator[R]:
    """The results, and what is logged on the way, in order.

    Open files cannot be sent to another process, so it gets the same cases from `reopen`, which is pickled.
    """
    for number, (_, work) in enumerate(cases, 1):
        begun = time.monotonic()
        yield work(workers)
        rest = cases[number:]
        if reopen and (time.monotonic() - begun) * len(rest) > _WORTH_STARTING:
            jobs = min(workers.threads, len(rest), available_memory() // (_HEADROOM * used_memory()))
            if jobs > 1:
                yield from _elsewhere(cases, number, reopen, jobs, workers)
                return


def _elsewhere(
    cases: Cases[R], first: int, reopen: Callable[[], Cases[R]], jobs: int, workers: Workers
) -> Iterator[R]:
    """From the first case whose process dies, the work is done here, where any error is then seen."""
    tasks = [partial(_serve, reopen, number, name) for number, (name, _) in enumerate(cases)][first:]
    answers, due = {}, first
    with contextlib.closing(in_processes(tasks, jobs, workers.threads)) as endings:
        for number, answer in endings:
            if isinstance(answer, Death):
                break
            answers[first + number] = answer
            while due in answers:
                result, records = answers.pop(due)
                for record in records:
                    if log.isEnabledFor(record.levelno):
                        log.handle(record)
                due += 1
                yield result
    yield from spread(cases[due:], None, workers)


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = record.getMessage(), None
        self.records.append(record)


def _serve(
    reopen: Callable[[], Cases[R]], number: int, name: str, threads: int
) -> tuple[R, list[logging.LogRecord]]:
    if not _reopened:
        _reopened.append(reopen())
    found, work = _reopened[0][number]
    if found != name:
        raise LookupError("files have come or gone since the cases were listed")
    recorder, workers = _Recorder(), Workers(threads)
    log.setLevel(logging.INFO)
    log.handlers = [recorder]
    with workers.as_current():
        return work(workers), recorder.records
