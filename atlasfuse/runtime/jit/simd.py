"""Explicit vectors, for the few loops that the compiler cannot arrange well by itself.

A vector lives in registers and has +, - and *; one of float32 has / too, and one of integers, which wrap
round, has & and |. `lanes` must be a constant; LLVM splits a vector that is wider than the processor's.
The bodies here say what each operation means; in a kernel, the instructions in `jit.vectors` stand in for
them. Nothing checks bounds.
"""

import math
from typing import Any

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit.types import elements

LANES = 16  # float32 in a cache line, and in the widest registers
Vector = Any
Index = tuple[Any, ...]


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Zeros that start on a cache line, so that loading a vector touches as few lines as it can."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


class _Lanes(np.ndarray):
    """A value, as a register is: `a += b` leaves another name for `a` as it was."""

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return NotImplemented

    __isub__ = __imul__ = __itruediv__ = __iand__ = __ior__ = __iadd__


def held(like: Array, size: int) -> Array:
    """Room, not cleared, for a few elements of an array's type. Indexed by constants, it is registers."""
    return np.zeros(size, like.dtype)


def fetch(array: Array, index: Index, lanes: int) -> Vector:
    """`lanes` consecutive elements from `index` on, in the array's own type."""
    return elements(array, index, lanes).copy().view(_Lanes)


def load(array: Array, index: Index, lanes: int) -> Vector:
    """`lanes` consecutive elements from `index` on, as float32."""
    return elements(array, index, lanes).astype(np.float32).view(_Lanes)


def store(array: Array, index: Index, vector: Vector) -> None:
    """Write a vector into an array of its type from `index` on."""
    elements(array, index, len(vector))[:] = vector


def move(source: Array, index: Index, destination: Array, to: Index, lanes: int) -> None:
    """Copy `lanes` consecutive elements between arrays of one type."""
    store(destination, to, elements(source, index, lanes))


def prefetch(array: Array, index: Index) -> None:
    """Ask for the cache line of an element, which need not exist."""


def splat(value: Any, lanes: int) -> Vector:
    return np.full(lanes, value, np.float32).view(_Lanes)


def splat_like(vector: Vector, value: Any) -> Vector:
    return np.full(len(vector), value).astype(vector.dtype).view(_Lanes)


def convert(vector: Vector, dtype: Any) -> Vector:
    """To the nearest value of another type. Integers that do not fit wrap round; floats must fit."""
    return (np.rint(vector) if vector.dtype.kind == "f" else vector).astype(dtype)


def bits(vector: Vector) -> Vector:
    """Of float32, as int32. Positive numbers keep their order."""
    return vector.view(np.int32)


def pair_products(a: Vector, b: Vector) -> Vector:
    """The int32 sums of neighbouring products of int16. One instruction on x86."""
    products = a.astype(np.int32) * b
    return products[::2] + products[1::2]


def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    return a * b + c


def magnitude(vector: Vector) -> Vector:
    return np.abs(vector)


def inverse_root(vector: Vector) -> Vector:
    return 1 / np.sqrt(vector)


def if_greater(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    return np.asarray(np.where(a > b, then, otherwise)).view(_Lanes)


def if_equal(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    return np.asarray(np.where(a == b, then, otherwise)).view(_Lanes)


def less(a: Vector, b: Vector) -> int:
    """Bit i is set where lane i of `a` is less than that of `b`."""
    return sum(1 << int(lane) for lane in np.flatnonzero(a < b))


def lowest_bit(number: int) -> int:
    """The place of the first bit that is set, as by `less`."""
    return (number & -number).bit_length() - 1


def rotate(vector: Vector) -> Vector:
    """Each lane takes the next one's value, and the last takes the first's."""
    return np.roll(vector, -1)


def alternate(vector: Vector, first: int) -> Vector:
    """Every second lane. `first` is a constant, 0 or 1."""
    return vector[first::2]


def weave(a: Vector, b: Vector, first: int) -> Vector:
    """Every second lane of `a`, each followed by the same lane of `b`."""
    return np.stack([a[first::2], b[first::2]], 1).ravel().view(_Lanes)


def fold(a: Vector, b: Vector) -> Vector:
    """The sums of neighbouring lanes: those of `a`, then those of `b`."""
    return np.concatenate([a, b]).reshape(-1, 2).sum(1, a.dtype).view(_Lanes)


def largest(vector: Vector) -> Any:
    return np.asarray(vector).max()


def smallest(vector: Vector) -> Any:
    return np.asarray(vector).min()


def total(vector: Vector) -> Any:
    return np.asarray(vector).sum(dtype=vector.dtype)
