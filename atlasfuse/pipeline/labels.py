"""Reads the atlases' labels: one value for each structure, and only the structures that are wanted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import present_labels
from atlasfuse.core.naming import unify
from atlasfuse.core.paged import copied
from atlasfuse.core.selection import without
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Volume, bounding_box
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.quality.headers import check_sides
from atlasfuse.runtime.workers import Workers

_MANY = 5  # atlases


def read_labels(inputs: Inputs, workers: Workers) -> tuple[list[Atlas], list[Segmentation], dict[str, str]]:
    """The atlases that have a say, their labels, and the structures that are left out, with the reasons."""
    read = workers.map(lambda atlas: _trimmed(atlas.labels.read()), inputs.atlases, "Reading labels")
    if not any(map(_labelled, read)):
        raise AtlasfuseError(f"{inputs.atlases[0].labels.name} and all other atlases have no labelled voxel.")
    read = read if inputs.same_subject else [replace(each, landmarks=()) for each in read]
    chosen, left_out = inputs.selection.apply(unify(read, inputs.table, inputs.aliases))
    if not inputs.selection.structures and (lone := _in_one_atlas(chosen)):
        names = ", ".join(lone.values())
        log.warning(
            "Left out, as only one atlas has each: %s. --aliases can join a name, or --structures ask.", names
        )
        left_out |= dict.fromkeys(lone.values(), "only one atlas has it")
        chosen = [without(each, lone) for each in chosen]
    if not any(map(_labelled, chosen)):
        raise AtlasfuseError("the structures that are wanted are empty in every atlas.")
    atlases, segmentations = [], []
    for atlas, whole, part in zip(inputs.atlases, read, chosen, strict=True):
        if not _labelled(whole):
            log.warning("Atlas %s is blank: %s has no labels. It is left out.", atlas.name, atlas.labels.name)
        elif _labelled(part) or not part.named:  # a label map that lacks a structure may speak against it
            atlases.append(atlas)
            segmentations.append(part)
    check_sides([inputs.reference, *inputs.sources()], segmentations)
    return atlases, segmentations, left_out


def with_labels(atlases: Sequence[Atlas], segmentations: Sequence[Segmentation]) -> list[Atlas]:
    """The atlases with these labels in place of their files'."""
    pairs = zip(atlases, segmentations, strict=True)
    return [replace(a, labels=replace(a.labels, read=partial(replace, each))) for a, each in pairs]


def _in_one_atlas(segmentations: Sequence[Segmentation]) -> dict[int, str]:
    """Named structures that are more likely a patient's lesion, a helper or a misspelling than anatomy."""
    if len(segmentations) < _MANY or not segmentations[0].named:
        return {}
    found = Counter(label for each in segmentations for label in present_labels(each))
    names = {label: own.name for each in segmentations for label, own in each.structures.items()}
    return {label: names[label] for label in sorted(found) if found[label] == 1 < max(found.values())}


def _trimmed(segmentation: Segmentation) -> Segmentation:
    """Copies of the boxes around the labels, in the cases' orientation: numpy is slow on a flipped view."""
    boxed = (layer.crop(bounding_box(layer.array) or (slice(0, 1),) * 3) for layer in segmentation.layers)
    turned = (layer.on(layer.grid.canonical()) for layer in boxed)
    return replace(segmentation, layers=tuple(Volume(copied(layer.array), layer.grid) for layer in turned))


def _labelled(segmentation: Segmentation) -> bool:
    return any(layer.array.any() for layer in segmentation.layers)
