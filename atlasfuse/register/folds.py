"""Finishing a displacement field: it fades to nothing at its edges, and nowhere turns space inside out."""

import numpy as np

from atlasfuse.core.volume import Array, Box, bounding_box, grow_box
from atlasfuse.register.filters import padded, smoothed
from atlasfuse.register.transform import Transform, mapped_box, scaling, whole
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, if_greater, load, splat, store
from atlasfuse.runtime.jit.types import f32_3d, f32_4d

_LEAST = 0.02  # of its volume that any part of space keeps


def faded(transform: Transform, box: Box, shape: tuple[int, ...]) -> Transform:
    """The displacements in `box` of a grid of this shape, falling to 0 around it unless the grid ends first.

    ITK takes a field to be 0 beyond its nodes, so other programs then see the map that we see.
    """
    used, needed = (mapped_box(transform.lattice, each) for each in (box, whole(shape)))
    shifts = transform.shifts[(slice(None), *(slice(0, side.stop) for side in used))]
    before = []
    for axis, side in enumerate(needed, 1):
        size, rims = (
            shifts.shape[axis],
            [np.abs(shifts[axis - 1].take(end, axis - 1)).max() for end in (0, -1)],
        )
        lengths = [int(2 * rim) + 4 for rim in rims]
        at = np.arange(max(min(side.start, 0), -lengths[0]), min(max(side.stop, size), size + lengths[1]))
        ramp = np.clip(np.minimum(1 + at / lengths[0], 1 - (at - size + 1) / lengths[1]), 0, 1)
        if len(at) > size:
            shifts = shifts.take(np.clip(at, 0, size - 1), axis) * ramp.astype(np.float32).reshape(
                -1, *[1] * (3 - axis)
            )
        before.append(-at[0])
    return Transform(transform.matrix, np.ascontiguousarray(shifts), scaling(1, before) @ transform.lattice)


def unfolded(transform: Transform) -> Transform:
    """Smoothed just where it folds, and ever more widely until it no longer does."""
    shifts = transform.shifts.copy()
    box = whole(transform.nodes)
    for done in range(300):
        part = shifts[(slice(None), *box)]
        squeezed = jacobians(part) < _LEAST
        if (found := bounding_box(squeezed)) is None:
            if box == whole(transform.nodes):
                break
            box = whole(transform.nodes)
            continue
        share = np.minimum(smoothed(squeezed, [1 + done / 20] * 3) * np.float32(12 + done), 1)
        part += share * (smoothed(part, [0.8] * 3) - part)
        found = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, found, strict=True))
        box = grow_box(found, [6 + done // 4] * 3, transform.nodes)
    return Transform(transform.matrix, shifts, transform.lattice)


def folded_share(transform: Transform) -> float:
    return float(np.mean(jacobians(transform.shifts) <= 0))


def jacobians(shifts: Array) -> Array:
    """At each node, the least Jacobian determinant of the eight cells that meet there."""
    width = shifts.shape[3]
    framed = np.pad(shifts, [(0, 0), (0, 0), (0, 0), (1, padded(width) - width + 1)], "edge")
    out = np.empty((*shifts.shape[1:3], padded(width)), np.float32)
    _jacobians(framed, out)
    return out[..., :width]


@step
def _edge(shifts: Array, start: tuple[int, int, int], end: tuple[int, int, int], part: int) -> Vector:
    return load(shifts, (part, end[0], end[1], end[2]), LANES) - load(
        shifts, (part, start[0], start[1], start[2]), LANES
    )


@kernel
def _jacobians(shifts: f32_4d, out: f32_3d) -> None:
    one = splat(1, LANES)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(0, out.shape[2], LANES):
                least = splat(np.inf, LANES)
                for corner in range(8):
                    i, j, k = corner >> 2, corner >> 1 & 1, corner & 1
                    low, high = (max(z + i - 1, 0), y, x + 1), (min(z + i, out.shape[0] - 1), y, x + 1)
                    a = (
                        one + _edge(shifts, low, high, 0),
                        _edge(shifts, low, high, 1),
                        _edge(shifts, low, high, 2),
                    )
                    low, high = (z, max(y + j - 1, 0), x + 1), (z, min(y + j, out.shape[1] - 1), x + 1)
                    b = (
                        _edge(shifts, low, high, 0),
                        one + _edge(shifts, low, high, 1),
                        _edge(shifts, low, high, 2),
                    )
                    low, high = (z, y, x + k), (z, y, x + k + 1)
                    c = (
                        _edge(shifts, low, high, 0),
                        _edge(shifts, low, high, 1),
                        one + _edge(shifts, low, high, 2),
                    )
                    volume = a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2])
                    volume += a[2] * (b[0] * c[1] - b[1] * c[0])
                    least = if_greater(least, volume, volume, least)
                store(out, (z, y, x), least)
