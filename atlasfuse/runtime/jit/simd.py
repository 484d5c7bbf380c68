"""Explicit vectors, for the few loops that the compiler cannot arrange well by itself.

A vector lives in registers and has +, -, * and /. `lanes` must be a constant; LLVM splits a vector that
is wider than the processor's. The bodies here say what each operation means; in a kernel, the
instructions in `jit.vectors` stand in for them. Nothing checks bounds.
"""

from typing import Any

import numpy as np

from atlasfuse.runtime.arrays import Array

LANES = 16  # float32 in a cache line, and in the widest registers
Vector = Any
Index = tuple[Any, ...]


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Zeros that start on a cache line, so that loading a vector touches as few lines as it can."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def load(array: Array, index: Index, lanes: int) -> Vector:
    """`lanes` consecutive elements from `index` on, as float32."""
    return array.ravel()[np.ravel_multi_index(index, array.shape) :][:lanes].astype(np.float32)


def store(array: Array, index: Index, vector: Vector) -> None:
    """Write a vector into a float32 array from `index` on."""
    array.ravel()[np.ravel_multi_index(index, array.shape) :][: len(vector)] = vector


def move(source: Array, index: Index, destination: Array, to: Index, lanes: int) -> None:
    """Copy `lanes` consecutive elements between arrays of one type."""
    store(destination, to, source.ravel()[np.ravel_multi_index(index, source.shape) :][:lanes])


def splat(value: Any, lanes: int) -> Vector:
    return np.full(lanes, value, np.float32)


def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    return a * b + c


def magnitude(vector: Vector) -> Vector:
    return np.abs(vector)


def inverse_root(vector: Vector) -> Vector:
    return 1 / np.sqrt(vector)


def if_greater(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    return np.where(a > b, then, otherwise)


def if_equal(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    return np.where(a == b, then, otherwise)


def less(a: Vector, b: Vector) -> int:
    """Bit i is set where lane i of `a` is less than that of `b`."""
    return sum(1 << int(lane) for lane in np.flatnonzero(a < b))


def rotate(vector: Vector) -> Vector:
    """Each lane takes the next one's value, and the last takes the first's."""
    return np.roll(vector, -1)


def fold(a: Vector, b: Vector) -> Vector:
    """The sums of neighbouring lanes: those of `a`, then those of `b`."""
    return np.concatenate([a, b]).reshape(-1, 2).sum(1)


def largest(vector: Vector) -> Any:
    return vector.max()


def total(vector: Vector) -> Any:
    return vector.sum()
