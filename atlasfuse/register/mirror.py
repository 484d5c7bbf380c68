"""Mirrored atlases, and which of their structures change places."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.layers import label_map, plan_disjoint, present_labels, relabel, voxel_counts
from atlasfuse.core.naming import name_key
from atlasfuse.core.sides import split_side
from atlasfuse.core.structures import Atlas, Segmentation, Structure
from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.register.apply import warped_atlas
from atlasfuse.register.pair import Pair
from atlasfuse.register.scan import Scan
from atlasfuse.register.zone import Zone

REFLECTION = np.diag([-1.0, 1.0, 1.0, 1.0])  # of the world
_LEAST_DICE = 0.3
_LARGEST_RATIO = 2.5  # of the volumes of a left and a right structure
_FURTHEST = 0.06  # of the structures' size: between the centres of two that are too thin to overlap


def mirrored(
    atlas: Atlas, partners: Mapping[int, int] | None = None, structures: Mapping[int, Structure] = {}
) -> Atlas:
    """The same voxels in a world whose left is its right, with each label exchanged for its partner."""

    def reflected(grid: Grid) -> Grid:
        return Grid(grid.shape, REFLECTION @ grid.affine)

    def volume(own: Volume) -> Volume:
        return Volume(own.array, reflected(own.grid))

    def image(source: Source[Volume]) -> Source[Volume]:
        return replace(source, grid=reflected(source.grid), read=lambda: volume(source.read()))

    def labels() -> Segmentation:
        own = atlas.labels.read()
        layers, known = own.layers, own.structures
        if partners is not None:
            layers = tuple(relabel(layer, partners) for layer in layers)
            known = {partners[v]: structures[partners[v]] for v in known if partners.get(v) in structures}
        return Segmentation(
            reflected(own.grid), tuple(map(volume, layers)), dict(sorted(known.items())), own.named
        )

    return Atlas(
        f"{atlas.name}_mirrored",
        replace(atlas.labels, grid=reflected(atlas.labels.grid), read=labels),
        tuple(map(image, atlas.images)),
        atlas.coverage and image(atlas.coverage),
        atlas.subject or atlas.name,
    )


def partners_by_name(structures: Mapping[int, Structure]) -> dict[int, int]:
    """The labels whose names differ by their side alone."""
    sided = {
        (side, name_key(rest)): label
        for label, s in structures.items()
        for side, rest in [split_side(s.name)]
        if side
    }
    others = {
        label: sided.get(("left" if side == "right" else "right", rest))
        for (side, rest), label in sided.items()
    }
    return {label: other for label, other in others.items() if other is not None}


def likenesses(atlas: Atlas) -> dict[tuple[int, int], float]:
    """How well each structure's mirror image fits each structure, once the atlas is registered to itself.

    That is their Dice or, for those that merely lie close, a small positive number. Misfits are left out.
    """
    image = mirrored(atlas)
    scans, segmentation = (
        [Scan.of(each.images, each.coverage) for each in (atlas, image)],
        atlas.labels.read(),
    )
    zone = Zone.of(image.labels.read(), scans[1])
    if zone is None or scans[0].blank:
        return {}
    pair = Pair(scans[0], scans[1], zone)
    transform = pair.deform(pair.settle(pair.place().transform.matrix).transform, zone.size / 50).transform
    warped, grid = warped_atlas(image, transform, atlas.images[0].grid).labels.read(), scans[0].grid
    groups = plan_disjoint(segmentation, present_labels(segmentation))
    found: dict[tuple[int, int], float] = {}
    for first in (label_map(segmentation, group).on(grid).array for group in groups):
        for second in (label_map(warped, group).on(grid).array for group in groups):
            found |= _compared(first, second, scans[0].spacing / zone.size)
    sizes = voxel_counts(segmentation.layers)  # as drawn: registration would stretch a spleen over a liver
    return {
        (a, b): merit
        for (a, b), merit in found.items()
        if max(sizes[a], sizes[b]) <= _LARGEST_RATIO * min(sizes[a], sizes[b])
    }


def _compared(first: Array, second: Array, spacing: Array) -> dict[tuple[int, int], float]:
    places = np.nonzero((first != 0) | (second != 0))
    (a, rows), (b, columns) = (np.unique(labels[places], return_inverse=True) for labels in (first, second))
    shared = np.bincount(rows * b.size + columns, minlength=a.size * b.size).reshape(a.size, b.size)
    sizes = shared.sum(1)[:, None], shared.sum(0)[None]
    centres = [
        np.array([np.bincount(index, at) / np.bincount(index) for at in places]).T * spacing
        for index in (rows, columns)
    ]
    gaps = np.linalg.norm(centres[0][:, None] - centres[1], axis=2)
    dice = 2 * shared / (sizes[0] + sizes[1])
    near = np.maximum(1 - gaps / _FURTHEST, 0) * _LEAST_DICE
    merit = np.where(dice >= _LEAST_DICE, dice, near)
    return {(int(a[i]), int(b[j])): float(merit[i, j]) for i, j in np.argwhere(merit > 0) if a[i] and b[j]}


def partners_by_overlap(
    found: Sequence[Mapping[tuple[int, int], float]], known: Mapping[int, int]
) -> dict[int, int]:
    """`known`, and the best pairs of the other labels. A structure on the midline is its own partner."""
    pooled: dict[tuple[int, int], float] = {}
    for (a, b), merit in (item for each in found for item in each.items()):
        pooled[min(a, b), max(a, b)] = pooled.get((min(a, b), max(a, b)), 0) + merit * (1 + (a == b))
    partners = dict(known)
    for a, b in sorted(pooled, key=lambda pair: (-pooled[pair], pair)):
        if a not in partners and b not in partners:
            partners |= {a: b, b: a}
    return partners
