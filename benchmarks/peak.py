"""How many float32 vector operations one core can do: multiply-adds that wait for nothing."""

import time

import numpy as np

from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import load, multiply_add, store
from atlasfuse.runtime.jit.types import f32_1d

WIDTH = 64  # three such vectors fill twelve of the widest registers, which hides the instruction's latency


@kernel
def _spin(values: f32_1d, turns: int) -> None:
    a, b, c = load(values, (0,), WIDTH), load(values, (1,), WIDTH), load(values, (2,), WIDTH)
    for _ in range(turns):
        a, b, c = multiply_add(a, a, a), multiply_add(b, b, b), multiply_add(c, c, c)
    store(values, (0,), a + b + c)


def peak_operations_per_second(turns=200_000_000):
    """A multiply-add counts as one operation on each lane."""
    values = np.zeros(WIDTH + 2, np.float32)
    _spin(values, 1)
    begun = time.thread_time()
    _spin(values, turns)
    return 3 * WIDTH * turns / (time.thread_time() - begun)
