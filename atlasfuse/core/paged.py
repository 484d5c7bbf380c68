"""Large arrays that take memory only where they are not 0, and are ordinary arrays to all who read them.

The system gives a page of memory when it is first written. Fine scans have many rows far from any structure,
so their stacks are kept in small pages, and zeros are never written.
"""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import u8_1d
from atlasfuse.runtime.workers import Workers

LARGE = 1 << 27  # voxels in a stack; below this, large pages save more time than small ones do memory
_CHUNK = 256  # bytes that are compared at once


def zeros(shape: Sequence[int], dtype: Any, paged: bool) -> Array:
    if not paged:
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError from None
    with suppress(AttributeError, OSError):  # a system without large pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, pages)


def is_paged(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def put(out: Array, values: Array) -> None:
    """`out[:] = values`, of one shape and type."""
    if is_paged(out):
        _put_changes(np.ascontiguousarray(values).ravel().view(np.uint8), out.ravel().view(np.uint8))
    else:
        out[:] = values


def copied(volume: Array) -> Array:
    """In C order, and in pages if a usual number of such volumes would make a large stack."""
    put(out := zeros(volume.shape, volume.dtype, 20 * volume.size >= LARGE), volume)
    return out


def taken(stack: Array, chosen: Sequence[int]) -> Array:
    """`stack[chosen]`, in C order."""
    out = zeros((len(chosen), *stack.shape[1:]), stack.dtype, is_paged(stack) and stack.flags.c_contiguous)
    Workers.current().map(lambda i: put(out[i], stack[chosen[i]]), range(len(out)))
    return out


@kernel
def _put_changes(values: u8_1d, out: u8_1d) -> None:
    for first in range(0, values.size, _CHUNK):
        new, old, changed = values[first : first + _CHUNK], out[first : first + _CHUNK], False
        for i in range(new.size):
            changed |= new[i] != old[i]
        for i in range(new.size if changed else 0):
            old[i] = new[i]
