"""The connected pieces of every structure in a map of codes, found at once from its runs."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.changes import run_bounds
from atlasfuse.core.entries import joined, ranges
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import i64_1d, u16_1d
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True, eq=False)
class Pieces:
    """Voxels that touch, if only at a corner, are of one piece. Each run of background is a piece."""

    bounds: Array  # (R + 1,) the first flat voxel of each run along the last axis, and the end
    owners: Array  # (R,) its piece
    codes: Array  # (P,) of each piece
    sizes: Array  # (P,) in voxels

    @classmethod
    def of(cls, code_map: Array) -> "Pieces":
        (_, height, width), size = code_map.shape, code_map[0].size

        def runs(first: int, stop: int) -> tuple[Array, ...]:
            flat = code_map[first:stop].ravel()
            bounds = run_bounds(flat, width)
            firsts = np.searchsorted(bounds, np.arange(0, flat.size + 1, width))
            return firsts, bounds[:-1] + first * size, flat[bounds[:-1]]

        workers = Workers.current()
        firsts, starts, codes = joined(workers.slabs(runs, code_map.shape))
        bounds, roots = np.append(starts, code_map.size), np.arange(starts.size)

        def join(first: int, stop: int, within: bool = True) -> int:
            _join(bounds, codes, firsts, (first, stop, height, width), within, roots)
            return first

        for seam in workers.slabs(join, code_map.shape)[1:]:
            join(seam - 1, seam + 1, within=False)
        sizes, own_codes = np.zeros(starts.size, np.int64), np.empty_like(codes)
        count = _number(bounds, codes, roots, own_codes, sizes)
        return cls(bounds, roots, own_codes[:count], sizes[:count])

    def at(self, voxels: Array) -> Array:
        """The piece of each flat voxel."""
        return self.owners[np.searchsorted(self.bounds, voxels, "right") - 1]

    def voxels(self, chosen: Array) -> tuple[Array, Array]:
        """The flat voxels of the marked pieces, ascending, and the piece of each."""
        runs = np.flatnonzero(chosen[self.owners])
        lengths = self.bounds[runs + 1] - self.bounds[runs]
        return ranges(self.bounds[runs], lengths), np.repeat(self.owners[runs], lengths)

    def largest(self, count: int) -> Array:
        """The size of the largest piece of each of `count` codes."""
        sizes = np.zeros(count, int)
        np.maximum.at(sizes, self.codes, self.sizes)
        return sizes


@kernel
def _join(
    bounds: i64_1d,
    codes: u16_1d,
    firsts: i64_1d,
    slab: tuple[int, int, int, int],
    within: bool,
    roots: i64_1d,
) -> None:
    """Links the runs that touch between a slab's planes and, if so asked, within each. Links lead backward.

    `firsts` has the first run of each row.
    """
    first, stop, height, width = slab
    for row in range(first * height, stop * height):
        y = row % height
        if y and within:
            _join_rows(bounds, codes, firsts, row, row - 1, width, roots)
        if row >= (first + 1) * height:
            for below in range(max(y - 1, 0), min(y + 2, height)):
                _join_rows(bounds, codes, firsts, row, row - height - y + below, width, roots)


@kernel
def _number(bounds: i64_1d, codes: u16_1d, roots: i64_1d, own_codes: u16_1d, sizes: i64_1d) -> int:
    """Turns the links into the numbers of the pieces, and returns how many there are."""
    count = 0
    for run in range(roots.size):
        if roots[run] == run:
            roots[run], own_codes[count] = count, codes[run]
            count += 1
        else:
            roots[run] = roots[roots[run]]
        sizes[roots[run]] += bounds[run + 1] - bounds[run]
    return count


@step
def _join_rows(
    bounds: Array, codes: Array, firsts: Array, row: int, other: int, width: int, roots: Array
) -> None:
    offset, first = (row - other) * width, firsts[other]
    for run in range(firsts[row], firsts[row + 1]):
        while bounds[first + 1] + offset < bounds[run]:
            first += 1
        for near in range(first, firsts[other + 1] if codes[run] else 0):
            if bounds[near] + offset > bounds[run + 1]:
                break
            if codes[near] == codes[run]:
                a, b = _root(roots, run), _root(roots, near)
                roots[max(a, b)] = min(a, b)


@step
def _root(roots: Array, run: int) -> int:
    while roots[run] != run:
        roots[run] = roots[roots[run]]
        run = roots[run]
    return run
