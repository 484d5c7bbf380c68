"""Fills cases with voxels: the atlases' labels as codes, then their images, each file read once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from atlasfuse.core import paged
from atlasfuse.core.case import Case
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.intensity import Quantised, Scale, sample_points
from atlasfuse.core.masks import dilated
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import Triple, bool_1d, u16_1d, u16_3d
from atlasfuse.runtime.workers import Workers

_WITNESSES = 3  # atlases whose images are read only to check the fit
_WORTH_PAGING = 0.8  # share of the rows
_RUN = 64  # codes that are passed over at once if they are background


@dataclass(eq=False)
class Loading:
    """A case on its way in. Its atlases are in an order that their content decides."""

    case: Case
    atlases: Sequence[Atlas]
    keys: Sequence[int] = ()  # what they are sorted by

    def disputed_voxels(self) -> int:
        """Estimated from every third voxel along each axis."""
        sample = self.case.codes[:, ::3, ::3, ::3]
        return int(np.mean((sample != sample[0]).any(0)) * self.case.codes[0].size)

    def finished(self) -> Case:
        case = self.case
        case.workers.map(
            lambda i: _abstain_outside(self.atlases[i], case.grid, case.codes[i]), range(len(self.keys))
        )
        return _without_blanks(case, self.atlases, self.keys)


def rows_to_hold(maps: Sequence[Volume], grid: Grid, reach: Sequence[int], workers: Workers) -> Array | None:
    """`Case.held`: the rows within `reach` voxels of a label. None if little would be saved."""
    if not reach or len(maps) * math.prod(grid.shape) < paged.LARGE:
        return None

    def labelled(labels: Volume) -> Array:
        rows = np.zeros(grid.shape[:2], bool)
        if overlap := labels.overlap(grid):
            rows[overlap[0][:2]] = overlap[1].max(2)
        return rows

    held = dilated(np.any(workers.map(labelled, maps), 0), reach[:2])
    return held if held.mean() < _WORTH_PAGING else None


def load_labels(
    atlases: Sequence[Atlas], maps: Sequence[Volume], grid: Grid, workers: Workers, held: Array | None = None
) -> Loading:
    keys = workers.map(_outline_digest, maps)
    order = sorted(range(len(maps)), key=keys.__getitem__)
    values, labels = _stack_labels([maps[i] for i in order], grid, held is not None, workers)
    case = Case(grid, values, tuple(atlases[i].name for i in order), labels, held=held, workers=workers)
    return Loading(case, [atlases[i] for i in order], sorted(keys))


def load_images(loadings: Sequence[Loading], channels: Sequence[Source[Volume]], workers: Workers) -> None:
    """Give each case the target's channels, and those of its atlases if they have any."""
    cases = [loading.case for loading in loadings]

    def sampled() -> tuple[list[Array], list[tuple[Array, ...]]]:
        return (found := [*map(_foreground, cases)]), [*map(sample_points, found)]

    volume, (foregrounds, points) = workers.together(channels[0].read, sampled)
    targets = [np.empty((len(channels), *case.shape), np.int16) for case in cases]
    scales: list[list[Scale]] = [[] for _ in loadings]
    for c, source in enumerate(channels):
        volume = source.read() if c else volume
        for n, loading in enumerate(loadings):
            quantised = Quantised.of(volume, loading.case.grid, points[n])
            quantised.write(targets[n][c])
            scales[n].append(quantised.scale)
            if c == 0:
                blank = _blank_planes(volume, loading.case, targets[n][0], foregrounds[n])
                loading.case = replace(loading.case, blank=blank)
    del volume, foregrounds, quantised
    if all(target.min() == target.max() for target in targets):
        raise AtlasfuseError(f"{channels[0].name} is blank where the atlases have their structures.")
    places: dict[Atlas, list[tuple[int, int]]] = {}
    for n, loading in enumerate(loadings):
        imaged = [atlas for atlas in loading.atlases if atlas.images]
        loading.case = replace(loading.case, target=targets[n], hounsfield=scales[n][0].hounsfield)
        if imaged:
            loading.case = _with_room(loading.case, (len(imaged), *targets[n].shape))
        for i, atlas in enumerate(imaged):
            places.setdefault(atlas, []).append((n, i))

    def load(atlas: Atlas) -> None:
        for c, source in enumerate(atlas.images):
            volume = source.read()
            for n, i in places[atlas]:
                _place_image(loadings[n].case, i, c, volume, points[n], scales[n][c])

    workers.map(load, places, "Reading images")


