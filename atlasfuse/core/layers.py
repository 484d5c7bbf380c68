"""Structures that overlap, or that some atlases lack: which can share one label map, and that map."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.changes import run_bounds
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Volume, union_box

_TABLE_LIMIT = 1 << 20  # labels below this are looked up in a table, and larger ones by bisection
_SEARCH_STEPS = 20_000  # spent on finding fewer groups than the greedy answer


@dataclass(frozen=True)
class Group:
    """Labels that are fused together (None: all of them), and the atlases that have a say in them."""

    labels: tuple[int, ...] | None
    atlases: tuple[int, ...]


def label_type(labels: Iterable[int]) -> np.dtype:
    """The smallest unsigned type that holds these labels."""
    return np.min_scalar_type(max(labels, default=0))


def label_sizes(labels: Array) -> dict[int, int]:
    """The number of voxels of each non-zero label, ascending.

    >>> label_sizes(np.array([7, 7, 0, 2, 7]))
    {2: 1, 7: 3}
    """
    bounds = run_bounds(flat := labels.ravel("K"))
    values, runs = np.unique(flat[bounds[:-1]], return_inverse=True)
    sizes = np.bincount(runs, np.diff(bounds))
    return {int(value): int(size) for value, size in zip(values, sizes, strict=True) if value}


def labels_in(array: Array) -> list[int]:
    """The non-zero values of a label map, ascending."""
    flat = array.ravel("K")
    return [value for value in np.unique(flat[run_bounds(flat)[:-1]]).tolist() if value]


def voxel_counts(layers: Iterable[Volume]) -> dict[int, int]:
    """`label_sizes` of all the layers."""
    return dict(sorted(pair for layer in layers for pair in label_sizes(layer.array).items()))


def present_labels(segmentation: Segmentation) -> list[int]:
    """The labels that have a voxel, ascending."""
    return sorted(label for layer in segmentation.layers for label in labels_in(layer.array))


def relabel(volume: Volume, mapping: Mapping[int, int]) -> Volume:
    """Labels replaced by their values in `mapping`, and by background if they have none."""
    array, dtype = volume.array, label_type(mapping.values())
    if len(mapping) == 1:
        [(old, new)] = mapping.items()
        return Volume((array == old) * dtype.type(new), volume.grid)
    highest = int(array.max())
    olds = np.array([0, *sorted(old for old in mapping if old <= highest)], array.dtype)
    news = np.array([mapping.get(old, 0) for old in olds.tolist()], dtype)
    if highest < _TABLE_LIMIT:
        table = np.zeros(highest + 1, dtype)
        table[olds] = news
        return Volume(table[array], volume.grid)
    places = np.searchsorted(olds, array, "right") - 1
    return Volume(news[places] * (olds[places] == array), volume.grid)


def label_map(segmentation: Segmentation, labels: Collection[int] | None = None) -> Volume:
    """One map of these labels (None: all), perhaps cropped. Where they overlap, the smaller structure wins.

    Of two structures of one size, the smaller label wins.
    """
    layers = list(segmentation.layers)
    if labels is not None:
        layers = [kept for layer in layers if (kept := _only(layer, labels)) is not None]
    if len(layers) == 1:
        return layers[0]
    if not layers:
        return Volume(np.zeros((1, 1, 1), np.uint8), segmentation.grid.crop((slice(0, 1),) * 3))
    grid = segmentation.grid.crop(union_box(layer.grid.box_in(segmentation.grid) for layer in layers))
    merged = np.zeros(grid.shape, np.result_type(*{layer.array.dtype for layer in layers}), "F")
    ranking: tuple[Array, Array] | None = None
    for layer in layers:
        overlap = layer.overlap(grid)
        assert overlap is not None
        old, new = merged[overlap[0]], overlap[1]
        wins = new != 0
        contested = wins & (old != 0)
        if contested.any():
            values, ranks = ranking = ranking or _ranks_by_size(layers)
            mine, theirs = (ranks[np.searchsorted(values, side[contested])] for side in (new, old))
            wins[contested] = mine < theirs
        np.copyto(old, new, where=wins)
    return Volume(merged, grid)


def masks_in(segmentation: Segmentation, labels: Iterable[int]) -> Iterator[Volume]:
    """Each label's mask in turn, in its smallest box. Only the slices that hold it are searched."""
    places: dict[int, tuple[Volume, int, list[int]]] = {}
    for layer in segmentation.layers:
        axis = int(np.abs(layer.array.strides).argmax())
        for index, plane in enumerate(np.moveaxis(layer.array, axis, 0)):
            for label in labels_in(plane):
                places.setdefault(label, (layer, axis, []))[2].append(index)
    for label in labels:
        layer, axis, indices = places.get(label) or (label_map(Segmentation(segmentation.grid, ())), 0, [0])
        box = [slice(0, size) for size in layer.grid.shape]
        box[axis] = slice(indices[0], indices[-1] + 1)
        slab = layer.crop(tuple(box))
        yield Volume(slab.array == label, slab.grid).trimmed()


