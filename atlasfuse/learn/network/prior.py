"""Where the atlases put each structure on the template, as a scan sees it through its registration.

Among many structures that look alike, a network spends its training on learning where it is. One that is
told so needs only to learn the borders, and to choose among a few labels at each voxel.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.core.entries import joined, merged, normalised
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.learn.network.scans import neighbours
from atlasfuse.register.transform import Transform, cells, mapped
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_4d, f64_2d, i32_1d, u16_1d, u16_2d
from atlasfuse.runtime.workers import Workers

MOST = 8  # candidates at a point
_RARE = 0.003  # the share that a label counts as having where no atlas puts it


class Candidates(NamedTuple):
    """(..., MOST) each. Unused places come last, with code 0 and no share."""

    codes: Array
    shares: Array


def tallied(ballots: Sequence[Array], to_cells: Array) -> dict[str, Array]:
    """From each group's (N, Z, Y, X) codes, on cells to which `to_cells` takes the template's indices."""
    arrays = {"to_cells": to_cells, "shape": np.array(ballots[0].shape[1:])}
    for group, codes in enumerate(ballots):
        ranked = np.sort(codes.reshape(len(codes), -1).T, axis=1)
        new = np.ones(ranked.shape, bool)
        new[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
        firsts = np.flatnonzero(new)
        arrays[f"starts{group}"] = np.append(0, np.cumsum(new.sum(1))).astype(np.int32)
        arrays[f"codes{group}"] = ranked.ravel()[firsts].astype(CODE)
        arrays[f"shares{group}"] = (np.diff(firsts, append=ranked.size) / len(codes)).astype(np.float32)
    return arrays


class _Way(NamedTuple):
    to_nodes: f64_2d
    shifts: f32_4d
    to_cells: f64_2d
    shape: tuple[int, int, int]


class Prior:
    """`arrays` are from `tallied`. `transform` takes a scan's canonical indices to the template's."""

    def __init__(self, arrays: Mapping[str, Array], transform: Transform) -> None:
        self._arrays = arrays
        to_cells = arrays["to_cells"] @ transform.matrix @ np.linalg.inv(transform.lattice)
        shifts = np.ascontiguousarray(transform.shifts, np.float32)
        self._way = _Way(
            np.ascontiguousarray(transform.lattice), shifts, to_cells, (*arrays["shape"].tolist(),)
        )

    def at(self, points: Array, axes: Sequence[int], group: int) -> Candidates:
        """At (3, ...) indices of the scan, which count along these canonical axes."""
        flat = np.ascontiguousarray(points[np.argsort(axes)].reshape(3, -1), np.float32)
        codes, shares = (np.zeros((flat.shape[1], MOST), kind) for kind in (CODE, np.float32))
        starts, listed, held = (self._arrays[f"{name}{group}"] for name in ("starts", "codes", "shares"))
        tally, seen = np.zeros(np.iinfo(CODE).max + 1, np.float32), np.empty(np.iinfo(CODE).max + 2, CODE)
        _gather(self._way, starts, listed, held, flat, tally, seen, codes, shares)
        return Candidates(*(each.reshape(*points.shape[1:], MOST) for each in (codes, shares)))

    def joined(self, scores: LabelScores, codes: Array, corner: Array, cell: Array) -> "Prior":
        """Of one group: half this prior and half `scores`, averaged over cells of so many voxels.

        The scores start at this `corner` of the scan, and `codes` takes theirs to ours. Their background
        goes to whatever else this prior has there, for they may be of only some structures.
        """
        shape, to_scan = -(-np.array(scores.base.shape) // cell), cells(cell, corner)

        def slab(first: int, stop: int) -> list[Array]:
            places = np.indices((stop - first, *shape[1:]), np.float32).reshape(3, -1)
            places[0] += first
            own = self.at(mapped(to_scan, places), (0, 1, 2), 0)
            return _halves(own, scores.planes(first * cell[0], stop * cell[0]), codes, cell)

        starts, listed, held = joined(
            Workers.current().slabs(slab, [shape[0], cell[0], *scores.base.shape[1:]])
        )
        table: dict[str, Array] = {
            "starts0": starts.astype(np.int32),
            "codes0": listed,
            "shares0": normalised(starts, held),
        }
        return Prior({"to_cells": np.linalg.inv(to_scan), "shape": shape, **table}, Transform(np.eye(4)))


def _halves(own: Candidates, scores: LabelScores, codes: Array, cell: Array) -> list[Array]:
    """The starts, codes and weights of the cells that cover some scores, as in `Prior.joined`."""
    shape = -(-np.array(scores.base.shape) // cell)
    places = (
        np.arange(size, dtype=np.int32) // n for size, n in zip(scores.base.shape, cell.tolist(), strict=True)
    )
    owners = np.ravel_multi_index(np.ix_(*places), shape).astype(np.int32).ravel()
    sure = scores.base.ravel().copy()
    sure[scores.voxels] = 0
    inside, listed = np.flatnonzero(sure), np.flatnonzero(scores.codes)
    parts = [
        (owners[inside], codes[sure[inside]], np.ones(inside.size, np.float32)),
        (owners[scores.voxels[scores.rows[listed]]], codes[scores.codes[listed]], scores.scores[listed]),
    ]
    sizes, every = np.bincount(owners), np.arange(shape.prod(), dtype=np.int32)
    rest = np.maximum(sizes - sum(np.bincount(rows, held, sizes.size) for rows, _, held in parts), 0)
    rows, slots = np.nonzero(own.shares)
    listed, shares = own.codes[rows, slots], own.shares[rows, slots]
    others = shares * ((listed == 0) | ~np.isin(listed, codes))
    room = np.bincount(rows, others, sizes.size)
    weights = shares * sizes[rows] + others * (rest / np.maximum(room, 1e-30))[rows]
    parts.append((every[rows], listed, weights.astype(np.float32)))
    empty = every[(room == 0) & (rest > 0)]
    parts.append((empty, np.zeros(empty.size, CODE), rest[empty].astype(np.float32)))
    return merged(every.size, parts)


def odds(shares: Array) -> Array:
    """What the prior multiplies the network's odds of a candidate by."""
    return 1 + shares / np.float32(_RARE)


