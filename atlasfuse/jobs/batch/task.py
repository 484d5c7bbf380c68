"""One target of a batch: the work, and what it leaves in its record."""

from __future__ import annotations

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs, Probabilities
from atlasfuse.core.structures import Structure
from atlasfuse.errors import AtlasfuseError, MisfitError
from atlasfuse.io.outputs import file_digest, provenance_path, read_json
from atlasfuse.io.ownership import state_of
from atlasfuse.jobs.batch.records import STATE, Record, refresh
from atlasfuse.jobs.fuse import fuse_files
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True)
class TaskRequest(Request):
    """A request with what was settled for the whole cohort."""

    values: Mapping[int, str] = field(default_factory=dict)  # of named structures
    channels: tuple[int, ...] | None = None  # of the atlases, if not all are used

    def open(self) -> Inputs:
        inputs = super().open()
        atlases = inputs.atlases
        if self.channels is not None and atlases[0].images:
            atlases = [replace(a, images=tuple(a.images[i] for i in self.channels)) for a in atlases]
        table = {value: Structure(name) for value, name in self.values.items()}
        opinions = [_numbered(each, inputs) if len(table) > 1 else each for each in inputs.opinions]
        return replace(inputs, atlases=atlases, table=table | dict(inputs.table), opinions=opinions)


def _numbered(opinion: Probabilities, inputs: Inputs) -> Probabilities:
    """By the user's table. The values that the batch gave named structures say nothing of a network's."""
    count, labels = len(opinion.channels), sorted({0, *inputs.table})
    if not opinion.labels and (not inputs.table or len(labels) - count not in (0, 1)):
        raise AtlasfuseError(
            f"the atlases name their structures, and {opinion.name} has {count} numbered channels. "
            "Give a --label-table with the network's numbers and the atlases' names."
        )
    return replace(opinion, labels=opinion.labels or labels[-count:])


@dataclass(frozen=True)
class Task:
    paths: Request
    recipe: Recipe
    outputs: OutputPaths
    alignment: Alignment | None  # None if the atlases are registered already
    fingerprint: str  # of the options and of the inputs' contents
    record: Record

    @property
    def name(self) -> str:
        return self.record.name

    def run(self, threads: int) -> None:
        if not self.waiting():  # Slurm has started a job again, or a later batch wants something else
            return
        if self._taken_back():
            return self.record.update(pending=False)
        started, labels = time.monotonic(), self.outputs.output
        if self.unvouched():
            labels.unlink()
        models = None if self.alignment else self.record.folder / STATE / "models"
        arguments = self.paths, self.recipe, self.outputs, Workers(threads), self.alignment
        try:
            fuse_files(*arguments, {"fingerprint": self.fingerprint}, models)
        except MisfitError as error:
            self.fail(str(error), keep=self.outputs.report)  # it shows the misfit
        except (AtlasfuseError, OSError) as error:
            self.fail(str(error))
        except MemoryError:
            self.fail("out of memory. Allow more, or use fewer atlases or --jobs.")
        else:
            if self.outputs.report:  # here, so that the cohort page need not read every scan again
                from atlasfuse.jobs.batch.cohort_page import kept_thumbnail

                kept_thumbnail(labels, self.paths.scan, self.outputs.report.parent)
            files = {
                file.name: file_digest(file) for file in (labels, *self.outputs.extras()) if file.is_file()
            }
            self.record.update(pending=False, files=files, seconds=round(time.monotonic() - started, 2))

    def _taken_back(self) -> bool:
        """A result that a passing fault or a mistyped option set aside need not be made again."""
        aside, labels = self.record.aside, self.outputs.output
        kept = read_json(provenance_path(aside / labels.name)).get("fingerprint") == self.fingerprint
        for path in self.outputs.files() if kept and not labels.exists() else ():
            if path.parent.is_dir() and not path.exists() and (aside / path.name).exists():
                shutil.move(aside / path.name, path)
        return kept and self.done()

    def fail(self, error: str, keep: Path | None = None) -> None:
        extras = [path for path in self.outputs.extras() if path != keep]
        self.record.set_aside(self.outputs.output, extras, self.paths.scan)
        self.record.update(pending=False, error=error)

    def waiting(self) -> bool:
        """Is this work asked for, and neither done nor failed?"""
        refresh(self.record.path)
        record = self.record.read()
        return record.get("fingerprint") == self.fingerprint and bool(record.get("pending"))

    def error(self) -> str | None:
        """What the last run found wrong, if it lived to say so."""
        return self.record.read().get("error")

    def unvouched(self) -> bool:
        """Are the labels ours by the record alone, because their provenance was lost?"""
        return self.record.wrote(self.outputs.output) and state_of(self.outputs.output) == "foreign"

    def complete(self) -> bool:
        """Are all outputs there, and made from these inputs with these options? Labels may be edited."""
        labels, extras = self.outputs.output, self.outputs.extras()
        return (
            read_json(provenance_path(labels)).get("fingerprint") == self.fingerprint  # it is written last
            and state_of(labels, self.paths.scan) in ("ours", "edited")
            and all(state_of(path) != "lost" if path.is_dir() else self.record.wrote(path) for path in extras)
        )

    def done(self) -> bool:
        """Is there nothing to do? --force replaces edited labels, and nothing else accepts a misfit."""
        if not self.complete():
            return False
        if self.outputs.force:
            return state_of(self.outputs.output) == "ours"
        return read_json(provenance_path(self.outputs.output))["fits"] is not False
