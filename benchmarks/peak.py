"""How many float32 vector operations one core can do: multiply-adds that wait for nothing."""

import time

import numpy as np

from atlasfuse.jit import kernel
from atlasfuse.jit.simd import load, multiply_add, store
from atlasfuse.jit.types import f32_1d

WIDTH = 192  # twelve of the widest registers, which hides the instruction's latency


@kernel
def _spin(values: f32_1d, turns: int) -> None:
    total = load(values, (0,), WIDTH)
    for _ in range(turns):
        total = multiply_add(total, total, total)
    store(values, (0,), total)


def peak_operations_per_second(turns=200_000_000):
    """A multiply-add counts as one operation on each lane."""
    values = np.zeros(WIDTH, np.float32)
    _spin(values, 1)
    begun = time.thread_time()
    _spin(values, turns)
    return WIDTH * turns / (time.thread_time() - begun)
