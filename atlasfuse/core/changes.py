"""Finds where runs of one code begin, a vector at a time. Labels come in long runs."""

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import step
from atlasfuse.runtime.jit.simd import fetch, less

SPAN = 32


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
