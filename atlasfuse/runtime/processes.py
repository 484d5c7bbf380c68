"""Runs a batch's tasks in local processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from atlasfuse.errors import AtlasfuseError
from atlasfuse.jobs.batch.task import Task
from atlasfuse.pipeline.memory import likely_memory
from atlasfuse.runtime.limits import available_memory

# Each task as it ends, and what to say if it is not done but recorded no error. Closing stops the others.
Endings = Generator[tuple[Task, str], None, None]

# For a worker to unwind. The exception that a signal raises is lost if it lands in a finaliser.
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Local:
    """Worker processes take one task after another. One that dies takes only its own task with it."""

    threads: int
    jobs: int | None = None

    def run(self, tasks: Sequence[Task]) -> Endings:
        jobs = min(self.jobs or min(self.threads, _affordable(tasks)), len(tasks))
        waiting = list(reversed(tasks))
        workers: list[_Worker] = []
        ended: queue.SimpleQueue[tuple[_Worker, Task, str]] = queue.SimpleQueue()
        try:
            while waiting or workers:
                while waiting and len(workers) < jobs:
                    workers.append(_Worker(max(1, self.threads // jobs), ended))
                    workers[-1].start(waiting.pop())
                worker, task, cause = ended.get()
                if waiting and worker.process.returncode is None:
                    worker.start(waiting.pop())
                else:
                    worker.stop()
                    workers.remove(worker)
                yield task, cause
        finally:
            for worker in workers:
                worker.stop()


def _affordable(tasks: Sequence[Task]) -> int:
    """How many tasks the memory is likely to hold, going by the size of the first target."""
    for task in tasks:
        with contextlib.suppress(AtlasfuseError, OSError):  # the task itself will report that
            return max(1, int(available_memory() / likely_memory(task.paths.open(), task.recipe)))
    return 1


class _Worker:
    def __init__(self, threads: int, ended: queue.SimpleQueue[tuple[_Worker, Task, str]]) -> None:
        self.threads, self.ended = threads, ended
        self.messages = tempfile.TemporaryFile()  # noqa: SIM115
        # Set here, for a cluster may pass on no variables. The sums of BLAS depend on its thread count.
        pins = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.messages,
            env=os.environ | pins | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(threads)},
        )

    def start(self, task: Task) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((task, self.threads), self.process.stdin)
            self.process.stdin.flush()
        self.watcher = threading.Thread(
            target=lambda: self.ended.put((self, task, self._wait())), daemon=True
        )
        self.watcher.start()

    def _wait(self) -> str:
        assert self.process.stdout
        if self.process.stdout.read(1):
            return "another run changed its outputs meanwhile. Give a target to one batch at a time."
        if (status := self.process.wait()) == -9:  # SIGKILL, which Windows has no name for
            return "its process was killed. If memory ran out, allow more or use fewer --jobs."
        self.messages.seek(0)
        last = b"".join(self.messages.readlines()[-1:]).decode(errors="replace").strip()
        return f"its process ended with status {status}. {last}".strip()

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.messages, self.process:
            self.process.terminate()
            try:
                self.process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
            if hasattr(self, "watcher"):
                self.watcher.join()


def serve() -> None:
    """Run the tasks that `batch` sends, answer each with a byte, and stop early if `batch` dies."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to remove partial files
    # Ctrl-C reaches `batch` too, whose SIGTERM would then break into the unwinding with a lock held.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints is no answer
    tasks: queue.SimpleQueue[tuple[Task, int]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            with contextlib.suppress(EOFError), open(0, "rb") as stream:
                while True:
                    tasks.put(pickle.load(stream))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_GRACE_SECONDS)
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        with contextlib.suppress(queue.Empty):  # a signal that another thread receives wakes no waiting one
            task, threads = tasks.get(timeout=1)
            task.run(threads)
            os.write(answers, b".")
