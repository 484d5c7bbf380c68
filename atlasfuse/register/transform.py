"""A map from one array's indices to another's: resampling through it, composing it and inverting it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array, Box
from atlasfuse.register.filters import Band, filtered, linear, padded
from atlasfuse.register.sampling import Mapping, Rows, Scratch, interpolate, mark_within, vote
from atlasfuse.runtime.workers import Workers

_SLAB_VOXELS = 2_000_000  # labels are resampled so many at a time, to bound the memory


def scaling(factors: Any, offset: Any = 0) -> Array:
    """The 4 x 4 matrix that multiplies by `factors` and then adds `offset`."""
    matrix = np.zeros(16)
    matrix[:15:5], matrix[3:15:4], matrix[15] = factors, offset, 1
    return matrix.reshape(4, 4)


def cells(factors: Any, first: Any = 0) -> Array:
    """From the indices of cells of so many voxels, which start at voxel `first`, to those of the voxels."""
    return scaling(factors, first + (np.asarray(factors) - 1) / 2)


def mapped(matrix: Array, points: Array) -> Array:
    """(3, ...) points after a 4 x 4 matrix."""
    matrix = matrix.astype(points.dtype)
    return np.array(
        [row[0] * points[0] + row[1] * points[1] + row[2] * points[2] + row[3] for row in matrix[:3]]
    )


def mapped_box(matrix: Array, box: Box) -> Box:
    """The smallest box that holds what `matrix` makes of `box`."""
    corners = np.array(list(itertools.product(*((side.start - 0.5, side.stop - 0.5) for side in box), [1])))
    ends = (matrix @ corners.T)[:3] + 0.5
    return tuple(
        map(
            slice,
            np.floor(ends.min(1) + 1e-6).astype(int).tolist(),
            np.ceil(ends.max(1) - 1e-6).astype(int).tolist(),
        )
    )


def whole(shape: Iterable[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def start_of(box: Box) -> Array:
    return np.array([side.start for side in box])


def all_rows(lattice: Array, shape: Sequence[int]) -> Rows:
    """The whole rows of a grid whose indices `lattice` takes to those of some nodes."""
    z, y = ((lattice[a, a] * np.arange(shape[a]) + lattice[a, 3]).astype(np.float32) for a in (0, 1))
    spans = np.zeros((*shape[:2], 2), np.int32)
    spans[..., 1] = shape[2]
    return Rows(z, y, spans)


def widening(lattice: Array, nodes: int, width: int) -> Band:
    """Interpolates a row of nodes at the voxels of such a grid's row, in whole vectors."""
    return linear(lattice[2, 3], lattice[2, 2], padded(width), nodes)


def resample(images: Array, mapping: Mapping, out: Array, *, extend: bool = False) -> Array:
    """Fill the spans of `out` from (C, Z, Y, X) images."""
    flat, width = images.reshape(len(images), -1), mapping.shifts.shape[3]
    Workers.current().slabs(
        lambda *planes: interpolate(flat, images.shape[1:], mapping, extend, planes, Scratch.of(width), out),
        out.shape[1:],
    )
    return out


