"""Applies a trained network to a scan, and lists each voxel's few likely labels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Array, Box, Volume
from atlasfuse.learn.network.layers import Filter, Slices, features, framed, inside
from atlasfuse.learn.network.model import Model
from atlasfuse.learn.network.scans import Image, neighbours
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, largest, less, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import Triple, f32_1d, f32_2d, f32_3d, f64_1d, u8_1d, u16_1d, u16_2d
from atlasfuse.runtime.workers import Workers

_CONTEXT = 3  # voxels of the lowest level that are read around a box
_MOST = 6  # candidates in a voxel
_LEAST = math.log(0.005)  # a candidate's probability, as a share of the winner's
_MIRRORED = 2_000_000  # up to so many voxels, a network that knows mirror images also looks at that


def predict(
    model: Model, channels: Sequence[Volume], workers: Workers, box: Box | None = None
) -> list[LabelScores]:
    """Each group's scores, on the canonical grid of the first channel or on a box of it."""
    plan, image = model.plan, Image(channels, model.plan)
    box = box or tuple(slice(0, size) for size in channels[0].grid.canonical().shape)
    lattice, places = [], []
    for own, axis in enumerate(plan.axes):
        points, wanted = _axis(box[axis], image.shape[own], image.stride[own], plan.unit[own])
        lattice.append(points)
        places.append(wanted)
    logits = _logits(model, image, lattice, workers)
    listings = [_Listing(places) for _ in plan.classes]
    window, reached = [next(logits)] * 2, 0
    for z, place in enumerate(places[0]):
        below, above, weight = neighbours(place, lattice[0].size)
        while reached < (above if weight else below):
            window, reached = [window[1], next(logits)], reached + 1
        for listing, lower, upper in zip(listings, window[below == reached], window[1], strict=True):
            listing.add(z, lower, upper, weight, workers)
        if workers.progress:
            workers.progress("network", z + 1, places[0].size)
    return [listing.scores(plan.axes, workers) for listing in listings]


