"""Runs a batch's tasks through Slurm: feeds the queue in portions, and follows the jobs to their end."""

from __future__ import annotations

import math
import os
import re
import shutil
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.jobs.batch.executors import Endings
from atlasfuse.jobs.batch.pack import listed_packs, write_packs
from atlasfuse.jobs.batch.records import refresh
from atlasfuse.jobs.batch.scheduler import Job, OutageError, Scheduler
from atlasfuse.jobs.batch.task import Task

_LAG = 90  # seconds until a shared file system shows what a node wrote
_UNSTARTED = 10  # seconds after which a job that is gone, was never seen to run and has no log never did
_PACK_SECONDS = 300  # of work in one job, if targets are shorter
_SPREAD = 50  # jobs: packing leaves at least so many to run side by side
_PROBES, _PROBE_SECONDS = 10, 60  # targets that go ahead to show how long one takes, and for how long
_REPORT_SECONDS = 10, 600  # of standstill until Slurm's reasons are shown, and between repeats
# Refusals that pass, and reasons that may not. Neither is acted on without asking Slurm again.
_PASSING = re.compile(
    r"Submit|temporarily|timed out|contact slurm|Zero Bytes|connection|socket", re.IGNORECASE
)
_UNANSWERED = re.compile(r"timed out|socket|Zero Bytes", re.IGNORECASE)  # it may have been submitted
_SUSPECT = re.compile(r"PartitionConfig|BadConstraints|Partition\w+Limit|Max\w+Per(Job|Node)")

Place = tuple[Path, int]  # a portion, and an index in its array


@dataclass
class _Pack:
    """The tasks of one job."""

    tasks: list[Task]
    job: Job
    joined: bool = False  # did an earlier run submit it?
    crowded: bool = False  # did it have several targets?
    ran: bool = False
    left_at: float | None = None  # when it was first seen to have left the queue


@dataclass(frozen=True)
class Slurm:
    """What became of a target is in its record. The queue only tells when to look, and why it is missing."""

    scheduler: Scheduler
    jobs: int | None = None

    def run(self, tasks: Sequence[Task]) -> Endings:
        if tasks:
            yield from _Feeder(self.scheduler, self.jobs, tasks).run()