def _only(layer: Volume, labels: Collection[int]) -> Volume | None:
    held = labels_in(layer.array)
    kept = {label: label for label in held if label in labels}
    return None if not kept else layer if len(kept) == len(held) else relabel(layer, kept).trimmed()


def _ranks_by_size(layers: Sequence[Volume]) -> tuple[Array, Array]:
    """The labels, ascending, and the place of each among them from smallest structure to largest."""
    sizes = voxel_counts(layers)
    return np.array([*sizes], int), np.argsort(np.argsort([*sizes.values()], kind="stable"))


def overlaps(segmentation: Segmentation) -> list[tuple[int, int]]:
    """The pairs of labels that share a voxel, each pair and the list ascending."""
    pairs: set[tuple[int, int]] = set()
    boxes = [layer.grid.box_in(segmentation.grid) for layer in segmentation.layers]
    for (first, one), (second, other) in itertools.combinations(
        zip(segmentation.layers, boxes, strict=True), 2
    ):
        if all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True)):
            overlap = second.overlap(first.grid)
            assert overlap is not None
            mine, theirs = first.array[overlap[0]].T, overlap[1].T
            both = (mine != 0) & (theirs != 0)
            for key in labels_in(mine[both].astype(np.uint64) << np.uint64(32) | theirs[both]):
                pairs.add((min(divmod(key, 1 << 32)), max(divmod(key, 1 << 32))))
    return sorted(pairs)


def plan_groups(
    segmentations: Sequence[Segmentation], undrawn: Mapping[int, Collection[int]] = {}
) -> list[Group]:
    """The fewest groups of labels that overlap in no atlas and were contoured in the same atlases.

    The segmentations have been through `naming.unify`. A named structure without a voxel was never
    contoured; a label map speaks for every label, unless `undrawn` lists it under that label.
    """
    everyone = tuple(range(len(segmentations)))
    if not undrawn and all(len(each.layers) == 1 and not each.named for each in segmentations):
        return [Group(None, everyone)]
    present = [set(present_labels(each)) for each in segmentations]
    clashes = {pair for each in segmentations for pair in overlaps(each)}
    by_atlases = defaultdict(list)
    for label in sorted(set().union(*present)):
        voters = (i for i in everyone if label in present[i] or not segmentations[i].named)
        by_atlases[tuple(i for i in voters if i not in undrawn.get(label, ()))].append(label)
    plan = [
        Group(group, atlases)
        for atlases, labels in by_atlases.items()
        for group in _separate(labels, clashes)
    ]
    if len(plan) <= 1:
        return [Group(None, plan[0].atlases if plan else everyone)]
    return sorted(plan, key=lambda group: group.labels or ())


def plan_disjoint(segmentation: Segmentation, labels: Iterable[int]) -> list[tuple[int, ...]]:
    """The fewest groups of these labels within which none overlap."""
    return _separate(sorted(labels), overlaps(segmentation))


def _separate(labels: list[int], clashes: Iterable[tuple[int, int]]) -> list[tuple[int, ...]]:
    """Colour the graph of clashes: greedily, then by a bounded search for fewer colours."""
    rivals: dict[int, set[int]] = {label: set() for label in labels}
    for a, b in clashes:
        if a in rivals and b in rivals:
            rivals[a].add(b)
            rivals[b].add(a)
    order = sorted((label for label in labels if rivals[label]), key=lambda label: -len(rivals[label]))
    best: tuple[frozenset[int], ...] = ()
    stack: list[tuple[int, tuple[frozenset[int], ...]]] = [(0, (frozenset(),))]
    for _ in range(len(order) + _SEARCH_STEPS):
        if not stack:
            break
        placed, groups = stack.pop()
        if best and len(groups) >= len(best):
            continue
        if placed == len(order):
            best = groups
            continue
        label = order[placed]
        for at, group in reversed(list(enumerate((*groups, frozenset[int]())))):
            if rivals[label].isdisjoint(group):
                stack.append((placed + 1, (*groups[:at], group | {label}, *groups[at + 1 :])))
    # Structures that clash with nothing join the fullest group, where they have most neighbours to meet.
    fullest = max(best, key=len)
    free = {label for label in labels if not rivals[label]}
    return sorted(
        filter(None, (tuple(sorted(group | free if group is fullest else group)) for group in best))
    )
