"""The one thread pool."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from atlasfuse.runtime.limits import available_threads

T = TypeVar("T")
R = TypeVar("R")

# Called with a stage's name, the items done and the items in all.
Progress = Callable[[str, int, int], None]

_IDLE = 0.2  # seconds without work, after which a helping thread ends
_MOST_AHEAD = 8  # items of a stream
_SPAN, _SLAB = 1 << 15, 1 << 18  # of listed voxels, and of all in a volume


class _Own(threading.local):
    workers: Workers | None = None
    within: tuple[_Batch, ...] = ()  # the batch that this thread works for, and those around it


_own = _Own()


class _Batch:
    """The pieces of one `map`. They are begun in order, and none after one has failed."""

    def __init__(self, function: Callable[[Any], Any], items: list[Any], within: tuple[_Batch, ...]) -> None:
        self.function, self.items, self.within = function, items, within
        self.results: list[Any] = [None] * len(items)
        self.failures: dict[int, BaseException] = {}
        self.begun = 0
        self.ended: list[int] = []


class Workers:
    """Runs independent pieces of work on a fixed number of threads, and reports progress.

    Results must not depend on the thread count, so cut work into pieces by the data alone. A piece may hand
    out pieces of its own, which go to whichever threads have nothing else to do.
    """

    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        self.threads = threads or available_threads()
        self.progress = progress
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._open: list[_Batch] = []  # those with pieces to begin, the outermost first
        self._helpers = 0

    @staticmethod
    def current() -> Workers:
        """For small routines that everything calls: those that this thread works for, or else one thread."""
        return _own.workers or Workers(1)

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        before, _own.workers = _own.workers, self
        try:
            yield
        finally:
            _own.workers = before

    def map(self, function: Callable[[T], R], items: Iterable[T], stage: str | None = None) -> list[R]:
        """`function` of each item, in order. A named stage shows its progress."""
        batch, shown = _Batch(function, list(items), _own.within), 0
        if len(batch.items) == 1 and not stage:
            return [function(batch.items[0])]
        try:
            self._offer(batch)
            while shown < len(batch.items) and not batch.failures:
                self._work(batch, shown)
                while shown < len(batch.ended) and not batch.failures:
                    shown += 1
                    if stage and self.progress:
                        self.progress(stage, shown, len(batch.items))
        finally:
            self._close(batch)
        if batch.failures:
            raise batch.failures[min(batch.failures)]
        return batch.results

    def together(self, *functions: Callable[[], Any]) -> list[Any]:
        """The results of different pieces of work. List the longest first."""
        return self.map(lambda function: function(), functions)

    def spans(
        self, function: Callable[[int, int], R], count: int, size: int = 0, stage: str | None = None
    ) -> list[R]:
        """`function(start, stop)` over consecutive spans of `range(count)`."""
        size = size or _SPAN
        return self.map(lambda start: function(start, min(start + size, count)), range(0, count, size), stage)

    def slabs(self, function: Callable[[int, int], R], shape: Sequence[int]) -> list[R]:
        """`spans` of an array's first axis, which fit in the processor's cache."""
        return self.spans(function, shape[0], 1 + _SLAB // max(math.prod(shape[1:]), 1))

    def stream(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """As `map`, for items and results of which only a few fit in memory."""
        waiting = iter(items)
        while few := list(itertools.islice(waiting, min(self.threads, _MOST_AHEAD))):
            yield from self.map(function, few)

    def _offer(self, batch: _Batch) -> None:
        with self._lock:
            self._open += [batch] * bool(batch.items)
            if len(batch.items) > 1:
                self._changed.notify_all()
            for _ in range(min(self.threads - self._helpers, len(batch.items)) - 1):
                threading.Thread(target=self._help, daemon=True).start()
                self._helpers += 1

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            self._open = [each for each in self._open if each is not batch]
            while len(batch.ended) < batch.begun:
                self._changed.wait(_IDLE)

    def _help(self) -> None:
        _own.workers = self
        while True:
            with self._lock:
                if not self._changed.wait_for(lambda: self._open, _IDLE):
                    self._helpers -= 1
                    return
            with contextlib.suppress(BaseException):  # it is raised where the piece was handed out
                self._work()

    def _work(self, awaited: _Batch | None = None, seen: int = 0) -> None:
        """Do one piece. A thread that awaits a batch works only toward that, or else waits for news of it."""
        batch, before = None, _own.within
        try:
            with self._lock:
                found = next((b for b in self._open if not awaited or awaited in (b, *b.within)), None)
                if not found:
                    if awaited and len(awaited.ended) == seen:
                        self._changed.wait(_IDLE)
                    return
                batch, number, found.begun = found, found.begun, found.begun + 1
                if batch.begun == len(batch.items):
                    self._open.remove(batch)
            _own.within = (*batch.within, batch)
            batch.results[number] = batch.function(batch.items[number])
        except BaseException as error:
            if batch:
                batch.failures[number] = error
            if not batch or not isinstance(error, Exception):  # an interrupt comes before any other failure
                raise
        finally:
            if batch:
                batch.ended.append(number)  # first of all, for an interrupt may come at any call
                _own.within = before
                with self._lock:
                    self._open = [each for each in self._open if not each.failures]
                    self._changed.notify_all()
