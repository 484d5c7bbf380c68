"""One target of a batch: the work, which a process of its own does, and the record that it leaves."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.outputs import provenance_path, write_text
from atlasfuse.jobs.fuse import fuse_files
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers

FORMAT = 1


@dataclass(frozen=True)
class Task:
    """The record is removed before the work and written after it, so it vouches for complete outputs."""

    name: str
    paths: Request
    recipe: Recipe
    outputs: OutputPaths
    alignment: Alignment | None  # None if the atlases are registered already
    fingerprint: str  # of the options and of the inputs' contents
    record: Path

    def run(self, threads: int) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to remove partial files
        arguments = self.paths, self.recipe, self.outputs, Workers(threads), self.alignment
        notes, error = {"fingerprint": self.fingerprint}, None
        try:
            fuse_files(*arguments, notes, None if self.alignment else self.record.parents[1] / "models")
        except (AtlasfuseError, OSError) as failure:
            error = str(failure)
        except MemoryError:
            error = "out of memory. Allow more, or use fewer atlases or --jobs."
        write_state(self.record, {"fingerprint": self.fingerprint, "error": error})

    def error(self) -> str | None:
        """What the last run found wrong, if it lived to say so."""
        return read_state(self.record).get("error")

    def provenance(self) -> dict[str, Any] | None:
        """That of the outputs, if all are there and were made from these inputs with these options."""
        record, provenance = read_state(self.record), _read_json(provenance_path(self.outputs.output))
        current = record.get("fingerprint") == provenance.get("fingerprint") == self.fingerprint
        complete = not record.get("error") and all(path.exists() for path in self.outputs.files())
        return provenance if current and complete else None


def write_state(path: Path, state: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **state}) + "\n")


def read_state(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, damaged or of another version."""
    state = _read_json(path)
    return state if state.get("format") == FORMAT else {}


def _read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def serve() -> None:
    """Run the task that `batch` sends to the standard input, and stop early if `batch` dies."""
    task, threads = pickle.load(sys.stdin.buffer)

    def follow_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow_parent, daemon=True).start()
    task.run(threads)