def _with_room(case: Case, shape: tuple[int, ...]) -> Case:
    """For the atlases' images."""
    images = paged.zeros(shape, np.int16, case.held is not None)
    sketches = None if case.held is None else np.empty(_sketch(case, images[:, 0]).shape, np.int16)
    return replace(case, images=images, sketches=sketches)


def _sketch(case: Case, images: Array) -> Array:
    z, y, x = case.sketch_steps
    return images[..., ::z, ::y, ::x]


def _place_image(
    case: Case, atlas: int, c: int, image: Volume, points: tuple[Array, ...], like: Scale
) -> None:
    (target, images), codes = case.intensities(), case.codes[atlas]
    quantised = Quantised.of(image, case.grid, points, like)
    quantised.write(images[atlas, c], case.held)
    if c == 0 and case.sketches is not None:
        quantised._replace(array=_sketch(case, quantised.array)).write(case.sketches[atlas])
    if (missing := quantised.missing) is not None:
        # Where the target is empty too, as around a masked brain, background is a real vote.
        codes[missing & (codes == 0) & (target[c] > target[c].min())] = ABSTAIN


def _blank_planes(target: Volume, case: Case, boxed: Array, foreground: Array) -> Array | None:
    """The planes that have one value all through the scan. None unless most atlases label some of one."""
    whole, blank = target.on(target.grid.canonical()), np.zeros((3, max(case.shape)), bool)

    def search(axis: int) -> bool:
        side, labelled = case.grid.box_in(whole.grid)[axis], False
        planes, across = np.moveaxis(whole.array, axis, 0)[side], tuple({0, 1, 2} - {axis})
        if min(planes.shape[1:]) > 1:
            for i in np.flatnonzero(boxed.min(across) == boxed.max(across)):
                blank[axis, i] = not np.fmin.reduce(planes[i], None) < np.fmax.reduce(planes[i], None)
                if blank[axis, i] and not labelled and (inside := np.moveaxis(foreground, axis, 0)[i]).any():
                    codes = np.moveaxis(case.codes, axis + 1, 0)[i][:, inside]
                    labelled = ((codes != 0) & (codes != ABSTAIN)).mean(0).max() > 0.5
        if blank[axis, : len(planes)].all():  # a drawing, not a scan
            blank[axis] = labelled = False
        return labelled

    return blank if any(case.workers.map(search, (2, 1, 0))) else None


def load_views(cases: Sequence[Case], inputs: Inputs, workers: Workers) -> list[Case]:
    """For cases that hold no atlas's image: each with the target and a few of its atlases, to judge by."""
    imaged = {atlas.name: replace(atlas, images=atlas.images[:1]) for atlas in inputs.atlases if atlas.images}
    loadings = []
    for case in cases:
        chosen = [i for i, name in enumerate(case.names) if name in imaged][:_WITNESSES]
        names = tuple(case.names[i] for i in chosen or [0])
        few = replace(case, names=names, codes=paged.taken(case.codes, chosen or [0]))
        loadings.append(Loading(few, [imaged[case.names[i]] for i in chosen]))
    load_images(loadings, inputs.target[:1], workers)
    return [loading.case for loading in loadings]


def _foreground(case: Case) -> Array:
    foreground = np.zeros(case.shape, bool)
    case.workers.spans(
        lambda a, b: np.not_equal(case.codes[:, a:b].max(0), 0, out=foreground[a:b]), case.shape[0], 4
    )
    return foreground


def extent(atlas: Atlas) -> Source[Volume]:
    """The coverage of an atlas that records none: its image, for labels may be cropped to the structures."""
    grid = (atlas.images[0] if atlas.images else atlas.labels).grid
    return Source(atlas.name, grid, lambda: Volume(np.broadcast_to(True, grid.shape), grid))


def _outline_digest(labels: Volume) -> int:
    """Depends on where labels change, and not on their values or on how they were stored."""
    array = labels.on(labels.grid.canonical()).array
    return crc32(np.packbits(np.ascontiguousarray(array[1:] != array[:-1])), crc32(str(array.shape).encode()))


