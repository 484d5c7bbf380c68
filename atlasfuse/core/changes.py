"""Finds where runs of one label begin. Labels come in long runs, which are few."""

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import fetch, less

SPAN = 32


def run_bounds(flat: Array, width: int | None = None) -> Array:
    """Where each run starts, and then the size. Given the width of a row, no run leaves its row."""
    differs = np.empty(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=differs[1:-1])
    differs[:: width or max(flat.size, 1)] = True
    return np.flatnonzero(differs)


@step
def changes(codes: Array, first: int) -> int:
    """Bit i is set if `codes[first + i]` differs from the code before it. `first` is at least 1."""
    if first + SPAN <= codes.size:
        here, before = fetch(codes, (first,), SPAN), fetch(codes, (first - 1,), SPAN)
        return less(here, before) | less(before, here)
    found = 0
    for v in range(first, codes.size):
        found |= int(codes[v] != codes[v - 1]) << (v - first)
    return found