class _Feeder:
    def __init__(self, scheduler: Scheduler, at_once: int | None, tasks: Sequence[Task]) -> None:
        self.scheduler, self.at_once = scheduler, at_once
        self.waiting = {task.name: task for task in tasks}
        self.packs: dict[Place, _Pack] = {}
        self.alone: set[str] = set()  # targets that were under way when a job with several ended
        self.durations: deque[float] = deque(maxlen=200)
        self.started = self.moved_at = self.next_report = time.monotonic()
        self.first_ran_at = math.inf
        self.refusal = self.shown = ""
        self.retry_at = self.shown_at = 0.0
        self.window = self.largest = 1  # the most jobs to have in the queue

    def run(self) -> Endings:
        self._join(self.scheduler.jobs())
        self.window = self.largest = self.scheduler.largest_array()
        try:
            while self.waiting or self.packs:
                yield from self._feed()
                time.sleep(min(15, 0.5 + (time.monotonic() - self.started) / 60))
                jobs = self.scheduler.jobs()
                self._join(jobs)  # sbatch may time out on a submission that it has made
                yield from self._follow(jobs)
                self._watch()
        except OutageError:
            raise
        except BaseException:
            self.scheduler.cancel(pack.job for pack in self.packs.values() if not pack.job.ended)
            raise

    def _join(self, jobs: dict[Place, Job]) -> None:
        """Take over queued jobs that do what is wanted, and cancel those that do it otherwise."""
        new = {place: job for place, job in jobs.items() if not job.ended and place not in self.packs}
        lists = {portion: listed_packs(portion) for portion in {portion for portion, _ in new}}
        outdated, count = [], len(self.waiting)
        for (portion, index), job in new.items():
            listed = lists[portion].get(index, {})
            tasks = [self.waiting[name] for name in listed if name in self.waiting]
            if any(task.fingerprint != listed[task.name] for task in tasks):
                outdated.append(job)
            elif tasks:
                self.packs[portion, index] = _Pack(
                    [self.waiting.pop(t.name) for t in tasks], job, joined=True
                )
        self.scheduler.cancel(outdated)
        if count > len(self.waiting):
            log.info("Joining the queued jobs of %d target(s).", count - len(self.waiting))

    def _feed(self) -> Endings:
        queued, now = sum(pack.left_at is None for pack in self.packs.values()), time.monotonic()
        unknown = not self.durations and now < self.first_ran_at + _PROBE_SECONDS
        probing = unknown and len(self.waiting) > _SPREAD
        most = 0 if self.at_once or probing else self.window // 2  # --jobs limits one array only
        if not self.waiting or now < self.retry_at or queued > most:
            return
        packs = self._packed(min(self.window, _PROBES) if probing else self.window - queued)
        # An earlier run's job may have ended since the plan was made.
        for task in [task for pack in packs for task in pack if _settled(task)]:
            yield self._ending(self.waiting.pop(task.name))
        packs = [left for pack in packs if (left := [task for task in pack if task.name in self.waiting])]
        self.window = min(self.largest, 2 * self.window)  # the user's other jobs may have made room
        while packs:
            try:
                return self._submit(packs)
            except AtlasfuseError as error:
                if len(packs) == 1 or _UNANSWERED.search(str(error)):
                    return self._refused(str(error), queued)
                packs = packs[: len(packs) // 2]  # some limit on jobs, whatever this cluster calls it
                self.window = min(self.window, max(queued + len(packs), 2 * queued))

    def _packed(self, room: int) -> list[list[Task]]:
        size = 1
        if self.durations:
            usual = max(0.01, sum(self.durations) / len(self.durations))
            fitting = min(_PACK_SECONDS / usual, self.scheduler.seconds / 4 / max(0.01, *self.durations))
            size = max(1, min(int(fitting), math.ceil(len(self.waiting) / min(room, _SPREAD))))
        packs = [[task] for task in self.waiting.values() if task.name in self.alone]
        rest = [task for task in self.waiting.values() if task.name not in self.alone]
        return [*packs, *(rest[first : first + size] for first in range(0, len(rest), size))][:room]

    def _submit(self, packs: list[list[Task]]) -> None:
        portion = self.scheduler.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        portion.mkdir(parents=True)
        write_packs(portion, packs)
        self.scheduler.write_script(portion)
        try:
            number, cluster = self.scheduler.submit(portion, len(packs), self.at_once)
        except AtlasfuseError as error:
            if not _UNANSWERED.search(str(error)):
                shutil.rmtree(portion)
            raise
        for index, tasks in enumerate(packs):
            job = Job(f"{number}_{index}" if len(packs) > 1 else number, "PENDING", "", cluster)
            self.packs[portion, index] = _Pack([self.waiting.pop(task.name) for task in tasks], job)
        self.refusal = ""
        log.info("Submitted %d target(s) as Slurm job %s; logs in %s.", sum(map(len, packs)), number, portion)

    def _refused(self, cause: str, queued: int) -> None:
        if not queued and not _PASSING.search(cause):
            raise AtlasfuseError(f"Slurm refused the jobs: {cause}")
        if not queued and cause != self.refusal:
            log.warning("Slurm takes no job at present (%s). Waiting for it.", cause)
        now = time.monotonic()
        self.refusal, self.retry_at = cause, now + min(60, 2 + (now - self.started) / 10)

    def _follow(self, jobs: dict[Place, Job]) -> Endings:
        now = time.monotonic()
        for place, pack in list(self.packs.items()):
            last = pack.job
            pack.job = job = jobs.get(place) or (last if last.ended else last._replace(state="", reason=""))
            if job.state == "RUNNING":
                self.moved_at, self.first_ran_at, pack.ran = now, min(now, self.first_ran_at), True
            if job.state and not job.ended:
                pack.left_at = None
                continue
            self.moved_at, pack.left_at = now, pack.left_at or now
            pack.ran = pack.ran or _log(place).exists()
            if not job.state and not pack.ran and now > pack.left_at + _UNSTARTED:
                pack.job = job = job._replace(state="CANCELLED")  # Slurm keeps no trace of such a task
            unsettled = []
            for task in pack.tasks:
                if _settled(task):
                    yield self._ending(task)
                else:
                    unsettled.append(task)
            pack.crowded, pack.tasks = pack.crowded or len(pack.tasks) > 1, unsettled
            if not unsettled or job.state not in ("", "COMPLETED") or now > pack.left_at + _LAG:
                yield from self._give_up(place, self.packs.pop(place))

    def _give_up(self, place: Place, pack: _Pack) -> Endings:
        """Only a target that had a job to itself is to blame for its end. The others are submitted again."""
        job, logs = pack.job, _log(place)
        with suppress(OSError):
            logs.with_suffix(".pickle").unlink()
        if pack.joined or (pack.crowded and job.state != "CANCELLED"):
            self.alone.update(task.name for task in pack.tasks[: pack.crowded])
            self.waiting |= {task.name: task for task in pack.tasks}
            return
        cause = f"Slurm job {job.id} " + (f"ended as {job.state}" if job.state else "left the queue")
        cause += ", and its result has not appeared." if job.state in ("", "COMPLETED") else "."
        for task in pack.tasks:
            yield task, cause + (f" See {logs}." if logs.exists() else "")

    def _ending(self, task: Task) -> tuple[Task, str]:
        if (record := task.record.read()).get("seconds") and not record.get("error"):
            self.durations.append(record["seconds"])
        return task, "its outputs are incomplete."

    def _watch(self) -> None:
        """While nothing runs, show Slurm's own reasons. Give up only if it confirms that no job can start."""
        now = time.monotonic()
        if not self.packs or now < max(self.moved_at + _REPORT_SECONDS[0], self.next_report):
            return
        counts = Counter((pack.job.state, pack.job.reason) for pack in self.packs.values())
        (portion, _), pack = next(iter(self.packs.items()))
        if all(_SUSPECT.search(reason) for _, reason in counts):
            try:
                self.scheduler.submit(portion, 1, test=True)
            except AtlasfuseError as error:
                if not _PASSING.search(str(error)):
                    raise AtlasfuseError(
                        f"Slurm job {pack.job.id} can never start ({pack.job.reason}): {error}. "
                        "Ask for less, or another partition."
                    ) from None
        states = ", ".join(f"{count} {state} ({reason})" for (state, reason), count in counts.most_common(5))
        if states != self.shown or now > self.shown_at + _REPORT_SECONDS[1]:
            log.warning("No job runs: %s. See 'scontrol show job %s'; Ctrl-C cancels.", states, pack.job.id)
            self.shown, self.shown_at = states, now
        self.next_report = now + _REPORT_SECONDS[0] + (now - self.moved_at) / 4


def _log(place: Place) -> Path:
    refresh(file := place[0] / f"{place[1]}.log")
    return file


def _settled(task: Task) -> bool:
    """Has it failed, or are all of its files to be seen from here?"""
    for path in task.outputs.files():
        refresh(path)
    return not task.waiting() and bool(task.error() or task.complete())
