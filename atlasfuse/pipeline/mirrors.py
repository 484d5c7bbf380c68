"""`--mirror`: doubles an atlas set."""

from dataclasses import replace
from statistics import median

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import voxel_counts
from atlasfuse.core.selection import EVERYTHING
from atlasfuse.core.sides import split_side
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.pipeline.labels import read_labels, with_labels
from atlasfuse.register.mirror import (
    likenesses,
    mirrored,
    partners_by_name,
    partners_by_overlap,
)
from atlasfuse.runtime.workers import Workers

_SLIGHT = 0.002  # of the labelled voxels: a smaller structure may be too ragged to pair
_WITNESSES = 2  # atlases in which each structure is compared with the others' mirror images


def with_mirrors(inputs: Inputs, workers: Workers) -> tuple[list[Atlas], dict[int, int]]:
    """The atlases and their mirror images, and each label's partner."""
    atlases, segmentations, _ = read_labels(replace(inputs, selection=EVERYTHING), workers)
    atlases = [replace(a, subject=a.subject or a.name) for a in with_labels(atlases, segmentations)]
    structures = {label: s for each in segmentations for label, s in each.structures.items()}
    present = [voxel_counts(each.layers) for each in segmentations]
    partners = partners_by_name(structures)
    sided = {label for label, structure in structures.items() if split_side(structure.name)[0]}
    # By content, so that the atlases' order and names decide nothing.
    order = sorted(range(len(atlases)), key=lambda i: (-len(present[i]), sorted(present[i].items())))
    unpaired = set().union(*present) - set(partners)
    witnesses = {i for label in unpaired for i in [i for i in order if label in present[i]][:_WITNESSES]}
    found = workers.map(likenesses, [atlases[i] for i in order if i in witnesses], "Pairing left and right")
    partners = partners_by_overlap(found, partners)
    lonely = sorted(
        label for label in unpaired if label not in partners or (label in sided and partners[label] == label)
    )
    shares = {label: [own.get(label, 0) / sum(own.values()) for own in present] for label in lonely}
    common = [label for label in lonely if median(shares[label]) > _SLIGHT]

    def listed(labels: list[int]) -> str:
        return ", ".join(
            structures[label].name if label in structures else f"label {label}" for label in labels
        )

    if common:
        raise AtlasfuseError(
            f"--mirror needs symmetric anatomy, and nothing on the other side answers to {listed(common)}. "
            "Leave out --mirror, or give the left and right structures names that differ by the side alone."
        )
    if lonely:
        log.info("The mirrored atlases lack %s, which nothing on the other side answers to.", listed(lonely))
    partners = {label: other for label, other in sorted(partners.items()) if label not in lonely}
    images = [mirrored(atlas, partners, structures) for atlas in atlases]
    if taken := {atlas.name for atlas in atlases} & {atlas.name for atlas in images}:
        raise AtlasfuseError(f"the set has a mirrored atlas already, {min(taken)}. Leave out --mirror.")
    return atlases + images, partners
