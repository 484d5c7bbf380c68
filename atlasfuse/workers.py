"""The one thread pool, and how many processors and how much memory this process may use."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Called with a stage's name, the items done and the items in all.
Progress = Callable[[str, int, int], None]


def cgroup_settings(name: str, version_1: str) -> list[str]:
    """The contents of a control file in this process's cgroup and in each one above it."""
    membership = Path("/proc/self/cgroup")
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"/sys/fs/cgroup/{controllers}{folder}", version_1 if controllers else name)
            if os.access(file, os.R_OK):
                found.append(file.read_text().strip())
    return found


def available_threads() -> int:
    """The processors that CPU affinity, Slurm and cgroup quotas leave to this process."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdigit():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    for setting in cgroup_settings("cpu.max", "cpu.cfs_quota_us"):
        quota, period, *_ = *setting.split(), "100000"  # version 1 keeps its period, by default this, apart
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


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

    def spans(
        self, function: Callable[[int, int], R], count: int, size: int = 32768, stage: str | None = None
    ) -> list[R]:
        """`function(start, stop)` over consecutive spans of `range(count)`."""
        return self.map(lambda start: function(start, min(start + size, count)), range(0, count, size), stage)
