"""Applies a trained network to a scan, and lists each voxel's few likely labels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from atlasfuse.core.entries import concatenated
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Array, Box, Volume
from atlasfuse.learn.network import guided
from atlasfuse.learn.network.bands import LEAST, Band, Between, Lister, interpolated
from atlasfuse.learn.network.layers import Filter, Slices, features, framed, inside
from atlasfuse.learn.network.model import Model
from atlasfuse.learn.network.prior import MOST, Prior
from atlasfuse.learn.network.scans import Image, neighbours, points_of
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, largest, less, load, splat, store
from atlasfuse.runtime.jit.types import f32_2d, f64_1d
from atlasfuse.runtime.workers import Workers

_CONTEXT = 3  # voxels of the lowest level that are read around a box
_MOST = 6  # candidates in a voxel
_BAND = 8000  # voxels that are listed in one piece
_MIRRORED = 2_000_000  # up to so many voxels, a network that knows mirror images also looks at that


def predict(
    model: Model,
    channels: Sequence[Volume],
    workers: Workers,
    box: Box | None = None,
    prior: Prior | None = None,
) -> list[LabelScores]:
    """Each group's scores, on the canonical grid of the first channel or on a box of it."""
    plan, image = model.plan, Image(channels, model.plan)
    assert plan.guided == bool(prior)
    box = box or tuple(slice(0, size) for size in channels[0].grid.canonical().shape)
    wanted = [box[axis] for axis in plan.axes]
    covered, context = (guided.reach(prior, image, plan), 0) if prior else (wanted, _CONTEXT)
    lattice = [_axis(covered[a], image.shape[a], image.stride[a], plan.unit[a], context) for a in range(3)]
    voxels = [np.arange(side.start, side.stop) for side in wanted]
    places = [(voxels[a] - lattice[a][0]) / image.stride[a] for a in range(3)]
    listers: Sequence[Lister]
    logits: Iterator[list[Array]]
    if prior:
        hints = guided.hints(model, prior, lattice, workers)
        logits = (
            [plane] * len(plan.classes)
            for plane in features(model, _slices(image, lattice, workers), workers, hints)
        )
        listers = [guided.Chooser(model, prior, group, voxels, places) for group in range(len(plan.classes))]
    else:
        logits, listers = (
            _logits(model, image, lattice, workers),
            [partial(_listed, places)] * len(plan.classes),
        )
    listings = [_Listing([axis.size for axis in places], lister) for lister in listers]

    def windows() -> Iterator[tuple[int, list[Array], list[Array], float]]:
        window, reached = [next(logits)] * 2, 0
        for z, place in enumerate(places[0]):
            below, above, weight = neighbours(place, lattice[0].size)
            while reached < (above if weight else below):
                window, reached = [window[1], next(logits)], reached + 1
            yield z, window[below == reached], window[1], weight

    def list_slice(window: tuple[int, list[Array], list[Array], float]) -> int:
        z, lowers, uppers, weight = window
        for listing, lower, upper in zip(listings, lowers, uppers, strict=True):
            listing.add(z, lower, upper, weight, workers)
        return z

    for z in workers.stream(list_slice, windows()):
        if workers.progress:
            workers.progress("network", z + 1, places[0].size)
    return [listing.scores(plan.axes) for listing in listings]


