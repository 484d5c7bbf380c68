"""The one thread pool."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from atlasfuse.runtime.limits import available_threads

T = TypeVar("T")
R = TypeVar("R")

# Called with a stage's name, the items done and the items in all.
Progress = Callable[[str, int, int], None]


class Workers:
    """Runs independent pieces of work on a fixed number of threads, and reports progress.

    Results must not depend on the thread count, so cut work into pieces by the data alone.
    """

    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        self.threads = threads or available_threads()
        self.progress = progress

    def map(self, function: Callable[[T], R], items: Iterable[T], stage: str | None = None) -> list[R]:
        """`function` of each item, in order. A named stage shows its progress."""
        items = list(items)
        results = []
        pool = ThreadPoolExecutor(self.threads)
        try:
            for result in (pool.map if self.threads > 1 and len(items) > 1 else map)(function, items):
                results.append(result)
                if stage and self.progress:
                    self.progress(stage, len(results), len(items))
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def together(self, *functions: Callable[[], Any]) -> list[Any]:
        """The results of different pieces of work. List the longest first."""
        return self.map(lambda function: function(), functions)

    def spans(
        self, function: Callable[[int, int], R], count: int, size: int = 32768, stage: str | None = None
    ) -> list[R]:
        """`function(start, stop)` over consecutive spans of `range(count)`."""
        return self.map(lambda start: function(start, min(start + size, count)), range(0, count, size), stage)
