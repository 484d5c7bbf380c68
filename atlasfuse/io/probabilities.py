"""Opens what `refine --probabilities` is given: probabilities in their several layouts, or labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasfuse.core.inputs import Inputs, Probabilities
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Array, Source, Volume
from atlasfuse.errors import AtlasfuseError, GridError, UsageError
from atlasfuse.io.labels import NotLabelsError
from atlasfuse.io.paths import entries, is_dicom, stem, volume_files
from atlasfuse.io.segmentations import names_structures, open_segmentation
from atlasfuse.io.volumes import open_image, open_stack

_OUR_FILE, _OUR_LAYER = re.compile(r"label_(\d+)", re.IGNORECASE), re.compile(r"layer_\d+")


def with_probabilities(inputs: Inputs, path: Path, channel_labels: Sequence[int] | None) -> Inputs:
    """Add a folder of ours, a 4D volume or one structure's map; or labels, as the one atlas."""
    stacks = _open_stacks(path, channel_labels)
    given = None if stacks else open_segmentation(path, reference=inputs.reference.grid)
    for source in [*([given] if given else []), *replace(inputs, probabilities=stacks).sources()]:
        _check_grid(source, inputs)
    if given and (labels := _read_labels(given, path)):
        source = Source(str(path), labels.grid, lambda: labels, given.files)
        return replace(inputs, atlases=[Atlas(stem(path), source)])
    return replace(inputs, probabilities=stacks or [Probabilities(str(path), [open_image(path)])])


def _open_stacks(path: Path, labels: Sequence[int] | None) -> list[Probabilities]:
    """Empty if the path holds labels, or may do so."""
    if path.is_dir():
        folders = [entry for entry in entries(path) if entry.is_dir() and _OUR_LAYER.fullmatch(entry.name)]
        stacks = [stack for folder in folders or [path] if (stack := _open_folder(folder))]
    elif not is_dicom(path) and not names_structures(path, scans_first=False):
        channels = open_stack(path)
        return [Probabilities(str(path), channels, labels)] if len(channels) > 1 or labels else []
    else:
        stacks = []
    if labels:
        raise UsageError(f"--channel-labels is for one file of probabilities, which {path} is not.")
    return stacks


def _open_folder(folder: Path) -> Probabilities | None:
    """Files named as `--save-probabilities` names them; None for a folder of masks."""
    files = volume_files(folder)
    labels = [int(match[1]) for file in files if (match := _OUR_FILE.fullmatch(stem(file)))]
    if not labels or (len(labels) < len(files) and 0 not in labels):
        return None
    if len(set(labels)) < len(files):
        raise AtlasfuseError(
            f"{folder} should hold one file for each label, named like label_3.nii.gz, and no other volume."
        )
    return Probabilities(str(folder), [open_image(file) for file in files], labels)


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


def looks_scaled(labels: Array) -> bool:
    """Are these whole numbers one structure's probabilities out of 100 or 255, rather than labels?

    Between 0 and the highest, such values are many, and they seldom repeat from one voxel to the next.
    """
    if labels.max() > 255:
        return False
    between = (labels > 0) & (labels < labels.max())
    if np.count_nonzero(np.bincount(labels[between])) < 16:
        return False
    turned = ((labels.swapaxes(0, axis), between.swapaxes(0, axis)) for axis in range(3))
    return all(np.sum((a[1:] == a[:-1]) & marked[1:]) < 0.25 * marked.sum() for a, marked in turned)
