"""Integer vectors give what plain arithmetic gives, whichever instructions the processor has."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from atlasfuse.core.changes import SPAN, changes
from atlasfuse.runtime.jit import kernel, simd
from atlasfuse.runtime.jit.types import i16_1d, i32_2d, u16_1d

PROCESSORS = {
    "this": {},
    "python": {"NUMBA_DISABLE_JIT": "1"},
    "any": {"NUMBA_CPU_NAME": "generic"},
    "SSE2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"},
    "AVX2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx2"},
}


@kernel
def _exercise(values: i16_1d, codes: u16_1d, out: i32_2d) -> None:
    a, b = simd.fetch(values, (1,), 32), simd.fetch(values, (40,), 32)
    room = simd.held(values, 32)
    simd.store(room, (0,), simd.weave(a, b, 1))
    simd.store(out, (0, 0), simd.pair_products(a, b))
    simd.store(out, (1, 0), simd.convert(simd.fetch(room, (0,), 16), np.int32))
    simd.store(out, (2, 0), simd.convert(simd.alternate(a * b - a & b | simd.splat_like(a, 4), 1), np.int32))
    simd.store(out, (3, 0), simd.convert(-simd.load(values, (0,), 16) / simd.splat(4, 16), np.int32))
    simd.store(out, (4, 0), simd.bits(simd.load(values, (0,), 16)))
    simd.prefetch(values, (1 << 20,))
    out[5, 0], out[5, 1] = simd.smallest(a), simd.largest(simd.fetch(codes, (0,), 32))
    out[5, 2], out[5, 3] = simd.lowest_bit(changes(codes, 1)), changes(codes, 1 + SPAN)


def check():
    values = np.random.default_rng(0).integers(-32767, 32767, 80, np.int16)
    codes, out = np.repeat(np.array([3, 65535, 7, 2], np.uint16), [6, 20, 9, 4]), np.zeros((6, 16), np.int32)
    _exercise(values, codes, out)
    a, b = values[1:33], values[40:72]
    assert np.array_equal(out[0], (a.astype(int) * b).reshape(-1, 2).sum(1))
    assert np.array_equal(out[1, ::2], a[1:16:2]) and np.array_equal(out[1, 1::2], b[1:16:2])
    assert np.array_equal(out[2], (a * b - a & b | 4)[1::2])
    assert np.array_equal(out[3], np.rint(values[:16] / -4))
    assert np.array_equal(out[4].view(np.float32), values[:16])
    assert out[5, :4].tolist() == [a.min(), 65535, 5, 0b100]


@pytest.mark.parametrize("name", PROCESSORS)
def test_on_each_kind_of_processor(name):
    if name.isupper() and not __cpu_features__.get(name):
        pytest.skip(f"this {platform.machine()} processor lacks {name}")
    subprocess.run([sys.executable, __file__], env=os.environ | PROCESSORS[name], check=True)


if __name__ == "__main__":
    check()
