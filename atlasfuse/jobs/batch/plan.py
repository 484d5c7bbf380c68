"""What a batch has to do: each target's files, and whether its outputs are up to date."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.outputs import check_outputs, check_outside, provenance_path, read_json
from atlasfuse.io.ownership import state_of
from atlasfuse.jobs.batch.numbering import Numbering
from atlasfuse.jobs.batch.records import STATE, Record, read_state, records, write_state
from atlasfuse.jobs.batch.targets import (
    Batch,
    check_apart,
    image_files,
    list_batch,
    mask_finder,
    opinion_finder,
)
from atlasfuse.jobs.batch.task import Task, TaskRequest
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.resume import Digests
from atlasfuse.jobs.save import OutputPaths, listed_folders
from atlasfuse.pipeline.labels import read_labels
from atlasfuse.register.settings import Alignment
from atlasfuse.report.findings import some
from atlasfuse.runtime.workers import Workers


@dataclass(eq=False)
class BatchCase:
    """One target. It has a task, or an error that shows before any work."""

    name: str
    paths: Request
    outputs: OutputPaths
    alignment: Alignment | None
    files: list[list[Path]] = field(default_factory=list)  # of each channel, each mask and the opinion
    atlases: str = ""  # their digest
    scan: str = ""  # its digest
    task: Task | None = None
    done: bool = False
    queued: bool = False  # did an earlier run ask for the same work, which may still be under way?
    error: str | None = None
    in_the_way: bool = False  # is the error that the output is somebody's work?
    corrected: bool = False  # are there edited labels of this very scan, which new ones would replace?


def plan(batch: Batch, workers: Workers, *, save: bool) -> list[BatchCase]:
    """Check all that can be checked before the work. What concerns one target alone fails only that one.

    With `save`, the records say afterwards what is to be done and what has failed.
    """
    shared = replace(batch.paths, mask=None, exclude=(), opinion=None)
    common = (replace(shared, channel_labels=None) if batch.paths.opinion else shared).open()
    listing = list_batch(batch, common)
    listed, registered = listing.targets, listing.registered
    own_mask, own_opinion = mask_finder(batch, listed), opinion_finder(batch.paths.opinion)
    if registered and batch.alignment != Alignment():
        raise UsageError(
            "--work, --resolution, --mirror and --target-mask are for registration, and these atlases "
            "are not registered again."
        )
    work = batch.alignment.work or batch.folder / "work"
    alignment = None if registered else replace(batch.alignment, work=work)
    known = read_state(batch.folder / STATE / "digests.json").get("files", {})
    digests = Digests(dict(known))
    numbering = Numbering(batch.folder / STATE / "names.json", common.table, common.aliases)
    tables = [shared.label_table, shared.aliases]
    read, sets = [batch.targets, *shared.files(common)], listed_folders(shared, common)

    def digest_of(atlases: Sequence[Atlas]) -> str:
        numbering.read(atlases, digest := digests.of_atlases(atlases) + digests.of_files(tables))
        return digest

    common_digest = digest_of(common.atlases) if common.atlases else None

    def examine(name: str) -> BatchCase:
        paths = replace(batch.paths, target=listed[name], atlases=listing.sets.get(name, shared.atlases))
        case = BatchCase(name, paths, batch.outputs_of(name), alignment)
        read.extend(case.paths.target)
        with _failing(case):
            if name in listing.problems:
                raise AtlasfuseError(listing.problems[name])
            mask = case.paths.mask and own_mask(case.paths.mask, name)
            exclude = [(label, own_mask(zone, name)) for label, zone in case.paths.exclude]
            opinion, of_opinion = own_opinion(name)
            case.paths = paths = replace(case.paths, mask=mask, exclude=exclude, opinion=opinion)
            masks = [mask, *(path for _, path in exclude)]
            if alignment and isinstance(alignment.target_mask, Path):
                masks.append(own_part := own_mask(alignment.target_mask, name))
                case.alignment = replace(alignment, target_mask=own_part)
            case.files = [*map(image_files, (*paths.target, *masks)), of_opinion]
            own = Inputs([], []) if common_digest else Request(atlases=paths.atlases).open()
            read.extend([*(file for files in case.files for file in files), *Request().files(own)])
            sets.update(listed_folders(paths, own))
            digests.of_files(file for files in case.files for file in files)
            case.scan = digests.of_files(file for files in case.files[: len(paths.target)] for file in files)
            case.atlases = common_digest or digest_of(own.atlases)
        return case

    cases = workers.map(examine, listed, "Checking the inputs")
    _check_distinct(cases)
    # A _dseg's name does not say which contrast it was made from.
    earlier = [record for record in records(batch.folder) if record.name not in listed]
    taken = {record.read().get("output"): record for record in earlier if not _lapse(record, digests)}
    for case in cases:
        if not case.error:
            with _failing(case):
                values = numbering.values(case.atlases)
                asked = _options(case), values, listing.channels
                fingerprint = digests.key(batch.recipe, case.alignment, case.atlases, case.files, asked)
                paths = TaskRequest(**vars(case.paths), values=values, channels=listing.channels)
                record = Record(batch.folder, case.name)
                task = Task(paths, batch.recipe, case.outputs, case.alignment, fingerprint, record)
                _assign(case, task, taken)
    wanted = [file for case in cases if not case.done for file in case.outputs.files()]
    check_outputs([batch.summary, *wanted], read)
    check_outside(wanted, sets)
    check_apart(batch)
    batch.outputs.check_recipe(batch.recipe)
    if wanted and common.atlases and shared.structures:
        read_labels(common, workers)  # a misspelt name would fail every target, and set its labels aside
    if kept := [case.name for case in cases if case.corrected and case.done]:
        log.warning("Made with other options or inputs, but kept because they were edited: %s.", some(kept))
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


def _check_distinct(cases: Sequence[BatchCase]) -> None:
    """A BIDS name keeps only letters, digits and entities, so two targets may come to the same."""
    first: dict[Path, BatchCase] = {}
    for case in cases:
        if (other := first.setdefault(case.outputs.output, case)) is not case:
            raise AtlasfuseError(
                f"the labels of both {other.name} and {case.name} would be {case.outputs.output}. "
                "Rename one, or choose another --format."
            )


def _options(case: BatchCase) -> tuple[Any, ...]:
    """Each output counts by its name, so that a file left by other options is not taken for current."""
    options = vars(case.paths) | vars(case.outputs)
    skipped = "target", "atlas", "exclude", "force"
    return (
        [file.name for file in (case.outputs.output, *case.outputs.extras())],
        [label for label, _ in case.paths.exclude],
        {k: v for k, v in options.items() if v and k not in skipped and not isinstance(v, Path)},
    )


def _assign(case: BatchCase, task: Task, taken: Mapping[Any, Record]) -> None:
    case.queued = task.waiting()
    case.done = task.done()
    record = task.record.read()
    if not case.done and not case.outputs.force and record and record.get("scan", case.scan) == case.scan:
        output = task.record.relative(case.outputs.output)
        labels = task.record.folder / record.get("output", output)
        case.corrected = state_of(labels, case.paths.scan) == "edited"
        if case.corrected and record.get("output", output) != output:
            raise AtlasfuseError(f"{labels} was edited. Keep its --format, or give --force to label it anew.")
        case.done = case.corrected and _asks_the_same(task, read_json(provenance_path(labels)))
    if not case.done and not task.unvouched():
        case.in_the_way = True
        case.outputs.check_labels(case.paths.scan)
        other = taken.get(task.record.relative(case.outputs.output))
        if other and case.outputs.output.exists() and not case.outputs.force:
            raise AtlasfuseError(
                f"{case.outputs.output} holds the labels of {other.name}. Choose another output folder, "
                "or give --force."
            )
        case.in_the_way = False
    case.task = task


def _asks_the_same(task: Task, provenance: Mapping[str, Any]) -> bool:
    """The same method and structures. Else each update of the software would fail all corrected labels."""
    inputs = provenance.get("inputs", {})
    chosen = all(inputs.get(name, []) == [*getattr(task.paths, name)] for name in ("structures", "skip"))
    return chosen and provenance.get("options", {}).get("method") == task.recipe.method


def _note(batch: Batch, cases: Sequence[BatchCase], digests: Digests) -> None:
    """Bring the records up to date, those of targets that this run does not have too."""
    for case in cases:
        record = Record(batch.folder, case.name)
        fields: dict[str, Any] = {"lapsed": None, "dropped": False, "pending": False, "error": None}
        fields["output"] = record.relative(case.outputs.output)
        fields["target"] = [record.relative(path) for path in case.paths.target]
        if case.task:
            fields |= {"fingerprint": case.task.fingerprint, "scan": case.scan, "pending": not case.done}
            fields["stamps"] = _stamps(case.paths.target)
        elif case.corrected:  # the run fails on it, but it is still the scan's result
            del fields["output"]
        else:
            fields["error"] = case.error
            if not case.in_the_way:
                record.set_aside(case.outputs.output, case.outputs.extras(), case.paths.scan)
        if case.done or case.error or not case.queued:  # else a job may be writing the record just now
            record.update(**fields)
    names = {case.name for case in cases}
    outputs = {Record(batch.folder, case.name).relative(case.outputs.output) for case in cases if case.task}
    dropped = _dropped(batch, names)
    for record in records(batch.folder):
        if record.name in dropped:
            record.update(dropped=True)
        if record.name not in names and record.read().get("output") in outputs:
            record.path.unlink()
        elif record.name not in names:
            record.update(lapsed=_lapse(record, digests))


def _dropped(batch: Batch, names: set[str]) -> set[str]:
    """The rows that a CSV of targets has lost. One that has none of its old rows is another list."""
    if not batch.targets.is_file():
        return set()
    file, key = batch.folder / STATE / "lists.json", os.path.relpath(batch.targets, batch.folder)
    lists = read_state(file).get("lists", {})
    before = set(lists.get(key, ()))
    if before != names:
        write_state(file, {"lists": lists | {key: sorted(names)}})
    return before - names if before & names else set()


def _stamps(target: Sequence[Path]) -> int:
    """So that a run of one participant need not read the scans of all the others."""
    files = [file for path in target for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    statuses = map(os.stat, filter(os.path.exists, files))
    return hash(tuple((status.st_size, status.st_ctime_ns, status.st_ino) for status in statuses))


def _lapse(record: Record, digests: Digests) -> str | None:
    """Has the scan of an earlier target gone, or changed?"""
    state = record.read()
    target = [Path(os.path.normpath(record.folder.resolve() / path)) for path in state.get("target", ())]
    if not target:  # release 0.1.0 has it in the provenance only, as it was typed
        provenance = read_json(record.folder / f"{record.name}.atlasfuse.json")
        target = [*map(Path, provenance.get("inputs", {}).get("target", ()))]
    if state.get("dropped") or not all(path.exists() for path in target):
        return "removed"
    with suppress(AtlasfuseError, OSError):
        if state.get("stamps") == _stamps(target):
            return None
        scan = digests.of_files(file for path in target for file in image_files(path))
        if state.get("scan", scan) == scan:
            return None
    return "outdated"
