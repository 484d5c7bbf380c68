"""The kernels of the discrete steps: scores of many shifts at once, and belief propagation among blocks."""

from typing import Annotated

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, if_greater, largest, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, f32_4d, i64_1d

i8_1d = Annotated[Array, np.int8, 1]

LEVELS = 100  # of a scene in bytes, for a value of 1
BARRED = -1e30  # the score of a shift that may not be taken
STRETCH = 2  # the most by which the shifts of neighbouring blocks may differ, in voxels along each axis


def in_bytes(scene: Array) -> Array:
    """Floats would make every load cross a cache line, which halves the speed. A spare vector follows."""
    out = np.zeros(scene.size + LANES, np.int8)
    _round(scene.ravel(), out)
    return out


@kernel
def _round(values: f32_1d, out: i8_1d) -> None:
    most = np.float32(127)
    for v in range(values.size):
        value = values[v] * np.float32(LEVELS)
        out[v] = np.int32(np.rint(most if value > most else value if value > -most else -most))


@kernel
def cut_blocks(template: f32_1d, origins: i64_1d, taps: i64_1d, weights: f32_2d) -> None:
    """weights[b, t] is template[origins[b] + taps[t]], for a scene in bytes."""
    for block in range(origins.size):
        for tap in range(taps.size):
            weights[block, tap] = template[np.uint64(origins[block] + taps[tap])] / np.float32(LEVELS)


@kernel
def correlate(
    image: i8_1d, origins: i64_1d, taps: i64_1d, weights: f32_2d, rows: i64_1d, out: f32_3d
) -> None:
    """out[b, r, i] is the sum over t of weights[b, t] image[origins[b] + taps[t] + rows[r] + i]."""
    last = rows.size - 1
    for block in range(origins.size):
        if not weights[block].any():
            out[block] = 0
            continue
        for r in range(0, rows.size, 4):
            s, t, u = min(r + 1, last), min(r + 2, last), min(r + 3, last)
            at_a, at_b, at_c, at_d = rows[r], rows[s], rows[t], rows[u]
            a = b = c = d = splat(0, LANES)
            for tap in range(taps.size):
                at, weight = origins[block] + taps[tap], splat(weights[block, tap], LANES)
                a = multiply_add(weight, load(image, (at + at_a,), LANES), a)
                b = multiply_add(weight, load(image, (at + at_b,), LANES), b)
                c = multiply_add(weight, load(image, (at + at_c,), LANES), c)
                d = multiply_add(weight, load(image, (at + at_d,), LANES), d)
            store(out, (block, r, 0), a)
            store(out, (block, s, 0), b)
            store(out, (block, t, 0), c)
            store(out, (block, u, 0), d)


@step
def _greater(a: Vector, b: Vector) -> Vector:
    return if_greater(a, b, a, b)


@step
def _relax(source: Array, first: int, count: int, stride: int, penalty: float, out: Array) -> None:
    """Along one axis of the shifts, the best score within reach, less the penalty times the squared gap."""
    near, far = splat(penalty, LANES), splat(4 * penalty, LANES)
    for v in range(first, first + count, LANES):
        one = _greater(load(source, (v - stride,), LANES), load(source, (v + stride,), LANES))
        two = _greater(load(source, (v - 2 * stride,), LANES), load(source, (v + 2 * stride,), LANES))
        store(out, (v,), _greater(load(source, (v,), LANES), _greater(one - near, two - far)))


@kernel
def propagate(
    beliefs: f32_4d,
    barred: f32_1d,
    plane: int,
    penalties: tuple[float, float, float],
    trust: float,
    scratch: f32_2d,
) -> None:
    """To (A, N, B, shifts) beliefs, add `trust` times the messages from both sides along the second axis.

    A row of `scratch` has room for the shifts and STRETCH planes of them on either side. There are 3 + N
    rows, and the first two are BARRED.
    """
    length, count, margin = beliefs.shape[1], beliefs.shape[3], STRETCH * plane
    passed, other, carried, sums = scratch[0], scratch[1], scratch[2], scratch[3:]
    for a in range(beliefs.shape[0]):
        for b in range(beliefs.shape[2]):
            sums[:length, :count] = 0
            for direction in (1, -1):
                carried[:count] = 0
                for done in range(length - 1):
                    n = done if direction > 0 else length - 1 - done
                    best = splat(BARRED, LANES)
                    for v in range(0, count, LANES):
                        score = (
                            load(beliefs, (a, n, b, v), LANES)
                            + load(carried, (v,), LANES)
                            + load(barred, (v,), LANES)
                        )
                        best = _greater(best, score)
                        store(passed, (margin + v,), score)
                    _relax(passed, margin, count, plane, penalties[0], other)
                    _relax(other, margin, count, LANES, penalties[1], passed)
                    _relax(passed, margin, count, 1, penalties[2], other)
                    best, lowest = splat(largest(best), LANES), splat(-1e4, LANES)
                    for v in range(0, count, LANES):
                        message = _greater(load(other, (margin + v,), LANES) - best, lowest)
                        store(carried, (v,), message)
                        store(sums, (n + direction, v), load(sums, (n + direction, v), LANES) + message)
            for n in range(length):
                for v in range(0, count, LANES):
                    own = load(beliefs, (a, n, b, v), LANES)
                    store(
                        beliefs,
                        (a, n, b, v),
                        multiply_add(splat(trust, LANES), load(sums, (n, v), LANES), own),
                    )
