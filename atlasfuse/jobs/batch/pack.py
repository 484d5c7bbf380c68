"""The targets of one Slurm job. On a node: python -m atlasfuse.jobs.batch.pack PORTION THREADS INDEX"""

import json
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from atlasfuse.io.outputs import read_json, write_text
from atlasfuse.jobs.batch.executors import Local
from atlasfuse.jobs.batch.task import Task


def write_packs(portion: Path, packs: Sequence[Sequence[Task]]) -> None:
    """For the nodes, and a list by which a later `batch` knows what is queued."""
    for index, pack in enumerate(packs):
        (portion / f"{index}.pickle").write_bytes(pickle.dumps(list(pack)))
    listed = {index: {task.name: task.fingerprint for task in pack} for index, pack in enumerate(packs)}
    write_text(portion / "targets.json", json.dumps(listed))


def listed_packs(portion: Path) -> dict[int, dict[str, str]]:
    """The fingerprint of each target of each job."""
    return {int(index): pack for index, pack in read_json(portion / "targets.json").items()}


def run_pack(portion: str, threads: str, index: str) -> None:
    """A target that brings its process down fails alone."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    tasks = [task for task in pickle.loads(Path(portion, f"{index}.pickle").read_bytes()) if task.waiting()]
    with closing(Local(int(threads), 1).run(tasks)) as endings:
        for task, cause in endings:
            if task.waiting():
                time.sleep(1)  # if Slurm is stopping the whole job, `batch` will say why
                task.fail(cause)
            print(f"{task.name}: {task.error() or 'done'}", flush=True)


if __name__ == "__main__":
    run_pack(*sys.argv[1:])
