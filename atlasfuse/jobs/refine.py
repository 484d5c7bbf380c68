"""Refinement of given probabilities or labels, from file names to files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Source, Volume, in_memory
from atlasfuse.errors import AtlasfuseError, GridError, UsageError, collected_warnings
from atlasfuse.io.labels import NotLabelsError
from atlasfuse.io.paths import entries, is_dicom, stem, volume_files
from atlasfuse.io.segmentations import check_overlap, names_structures, open_segmentation
from atlasfuse.io.volumes import open_image, open_stack
from atlasfuse.jobs.fuse import InputPaths, OutputPaths, describe, save
from atlasfuse.pipeline.prepare import Prepared, prepare, prepare_proposed
from atlasfuse.pipeline.run import Result, score_case
from atlasfuse.refine.probabilities import looks_scaled, read_proposal
from atlasfuse.runtime.workers import Workers

_OUR_FILE, _OUR_LAYER = re.compile(r"label_(\d+)", re.IGNORECASE), re.compile(r"layer_\d+")


@dataclass(frozen=True, eq=False)
class _Stack:
    """Probability maps of labels that exclude each other, and their label values if those are known."""

    channels: Sequence[Source[Volume]]
    labels: Sequence[int] | None


def refine_files(
    paths: InputPaths,
    probabilities: Path,
    channel_labels: Sequence[int] | None,
    recipe: Recipe,
    outputs: OutputPaths,
    workers: Workers,
) -> None:
    """Refine our own folder of probabilities, a 4D volume, one structure's map, or any segmentation."""
    with collected_warnings() as warnings:
        inputs = paths.open()
        stacks = _open_stacks(probabilities, channel_labels)
        given = None if stacks else open_segmentation(probabilities, reference=inputs.reference.grid)
        sources = [given] if given else [channel for stack in stacks for channel in stack.channels]
        for source in [*sources, *inputs.sources()]:
            _check_grid(source, inputs)
        outputs.check(
            paths, inputs, recipe, [probabilities, *(f for source in sources for f in source.files)]
        )
        wanted = frozenset(outputs.maps)
        labels = given and _read_labels(given, probabilities)
        if labels:
            atlas = Atlas(stem(probabilities), in_memory(labels, str(probabilities)))
            prepared = prepare(replace(inputs, atlases=[atlas]), [recipe], workers, wanted)
            initial = [case.region.scored(np.empty(0, np.float32)) for case in prepared.cases]
        else:
            stacks = stacks or [_Stack([open_image(probabilities)], None)]
            prepared, initial = _from_stacks(str(probabilities), stacks, inputs, recipe, workers, wanted)
        if prepared.overlap and not outputs.flatten:
            check_overlap(outputs.output, prepared.overlap, prepared.structures)
        pairs = zip(prepared.cases, initial, strict=True)
        result = Result(prepared, [score_case(case, recipe, scores) for case, scores in pairs])
        named = paths.describe(inputs) | {
            "probabilities": str(probabilities),
            "channel_labels": channel_labels,
        }
        provenance = describe(result, recipe, named, warnings)
    save(result, provenance, paths, outputs, workers)


def _open_stacks(path: Path, labels: Sequence[int] | None) -> list[_Stack]:
    """Empty if the path holds labels, or may do so."""
    if path.is_dir():
        folders = [entry for entry in entries(path) if entry.is_dir() and _OUR_LAYER.fullmatch(entry.name)]
        stacks = [stack for folder in folders or [path] if (stack := _open_folder(folder))]
    elif not is_dicom(path) and not names_structures(path, scans_first=False):
        channels = open_stack(path)
        return [_Stack(channels, labels)] if len(channels) > 1 or labels else []
    else:
        stacks = []
    if labels:
        raise UsageError(f"--channel-labels is for one file of probabilities, which {path} is not.")
    return stacks


def _open_folder(folder: Path) -> _Stack | None:
    """Files named as `--save-probabilities` names them; None for a folder of masks."""
    files = volume_files(folder)
    labels = [int(match[1]) for file in files if (match := _OUR_FILE.fullmatch(stem(file)))]
    if not labels or (len(labels) < len(files) and 0 not in labels):
        return None
    if len(set(labels)) < len(files):
        raise AtlasfuseError(
            f"{folder} should hold one file for each label, named like label_3.nii.gz, and no other volume."
        )
    return _Stack([open_image(file) for file in files], labels)


def _check_grid(source: Source[Volume] | Source[Segmentation], inputs: Inputs) -> None:
    try:
        source.grid.check_on(inputs.reference.grid, source.name)
    except GridError as error:  # registering is the remedy for atlases
        raise AtlasfuseError(
            f"{error.cause} Resample it onto the target, or give the scan that it belongs to."
        ) from None


def _read_labels(source: Source[Segmentation], path: Path) -> Segmentation | None:
    """None for a file whose values are not labels, and so may be one structure's probabilities."""
    try:
        labels = source.read()
    except NotLabelsError:
        if path.is_dir():
            raise
        return None
    if not any(layer.array.any() for layer in labels.layers):
        raise AtlasfuseError(f"{path} has no labelled voxel, so there is nothing to refine.")
    if not labels.named and looks_scaled(labels.layers[0].trimmed().array):
        raise AtlasfuseError(
            f"{path} looks like probabilities stored as whole numbers, not like labels. "
            "Scale them to lie between 0 and 1."
        )
    return labels


def _from_stacks(
    name: str,
    stacks: Sequence[_Stack],
    inputs: Inputs,
    recipe: Recipe,
    workers: Workers,
    wanted: frozenset[str],
) -> tuple[Prepared, list[LabelScores]]:
    grid, listed = inputs.reference.grid, list(inputs.table)
    proposals = [read_proposal(name, stack.channels, grid, stack.labels, listed) for stack in stacks]
    prepared = prepare_proposed(
        inputs, name, [(p.values, p.winners) for p in proposals], recipe, workers, wanted
    )
    return prepared, [p.scores(case.grid) for p, case in zip(proposals, prepared.cases, strict=True)]
