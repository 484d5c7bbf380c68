"""Fusion from file names to files: opens the inputs, checks the outputs, runs the pipeline and saves."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse import __version__
from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import overlaps
from atlasfuse.core.naming import unify
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import UsageError, collected_warnings, log
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.outputs import atomic, atomic_folder, check_outputs, provenance_path, write_text
from atlasfuse.io.segmentations import (
    check_overlap,
    check_segmentation_output,
    holds_overlap,
    is_mask_folder,
    write_segmentation,
)
from atlasfuse.io.store import remembered
from atlasfuse.io.volumes import check_volume_output, open_image, write_volume
from atlasfuse.pipeline.prepare import prepare
from atlasfuse.pipeline.run import Result, run
from atlasfuse.runtime.workers import Workers

PROVENANCE_FORMAT = 1


@dataclass(frozen=True)
class InputPaths:
    """The files of one fusion, as the command line names them."""

    target: Sequence[Path] = ()  # one for each channel
    atlases: Path | None = None
    atlas: Sequence[tuple[Path, Path]] = ()
    mask: Path | None = None
    exclude: Sequence[tuple[str, Path]] = ()
    label_table: Path | None = None
    aliases: Path | None = None
    roi: str | None = None  # "bone" or a mask's path, where the atlases are not registered

    def open(self) -> Inputs:
        """Check every header."""
        return Inputs(
            [open_image(path) for path in self.target],
            open_atlases(self.atlases, self.atlas) if self.atlases or self.atlas else [],
            open_image(self.mask) if self.mask else None,
            [(label, open_image(path)) for label, path in self.exclude],
            read_label_table(self.label_table) if self.label_table else {},
            read_aliases(self.aliases) if self.aliases else {},
        )

    def files(self, inputs: Inputs) -> list[Path]:
        """Everything that is read, given what `open` returned."""
        tables = [path for path in (self.atlases, self.label_table, self.aliases) if path and path.is_file()]
        return tables + [file for source in inputs.sources() for file in source.files]

    def describe(self, inputs: Inputs) -> dict[str, Any]:
        atlases = [
            {
                "name": atlas.name,
                "images": [image.name for image in atlas.images],
                "labels": atlas.labels.name,
            }
            for atlas in inputs.atlases
        ]
        return {
            "target": [str(path) for path in self.target],
            "atlases": atlases,
            "exclude": [{"label": label, "mask": str(path)} for label, path in self.exclude],
            **{
                name: (path := getattr(self, name)) and str(path)
                for name in ("mask", "label_table", "aliases", "roi")
            },
        }


@dataclass(frozen=True)
class OutputPaths:
    """What one fusion writes, beside the provenance file."""

    output: Path
    save_probabilities: Path | None = None
    save_uncertainty: Path | None = None
    save_contours: Path | None = None
    report: Path | None = None
    flatten: bool = False  # may overlapping structures go into one label map?

    @property
    def maps(self) -> dict[str, Path]:
        paths = {"uncertainty": self.save_uncertainty, "contours": self.save_contours}
        return {name: path for name, path in paths.items() if path}

    def files(self) -> list[Path]:
        others = [path for path in (self.save_probabilities, self.report) if path]
        return [self.output, provenance_path(self.output), *self.maps.values(), *others]

    def check(
        self, paths: InputPaths, inputs: Inputs, recipe: Recipe, more_inputs: Sequence[Path] = ()
    ) -> None:
        """Refuse, before any work, what could not be written."""
        if self.save_contours and recipe.refine not in ("gp", "spectral"):
            raise UsageError("--save-contours needs a refinement that finds contours: gp or spectral.")
        check_segmentation_output(self.output, reference=next(iter(paths.target), None))
        for path in self.maps.values():
            check_volume_output(path)
        folders = [self.save_probabilities] if self.save_probabilities else []
        folders += [self.output] if is_mask_folder(self.output) else []
        check_outputs(self.files(), [*paths.files(inputs), *more_inputs], folders=folders)


def fuse_files(
    paths: InputPaths,
    recipe: Recipe,
    outputs: OutputPaths,
    workers: Workers,
    align: Callable[[Inputs], Inputs] | None = None,
    notes: Mapping[str, Any] | None = None,
    calibrations: Path | None = None,
) -> dict[str, Any]:
    """Fuse and save. `align` puts the atlases on the target's grid first; `notes` join the provenance.

    `calibrations` is a folder that keeps what `auto` learns from the atlases. Returns the provenance.
    """
    with collected_warnings() as warnings:
        inputs = replace(
            paths.open(), store=partial(remembered, calibrations, "fusion") if calibrations else None
        )
        roi = open_image(Path(paths.roi)) if paths.roi and paths.roi.lower() != "bone" else None
        outputs.check(paths, inputs, recipe, roi.files if roi else ())
        if paths.roi:
            from atlasfuse.register.locate import for_shifted_atlases, shifted_atlases

            recipe, align = for_shifted_atlases(recipe), lambda given: shifted_atlases(given, roi, workers)
        if align and not outputs.flatten and not holds_overlap(outputs.output):
            _check_overlap_early(inputs, outputs.output, workers)
        prepared = prepare(align(inputs) if align else inputs, [recipe], workers, frozenset(outputs.maps))
        if prepared.overlap and not outputs.flatten:
            check_overlap(outputs.output, prepared.overlap, prepared.structures)
        result = run(prepared, recipe)
        provenance = describe(result, recipe, paths.describe(inputs), warnings) | dict(notes or {})
    save(result, provenance, paths, outputs, workers)
    if flagged := [
        row["name"] or f"label {row['label']}" for row in provenance["structures"] if row["review"]
    ]:
        log.info(
            "Review first: %s%s.",
            ", ".join(flagged[:10]),
            f", and {len(flagged) - 10} more" * (len(flagged) > 10),
        )
    return provenance


def _check_overlap_early(inputs: Inputs, output: Path, workers: Workers) -> None:
    """`prepare` would find an overlap too, but only after the slow alignment."""

    def check(atlas: Atlas) -> None:
        if len((read := atlas.labels.read()).layers) > 1:
            [segmentation] = unify([read], inputs.table, inputs.aliases)
            for pair in overlaps(segmentation):
                check_overlap(output, pair, segmentation.structures)

    workers.map(check, inputs.atlases)


def describe(
    result: Result, recipe: Recipe, inputs: Mapping[str, Any], warnings: list[str]
) -> dict[str, Any]:
    """The provenance file's contents. No time or thread count, so that a rerun gives the same bytes."""
    return {
        "format": PROVENANCE_FORMAT,
        "version": __version__,
        "options": recipe.describe(),
        "inputs": inputs,
        **result.quality,
        "details": result.details,
        "warnings": sorted(set(warnings)),
    }


