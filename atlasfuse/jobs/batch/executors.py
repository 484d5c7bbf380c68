"""What runs a batch's tasks, and the executor that does so in local processes."""

from __future__ import annotations

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from atlasfuse.errors import AtlasfuseError
from atlasfuse.jobs.batch.task import Task
from atlasfuse.pipeline.memory import likely_memory
from atlasfuse.runtime.limits import available_memory

# Each task as it ends, with what to say if it has left no record.
Endings = Generator[tuple[Task, str], None, None]


class Executor(Protocol):
    def run(self, tasks: Sequence[Task]) -> Endings:
        """Closing the generator stops the tasks that have not ended."""


@dataclass(frozen=True)
class Local:
    """A new process for each task, so that none can bring down another or leave it less memory."""

    threads: int
    jobs: int | None = None

    def run(self, tasks: Sequence[Task]) -> Endings:
        jobs = min(self.jobs or min(self.threads, _affordable(tasks)), len(tasks))
        waiting = list(reversed(tasks))
        running: dict[str, subprocess.Popen[bytes]] = {}
        ended: queue.SimpleQueue[tuple[Task, str]] = queue.SimpleQueue()
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    task = waiting.pop()
                    running[task.name] = _start(task, max(1, self.threads // jobs), ended)
                task, cause = ended.get()
                _end(running.pop(task.name))
                yield task, cause
        finally:
            for process in running.values():
                process.terminate()
            for process in running.values():
                _end(process)


def _affordable(tasks: Sequence[Task]) -> int:
    """How many tasks the memory is likely to hold, going by the size of the first target."""
    for task in tasks:
        with contextlib.suppress(AtlasfuseError, OSError):  # the task itself will report that
            return max(1, int(available_memory() / likely_memory(task.paths.open(), task.recipe)))
    return 1


def _start(task: Task, threads: int, ended: queue.SimpleQueue[tuple[Task, str]]) -> subprocess.Popen[bytes]:
    messages = tempfile.TemporaryFile()  # noqa: SIM115
    command = [sys.executable, "-P", "-c", f"from {Task.__module__} import serve; serve()"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=messages, stderr=messages)

    def watch() -> None:
        with messages:
            status = process.wait()
            messages.seek(0)
            last = b"".join(messages.readlines()[-1:]).decode(errors="replace").strip()
        if status == -signal.SIGKILL:
            ended.put((task, "its process was killed. If memory ran out, allow more or use fewer --jobs."))
        else:
            ended.put((task, f"its process ended with status {status}. {last}".strip()))

    threading.Thread(target=watch, daemon=True).start()
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        pickle.dump((task, threads), process.stdin)
        process.stdin.flush()
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.wait()