@dataclass(frozen=True, eq=False)
class Transform:
    """Displaces an index, and then applies `matrix`.

    The displacements are held on nodes, in units of the nodes' own spacing. They are interpolated linearly,
    and those of the outermost nodes go on for ever.
    """

    matrix: Array  # 4 x 4
    shifts: Array = field(default_factory=lambda: np.zeros((3, 1, 1, 1), np.float32))  # (3, Z, Y, X)
    lattice: Array = field(default_factory=lambda: np.eye(4))  # from indices to nodes, without rotation

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.shifts.shape[1:]

    def then(self, matrix: Array) -> Transform:
        return Transform(matrix @ self.matrix, self.shifts, self.lattice)

    def after(self, matrix: Array) -> Transform:
        """The same map for other indices, which `matrix` takes to these without rotation."""
        return Transform(self.matrix @ matrix, self.shifts, self.lattice @ matrix)

    def on_nodes(self, lattice: Array, nodes: Sequence[int]) -> Transform:
        """The same map, as nearly as other nodes can hold it."""
        to_own = self.lattice @ np.linalg.inv(lattice)
        shifts = filtered(
            self.shifts, [linear(to_own[a, 3], to_own[a, a], nodes[a], self.nodes[a]) for a in range(3)]
        )
        return Transform(self.matrix, shifts / per_axis(np.diag(to_own)[:3]), lattice)

    def about(self, matrix: Array) -> Transform:
        """The same map on the nodes, with another matrix and the displacements that this leaves."""
        change = self.lattice @ np.linalg.solve(matrix, self.matrix) @ np.linalg.inv(self.lattice)
        nodes = np.indices(self.nodes, np.float32)
        return Transform(matrix, mapped(change, nodes + self.shifts) - nodes, self.lattice)

    def followed_by(self, other: Transform) -> Transform:
        """This map and then `other`, on the nodes of this one."""
        to_other = self.after(np.linalg.inv(self.lattice)).then(other.lattice)
        added = to_other.image(other.shifts, whole(self.nodes), extend=True)
        back = np.linalg.inv(to_other.matrix)
        back[:3, 3] = 0
        return Transform(other.matrix @ self.matrix, self.shifts + mapped(back, added), self.lattice)

    def inverse(self, lattice: Array, nodes: Sequence[int], rounds: int = 60) -> Transform:
        """The map back, on nodes among the indices that this one leads to."""
        back = Transform(np.linalg.inv(self.matrix), np.zeros((3, *nodes), np.float32), lattice)
        for _ in range(rounds):  # short steps converge even where the map stretches fourfold
            back.shifts[...] -= 0.45 * back.followed_by(self).shifts
        return back

    def origin_of(self, box: Box) -> Box:
        """A box of indices that holds all those which land in `box`."""
        reach = np.ceil(np.abs(self.shifts).max((1, 2, 3)) / np.abs(np.diag(self.lattice)[:3])).astype(int)
        sides = zip(mapped_box(np.linalg.inv(self.matrix), box), reach.tolist(), strict=True)
        return tuple(slice(side.start - margin, side.stop + margin) for side, margin in sides)

    def image(self, array: Array, box: Box, *, extend: bool = False) -> Array:
        """A float32 image, or a stack of them, interpolated linearly at the indices of `box`.

        The result is NaN where the image has no value; with `extend`, the image's edges go on for ever.
        """
        images = np.ascontiguousarray(array, np.float32).reshape(-1, *array.shape[-3:])
        out = resample(
            images, self.mapping(box), np.empty((len(images), *sizes_of(box)), np.float32), extend=extend
        )
        return out.reshape(*array.shape[:-3], *out.shape[1:])

    def labels(self, array: Array, box: Box) -> Array:
        """At each index of `box`, the label whose own mask interpolates highest; 0 outside the map."""
        out, flat = np.empty(sizes_of(box), array.dtype), np.ascontiguousarray(array, np.uint32).ravel()

        def slab(first: int, stop: int) -> None:
            part, planes = (
                np.empty(out[first:stop].shape, np.uint32),
                slice(box[0].start + first, box[0].start + stop),
            )
            vote(flat, array.shape, self.mapping((planes, *box[1:])), Scratch.of(padded(out.shape[2])), part)
            out[first:stop] = part

        Workers.current().spans(slab, len(out), max(1, _SLAB_VOXELS // out[0].size))
        return out

    def lands_in(self, shape: Sequence[int], box: Box) -> Array:
        """Which indices of `box` fall in an array of this shape."""
        out = np.empty(sizes_of(box), bool)
        mark_within(tuple(shape), self.mapping(box), Scratch.of(padded(out.shape[2])), out)
        return out

    def mapping(self, box: Box) -> Mapping:
        """As the kernels take it, for the voxels of `box`."""
        own, shape = self.after(scaling(1, start_of(box))), sizes_of(box)
        rows = all_rows(own.lattice, shape)
        if self.shifts.size == 3:
            shifts = np.repeat(self.shifts, padded(shape[2]), 3)
        else:
            low, high = sorted(rows.z[[0, -1]].tolist())
            first, last = (int(min(max(end, 0), self.nodes[0] - 1)) for end in (low, high + 1))
            band = widening(own.lattice, self.nodes[2], shape[2])
            shifts = filtered(self.shifts[:, first : last + 1], [None, None, band])
            rows.z[...] -= first
        return Mapping(own.matrix, own.matrix[:3, :3] / np.diag(own.lattice)[:3], shifts, rows)


def per_axis(values: Any) -> Array:
    """Three numbers, shaped to multiply (3, Z, Y, X) displacements."""
    return np.asarray(values, np.float32).reshape(3, 1, 1, 1)
