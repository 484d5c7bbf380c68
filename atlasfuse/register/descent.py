"""Gradient ascent on local correlation: many small, smooth steps, each composed with the field so far."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.register.correlation import add_forces, add_moments, derive
from atlasfuse.register.filters import filtered, padded, smoothed
from atlasfuse.register.sampling import Mapping, Rows
from atlasfuse.register.scan import Lattice
from atlasfuse.register.transform import Transform, all_rows, resample, scaling, widening
from atlasfuse.register.view import View
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import LANES, aligned, inverse_root, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_2d
from atlasfuse.runtime.workers import Workers

# Standard deviations of smoothing.
WINDOW = 0.0, 0.4  # in nodes: widens each node's window, at the last level and at the others
FLUID = 3.0, 2.0  # in voxels: of each step, up to FINE voxels across the structures, and beyond
ELASTIC = 0.7  # in voxels: of the whole field, after each step
FINE = 64
RATE = 0.9  # the length of the first steps, in voxels
MOMENTUM, FORGETTING = 0.6, 0.1  # of Adam's two running means
DAMPING = 1.5  # of the typical force: weaker ones take shorter steps
NOISE = 5e-6  # a variance that means nothing, in images from 0 to 1
STEPS, WORK = (10, 20), 1.4e6  # as many steps as visit so many voxels, within these bounds
REACH = 0.13, 8  # a share of the structures' size, but at most so many voxels
_SLAB, _THINNEST = 100_000, 4  # the voxels that one thread adds up, and the fewest planes
_NODES = 4096 * LANES  # that one thread steps


class Level:
    """Two scans on one lattice, and the nodes that hold the displacements between them."""

    @staticmethod
    def reach(size: float, edge: float) -> float:
        """How far around the structures the images count, as a share of their size."""
        return min(REACH[0], REACH[1] * edge / size)

    def __init__(self, view: View, lattice: Lattice, start: Transform, *, last: bool) -> None:
        target, atlas, zone = view.target, view.atlas, view.zone
        self.lattice, self.fluid = lattice, FLUID[bool(zone.size > FINE * lattice.edge)]
        # Thick slices are far enough apart for a node each.
        stride = np.where(target.spatial & (lattice.spacing < 1.5 * lattice.edge), 2, 1)
        nodes = np.array(lattice.shape) // stride + (stride > 1)
        nodes[2] = padded(nodes[2])
        self.spacing = lattice.spacing * stride
        self.to_nodes = scaling(1 / stride)
        self.start = start.on_nodes(self.to_nodes @ np.linalg.inv(lattice.matrix), nodes.tolist())
        self.shifts = self.start.shifts
        self.importance = zone.importance(
            self.start.after(np.linalg.inv(self.start.lattice)),
            self.start.nodes,
            self.reach(zone.size, lattice.edge),
        )
        width = padded(lattice.shape[2] + 1)
        self.fixed = aligned((len(target.channels), *lattice.shape[:2], width))
        self.fixed[..., : lattice.shape[2]] = target.sample(Transform(np.eye(4)), lattice)
        self.fixed[..., lattice.shape[2] :] = np.nan
        self.framed = aligned((len(self.fixed), lattice.shape[0] + 2, lattice.shape[1], width))
        self.framed[...] = np.nan
        self.images, to_images = atlas.level(lattice.edge)
        self.matrix = to_images @ start.matrix @ lattice.matrix
        self.basis = self.matrix[:3, :3] * stride
        self.rows = all_rows(self.to_nodes, lattice.shape)
        self._narrow_rows(stride)
        self.widen = [None, None, widening(self.to_nodes, nodes[2], width)]
        self.halved, planes = bool(stride[2] == 2), max(_SLAB // self.fixed[0, 0].size, _THINNEST)
        self.slabs = [
            (first, first + planes, aligned((6, LANES + 2 * nodes[2])))
            for first in range(0, lattice.shape[0], planes)
        ]
        # Kept from step to step, for fresh pages would cost more than the sums.
        self.sums, self.pulls = aligned((6, *nodes)), aligned((3, *nodes))
        # Along an axis with a node on every voxel, the window needs the neighbouring nodes.
        self.window = np.where(
            stride > 1, WINDOW[not last], np.minimum(0.7 * lattice.edge / lattice.spacing, 0.7)
        )

    def _narrow_rows(self, stride: Array) -> None:
        """Leave out the ends of each row that are of no importance."""
        used = self.importance > 0
        first, last = used.argmax(2), used.shape[2] - used[..., ::-1].argmax(2)
        ends = (
            np.stack([np.maximum(first - 1, 0) * stride[2] // LANES * LANES, last * stride[2]], 2)
            * used.max(2)[..., None]
        )
        self.rows.spans[...] = np.minimum(ends, self.lattice.shape[2])[
            np.ix_(self.rows.z.astype(int), self.rows.y.astype(int))
        ]

    def polarities(self) -> tuple[float, ...]:
        """For each channel: 1 if edges run the same way in both scans, and -1 if all are inverted."""
        mapping, found = self._mapping(self.shifts), []
        for channel in range(len(self.images)):
            sums = smoothed(self._moments(channel, mapping), 2 * self.lattice.edge / self.spacing)
            either, signed = (self._derive(sums, gains)[0] for gains in ((1, 0), (0, 1)))
            found.append(round(signed / either, 3) if either > 0 else 1.0)
        return tuple(found)

    def forces(self, shifts: Array) -> Array:
        """The derivative of the squared correlations by a step of each node along each axis, in voxels."""
        mapping, pulls = self._mapping(shifts), self.pulls
        pulls[...] = 0
        for channel in range(len(self.images)):
            terms = self._derive(self._moments(channel, mapping), (1, 0))[1]
            terms = filtered(smoothed(terms, self.window), self.widen)
            self._add_up(add_forces, channel, 0, terms, out=pulls)
        return pulls

    def _mapping(self, shifts: Array) -> Mapping:
        return Mapping(self.matrix, self.basis, filtered(shifts, self.widen), self.rows)

    def _moments(self, channel: int, mapping: Mapping) -> Array:
        resample(self.images[channel, None], mapping, self.framed[channel, None, 1:-1])
        self.sums[...] = 0
        self._add_up(add_moments, channel, 1, out=self.sums)
        return smoothed(self.sums, self.window)

    def _add_up(
        self, add: Callable[..., None], channel: int, first_plane: int, *more: Array, out: Array
    ) -> None:
        """From voxels to nodes, reading `framed` from this plane on. Slabs that share nodes take turns."""

        def add_slab(slab: tuple[int, int, Array]) -> None:
            first, stop, scratch = slab
            fixed, moving = self.fixed[channel, first:stop], self.framed[channel, first + first_plane :]
            rows = Rows(self.rows.z[first:stop], self.rows.y, self.rows.spans[first:stop])
            add(fixed, moving, rows, *more, self.halved, scratch, out)

        for turn in range(min(len(self.slabs), 2)):
            Workers.current().map(add_slab, self.slabs[turn::2])

    def _derive(self, sums: Array, gains: tuple[float, float]) -> tuple[float, Array]:
        terms = np.empty_like(sums[:3])
        flat = sums.reshape(6, -1), self.importance.ravel(), NOISE, gains, terms.reshape(3, -1)
        return sum(Workers.current().spans(partial(derive, *flat), self.importance.size, _NODES)), terms

    def ascend(self) -> Transform:
        shifts, edge, floor = self.shifts, self.lattice.edge, 0.0
        state, update = aligned((4, shifts[0].size)), aligned(shifts.shape)
        stepping = Mapping(np.eye(4), np.eye(3), update, all_rows(np.eye(4), self.start.nodes))
        ratio, steps = edge / self.spacing, int(np.clip(WORK / math.prod(self.lattice.shape), *STEPS))
        for done in range(steps):
            forces = smoothed(self.forces(shifts), self.fluid * ratio).reshape(3, -1)
            floor = floor or DAMPING**2 * float(np.square(forces[:, ::7]).mean()) + 1e-20
            lengths = RATE * min(1, 2 * (steps - done) / steps) * ratio
            scales, forgetting = edge / self.lattice.spacing, max(1 / (done + 1), FORGETTING)
            settings = (*scales,), (*lengths,), MOMENTUM, forgetting, floor
            advance = partial(_advance, forces, *settings, state, update.reshape(3, -1))
            Workers.current().spans(advance, forces.shape[1], _NODES)
            shifts = resample(shifts, stepping, np.empty_like(shifts), extend=True)
            shifts += update
            shifts = smoothed(shifts, ELASTIC * ratio)
        self.shifts = shifts
        return Transform(self.start.matrix, shifts, self.start.lattice)


@kernel
def _advance(
    forces: f32_2d,
    scales: tuple[float, float, float],
    lengths: tuple[float, float, float],
    momentum: float,
    forgetting: float,
    floor: float,
    state: f32_2d,
    update: f32_2d,
    first: int,
    stop: int,
) -> None:
    """Adam's step. The three axes share one running mean of the squared force, so none is favoured."""
    for v in range(first, stop, LANES):
        squared = splat(0, LANES)
        for axis in range(3):
            force = load(forces, (axis, v), LANES) * splat(scales[axis], LANES)
            squared = multiply_add(force, force, squared)
            store(
                state,
                (axis, v),
                multiply_add(load(state, (axis, v), LANES) - force, splat(momentum, LANES), force),
            )
        before = load(state, (3, v), LANES)
        squared = multiply_add(squared - before, splat(forgetting, LANES), before)
        store(state, (3, v), squared)
        scale = inverse_root(squared + splat(floor, LANES))
        for axis in range(3):
            store(update, (axis, v), load(state, (axis, v), LANES) * scale * splat(lengths[axis], LANES))