@step
def _mapped(matrix: Array, z: float, y: float, x: float, axis: int) -> float:
    return matrix[axis, 0] * z + matrix[axis, 1] * y + matrix[axis, 2] * x + matrix[axis, 3]


@step
def _cell(way: _Way, z: float, y: float, x: float) -> tuple[float, float, float]:
    nodes, shifts = way.to_nodes, way.shifts
    z, y, x = nodes[0, 0] * z + nodes[0, 3], nodes[1, 1] * y + nodes[1, 3], nodes[2, 2] * x + nodes[2, 3]
    z0, z1, up = neighbours(z, shifts.shape[1])
    y0, y1, down = neighbours(y, shifts.shape[2])
    x0, x1, right = neighbours(x, shifts.shape[3])
    for i, a in ((z0, 1 - up), (z1, up)):
        for j, b in ((y0, 1 - down), (y1, down)):
            for k, c in ((x0, 1 - right), (x1, right)):
                plane, row, column, weight = np.uint64(i), np.uint64(j), np.uint64(k), a * b * c
                z += weight * shifts[0, plane, row, column]
                y += weight * shifts[1, plane, row, column]
                x += weight * shifts[2, plane, row, column]
    onward = way.to_cells
    return _mapped(onward, z, y, x, 0), _mapped(onward, z, y, x, 1), _mapped(onward, z, y, x, 2)


@kernel
def _gather(
    way: _Way,
    starts: i32_1d,
    listed: u16_1d,
    held: f32_1d,
    points: f32_2d,
    tally: f32_1d,
    seen: u16_1d,
    codes: u16_2d,
    shares: f32_2d,
) -> None:
    """Interpolates the shares of the eight cells around each point, and keeps the largest."""
    depth, height, width = way.shape
    for v in range(points.shape[1]):
        z, y, x = _cell(way, np.float64(points[0, v]), np.float64(points[1, v]), np.float64(points[2, v]))
        z0, z1, up = neighbours(z, depth)
        y0, y1, down = neighbours(y, height)
        x0, x1, right = neighbours(x, width)
        count = 0
        for i, a in ((z0, 1 - up), (z1, up)):
            for j, b in ((y0, 1 - down), (y1, down)):
                first = (i * height + j) * width + x0
                border, stop = starts[np.uint64(first + 1)], starts[np.uint64(first + 1 + x1 - x0)]
                # Above 0, so that a code that was seen has a tally.
                left_weight, right_weight = a * b * (1 - right) + 1e-9, a * b * right + 1e-9
                for e in range(starts[np.uint64(first)], stop):
                    code = seen[np.uint64(count)] = listed[np.uint64(e)]
                    count += tally[code] == 0
                    tally[code] += held[np.uint64(e)] * (left_weight if e < border else right_weight)
        while count > MOST:
            weakest = 0
            for n in range(count):
                if tally[seen[n]] < tally[seen[weakest]]:
                    weakest = n
            count -= 1
            tally[seen[weakest]], seen[weakest] = 0, seen[count]
        for n in range(count):
            codes[v, n], shares[v, n] = seen[n], tally[seen[n]]
            tally[seen[n]] = 0
