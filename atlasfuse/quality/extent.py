"""How large each structure is, and whether its scan cuts it off."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from atlasfuse.core.layers import label_sizes
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.runtime.workers import Workers

_OFTEN = 0.2
_CUT = 0.35  # of a structure's largest section; an organ that merely touches the edge shows less there


@dataclass(frozen=True)
class Native:
    """A structure as the atlases had it before registration made them resemble the target."""

    volumes: Sequence[float]  # in ml
    often_cut: frozenset[int]  # the canonical axes along which its scans end in it, as in a spinal cord


def native_facts(
    segmentations: Sequence[Segmentation], scans: Sequence[Grid], workers: Workers
) -> dict[int, Native]:
    def measured(item: tuple[Volume, Grid]) -> list[tuple[int, float, list[bool]]]:
        layer, scan = item
        cut = cut_off(layer.on(layer.grid.canonical()), scan)
        return [
            (label, size * layer.grid.voxel_ml, [(label, axis) in cut for axis in range(3)])
            for label, size in label_sizes(layer.array).items()
        ]

    layers = [(layer, scan) for each, scan in zip(segmentations, scans, strict=True) for layer in each.layers]
    found = defaultdict(list)
    for label, ml, cut in chain.from_iterable(workers.map(measured, layers)):
        found[label].append((ml, cut))
    return {
        label: Native(
            [ml for ml, _ in own],
            frozenset(np.flatnonzero(np.mean([cut for _, cut in own], 0) >= _OFTEN).tolist()),
        )
        for label, own in found.items()
    }


def cut_off(labels: Volume, scan: Grid, blank: Array | None = None) -> set[tuple[int, int]]:
    """The labels that meet the scan's edge, or a blank slice, with much of their width; and the axis.

    `blank` is (3, n): for each axis of `labels`, which planes hold no image.
    """
    found, array = set(), labels.array
    for axis, plane in _last_planes(labels.grid, scan, blank):
        values, areas = np.unique(array.swapaxes(0, axis)[plane], return_counts=True)
        others = tuple({0, 1, 2} - {axis})
        for value, area in zip(values.tolist(), areas.tolist(), strict=True):
            if value and area >= _CUT * np.count_nonzero(array == value, others).max():
                found.add((value, axis))
    return found


def _last_planes(grid: Grid, scan: Grid, blank: Array | None) -> Iterator[tuple[int, int]]:
    for axis, (side, size) in enumerate(zip(scan.box_in(grid), grid.shape, strict=True)):
        planes = np.arange(-1, size + 1)
        seen = (side.start <= planes) & (planes < side.stop)
        if blank is not None:
            seen[1:-1] &= ~blank[axis, :size]
        if side.stop - side.start > 1:
            yield from ((axis, int(plane)) for plane in np.flatnonzero(seen[1:-1] & ~(seen[:-2] & seen[2:])))
