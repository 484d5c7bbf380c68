"""Applies a network that has a prior: it looks only where that has structures, and at its candidates."""

import math
from collections.abc import Sequence

import numpy as np

from atlasfuse.core.volume import Array, bounding_box
from atlasfuse.learn.network.bands import LEAST, Band, Between, interpolated
from atlasfuse.learn.network.layers import Slices, framed
from atlasfuse.learn.network.model import Model, Plan
from atlasfuse.learn.network.prior import MOST, Prior, odds
from atlasfuse.learn.network.scans import Image, neighbours, points_of
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import LANES, load, multiply_add, splat, store, total
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, f64_1d, u16_3d
from atlasfuse.runtime.workers import Workers

_PROBED = 3  # of the network's voxels between two probes; the prior blurs any structure wider than that


def reach(prior: Prior, image: Image, plan: Plan) -> list[slice]:
    """The scan's voxels, along the network's axes, beyond which the prior has only background."""
    steps = _PROBED * image.stride
    points = points_of([np.arange(0, size, step) for size, step in zip(image.shape, steps, strict=True)])
    found = np.any(
        [prior.at(points, plan.axes, group).codes.any(-1) for group in range(len(plan.classes))], 0
    )
    sides = zip(bounding_box(found) or [slice(0, 1)] * 3, steps.tolist(), strict=True)
    return [
        slice(math.floor((side.start - 1) * step), math.ceil(side.stop * step) + 1) for side, step in sides
    ]


def hints(model: Model, prior: Prior, lattice: Sequence[Array], workers: Workers) -> Slices:
    """What the prior adds to each slice of the second level."""
    plan = model.plan
    slices, rows, columns = (axis[::n] for axis, n in zip(lattice, plan.levels[1].enter.stride, strict=True))

    def hint(z: float) -> Array:
        plane, points = framed(rows.size, columns.size, plan.widths[1]), points_of([[z], rows, columns])[:, 0]
        for group in range(len(plan.classes)):
            _embed(*prior.at(points, plan.axes, group), model.weights[f"hint{group}.matrix"], plane)
        return plane

    return workers.stream(hint, slices)


class Chooser:
    """A `Lister` of one group. The `voxels` of the scan lie at these `places` among the network's."""

    def __init__(
        self, model: Model, prior: Prior, group: int, voxels: Sequence[Array], places: Sequence[Array]
    ) -> None:
        self.prior, self.axes, self.group, self.voxels, self.places = (
            prior,
            model.plan.axes,
            group,
            voxels,
            places,
        )
        self.head = model.weights[f"head{group}.matrix"], model.weights[f"head{group}.bias"]
        assert self.head[0].shape[1] == LANES

    def __call__(self, planes: Between, z: int, rows: slice, out: Band) -> int:
        points = points_of([self.voxels[0][z, None], self.voxels[1][rows], self.voxels[2]])[:, 0]
        codes, shares = self.prior.at(points, self.axes, self.group)
        logits = np.empty(MOST, np.float32)
        return _choose(
            planes, self.places[1][rows], self.places[2], codes, odds(shares), *self.head, logits, out
        )


@kernel
def _embed(codes: u16_3d, shares: f32_3d, matrix: f32_2d, plane: f32_3d) -> None:
    for y in range(codes.shape[0]):
        for x in range(codes.shape[1]):
            for k in range(0, matrix.shape[1], LANES):
                vector = load(plane, (y + 1, x + 1, k), LANES)
                for n in range(MOST):
                    own = load(matrix, (np.int64(codes[y, x, n]), k), LANES)
                    vector = multiply_add(own, splat(shares[y, x, n], LANES), vector)
                store(plane, (y + 1, x + 1, k), vector)


@kernel
def _choose(
    planes: Between,
    rows: f64_1d,
    columns: f64_1d,
    codes: u16_3d,
    odds: f32_3d,
    matrix: f32_2d,
    bias: f32_1d,
    logits: f32_1d,
    out: Band,
) -> int:
    used = 0
    for y in range(rows.size):
        row = neighbours(rows[y], planes.shape[0])
        for x in range(columns.size):
            out.base[y, x], out.counts[y, x] = codes[y, x, 0], 0
            if odds[y, x, 1] == 1 and not codes[y, x, 1]:
                continue
            features = interpolated(planes, row, neighbours(columns[x], planes.shape[1]), 0)
            count, best = 0, np.float32(-np.inf)
            while count < MOST and (odds[y, x, count] > 1 or codes[y, x, count]):
                code = np.int64(codes[y, x, count])
                logit = total(features * load(matrix, (code, 0), LANES)) + bias[code]
                logits[count] = logit = logit + np.log(odds[y, x, count])
                if logit > best:
                    best, out.base[y, x] = logit, code
                count += 1
            first = used
            for n in range(count):
                if logits[n] > best + LEAST:
                    out.codes[used], out.scores[used] = codes[y, x, n], np.exp(logits[n] - best)
                    used += 1
            if used - first == 1:
                used = first
            out.counts[y, x] = used - first
    return used
