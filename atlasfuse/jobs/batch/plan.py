"""What a batch has to do: each target's files, and whether its outputs are up to date."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.atlas_sets import list_cases, list_targets
from atlasfuse.io.outputs import check_outputs
from atlasfuse.io.paths import entries
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.batch.task import Task, read_state, write_state
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.resume import Digests
from atlasfuse.jobs.save import OutputPaths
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
    def summary(self) -> Path:
        return self.outputs.output / "summary.csv"

    @property
    def state(self) -> Path:
        return self.outputs.output / ".atlasfuse-batch"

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
    """One target, and how far it has come: done if it has a provenance, failed if it has an error."""

    name: str
    task: Task | None = None
    provenance: dict[str, Any] | None = None
    error: str | None = None


def plan(batch: Batch, workers: Workers, *, save: bool) -> list[BatchCase]:
    """Check all that can be checked before the work. What concerns one target alone fails only that one."""
    shared = replace(batch.paths, mask=None, exclude=())
    common = shared.open()
    listed, registered = _list(batch, common)
    if registered and batch.alignment != Alignment():
        raise UsageError(
            "--work and --resolution are for registration, and these atlases are not registered again."
        )
    work = batch.alignment.work or batch.outputs.output / "work"
    alignment = None if registered else replace(batch.alignment, work=work)
    known = read_state(batch.state / "digests.json").get("files", {})
    digests = Digests(dict(known))
    common_digest = digests.of_atlases(common.atlases)
    read = [
        batch.targets,
        *shared.files(common),
        *(file for each in listed.values() for file in each.target),
    ]

    def examine(name: str) -> BatchCase:
        try:
            paths = _with_masks(listed[name], name)
            own = Inputs([], []) if common.atlases else Request(atlases=paths.atlases).open()
            masks = [paths.mask, *(path for _, path in paths.exclude)]
            images = [_image_files(path) for path in (*paths.target, *masks)]
            read.extend([*(file for files in images for file in files), *Request().files(own)])
            outputs = batch.outputs_of(name)
            # Each output counts by its name, so that a file left by other options is not taken for current.
            asked = (
                [label for label, _ in paths.exclude],
                [file.name for file in outputs.files()],
                outputs.flatten,
            )
            atlases = common_digest + digests.of_atlases(own.atlases)
            files: list[Any] = [*images, [shared.label_table, shared.aliases]]
            fingerprint = digests.key(batch.recipe, alignment, atlases, files, asked, common.selection)
        except (AtlasfuseError, OSError) as error:
            return BatchCase(name, error=str(error))
        record = batch.state / "cases" / f"{name}.json"
        task = Task(name, paths, batch.recipe, outputs, alignment, fingerprint, record)
        return BatchCase(name, task, task.provenance())

    cases = workers.map(examine, listed, "Checking the inputs")
    pending = [case.task for case in cases if case.task and not case.provenance]
    check_outputs([batch.summary, *(file for task in pending for file in task.outputs.files())], read)
    _check_apart(batch)
    if pending and batch.outputs.save_contours:
        pending[0].outputs.check(shared, common, batch.recipe)
    if save and digests.known != known:
        write_state(batch.state / "digests.json", {"files": dict(sorted(digests.known.items()))})
    return cases


def _list(batch: Batch, common: Inputs) -> tuple[dict[str, Request], bool]:
    """Each target's paths, and whether its atlases are registered to it."""
    if common.atlases:
        # A lattice in common proves nothing: many collections give every scan the same origin and spacing.
        if not batch.registered and not common.atlases[0].images:
            raise UsageError(
                "the atlases have no images, so they cannot be registered. "
                "If they share the targets' space already, give --registered."
            )
        targets = list_targets(batch.targets)
        return {name: replace(batch.paths, target=files) for name, files in targets.items()}, batch.registered
    folders = [path for path in entries(batch.targets) if path.is_dir()] if batch.targets.is_dir() else []
    if not any((folder / "labels").is_dir() for folder in folders):
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    log.info("Taking %s as cases whose atlases are registered already.", batch.targets)
    return {
        folder.name: replace(
            batch.paths, target=[list_cases(folder).get("target", folder / "target.nii.gz")], atlases=folder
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
    if batch.targets.is_dir() and not any(map(_has_role, entries(batch.targets))):
        read_whole.add(batch.targets.resolve())
    for output in batch.outputs_of("x").files():
        folder = output.parent.resolve()
        if read_whole & {folder, folder.parent} or (folder.parent in sets and _has_role(folder)):
            raise AtlasfuseError(
                f"outputs in {output.parent} would be taken for inputs by the next run. Write them elsewhere."
            )


def _has_role(path: Path) -> bool:
    return path.name.lower().removesuffix("tr") in ("images", "labels", "coverage")
