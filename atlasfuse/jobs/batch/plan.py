"""What a batch has to do: each target's files, and whether its outputs are up to date."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.atlas_sets import list_targets
from atlasfuse.io.cases import case_files, list_cases, registered_cases, role_of
from atlasfuse.io.outputs import check_outputs, check_outside, read_json
from atlasfuse.io.paths import entries
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.batch.numbering import Numbered, Numbering
from atlasfuse.jobs.batch.records import STATE, Record, read_state, records, write_state
from atlasfuse.jobs.batch.task import Task
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.resume import Digests
from atlasfuse.jobs.save import OutputPaths, listed_folders
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True)
class Batch:
    """The options of `batch`. Every path in `outputs` is a folder, for files named after the targets."""

    targets: Path
    paths: Request
    recipe: Recipe
    outputs: OutputPaths
    format: str = "nii.gz"
    registered: bool = False
    alignment: Alignment = field(default_factory=Alignment)

    @property
    def folder(self) -> Path:
        return self.outputs.output

    @property
    def summary(self) -> Path:
        return self.folder / "summary.csv"

    def outputs_of(self, name: str) -> OutputPaths:
        endings = {
            "output": "" if self.format == "masks" else f".{self.format}",
            "save_probabilities": "_probabilities",
            "save_uncertainty": "_uncertainty.nii.gz",
            "save_contours": "_contours.nii.gz",
            "report": ".html",
        }
        folders: dict[str, Any] = {option: getattr(self.outputs, option) for option in endings}
        return replace(self.outputs, **{o: f and f / f"{name}{endings[o]}" for o, f in folders.items()})


@dataclass(eq=False)
class BatchCase:
    """One target. It has a task, or an error that shows before any work."""

    name: str
    paths: Request
    outputs: OutputPaths
    files: list[list[Path]] = field(default_factory=list)  # of each channel, then of each mask
    atlases: str = ""  # their digest
    task: Task | None = None
    done: bool = False
    queued: bool = False  # did an earlier run ask for the same work, which may still be under way?
    error: str | None = None
    in_the_way: bool = False  # is the error that the output is somebody's work?


def plan(batch: Batch, workers: Workers, *, save: bool) -> list[BatchCase]:
    """Check all that can be checked before the work. What concerns one target alone fails only that one.

    With `save`, the records say afterwards what is to be done and what has failed.
    """
    shared = replace(batch.paths, mask=None, exclude=())
    common = shared.open()
    listed, registered = _list(batch, common)
    if registered and batch.alignment != Alignment():
        raise UsageError(
            "--work and --resolution are for registration, and these atlases are not registered again."
        )
    work = batch.alignment.work or batch.folder / "work"
    alignment = None if registered else replace(batch.alignment, work=work)
    known = read_state(batch.folder / STATE / "digests.json").get("files", {})
    digests = Digests(dict(known))
    numbering = Numbering(batch.folder / STATE / "names.json", common.table, common.aliases)
    tables = [shared.label_table, shared.aliases]
    read, listing = [batch.targets, *shared.files(common)], listed_folders(shared, common)

    def digest_of(atlases: Sequence[Atlas]) -> str:
        numbering.read(atlases, digest := digests.of_atlases(atlases) + digests.of_files(tables))
        return digest

    common_digest = digest_of(common.atlases) if common.atlases else None

    def examine(name: str) -> BatchCase:
        case = BatchCase(name, listed[name], batch.outputs_of(name))
        read.extend(case.paths.target)
        with _failing(case):
            case.paths = paths = _with_masks(case.paths, name)
            masks = [paths.mask, *(path for _, path in paths.exclude)]
            case.files = [_image_files(path) for path in (*paths.target, *masks)]
            own = Inputs([], []) if common_digest else Request(atlases=paths.atlases).open()
            read.extend([*(file for files in case.files for file in files), *Request().files(own)])
            listing.update(listed_folders(paths, own))
            digests.of_files(file for files in case.files for file in files)
            case.atlases = common_digest or digest_of(own.atlases)
        return case

    cases = workers.map(examine, listed, "Checking the inputs")
    for case in cases:
        if not case.error:
            with _failing(case):
                values = numbering.values(case.atlases)
                asked = _options(case), values
                fingerprint = digests.key(batch.recipe, alignment, case.atlases, case.files, asked)
                paths, record = Numbered(**vars(case.paths), values=values), Record(batch.folder, case.name)
                _assign(case, Task(paths, batch.recipe, case.outputs, alignment, fingerprint, record))
    wanted = [file for case in cases if not case.done for file in case.outputs.files()]
    check_outputs([batch.summary, *wanted], read)
    check_outside(wanted, listing)
    _check_apart(batch)
    batch.outputs.check_recipe(batch.recipe)
    if save:
        _note(batch, cases, digests)
        numbering.save()
        if digests.known != known:
            write_state(batch.folder / STATE / "digests.json", {"files": dict(sorted(digests.known.items()))})
    return cases


@contextmanager
def _failing(case: BatchCase) -> Iterator[None]:
    try:
        yield
    except (AtlasfuseError, OSError) as error:
        case.error = str(error)


def _options(case: BatchCase) -> tuple[Any, ...]:
    """Each output counts by its name, so that a file left by other options is not taken for current."""
    options = vars(case.paths) | vars(case.outputs)
    skipped = "target", "atlas", "exclude", "force"
    return (
        [file.name for file in (case.outputs.output, *case.outputs.extras())],
        [label for label, _ in case.paths.exclude],
        {k: v for k, v in options.items() if v and k not in skipped and not isinstance(v, Path)},
    )


def _assign(case: BatchCase, task: Task) -> None:
    case.queued = task.waiting()
    case.done = task.done()
    if not case.done and not task.unvouched():
        case.in_the_way = True
        case.outputs.check_labels(case.paths.scan)
        case.in_the_way = False
    case.task = task


def _note(batch: Batch, cases: Sequence[BatchCase], digests: Digests) -> None:
    """Bring the records up to date, those of targets that this run does not have too."""
    for case in cases:
        record = Record(batch.folder, case.name)
        fields: dict[str, Any] = {"lapsed": None, "output": record.relative(case.outputs.output)}
        fields["target"] = [record.relative(path) for path in case.paths.target]
        if case.task:
            scan = digests.of_files(file for files in case.files[: len(case.paths.target)] for file in files)
            fields |= {"fingerprint": case.task.fingerprint, "scan": scan, "error": None}
            fields["pending"] = not case.done
        else:
            fields |= {"pending": False, "error": case.error}
            if not case.in_the_way:
                record.set_aside(case.outputs.output, case.outputs.extras(), case.paths.scan)
        if case.done or case.error or not case.queued:  # else a job may be writing the record just now
            record.update(**fields)
    names = {case.name for case in cases}
    for record in records(batch.folder):
        if record.name not in names:
            record.update(lapsed=_lapse(record, digests))


def _lapse(record: Record, digests: Digests) -> str | None:
    """Has the scan of an earlier target gone, or changed?"""
    state = record.read()
    target = [Path(os.path.normpath(record.folder.resolve() / path)) for path in state.get("target", ())]
    if not target:  # release 0.1.0 has it in the provenance only, as it was typed
        provenance = read_json(record.folder / f"{record.name}.atlasfuse.json")
        target = [*map(Path, provenance.get("inputs", {}).get("target", ()))]
    if not all(path.exists() for path in target):
        return "removed"
    with suppress(AtlasfuseError, OSError):
        scan = digests.of_files(file for path in target for file in _image_files(path))
        if state.get("scan", scan) == scan:
            return None
    return "outdated"


def _list(batch: Batch, common: Inputs) -> tuple[dict[str, Request], bool]:
    """Each target's paths, and whether its atlases are registered to it."""
    if common.atlases:
        # A lattice in common proves nothing: many collections give every scan the same origin and spacing.
        if not batch.registered and not common.atlases[0].images:
            raise UsageError(
                "the atlases have no images, so they cannot be registered. "
                "If they share the targets' space already, give --registered."
            )
        targets = list_targets(batch.targets, channels=len(common.atlases[0].images))
        return {name: replace(batch.paths, target=files) for name, files in targets.items()}, batch.registered
    if not (folders := registered_cases(batch.targets)):
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    log.info("Taking %s as cases whose atlases are registered already.", batch.targets)
    return {
        folder.name: replace(
            batch.paths, target=case_files(folder)[0] or [folder / "target.nii.gz"], atlases=folder
        )
        for folder in folders
    }, True


