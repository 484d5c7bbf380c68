"""The connected pieces of every structure in a map of codes, found at once from its runs."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import i64_1d, u16_1d


@dataclass(frozen=True, eq=False)
class Pieces:
    """Voxels that touch, if only at a corner, are of one piece. Each run of background is a piece."""

    starts: Array  # (R,) the first flat voxel of each run along the last axis
    owners: Array  # (R,) its piece
    codes: Array  # (P,) of each piece
    sizes: Array  # (P,) in voxels

    @classmethod
    def of(cls, code_map: Array) -> "Pieces":
        _, height, width = code_map.shape
        changes = np.ones(code_map.shape, bool)
        np.not_equal(code_map[..., 1:], code_map[..., :-1], out=changes[..., 1:])
        bounds = np.append(np.flatnonzero(changes), code_map.size)
        codes, roots = code_map.ravel()[bounds[:-1]], np.arange(bounds.size - 1)
        _join(
            bounds,
            codes,
            np.searchsorted(bounds, np.arange(0, code_map.size + 1, width)),
            height,
            width,
            roots,
        )
        is_root = roots == np.arange(roots.size)
        owners = (np.cumsum(is_root) - 1)[roots]
        return cls(bounds[:-1], owners, codes[is_root], np.bincount(owners, np.diff(bounds)).astype(int))

    def at(self, voxels: Array) -> Array:
        """The piece of each flat voxel."""
        return self.owners[np.searchsorted(self.starts, voxels, "right") - 1]

    def largest(self, count: int) -> Array:
        """The size of the largest piece of each of `count` codes."""
        sizes = np.zeros(count, int)
        np.maximum.at(sizes, self.codes, self.sizes)
        return sizes


@kernel
def _join(bounds: i64_1d, codes: u16_1d, firsts: i64_1d, height: int, width: int, roots: i64_1d) -> None:
    """`firsts` has the first run of each row. Leaves in `roots` the first run of each run's piece."""
    for row in range(firsts.size - 1):
        y = row % height
        if y:
            _join_rows(bounds, codes, firsts, row, row - 1, width, roots)
        if row >= height:
            for below in range(max(y - 1, 0), min(y + 2, height)):
                _join_rows(bounds, codes, firsts, row, row - height - y + below, width, roots)
    for run in range(roots.size):
        roots[run] = roots[roots[run]]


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
