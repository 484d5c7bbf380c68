"""The options of a batch, and the inputs and outputs that they give each target."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io import bids
from atlasfuse.io.atlas_sets import list_targets
from atlasfuse.io.bids_labels import Labels, paired
from atlasfuse.io.cases import case_files, list_cases, registered_cases, role_of
from atlasfuse.io.outputs import check_outside
from atlasfuse.io.paths import entries, extension, stem
from atlasfuse.io.volumes import open_image, open_stack
from atlasfuse.jobs.batch.derivative import check_derivative, labels_path
from atlasfuse.jobs.batch.records import STATE
from atlasfuse.jobs.batch.study import Filters, Listing, read_study
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.register.settings import Alignment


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
    filters: Filters = field(default_factory=Filters)

    @property
    def folder(self) -> Path:
        return self.outputs.output

    @property
    def masks(self) -> list[Path]:
        given = self.paths.mask, *(zone for _, zone in self.paths.exclude), self.alignment.target_mask
        return [path for path in given if isinstance(path, Path)]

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
        paths = {option: f and f / f"{name}{endings[option]}" for option, f in folders.items()}
        if self.format == "bids":
            paths["output"] = self.folder / labels_path(name)
        return replace(self.outputs, **paths)


def list_batch(batch: Batch, common: Inputs) -> Listing:
    """`common` is what all targets share."""
    if extension(batch.targets) and batch.targets.is_file():
        raise UsageError(
            f"{batch.targets} is one scan. Give a folder or a CSV of them, or use 'atlasfuse segment'."
        )
    for folder in batch.folder, *batch.outputs.extras():
        if (extension(folder) or folder.suffix == ".html") and not folder.is_dir():
            raise UsageError(f"{folder} names a file, but batch writes one for each target. Name a folder.")
    is_study = bids.is_dataset(batch.targets)
    if not is_study and (given := [name for name, value in vars(batch.filters).items() if value]):
        raise UsageError(f"--{given[0]} is for a BIDS study, and {batch.targets} has no sub-*/anat folders.")
    if common.atlases:
        # A lattice in common proves nothing: many collections give every scan the same origin and spacing.
        if not batch.registered and not common.atlases[0].images:
            raise UsageError(
                "the atlases have no images, so they cannot be registered. "
                "If they share the targets' space already, give --registered."
            )
        if is_study:
            study = read_study(batch.targets, batch.filters, common.atlases, batch.paths.atlases)
            return replace(study, registered=batch.registered)
        return Listing(list_targets(batch.targets, channels=len(common.atlases[0].images)), batch.registered)
    if not (folders := registered_cases(batch.targets)):
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    log.info("Taking %s as cases whose atlases are registered already.", batch.targets)
    scans = {folder.name: tuple(case_files(folder)[0] or [folder / "target.nii.gz"]) for folder in folders}
    return Listing(scans, True, {folder.name: folder for folder in folders})


def mask_finder(batch: Batch, names: Iterable[str]) -> Callable[[Path, str], Path]:
    """What gives a target its own mask, where an option names a folder of them."""
    listed = {}
    for folder in filter(Path.is_dir, batch.masks):
        if bids.is_dataset(folder):
            scans = {name: bids.File(Path(name)) for name in names}
            listed[folder] = paired(scans, Labels(folder).files, [])
        else:
            listed[folder] = list_cases(folder)

    def own(mask: Path, name: str) -> Path:
        if mask in listed and name not in listed[mask]:
            raise AtlasfuseError(f"{mask} has no mask named {name}. Add one for each target.")
        return listed[mask][name] if mask in listed else mask

    return own


def opinion_finder(folder: Path | None) -> Callable[[str], tuple[Path | None, list[Path]]]:
    """What gives a target its opinion, and that one's files. nnU-Net leaves labels beside each .npz."""
    paths = entries(folder) if folder else []
    listed = {stem(path): path for path in paths if extension(path) or path.is_dir()}
    for ending in "_probabilities", ".npz":
        listed |= {stem(path).removesuffix(ending): path for path in paths if path.name.endswith(ending)}

    def own(name: str) -> tuple[Path | None, list[Path]]:
        if not folder:
            return None, []
        if not (path := listed.get(name)):
            raise AtlasfuseError(
                f"{folder} has no {name}.npz or volume of that name. Add one for each target."
            )
        return path, [*open_stack(path)[0].files] if extension(path) else [path, *sorted(path.rglob("*"))]

    return own


def image_files(path: Path | None) -> list[Path]:
    """A DICOM folder's files are listed without parsing them, which would slow every rerun."""
    if path is None:
        return []
    return [path, *sorted(path.rglob("*"))] if path.is_dir() else list(open_image(path).files)


def check_apart(batch: Batch) -> None:
    """Labels among the scans or the atlases would replace them, or be taken for them by the next run."""
    sets = {path.resolve() for path in (batch.targets, batch.paths.atlases) if path}
    read_whole = {path.resolve() for path in batch.masks}
    first_run = batch.summary.is_file() and not (batch.folder / STATE).exists()
    if first_run and not batch.summary.read_bytes().startswith(b"case,status,"):
        raise AtlasfuseError(
            f"{batch.summary} was not written by atlasfuse, and would be lost. Move it, or write elsewhere."
        )
    check_derivative(batch.folder, batch.format == "bids")
    if bids.is_dataset(batch.targets):
        check_outside(batch.outputs_of("x").files(), batch.targets.glob("sub-*"))
    elif batch.targets.is_dir() and not any(map(role_of, entries(batch.targets))):
        read_whole.add(batch.targets.resolve())
    for output in batch.outputs_of("x").files():
        folder = output.parent.resolve()
        if read_whole & {folder, folder.parent} or (folder.parent in sets and role_of(folder)):
            raise AtlasfuseError(
                f"outputs in {output.parent} would be taken for inputs by the next run. Write them elsewhere."
            )
