"""Runs a batch's tasks in local processes."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from atlasfuse.errors import AtlasfuseError
from atlasfuse.jobs.batch.task import Task
from atlasfuse.pipeline.memory import likely_memory
from atlasfuse.runtime.limits import available_memory
from atlasfuse.runtime.processes import Death, in_processes

# Each task as it ends, and what to say if it is not done but recorded no error. Closing stops the others.
Endings = Generator[tuple[Task, str], None, None]

_OVERTAKEN = "another run changed its outputs meanwhile. Give a target to one batch at a time."


@dataclass(frozen=True)
class Local:
    """Worker processes take one task after another. One that dies takes only its own task with it."""

    threads: int
    jobs: int | None = None

    def run(self, tasks: Sequence[Task]) -> Endings:
        jobs = min(self.jobs or min(self.threads, _affordable(tasks)), len(tasks))
        runs = [task.run for task in tasks]
        with contextlib.closing(in_processes(runs, jobs, self.threads)) as endings:
            for number, answer in endings:
                yield tasks[number], _cause(answer) if isinstance(answer, Death) else _OVERTAKEN


def _cause(death: Death) -> str:
    if death.status == -9:  # SIGKILL, which Windows has no name for
        return "its process was killed. If memory ran out, allow more or use fewer --jobs."
    return f"its process ended with status {death.status}. {death.last_words}".strip()


def _affordable(tasks: Sequence[Task]) -> int:
    """How many tasks the memory is likely to hold, going by the size of the first target."""
    for task in tasks:
        with contextlib.suppress(AtlasfuseError, OSError):  # the task itself will report that
            return max(1, int(available_memory() / likely_memory(task.paths.open(), task.recipe)))
    return 1
