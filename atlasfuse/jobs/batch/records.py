"""What a batch remembers in its output folder: a record for each target that it was ever given."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atlasfuse.io.outputs import file_digest, namesakes, provenance_path, read_json, write_text
from atlasfuse.io.ownership import state_of

FORMAT = 1
STATE = ".atlasfuse-batch"


@dataclass(frozen=True)
class Record:
    """It is marked as pending before the work, and as done or failed after it.

    Its fields: `fingerprint`, `pending`, `error`; `output` and `target`, relative to the folder; `scan`
    and `stamps`, by which a change of the target shows; `files`, the digests of what was written; `seconds`;
    `dropped` from its list; and `lapsed`, which is "removed" or "outdated".
    """

    folder: Path
    name: str

    @property
    def path(self) -> Path:
        return self.folder / STATE / "cases" / f"{self.name}.json"

    @property
    def aside(self) -> Path:
        return self.folder / STATE / "outdated" / self.name

    def read(self) -> dict[str, Any]:
        return read_state(self.path)

    def update(self, **fields: Any) -> None:
        if (old := self.read()) | fields != old:
            write_state(self.path, old | fields)

    def relative(self, path: Path) -> str:
        """So that a project can be moved."""
        return os.path.relpath(path.parent.resolve() / path.name, self.folder.resolve())

    def wrote(self, file: Path) -> bool:
        """Is this file as the last complete run left it?"""
        return file.is_file() and self.read().get("files", {}).get(file.name) == file_digest(file)

    def set_aside(self, labels: Path, others: Iterable[Path], scan: Path | None) -> None:
        """Move an earlier result to where nothing takes it for the current one. Edited labels stay."""
        stale = [path for path in others if self.wrote(path) or (path.is_dir() and state_of(path) == "ours")]
        for path in labels, *namesakes(labels):
            provenance = provenance_path(path)
            if "fingerprint" in read_json(provenance) and state_of(path, scan) in ("ours", "lost"):
                stale += [path, provenance]
        if stale := [path for path in dict.fromkeys(stale) if path.exists()]:
            shutil.rmtree(self.aside, ignore_errors=True)
            self.aside.mkdir(parents=True)
        for path in stale:
            shutil.move(path, self.aside / path.name)


def records(folder: Path) -> list[Record]:
    files = (folder / STATE / "cases").glob("[!.]*.json")
    return [Record(folder, name) for name in sorted(file.name.removesuffix(".json") for file in files)]


def refresh(path: Path) -> None:
    """NFS remembers what a name stood for, or that it was missing, until its folder is opened."""
    with suppress(OSError):
        os.scandir(path.parent).close()


def write_state(path: Path, state: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **state}) + "\n")


def read_state(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, damaged or of another version."""
    state = read_json(path)
    return state if state.get("format") == FORMAT else {}
