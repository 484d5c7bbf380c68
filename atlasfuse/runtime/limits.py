"""How many processors and how much memory this process may use."""

import math
import os
import sys
from pathlib import Path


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
    limits.append(_slurm("CPUS_PER_TASK") or limits[0])
    for setting in cgroup_settings("cpu.max", "cpu.cfs_quota_us"):
        quota, period, *_ = *setting.split(), "100000"  # version 1 keeps its period, by default this, apart
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def available_memory() -> int:
    """The bytes that the machine, cgroups, Slurm and `ulimit -v` allow this process."""
    if sys.platform == "linux":  # which says so sooner than psutil can be imported
        import resource

        limits = [
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            resource.getrlimit(resource.RLIMIT_AS)[0],
        ]
    else:
        import psutil

        limits = [psutil.virtual_memory().total]
    limits += [int(text) for text in cgroup_settings("memory.max", "memory.limit_in_bytes") if text.isdigit()]
    per_cpu = _slurm("MEM_PER_CPU") * (_slurm("CPUS_ON_NODE") or _slurm("CPUS_PER_TASK") or 1)
    limits.append((_slurm("MEM_PER_NODE") or per_cpu) << 20)
    return min(limit for limit in limits if limit > 0)


def used_memory() -> int:
    """The most bytes that this process has held; where the system does not say, those that it holds."""
    if sys.platform == "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    import psutil

    return int(psutil.Process().memory_info().rss)


def _slurm(name: str) -> int:
    """A number that Slurm tells its job, or 0."""
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdigit() else 0
