"""The intervening-contour covariance, built so that it is one for any contour map.

    W(x, x') = max(0, 1 - |x - x'|^2 / reach^2) exp(-(strongest contour between x and x') / rho)
    K = B B^T, where B is W with rows of unit length

Eq. 6 as printed, cut off at 20 pixels, has negative eigenvalues: Cholesky fails, and solving it anyway
destroys the segmentation.

Vectors hold one row of `LANES` values for each strip: a run of that many voxels along the last axis that
touches the region. W is kept in steps of 1/255, a byte for each voxel and neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.masks import dilated
from atlasfuse.core.volume import Array, bounding_box, grow_box
from atlasfuse.errors import UsageError
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, aligned, if_greater, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i64_1d, u8_1d, u8_3d
from atlasfuse.runtime.workers import Workers

STEPS = 255
MAX_NEIGHBORS = 4000


def neighborhood(spacing: Sequence[float], reach: float) -> tuple[Array, Array]:
    """(O, 3) offsets within reach, and their tapers. An infinite spacing keeps an axis out."""
    radius = np.minimum(reach / np.array(spacing), 64).astype(int)
    offsets = np.argwhere(np.ones(2 * radius + 1, bool)) - radius
    tapers = 1 - ((offsets * np.where(radius, spacing, 0) / reach) ** 2).sum(1)
    kept = tapers * STEPS >= 0.5
    if kept.sum() > MAX_NEIGHBORS:
        raise UsageError(
            f"a reach of {reach:g} mm takes in more than {MAX_NEIGHBORS} voxels here. Use a smaller --reach."
        )
    return offsets[kept], tapers[kept].astype(np.float32)


def faces_crossed(offset: Sequence[int]) -> list[tuple[int, ...]]:
    """(axis, z, y, x) of each face on the line from a voxel to the one at `offset`, known by the voxel
    before it. A line and its reverse cross the same faces, even through corners."""
    forward = tuple(offset) >= (0, 0, 0)
    at, line = ([0, 0, 0], offset) if forward else (list(offset), [-n for n in offset])
    faces = []
    for _, axis in sorted(((k + 0.5) / abs(n), axis) for axis, n in enumerate(line) for k in range(abs(n))):
        at[axis] -= line[axis] < 0
        faces.append((axis, *at))
        at[axis] += line[axis] > 0
    return faces


def affinities(contours: Array, region: Array, rho: float, radius: Sequence[int], workers: Workers) -> Array:
    """(3, Z, Y, X) uint8 exp(-contour / rho), or 0 at a face that leaves the region; padded by `radius`."""
    z, y, x = region.shape
    padded = np.zeros((3, z + 2 * radius[0], y + 2 * radius[1], x + 2 * radius[2] + LANES), np.uint8)
    own = padded[:, radius[0] :, radius[1] :, radius[2] :][:, :z, :y, :x]
    walled = np.pad(region, (0, 1))

    def fill(a: int, b: int) -> None:
        beyond = walled[a + 1 : b + 1, :y, :x], walled[a:b, 1:, :x], walled[a:b, :y, 1:]
        for axis in range(3):
            steps = np.rint(np.exp(contours[axis, a:b] / np.float32(-rho)) * STEPS)
            own[axis, a:b] = steps * (region[a:b] & beyond[axis])

    workers.spans(fill, z, 4)
    return padded


@dataclass(frozen=True, eq=False)
class Covariance:
    """K over the voxels of a region."""

    shape: tuple[int, ...]  # of the volume
    strips: Array  # (S, 3) the first voxel of each strip, in C order
    offsets: Array  # (O, 3) of the neighbours
    weights: Array  # (S, O, LANES) uint8 W
    scales: Array  # (S, LANES) float32 one over the length of W's rows; 0 outside the region

    @classmethod
    def build(
        cls,
        contours: Array,
        region: Array,
        spacing: Sequence[float],
        rho: float,
        reach: float,
        workers: Workers,
    ) -> Covariance:
        """From the (3, Z, Y, X) contours between each voxel and the next along each axis."""
        offsets, tapers = neighborhood(spacing, reach)
        radius = offsets.max(0)
        faces = affinities(contours, region, rho, radius, workers)
        inside = np.pad(region, [(0, 0), (0, 0), (0, -region.shape[2] % LANES)])
        inside = inside.reshape(*region.shape[:2], -1, LANES)
        used = inside.view(np.uint64).any(-1)
        strips = np.argwhere(used) * [1, 1, LANES]
        lines = [faces_crossed(offset) for offset in offsets.tolist()]
        crossed = np.array([face for line in lines for face in line], np.int64).reshape(-1, 4) @ faces.strides
        starts = np.cumsum([0, *map(len, lines)])
        places = (strips + radius) @ faces.strides[1:]
        weights = aligned((len(strips), len(offsets), LANES), np.uint8)
        scales = np.empty((len(strips), LANES), np.float32)

        def weigh(a: int, b: int) -> None:
            row = np.empty(len(offsets) * LANES, np.float32)
            _weigh(faces.ravel(), places[a:b], crossed, starts, tapers, row, weights[a:b], scales[a:b])

        workers.spans(weigh, len(strips), 4096)
        return cls(region.shape, strips, offsets, weights, scales * inside[used])

    @cached_property
    def _numbers(self) -> Array:
        """The number of the strip at each place, or -1."""
        numbers = np.full((*self.shape[:2], -(-self.shape[2] // LANES)), -1, np.int32)
        numbers[tuple((self.strips // [1, 1, LANES]).T)] = np.arange(len(self.strips))
        return numbers

    def voxels(self, chosen: Array) -> Array:
        """(n, LANES) the flat voxels of these strips. Those outside the region mean nothing."""
        return np.ravel_multi_index(tuple(self.strips[chosen].T), self.shape)[:, None] + np.arange(LANES)

    def around(self, voxels: Array, values: Array, margin: Sequence[int]) -> tuple[Array, Array]:
        """The strips within a margin of some flat voxels of the region, and their values as a vector."""
        rows, x = np.divmod(voxels, self.shape[2])
        rows *= self._numbers.shape[2]
        marked = np.zeros(self._numbers.shape, bool)
        for shift in {*range(-margin[2], margin[2], LANES), margin[2]}:
            marked.ravel()[rows + np.clip(x + shift, 0, self.shape[2] - 1) // LANES] = True
        box = grow_box(bounding_box(marked) or (), (*margin[:2], 0), marked.shape)
        chosen = self._numbers[box][dilated(marked[box], margin[:2])]
        chosen = chosen[chosen >= 0].astype(np.int64)
        ranks = np.empty(len(self.strips), np.int64)
        ranks[chosen] = np.arange(chosen.size)
        vector = np.zeros((chosen.size, LANES), np.float32)
        vector[ranks[self._numbers.ravel()[rows + x // LANES]], x % LANES] = values
        return chosen, vector

    def products(self, chosen: Array) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Functions that multiply a vector by B and by K, with only these strips' rows and columns of B."""
        strips, scales, radius = self.strips[chosen], self.scales[chosen], self.offsets.max(0)
        radius[2] = -(-radius[2] // LANES) * LANES
        corner = strips.min(0) - radius
        shape = strips.max(0) + radius + [1, 1, LANES] - corner
        strides = np.array([shape[1] * shape[2], shape[2], 1])
        places, shifts = (strips - corner) @ strides, self.offsets @ strides
        dense = aligned((int(shape.prod()),))

        def times_w(vector: Array) -> Array:
            out = np.empty_like(vector)
            _multiply(self.weights, chosen, places, shifts, vector, dense, out)
            return out

        def times_b(vector: Array) -> Array:
            return scales * times_w(vector)

        return times_b, lambda vector: times_b(times_w(scales * vector))


@kernel
def _weigh(
    faces: u8_1d,
    places: i64_1d,
    crossed: i64_1d,
    starts: i64_1d,
    tapers: f32_1d,
    row: f32_1d,
    weights: u8_3d,
    scales: f32_2d,
) -> None:
    for s in range(places.size):
        for o in range(tapers.size):
            weakest = splat(STEPS, LANES)
            for f in range(starts[o], starts[o + 1]):
                face = load(faces, (places[s] + crossed[f],), LANES)
                weakest = if_greater(weakest, face, face, weakest)
            store(row, (o * LANES,), weakest * splat(tapers[o], LANES))
        for o in range(tapers.size):
            for lane in range(LANES):
                weights[s, o, lane] = np.int32(row[o * LANES + lane] + np.float32(0.5))
        squares = splat(0, LANES)
        for o in range(tapers.size):
            weight = load(weights, (s, o, 0), LANES)
            squares = multiply_add(weight, weight, squares)
        store(scales, (s, 0), squares)
        for lane in range(LANES):
            scales[s, lane] = 1 / np.sqrt(scales[s, lane])


@step
def _add(weights: u8_3d, strip: int, o: int, dense: f32_1d, place: int, total: Vector) -> Vector:
    return multiply_add(load(weights, (strip, o, 0), LANES), load(dense, (place,), LANES), total)


@kernel
def _multiply(
    weights: u8_3d, chosen: i64_1d, places: i64_1d, shifts: i64_1d, vector: f32_2d, dense: f32_1d, out: f32_2d
) -> None:
    for s in range(chosen.size):
        store(dense, (places[s],), load(vector, (s, 0), LANES))
    half = shifts.size // 2
    for s in range(chosen.size):
        strip, place = chosen[s], places[s]
        # Two sums, so that neither waits for the other. The neighbourhood is symmetric about its middle.
        before, after = splat(0, LANES), _add(weights, strip, half, dense, place, splat(0, LANES))
        for o in range(half):
            shift = shifts[o]
            before = _add(weights, strip, o, dense, place + shift, before)
            after = _add(weights, strip, 2 * half - o, dense, place - shift, after)
        store(out, (s, 0), before + after)