def provenance_text(provenance: Mapping[str, Any]) -> str:
    return json.dumps(provenance, indent=2, ensure_ascii=False) + "\n"


def save(
    result: Result, provenance: Mapping[str, Any], paths: InputPaths, outputs: OutputPaths, workers: Workers
) -> None:
    """Write every output. The labels come last, so that Make finds them only when all is complete."""
    target = next(iter(paths.target), None)
    if outputs.save_probabilities:
        extension = ".nrrd" if outputs.output.suffix.lower() == ".nrrd" else ".nii.gz"
        _save_probabilities(result, outputs.save_probabilities, extension, workers)
    for name, path in outputs.maps.items():
        write_volume(path, result.map(name))
    if outputs.report:
        from atlasfuse.report.fusion import fusion_report

        image = open_image(target).read() if target else None
        write_text(outputs.report, fusion_report(image, result.segmentation, provenance))
    segmentation = result.segmentation
    if outputs.flatten:
        segmentation = replace(segmentation, layers=(result.labels,))
    with atomic(provenance_path(outputs.output)) as record:  # if the labels fail, the old record stays
        record.write_text(provenance_text(provenance), "utf-8", "backslashreplace")
        write_segmentation(outputs.output, segmentation, reference=target)


def _save_probabilities(result: Result, folder: Path, extension: str, workers: Workers) -> None:
    """`label_VALUE` files that sum to 1; structures that were fused separately get a subfolder each."""
    cases = result.prepared.cases
    with atomic_folder(folder) as temporary:

        def write(item: tuple[int, int]) -> None:
            layer, label = item
            parent = temporary / f"layer_{layer + 1}" if len(cases) > 1 else temporary
            write_volume(parent / f"label_{label}{extension}", result.probability(label, layer))

        items = [(layer, int(label)) for layer, case in enumerate(cases) for label in case.values]
        workers.map(write, items, "Saving probabilities")
