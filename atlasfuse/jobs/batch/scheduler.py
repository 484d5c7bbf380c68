"""Slurm's commands: what to ask for, submitting an array, and how its jobs fare."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from atlasfuse.errors import AtlasfuseError, log

_PATIENCE = 600  # seconds for which Slurm may fail to answer
_MOST_QUEUED = 1000
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"}
# What a job around `batch` would hand down to ours, and what would change how the commands answer.
_UNWANTED = re.compile(r"SQUEUE_|SCANCEL_|SBATCH_(WAIT|ARRAY_INX)$|SLURM_(?!CONF|CLUSTERS$|JWT$)")
# Without these Python may not find atlasfuse, and a cluster may be set to pass on no variables.
_NEEDED = "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "ATLASFUSE_CACHE", "XDG_CACHE_HOME"


class OutageError(AtlasfuseError):
    """Slurm does not answer. Its jobs may well be running."""


class Job(NamedTuple):
    """One task of an array."""

    id: str
    state: str
    reason: str
    cluster: str | None

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


@dataclass(frozen=True)
class Scheduler:
    """An option beats sbatch's variables, and those beat our defaults. A job is known by its script."""

    RESOURCES: ClassVar = ("partition", "account", "time", "memory", "cpus")

    folder: Path  # for job scripts and logs
    cpus: str = "2"
    time: str | None = None
    memory: str | None = None
    partition: str | None = None
    account: str | None = None

    def __post_init__(self) -> None:
        for program in ("sbatch", "squeue", "scancel"):
            if not shutil.which(program):
                raise AtlasfuseError(
                    f"--executor slurm needs Slurm, and {program} is not on the PATH. "
                    "Run this on the cluster's login node, or use --executor local."
                )
        if re.search(r"[%\\\n\r]", str(self.folder)):
            raise AtlasfuseError(
                f"Slurm cannot write its logs to {self.folder}: it reads % and \\ in a path as "
                "patterns. Choose another output folder."
            )

    @property
    def seconds(self) -> float:
        """The time limit."""
        text = self.time or os.environ.get("SBATCH_TIMELIMIT") or "120"
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
            return float("inf")
        days, _, clock = text.rpartition("-")
        units = (3600, 60, 1) if days or clock.count(":") == 2 else (60, 1)
        total = sum(int(part) * unit for part, unit in zip(clock.split(":"), units, strict=False))
        return 86400 * int(days or 0) + total or float("inf")

    def largest_array(self) -> int:
        """As far as Slurm tells. Other limits show only when it refuses."""
        shown = self._run("scontrol", "show", "config").stdout if shutil.which("scontrol") else ""
        limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", shown)
        limits += [int(count) // 2 for count in re.findall(r"MaxJobCount\s*=\s*(\d+)", shown)]
        return max(1, min([_MOST_QUEUED, *map(int, limits)]))

    def write_script(self, portion: Path) -> None:
        memory = not self.memory and not any(name.startswith("SBATCH_MEM_PER") for name in os.environ)
        words = [sys.executable, "-P", "-m", "atlasfuse.jobs.batch.pack", str(portion), self.cpus]
        lines = [
            "#!/bin/sh",
            "#SBATCH --time=120",
            *["#SBATCH --mem=8G"] * memory,
            *(f"export {name}={shlex.quote(os.environ[name])}" for name in _NEEDED if name in os.environ),
            f'exec {shlex.join(words)} "${{SLURM_ARRAY_TASK_ID:-0}}"',
        ]
        (portion / "job.sh").write_bytes(os.fsencode("\n".join(lines) + "\n"))

    def submit(
        self, portion: Path, count: int, at_once: int | None = None, *, test: bool = False
    ) -> tuple[str, str | None]:
        """The job's number and cluster. With `test`, Slurm only says whether it could ever run."""
        options = {
            "job-name": "atlasfuse",
            "array": f"0-{count - 1}" + (f"%{at_once}" if at_once else "") if count > 1 else None,
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": self.cpus,
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "mem": self.memory and self.memory.upper().removesuffix("B"),
            **dict.fromkeys(("output", "error"), portion / ("%a.log" if count > 1 else "0.log")),
        }
        words = [f"--{name}={value}" for name, value in options.items() if value]
        done = self._run("sbatch", "--test-only" if test else "--parsable", *words, str(portion / "job.sh"))
        if done.returncode:
            raise AtlasfuseError(" ".join(done.stderr.replace("sbatch: error:", "").split()))
        number, _, cluster = "".join(done.stdout.split()[-1:]).partition(";")
        return number, cluster if cluster and _clusters() != [None] else None

    def jobs(self) -> dict[tuple[Path, int], Job]:
        """Those of this folder that Slurm still knows, by portion and index."""
        found = {}
        for cluster in _clusters():
            options = "--noheader", "--array", "--all", "--states=all", "--format=%i|%T|%r|%o"
            for line in self._answer("squeue", "--name=atlasfuse", *options, *_on(cluster)).split("\n"):
                job, state, reason, script = [*line.split("|", 3), "", "", ""][:4]
                index = job.partition("_")[2].strip() or "0"
                if Path(script).parent.parent == self.folder and index.isdigit():
                    place = Path(script).parent, int(index)
                    if "_" in job or place not in found:  # an array's own line must not hide its first task's
                        found[place] = Job(job.strip(), state, reason, cluster)
        return found

    def cancel(self, jobs: Iterable[Job]) -> None:
        by_cluster: dict[str | None, list[str]] = {}
        for job in jobs:
            by_cluster.setdefault(job.cluster, []).append(job.id)
        for cluster, ids in by_cluster.items():
            self._run("scancel", *_on(cluster), *reversed(ids))  # the last first, or they start meanwhile

    def _answer(self, *words: str) -> str:
        started, told = time.monotonic(), False
        while (done := self._run(*words)).returncode:
            cause = " ".join(done.stderr.split())
            if time.monotonic() - started > _PATIENCE:
                raise OutageError(f"Slurm has stopped answering: {cause}. A rerun will join the queued jobs.")
            if not told:
                log.warning("Slurm does not answer (%s). Waiting for it.", cause)
            told = True
            time.sleep(min(30, 1 + (time.monotonic() - started) / 4))
        return done.stdout

    def _run(self, *words: str) -> subprocess.CompletedProcess[str]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not _UNWANTED.match(name) and not (self.memory and name.startswith("SBATCH_MEM_PER"))
        }
        return subprocess.run(
            words,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=environment,
            stdin=subprocess.DEVNULL,
        )


def _clusters() -> list[str | None]:
    """Where sbatch may send a job. None is the local cluster."""
    names = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return [*names.split(",")] if names else [None]


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