def _with_masks(paths: Request, name: str) -> Request:
    def own(mask: Path) -> Path:
        found = list_cases(mask).get(name) if mask.is_dir() else mask
        if found is None:
            raise AtlasfuseError(f"{mask} has no mask named {name}. Add one for each target.")
        return found

    exclude = [(label, own(zone)) for label, zone in paths.exclude]
    return replace(paths, mask=paths.mask and own(paths.mask), exclude=exclude)


def _image_files(path: Path | None) -> list[Path]:
    """A DICOM folder's files are listed without parsing them, which would slow every rerun."""
    if path is None:
        return []
    return [path, *sorted(path.rglob("*"))] if path.is_dir() else list(open_image(path).files)


def _check_apart(batch: Batch) -> None:
    """Labels among the scans or the atlases would replace them, or be taken for them by the next run."""
    sets = {path.resolve() for path in (batch.targets, batch.paths.atlases) if path}
    masks = [batch.paths.mask, *(zone for _, zone in batch.paths.exclude)]
    read_whole = {path.resolve() for path in masks if path}
    if batch.targets.is_dir() and not any(map(role_of, entries(batch.targets))):
        read_whole.add(batch.targets.resolve())
    for output in batch.outputs_of("x").files():
        folder = output.parent.resolve()
        if read_whole & {folder, folder.parent} or (folder.parent in sets and role_of(folder)):
            raise AtlasfuseError(
                f"outputs in {output.parent} would be taken for inputs by the next run. Write them elsewhere."
            )
