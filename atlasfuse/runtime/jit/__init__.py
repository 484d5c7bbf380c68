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
only compiles; `jit.cache` keeps the machine code and LLVM alone loads it.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from types import GenericAlias
from typing import Any, TypeVar, cast, get_type_hints

from atlasfuse.runtime.jit import cache
from atlasfuse.runtime.jit.types import SCALARS, flattener

F = TypeVar("F", bound=Callable[..., Any])

_lock = threading.Lock()


def step(function: F) -> F:
    """Let kernels call this function."""
    cache.STEPS.append(function)
    return function


def kernel(function: F, *, reassociate: bool = False) -> F:
    """Run this function as machine code."""

    @functools.cache
    def prepare() -> tuple[Callable[..., int], Callable[[Any], list[Any]], Any]:
        *parameters, returns = get_type_hints(function, include_extras=True).values()
        native = cache.load(function, parameters, returns, reassociate)
        return native, flattener(GenericAlias(tuple, tuple(parameters))), returns

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with _lock:
            native, flatten, returns = prepare()
        # numba's calling convention: a status comes back, and the result and any exception go to pointers.
        result = SCALARS.get(returns, ctypes.c_void_p)()
        if native(ctypes.byref(result), ctypes.byref(ctypes.c_void_p()), *flatten(arguments)) > 0:
            raise RuntimeError(f"the kernel {function.__name__} raised an exception")
        return result.value if returns in SCALARS else None

    return cast(F, call)


def summing_kernel(function: F) -> F:
    """A kernel whose floating-point sums may be regrouped, so that they vectorise."""
    return kernel(function, reassociate=True)
