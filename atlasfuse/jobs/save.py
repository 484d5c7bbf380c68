"""The outputs of one fusion: checked before the work, and written after it."""

from __future__ import annotations

import filecmp
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from atlasfuse import __version__
from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.io.outputs import (
    atomic_folder,
    check_folder,
    check_kind,
    check_outputs,
    check_outside,
    provenance_path,
    read_json,
    write_text,
)
from atlasfuse.io.ownership import check_not_labels, check_replaceable, owned
from atlasfuse.io.paths import stem
from atlasfuse.io.segmentations import (
    check_segmentation_output,
    is_mask_folder,
    write_segmentation,
)
from atlasfuse.io.volumes import check_volume_output, open_image, write_volume
from atlasfuse.jobs.request import Request
from atlasfuse.pipeline.result import Result
from atlasfuse.quality.identity import same_as_target
from atlasfuse.runtime.workers import Workers

PROVENANCE_FORMAT = 1


@dataclass(frozen=True)
class OutputPaths:
    """What one fusion writes, beside the provenance file."""

    output: Path
    save_probabilities: Path | None = None
    save_uncertainty: Path | None = None
    save_contours: Path | None = None
    report: Path | None = None
    add_to: Path | None = None  # a structure set whose ROIs the output holds too
    flatten: bool = False  # may overlapping structures go into one label map?
    force: bool = False  # write a misfit, or replace labels that are not ours or were edited

    @property
    def maps(self) -> dict[str, Path]:
        paths = {"uncertainty": self.save_uncertainty, "contours": self.save_contours}
        return {name: path for name, path in paths.items() if path}

    def extras(self) -> list[Path]:
        return [*self.maps.values(), *filter(None, (self.save_probabilities, self.report))]

    def files(self) -> list[Path]:
        return [self.output, provenance_path(self.output), *self.extras()]

    def check_recipe(self, recipe: Recipe) -> None:
        if self.save_contours and recipe.refine not in ("gp", "spectral"):
            raise UsageError("--save-contours needs a refinement that finds contours: gp or spectral.")

    def check(self, request: Request, inputs: Inputs, recipe: Recipe) -> None:
        """Refuse, before any work, what could not be written."""
        self.check_recipe(recipe)
        if self.add_to or not is_mask_folder(self.output):
            check_segmentation_output(self.output, reference=request.scan, add_to=self.add_to)
        for path in self.maps.values():
            check_volume_output(path)
        folders = {self.save_probabilities: "probabilities"} if self.save_probabilities else {}
        folders |= {self.output: "masks"} if is_mask_folder(self.output) else {}
        check_outputs(self.files(), request.files(inputs), folders=folders, force=self.force)
        check_outside([self.output, *self.maps.values(), *folders], listed_folders(request, inputs))
        for folder, kind in folders.items():
            check_kind(folder, kind)
        if self.save_probabilities:
            check_folder(self.save_probabilities)
        for path in filter(None, (*self.maps.values(), self.report)):
            check_not_labels(path, self.force)
        self.check_labels(request.scan)

    def check_labels(self, scan: Path | None) -> None:
        """Refuse to replace somebody's work, or the result of another scan of the same name."""
        check_replaceable(self.output, self.force, scan)
        if self.force or not scan or stem(self.output) != stem(scan) or not self.output.exists():
            return
        recorded = read_json(provenance_path(self.output)).get("inputs", {}).get("target", [])
        for other in map(Path, recorded[:1]):
            if stem(other) == stem(scan) and other.exists() and not _same_scan(other, scan):
                raise AtlasfuseError(
                    f"{self.output} holds the labels of {other}, which those of {scan} would replace. "
                    "Give each scan's output a name of its own, or give --force."
                )


def _same_scan(first: Path, second: Path) -> bool:
    if first.is_dir() and second.is_dir():
        return all(map(filecmp.cmp, *(open_image(path).files[-1:] for path in (first, second))))
    return filecmp.cmp(first, second, shallow=False)


def listed_folders(request: Request, inputs: Inputs) -> set[Path]:
    """The folders of an atlas set in which a new file would be one more atlas."""
    root = request.atlases
    if not root or not root.is_dir():
        return set()
    sources = [source for atlas in inputs.atlases for source in (atlas.labels, *atlas.images, atlas.coverage)]
    places = [Path(source.name) for source in sources if source]
    return {place.parent for place in places if root in (place.parent, place.parent.parent)} - (
        set() if stem(root).lower().startswith("labels") else {root}
    )


def describe(result: Result, inputs: Mapping[str, Any], warnings: Sequence[str] = ()) -> dict[str, Any]:
    """The provenance file's contents. No time or thread count, so that a rerun gives the same bytes."""
    cases = result.prepared.cases
    quality, same, _ = cases[0].workers.together(
        lambda: result.quality,
        lambda: same_as_target(cases) if result.recipe.method else None,
        lambda: result.segmentation,  # which is saved next
    )
    return {
        "format": PROVENANCE_FORMAT,
        "version": __version__,
        "options": result.recipe.describe(),
        "inputs": inputs,
        **quality,
        "same_as_target": same,
        "details": result.details,
        "warnings": sorted({*warnings, *result.warnings}),
        **result.prepared.notes,
    }


def save(
    result: Result, provenance: Mapping[str, Any], target: Path | None, outputs: OutputPaths, workers: Workers
) -> None:
    """Write every output. The labels come last, so that Make finds them only when all is complete."""
    outputs.check_labels(target)  # again: the tasks of an array all start before any has written
    if outputs.save_probabilities:
        extension = ".nrrd" if outputs.output.suffix.lower() == ".nrrd" else ".nii.gz"
        _save_probabilities(result, outputs.save_probabilities, extension, workers)
    for name, path in outputs.maps.items():
        write_volume(path, result.map(name))
    if outputs.report:
        save_report(outputs.report, result, provenance, target)
    segmentation = result.segmentation
    if outputs.flatten:
        segmentation = replace(segmentation, layers=(result.labels,))
    if outputs.add_to:
        provenance = {**provenance, "inputs": {**provenance["inputs"], "add_to": str(outputs.add_to)}}
    with owned(outputs.output, outputs.force, provenance, target) as temporary:
        write_segmentation(
            temporary, segmentation, reference=target, add_to=outputs.add_to, probability=result.probability
        )


def save_report(path: Path, result: Result, provenance: Mapping[str, Any], target: Path | None) -> None:
    from atlasfuse.report.fusion import fusion_report

    image = open_image(target).read() if target else None
    write_text(path, fusion_report(image, result.segmentation, provenance))


def _save_probabilities(result: Result, folder: Path, extension: str, workers: Workers) -> None:
    """`label_VALUE` files that sum to 1; structures that were fused separately get a subfolder each."""
    cases = result.prepared.cases
    with atomic_folder(folder) as temporary:

        def write(item: tuple[int, int]) -> None:
            group, label = item
            parent = temporary / f"layer_{group + 1}" if len(cases) > 1 else temporary
            write_volume(parent / f"label_{label}{extension}", result.probability(label, group))

        items = [(group, int(label)) for group, case in enumerate(cases) for label in case.values]
        workers.map(write, items, "Saving probabilities")
