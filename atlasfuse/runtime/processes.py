"""Worker processes, for whole cases. On small scans, threads mostly wait for the GIL."""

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
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

Task = Callable[[int], Any]  # given its number of threads. It and its result are pickled.

# For a worker to unwind. The exception that a signal raises is lost if it lands in a finaliser.
_GRACE_SECONDS = 10


class Death(NamedTuple):
    """Of a process, in place of its task's result."""

    status: int
    last_words: str


def in_processes(tasks: Sequence[Task], jobs: int, threads: int) -> Generator[tuple[int, Any], None, None]:
    """The number and result of each task as it ends. Closing stops the others.

    So many processes share the threads, and take one task after another. One that dies loses only its own.
    """
    waiting = list(enumerate(tasks))[::-1]
    workers: list[_Worker] = []
    ended: queue.SimpleQueue[tuple[_Worker, int, Any]] = queue.SimpleQueue()
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_Worker(max(1, threads // jobs), ended))
                workers[-1].start(*waiting.pop())
            worker, number, result = ended.get()
            if waiting and worker.process.returncode is None:
                worker.start(*waiting.pop())
            else:
                worker.stop()
                workers.remove(worker)
            yield number, result
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, threads: int, ended: queue.SimpleQueue[tuple[_Worker, int, Any]]) -> None:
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

    def start(self, number: int, task: Task) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((task, self.threads), self.process.stdin)
            self.process.stdin.flush()
        self.watcher = threading.Thread(
            target=lambda: self.ended.put((self, number, self._wait())), daemon=True
        )
        self.watcher.start()

    def _wait(self) -> Any:
        assert self.process.stdout
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(self.process.stdout)
        status = self.process.wait()
        self.messages.seek(0)
        return Death(status, b"".join(self.messages.readlines()[-1:]).decode(errors="replace").strip())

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
    """Run the tasks that the parent sends, answer each with its result, and stop early if the parent dies."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to remove partial files
    # Ctrl-C reaches the parent too, whose SIGTERM would then break into the unwinding with a lock held.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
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
            answers.write(pickle.dumps(task(threads)))
            answers.flush()
