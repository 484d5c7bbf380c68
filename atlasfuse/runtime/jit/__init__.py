"""The numba policy: kernels have fixed signatures, compile on first use and start without numba.

    @step
    def square(x: float) -> float: ...                     # for kernels and other steps; inlined there

    @kernel
    def squares(values: f32_1d, out: f32_1d) -> None: ...  # for Python; releases the GIL

A kernel's annotations are its signature: the array types of `jit.types`, int, float, bool, and tuples
and NamedTuples of these. It returns None, an int or a float. Kernels and steps are plain loops that
allocate nothing (so no `np.zeros`, array arithmetic or array-to-slice assignment): callers pass scratch
arrays. They are serial; `Workers` runs them side by side.

Importing numba and loading its own cache takes 0.6 s, more than a small case's whole fusion. So numba
only compiles; `jit.cache` keeps the machine code and `jit.elf` or LLVM loads it. That short cut is checked
against numba's own dispatch whenever something is compiled, and gives way to it if they differ.
With NUMBA_DISABLE_JIT=1 kernels run as Python, for a debugger.
"""

import functools
import os
import threading
from collections.abc import Callable
from types import GenericAlias
from typing import Any, TypeVar, cast, get_type_hints

import numpy as np

from atlasfuse.runtime.jit import cache, key
from atlasfuse.runtime.jit.types import Kernel, Widening, converting

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()


def step(function: F) -> F:
    """Let kernels call this function."""
    key.STEPS.append(function)
    return function


def kernel(function: F, *, reassociate: bool = False) -> F:
    """Run this function as machine code."""

    @functools.cache
    def prepare() -> Callable[..., Any]:
        *parameters, returns = get_type_hints(function, include_extras=True).values()
        declared = Kernel(function, parameters, returns, reassociate)
        if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
            return converting(np.errstate(all="ignore")(function), declared, Widening)
        return cache.load(declared)

    ready: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not ready:
            with _lock:
                ready.append(prepare())
        return ready[0](*arguments)

    return cast(F, call)


def specialised_kernel(function: F) -> F:
    """A kernel that is compiled anew for each value of its first argument, a tuple of numbers.

    Loops of those lengths unroll, and addresses that follow from them cost nothing.
    """
    step(function)

    @functools.cache
    def compiled_for(constants: Any) -> Callable[..., Any]:
        def fixed(arguments: Any) -> Any:
            return function(constants, *arguments)

        _, *parameters, returns = get_type_hints(function, include_extras=True).values()
        fixed.__name__ = function.__name__
        fixed.__annotations__ = {"arguments": GenericAlias(tuple, tuple(parameters)), "return": returns}
        return kernel(fixed)

    @functools.wraps(function)
    def call(constants: Any, *arguments: Any) -> Any:
        return compiled_for(constants)(arguments)

    return cast(F, call)


def summing_kernel(function: F) -> F:
    """A kernel whose floating-point sums may be regrouped, so that they vectorise."""
    return kernel(function, reassociate=True)
