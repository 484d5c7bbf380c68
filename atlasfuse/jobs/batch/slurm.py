"""Runs a batch's tasks as a Slurm job array."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.jobs.batch.executors import Endings
from atlasfuse.jobs.batch.task import Task

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize allows no more
_PATIENCE = 600  # seconds for which Slurm may fail to answer
_LAG = 60  # seconds until a shared file system shows what a node wrote
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"}
# Reasons for which a job would stay in the queue for ever.
_HOPELESS = re.compile(
    r"Partition(Config|\w+Limit)|BadConstraints|Invalid|Max\w+PerJob|NeverSatisfied|requeued held"
)


@dataclass(frozen=True)
class Slurm:
    """submitit submits. squeue tells how the jobs fare, because many clusters keep no accounts for sacct."""

    RESOURCES: ClassVar = ("partition", "account", "time", "memory", "cpus")

    folder: Path  # for job scripts and logs
    jobs: int | None = None
    cpus: str = "2"
    time: str = "120"
    memory: str = "8G"
    partition: str | None = None
    account: str | None = None

    def __post_init__(self) -> None:
        for program in ("sbatch", "srun", "squeue", "scancel"):
            if not shutil.which(program):
                raise AtlasfuseError(
                    f"--executor slurm needs Slurm, and {program} is not on the PATH. "
                    "Run this on the cluster's login node, or use --executor local."
                )
        if not find_spec("submitit"):
            raise AtlasfuseError("--executor slurm needs submitit. Run: pip install 'atlasfuse[slurm]'")
        if re.search(r"[%\\\n\r]", str(self.folder.resolve())):
            raise AtlasfuseError(
                f"Slurm cannot write its logs to {self.folder.resolve()}: it reads % and \\ in a path as "
                "patterns. Choose another output folder."
            )

    def run(self, tasks: Sequence[Task]) -> Endings:
        for first in range(0, len(tasks), _ARRAY_SIZE):
            queued = self._submit(tasks[first : first + _ARRAY_SIZE])
            array = next(iter(queued)).partition("_")[0]
            try:
                log.info(
                    "Submitted %d target(s) as Slurm job %s; logs in %s.", len(queued), array, self.folder
                )
                yield from self._follow(array, queued)
            finally:
                if queued:
                    subprocess.run(["scancel", array], capture_output=True)

    def _submit(self, tasks: Sequence[Task]) -> dict[str, Task]:
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError

        executor = SlurmExecutor(self.folder)
        executor.update_parameters(
            job_name="atlasfuse",
            partition=self.partition,
            account=self.account,
            mem=self.memory.upper().removesuffix("B"),
            cpus_per_task=int(self.cpus),
            array_parallelism=self.jobs or len(tasks),
            wckey=None,
            signal_delay_s=0,
            stderr_to_stdout=True,
            use_srun=False,  # it would inherit the settings of an allocation that `batch` itself runs in
            additional_parameters={"time": self.time},
        )
        try:
            jobs = executor.map_array(Task.run, tasks, [int(self.cpus)] * len(tasks))
        except FailedJobError as error:
            raise AtlasfuseError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
        return {job.job_id: task for job, task in zip(jobs, tasks, strict=True)}

    def _follow(self, array: str, queued: dict[str, Task]) -> Endings:
        """Yield the tasks as they end, and take them from `queued`."""
        started, first_missed = time.monotonic(), dict[str, float]()
        while queued:
            time.sleep(min(30, 0.5 + (time.monotonic() - started) / 20))
            states = _states(array)
            for job, task in list(queued.items()):
                state, reason = states.get(job) or states.get(array) or ("CANCELLED", "")
                logs = self.folder / f"{job}_0_log.out"
                if state == "PENDING" and _HOPELESS.search(reason):
                    subprocess.run(["scancel", job], capture_output=True)
                    cause = f"Slurm job {job} can never start ({reason}). Ask for less, or another partition."
                elif state not in _ENDED:
                    continue
                else:
                    waited = time.monotonic() - first_missed.setdefault(job, time.monotonic())
                    if state == "COMPLETED" and task.waiting() and waited < _LAG:
                        continue
                    cause = f"Slurm job {job} ended as {state}." + (f" See {logs}." if logs.exists() else "")
                yield queued.pop(job), cause


def _states(array: str) -> dict[str, tuple[str, str]]:
    """The state, and the reason for it, of each job of the array that Slurm still knows."""
    command = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={array}", "--format=%i|%T|%r"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    deadline = time.monotonic() + _PATIENCE
    while True:
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if not done.returncode or "Invalid job id" in done.stderr:
            lines = (line.strip().split("|", 2) for line in done.stdout.splitlines() if line.count("|") > 1)
            return {job: (state, reason) for job, state, reason in lines}
        if time.monotonic() > deadline:
            raise AtlasfuseError(
                f"Slurm has stopped answering: {done.stderr.strip()}. Rerun when it is back."
            )
        time.sleep(10)