def _axis(covered: slice, size: int, stride: float, unit: int, context: int) -> Array:
    """Where in the scan the network's voxels lie.

    The lattice is laid on the whole scan, so that a box only leaves out some of it.
    """
    count = math.ceil(size / stride - 1e-6)
    padded = math.ceil(count / unit) * unit
    origin = (stride - 1) / 2 - (padded - count) // 2 * stride
    low, high = (np.array([covered.start, covered.stop - 1]) - origin) / stride // unit
    first = int(np.clip(low - context, 0, padded // unit - 1)) * unit
    stop = int(np.clip((high + 1 + context) * unit, first + unit, padded))
    return origin + np.arange(first, stop) * stride


def _slices(image: Image, lattice: Sequence[Array], workers: Workers) -> Slices:
    def read(z: float) -> Array:
        values = np.moveaxis(image.at(points_of([[z], *lattice[1:]])[:, 0]), 0, -1)
        plane = framed(*values.shape)
        inside(plane)[...] = values
        return plane

    return workers.stream(read, lattice[0])


def _logits(model: Model, image: Image, lattice: Sequence[Array], workers: Workers) -> Iterator[list[Array]]:
    """For each of the network's slices, each group's logits."""
    plan, weights = model.plan, model.weights
    heads = [(weights[f"head{g}.matrix"], weights[f"head{g}.bias"]) for g in range(len(plan.classes))]
    slices = features(model, _slices(image, lattice, workers), workers, None)
    axis, small = plan.axes.index(2), math.prod(map(len, lattice)) <= _MIRRORED
    # Slices come in one order, so the mirror must lie within them.
    if plan.mirror and axis and small and all(all(pairs[1:]) for pairs in plan.mirror):
        flipped = [points[::-1] if own == axis else points for own, points in enumerate(lattice)]
        slices = _side_by_side(
            slices, features(model, _slices(image, flipped, workers), workers, None), axis - 1
        )
        heads = [
            (np.hstack([matrix, matrix[list(pairs)]]) / 2, (bias + bias[list(pairs)]) / 2)
            for (matrix, bias), pairs in zip(heads, plan.mirror, strict=True)
        ]
    filters = [Filter(matrix[..., None, None, None], bias) for matrix, bias in heads]
    return workers.stream(lambda plane: [apply([plane], workers) for apply in filters], slices)


def _side_by_side(plain: Slices, mirrored: Slices, axis: int) -> Slices:
    for one, other in zip(plain, mirrored, strict=True):
        inside(other)[...] = np.flip(inside(other), axis)
        yield np.concatenate([one, other], axis=2)


class _Listing:
    """One group's winners, and the candidates of the voxels that have several."""

    def __init__(self, shape: Sequence[int], lister: Lister) -> None:
        self.base, self.counts, self.lister = np.empty(shape, CODE), np.empty(shape, np.uint8), lister
        self.entries: list[list[tuple[Array, Array]]] = [[]] * shape[0]  # of each slice's bands

    def add(self, z: int, lower: Array, upper: Array, weight: float, workers: Workers) -> None:
        def band(first: int, stop: int) -> tuple[Array, Array]:
            base, counts = self.base[z, first:stop], self.counts[z, first:stop]
            out = Band(base, counts, *(np.empty(base.size * MOST + 1, kind) for kind in (CODE, np.float32)))
            used = self.lister(Between(lower, upper, weight, inside(lower).shape), z, slice(first, stop), out)
            return out.codes[:used].copy(), out.scores[:used].copy()

        self.entries[z] = workers.spans(band, self.base.shape[1], _BAND // self.base.shape[2] + 1)

    def scores(self, axes: Sequence[int]) -> LabelScores:
        base = np.ascontiguousarray(self.base.transpose(np.argsort(axes)))
        voxels = np.flatnonzero(self.counts.transpose(np.argsort(axes)))
        places = np.unravel_index(voxels, base.shape)
        listed = np.ravel_multi_index([places[axis] for axis in axes], self.base.shape)
        order = np.argsort(listed, kind="stable").astype(np.int32)
        rows = np.repeat(order, self.counts.ravel()[listed[order]])
        codes, scores = map(concatenated, zip(*itertools.chain(*self.entries), strict=True))
        return LabelScores.from_parts(base, voxels, [(rows, codes, scores)])


def _listed(places: Sequence[Array], planes: Between, _: int, rows: slice, out: Band) -> int:
    return _list(planes, places[1][rows], places[2], np.empty((1, planes.shape[2]), np.float32), out)


@step
def _drop_weakest(codes: Array, scores: Array, first: int, stop: int) -> None:
    weakest = first
    for e in range(first, stop):
        if scores[e] <= scores[weakest]:
            weakest = e
    for e in range(weakest, stop - 1):
        codes[e], scores[e] = codes[e + 1], scores[e + 1]


@kernel
def _list(planes: Between, rows: f64_1d, columns: f64_1d, logits: f32_2d, out: Band) -> int:
    """Interpolate the logits at each row and column, and list the candidates. Returns how many in all."""
    base, counts, codes, scores = out
    shape = planes.shape
    used = 0
    for y in range(rows.size):
        row = neighbours(rows[y], shape[0])
        for x in range(columns.size):
            column, best = neighbours(columns[x], shape[1]), -np.inf
            for k in range(0, logits.size, LANES):
                vector = interpolated(planes, row, column, k)
                store(logits, (0, k), vector)
                best = max(best, largest(vector))
            first, base[y, x] = used, 0
            for k in range(0, logits.size, LANES):
                code, likely = k, less(splat(best + LEAST, LANES), load(logits, (0, k), LANES))
                while likely:
                    if likely & 1:
                        codes[used], scores[used] = code, logits[0, code] - best
                        used += 1
                        if logits[0, code] == best:
                            base[y, x] = code
                        if used - first > _MOST:
                            _drop_weakest(codes, scores, first, used)
                            used -= 1
                    code, likely = code + 1, likely >> 1
            if used - first == 1:
                used = first
            for e in range(first, used):
                scores[e] = math.exp(scores[e])
            counts[y, x] = used - first
    return used
