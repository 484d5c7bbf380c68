"""Probabilities from elsewhere: checked, matched to labels, and kept only where they are not 0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.masks import LabelMap, corner_of, from_label_maps, places_in
from atlasfuse.core.scores import ABSTAIN, CODE, LabelScores
from atlasfuse.core.volume import Array, Grid, Source, Volume, bounding_box, box_around
from atlasfuse.errors import AtlasfuseError, log

FLOOR = 1e-3  # smaller probabilities are dropped
_ROUNDING = 0.02  # how far stored probabilities may miss their sum


@dataclass(frozen=True, eq=False)
class Proposal:
    """The probabilities of labels that exclude each other, on a canonical grid."""

    grid: Grid
    values: Array  # (L,) ascending label values; values[0] is 0
    maps: Sequence[LabelMap]  # with flat voxels of `grid`; the first is background, wherever any other is

    @cached_property
    def winners(self) -> Volume:
        """The most probable label values, in the box of all that is not surely background."""
        grid = self.grid.crop(box_around(np.array(np.unravel_index(self.maps[0][1], self.grid.shape))))
        return Volume(self.values.astype(np.uint32)[self.scores(grid).code_map()], grid)

    def scores(self, grid: Grid) -> LabelScores:
        """On a box of the grid that holds all of the maps."""
        corner = corner_of(grid.box_in(self.grid))

        def moved(voxels: Array) -> Array:
            return np.ravel_multi_index(tuple(np.unravel_index(voxels, self.grid.shape) - corner), grid.shape)

        maps = [(code, moved(voxels[p > 0]), p[p > 0]) for code, voxels, p in self.maps]
        return from_label_maps(np.zeros(grid.shape, CODE), maps)


def read_proposal(
    name: str,
    channels: Sequence[Source[Volume]],
    target: Grid,
    labels: Sequence[int] | None = None,
    listed: Sequence[int] = (),
) -> Proposal:
    """`labels` gives each channel's label, 0 for background. Otherwise the channels are the structures in
    `listed`, or else 1, 2, ..., after a background channel if they have a constant sum.

    Without a background channel, background is what the others leave of 1.
    """
    grid = target.canonical()
    if len(channels) >= ABSTAIN:
        raise AtlasfuseError(f"{name} has {len(channels)} channels; the limit is {ABSTAIN - 1}.")
    if labels is not None and not len(channels) == len(labels) == len(set(labels)):
        raise AtlasfuseError(
            f"{name} has {len(channels)} channel(s), so it needs as many different labels, not "
            f"{','.join(map(str, labels))}. Give one for each, 0 for background, as --channel-labels."
        )
    for channel in channels:
        channel.grid.check_on(target, channel.name)
    total, rims, found = np.empty(0, np.float32), [], {}
    for number, channel in enumerate(channels):
        volume = _checked(channel)
        array = volume.on(grid).array
        total = np.add(total, array, out=total) if number else array.astype(np.float32)
        rims.append(_rim(volume.array))
        if labels[number] if labels else number:  # background would fill the memory, and can be inferred
            found[number] = _entries(array)
    full = float(total.max())
    if labels is None:
        sums = total[bounding_box(total) or ()]
        complete = len(channels) > 1 and full > 0 and float(sums.min()) >= full * (1 - _ROUNDING)
        labels = _channel_labels(name, rims, complete, listed)
        log.info("The channels of %s are taken as labels %s.", name, ", ".join(map(str, labels)))
        if labels[0]:
            found[0] = _entries(channels[0].read().on(grid).array)
    order = sorted(found, key=labels.__getitem__)
    if 0 not in labels and any(values.max(initial=0) > 1 + _ROUNDING for _, values in found.values()):
        raise AtlasfuseError(
            f"{name} holds values above 1, up to {max(v.max(initial=0) for _, v in found.values()):g}, "
            "so they are not probabilities. Scale them to lie between 0 and 1."
        )
    structures = np.zeros(grid.shape, np.float32).ravel()
    for number in order:
        structures[found[number][0]] += found[number][1]
    voxels = np.flatnonzero(structures)
    if not voxels.size:
        raise AtlasfuseError(f"{name} gives no structure any probability, so there is nothing to refine.")
    whole = total[np.unravel_index(voxels, grid.shape)] if 0 in labels else np.float32(1)
    background = whole - structures[voxels]
    background[background < FLOOR * whole] = 0
    maps = [(0, voxels, background), *((code, *found[number]) for code, number in enumerate(order, 1))]
    return Proposal(grid, np.array([0, *(labels[number] for number in order)]), maps)


def _checked(channel: Source[Volume]) -> Volume:
    volume = channel.read()
    low, high = float(volume.array.min()), float(volume.array.max())
    if not np.isfinite(low + high):
        raise AtlasfuseError(
            f"{channel.name} holds values that are not finite (NaN or infinite), where probabilities were "
            "expected. Set them to 0."
        )
    if low < -1e-6:
        raise AtlasfuseError(
            f"{channel.name} holds negative values, down to {low:.3g}, where probabilities were expected. "
            "If they are logits, apply a softmax; if they were interpolated, clip them at 0."
        )
    return volume


def _entries(array: Array) -> tuple[Array, Array]:
    marked = array > FLOOR
    places = places_in(marked, bounding_box(marked) or (slice(0, 0),) * 3)
    return np.ravel_multi_index(tuple(places), array.shape), array[*places].astype(np.float32)


def _rim(array: Array) -> float:
    """The sum over a volume's outermost voxels."""
    faces = (np.moveaxis(array, axis, 0)[[0, -1]] for axis in range(3) if array.shape[axis] > 1)
    return sum(float(face.sum(dtype=float)) for face in faces)


def _channel_labels(name: str, rims: Sequence[float], complete: bool, listed: Sequence[int]) -> list[int]:
    """`complete`: do the channels have a constant sum, so that background is one of them?"""
    count = len(rims)
    structures = sorted(set(listed) - {0}) or list(range(1, count + 1 - complete))
    if len(structures) != count - complete:
        raise AtlasfuseError(
            f"{name} has {count - complete} channel(s) besides background, and the label table lists "
            f"{len(structures)} structure(s). Give each channel's label as --channel-labels."
        )
    if (complete and np.argmax(rims)) or (not complete and count > 1 and rims[0] > 10 * sum(rims[1:]) + 1e3):
        raise AtlasfuseError(
            f"it is unclear whether the first channel of {name} is the background: channel {np.argmax(rims)} "
            f"fills the edges, and the sum is {'' if complete else 'not '}constant. Give each channel's "
            "label, 0 for background, as --channel-labels."
        )
    return [0] * complete + structures