def _axis(wanted: slice, size: int, stride: float, unit: int) -> tuple[Array, Array]:
    """Where in the scan the network's voxels lie, and where among them the wanted voxels do.

    The lattice is laid on the whole scan, so that a box only leaves out some of it.
    """
    count = math.ceil(size / stride - 1e-6)
    padded = math.ceil(count / unit) * unit
    origin = (stride - 1) / 2 - (padded - count) // 2 * stride
    places = (np.arange(wanted.start, wanted.stop) - origin) / stride
    first = int(np.clip(places[0] // unit - _CONTEXT, 0, padded // unit - 1)) * unit
    stop = int(np.clip((places[-1] // unit + 1 + _CONTEXT) * unit, first + unit, padded))
    return origin + np.arange(first, stop) * stride, places - first


def _slices(image: Image, lattice: Sequence[Array]) -> Slices:
    points = np.array(np.meshgrid([0], *lattice[1:], indexing="ij"), np.float32)[:, 0]
    for z in lattice[0]:
        points[0] = z
        values = np.moveaxis(image.at(points), 0, -1)
        plane = framed(*values.shape)
        inside(plane)[...] = values
        yield plane


def _logits(model: Model, image: Image, lattice: Sequence[Array], workers: Workers) -> Iterator[list[Array]]:
    """For each of the network's slices, each group's logits."""
    plan, weights = model.plan, model.weights
    heads = [(weights[f"head{g}.matrix"], weights[f"head{g}.bias"]) for g in range(len(plan.classes))]
    slices = features(model, _slices(image, lattice), workers)
    axis, small = plan.axes.index(2), math.prod(map(len, lattice)) <= _MIRRORED
    # Slices come in one order, so the mirror must lie within them.
    if plan.mirror and axis and small and all(all(pairs[1:]) for pairs in plan.mirror):
        flipped = [points[::-1] if own == axis else points for own, points in enumerate(lattice)]
        slices = _side_by_side(slices, features(model, _slices(image, flipped), workers), axis - 1)
        heads = [
            (np.hstack([matrix, matrix[list(pairs)]]) / 2, (bias + bias[list(pairs)]) / 2)
            for (matrix, bias), pairs in zip(heads, plan.mirror, strict=True)
        ]
    filters = [Filter(matrix[..., None, None, None], bias) for matrix, bias in heads]
    return ([apply([plane], workers) for apply in filters] for plane in slices)


def _side_by_side(plain: Slices, mirrored: Slices, axis: int) -> Slices:
    for one, other in zip(plain, mirrored, strict=True):
        inside(other)[...] = np.flip(inside(other), axis)
        yield np.concatenate([one, other], axis=2)


class _Listing:
    """One group's winners, and the candidates of the voxels that have several."""

    def __init__(self, places: Sequence[Array]) -> None:
        self.rows, self.columns = places[1:]
        self.base = np.empty([axis.size for axis in places], CODE)
        self.counts = np.empty(self.base.shape, np.uint8)
        self.entries: list[tuple[Array, Array]] = []

    def add(self, z: int, lower: Array, upper: Array, weight: float, workers: Workers) -> None:
        def band(first: int, stop: int) -> tuple[Array, Array]:
            base, counts = self.base[z, first:stop], self.counts[z, first:stop].ravel()
            codes, scores = (np.empty(base.size * _MOST + 1, kind) for kind in (CODE, np.float32))
            rows, scratch = self.rows[first:stop], np.empty((1, lower.shape[2]), np.float32)
            shape = inside(lower).shape
            used = _list(
                lower, upper, weight, shape, rows, self.columns, scratch, base, counts, codes, scores
            )
            return codes[:used].copy(), scores[:used].copy()

        rows = 2_000_000 // (self.columns.size * lower.shape[2]) + 1
        self.entries += workers.spans(band, self.rows.size, rows)

    def scores(self, axes: Sequence[int], workers: Workers) -> LabelScores:
        base = np.ascontiguousarray(self.base.transpose(np.argsort(axes)))
        voxels = np.flatnonzero(self.counts.transpose(np.argsort(axes)))
        places = np.unravel_index(voxels, base.shape)
        listed = np.ravel_multi_index([places[axis] for axis in axes], self.base.shape)
        order = np.argsort(listed, kind="stable").astype(np.int32)
        rows = np.repeat(order, self.counts.ravel()[listed[order]])
        codes, scores = map(np.concatenate, zip(*self.entries, strict=True))
        return LabelScores.from_parts(base, voxels, [(rows, codes, scores)], workers)


@step
def _between(a: Vector, b: Vector, weight: float) -> Vector:
    return multiply_add(b - a, splat(weight, LANES), a)


@step
def _bilinear(plane: Array, row: tuple[int, int, float], column: tuple[int, int, float], k: int) -> Vector:
    y0, y1, x0, x1 = row[0] + 1, row[1] + 1, column[0] + 1, column[1] + 1
    top = _between(load(plane, (y0, x0, k), LANES), load(plane, (y0, x1, k), LANES), column[2])
    bottom = _between(load(plane, (y1, x0, k), LANES), load(plane, (y1, x1, k), LANES), column[2])
    return _between(top, bottom, row[2])


@step
def _drop_weakest(codes: Array, scores: Array, first: int, stop: int) -> None:
    weakest = first
    for e in range(first, stop):
        if scores[e] <= scores[weakest]:
            weakest = e
    for e in range(weakest, stop - 1):
        codes[e], scores[e] = codes[e + 1], scores[e + 1]


@kernel
def _list(
    lower: f32_3d,
    upper: f32_3d,
    weight: float,
    shape: Triple,
    rows: f64_1d,
    columns: f64_1d,
    logits: f32_2d,
    base: u16_2d,
    counts: u8_1d,
    codes: u16_1d,
    scores: f32_1d,
) -> int:
    """Interpolate the logits at each row and column, and list the candidates. Returns how many in all."""
    used = 0
    for y in range(rows.size):
        row = neighbours(rows[y], shape[0])
        for x in range(columns.size):
            column, best = neighbours(columns[x], shape[1]), -np.inf
            for k in range(0, logits.size, LANES):
                vector = _bilinear(lower, row, column, k)
                if weight > 0:
                    vector = _between(vector, _bilinear(upper, row, column, k), weight)
                store(logits, (0, k), vector)
                best = max(best, largest(vector))
            first, base[y, x] = used, 0
            for k in range(0, logits.size, LANES):
                code, likely = k, less(splat(best + _LEAST, LANES), load(logits, (0, k), LANES))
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
            counts[y * columns.size + x] = used - first
    return used