def _stack_labels(maps: list[Volume], grid: Grid, in_pages: bool, workers: Workers) -> tuple[Array, Array]:
    """The label values, and (N, Z, Y, X) codes."""
    large = None
    if any(labels.array.itemsize > 1 and labels.array.max() >= ABSTAIN for labels in maps):
        large = np.unique(np.concatenate([[0], *workers.map(lambda m: np.unique(m.array).astype(int), maps)]))
        if large.size > ABSTAIN:
            raise AtlasfuseError(f"the atlases have {large.size} labels; the limit is {ABSTAIN}.")
    stack = paged.zeros((len(maps), *grid.shape), CODE, in_pages)
    seen = np.zeros((len(maps), ABSTAIN), bool)

    def place(i: int) -> None:
        if overlap := maps[i].overlap(grid):
            (z, y, x), labels = overlap

            def slab(a: int, b: int) -> None:
                part = labels[a:b] if large is None else np.searchsorted(large, labels[a:b])
                _place(np.ascontiguousarray(part, CODE), (z.start + a, y.start, x.start), stack[i], seen[i])

            workers.slabs(slab, labels.shape)

    workers.map(place, range(len(maps)))
    seen[:, 0] = True
    present = np.flatnonzero(seen.any(0))
    if present[-1] >= present.size:
        codes = (np.cumsum(seen.any(0)) - 1).astype(CODE)
        workers.map(lambda labels: _recode(labels.ravel(), codes), stack)
    return present if large is None else large[present], stack


def _abstain_outside(atlas: Atlas, grid: Grid, labels: Array) -> None:
    covered = (atlas.coverage or extent(atlas)).read().on(grid).array
    if any(covered.strides) and not covered.all():
        labels[covered == 0] = ABSTAIN


def _without_blanks(case: Case, atlases: Sequence[Atlas], keys: Sequence[int]) -> Case:
    """Drop atlases with a blank image, and settle the order of those whose outlines are the same."""
    order, images = list(range(len(atlases))), case.images
    if images is not None:
        rows: Any = slice(None) if case.held is None else case.held
        blank = case.workers.map(lambda image: not any(np.ptp(c[rows]) for c in image), images)
        if all(blank):
            raise AtlasfuseError(f"{atlases[0].images[0].name} and all other atlas images are blank.")
        for atlas in (atlas for atlas, is_blank in zip(atlases, blank, strict=True) if is_blank):
            log.warning(
                "Atlas %s is blank: %s has one value. It is left out.", atlas.name, atlas.images[0].name
            )
        order = [i for i in order if not blank[i]]
    if len(set(keys)) < len(keys):
        ranks = case.workers.map(
            lambda i: (keys[i], 0 if images is None else crc32(images[i]), crc32(case.codes[i])),
            range(len(keys)),
        )
        order.sort(key=ranks.__getitem__)
    if order == list(range(len(atlases))):
        return case
    names = tuple(case.names[i] for i in order)
    images, sketches = (None if each is None else _reordered(each, order) for each in (images, case.sketches))
    return replace(case, names=names, codes=_reordered(case.codes, order), images=images, sketches=sketches)


def _reordered(stack: Array, order: Sequence[int]) -> Array:
    """`stack[order]` in place, because a second stack may not fit in memory."""
    held = list(range(len(stack)))
    for place, wanted in enumerate(order):
        if (now := held.index(wanted)) != place:
            displaced = stack[place].copy()
            paged.put(stack[place], stack[now])
            paged.put(stack[now], displaced)
            held[place], held[now] = held[now], held[place]
    return stack[: len(order)]


@kernel
def _place(labels: u16_3d, corner: Triple, out: u16_3d, seen: bool_1d) -> None:
    """Empty rows are not written, which would make their pages take memory."""
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            row, own, used = labels[z, y], out[corner[0] + z, corner[1] + y, corner[2] :], False
            for x in range(row.size):
                used |= row[x] != 0
            for x in range(row.size if used else 0):
                own[x] = row[x]
            for x in range(row.size if used else 0):
                if not seen[row[x]]:
                    seen[row[x]] = True


@kernel
def _recode(values: u16_1d, codes: u16_1d) -> None:
    for first in range(0, values.size, _RUN):
        part, used = values[first : first + _RUN], False
        for v in range(part.size):
            used |= part[v] != 0
        for v in range(part.size if used else 0):
            part[v] = codes[part[v]]
