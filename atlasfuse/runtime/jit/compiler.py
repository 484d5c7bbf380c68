"""From a Python function to machine code. Only a cold cache imports this, and numba with it."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, get_origin

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import register_jitable

import atlasfuse.runtime.jit.vectors  # noqa: F401
from atlasfuse.runtime.jit.entry import SYMBOL, NeedsNumba, with_entry
from atlasfuse.runtime.jit.key import STEPS
from atlasfuse.runtime.jit.types import Kernel, converting, members

# Without numba's runtime (_nrt) the code needs nothing of numba once it is compiled. Steps inherit that.
_BARE: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean, type(None): numba.void}
_registered: set[Callable[..., Any]] = set()

# Our loops over a patch's side are a few turns long. Unrolled for long ones, they run and compile slower.
llvm.set_option("", "-unroll-runtime=false")


def dispatched(kernel: Kernel, cache_name: str | None = None) -> Callable[..., Any]:
    """The reference path: the kernel through numba's own dispatch."""
    compiled, signature = _jitted(kernel, nogil=True)
    if cache_name:  # numba names its cache after the function, and would miss a change in another file
        kernel.function.__qualname__ = cache_name.replace("-", "_")
        with contextlib.suppress(RuntimeError):  # nowhere to write
            compiled.enable_caching()
    compiled.compile(signature)
    compiled.disable_compile()
    return converting(compiled, kernel)


def standalone(kernel: Kernel) -> tuple[str, llvm.ModuleRef]:
    """The symbol to call, and optimised LLVM code that defines it."""
    compiled, signature = _jitted(kernel, **_BARE)
    compiled.compile(signature)
    module = llvm.parse_assembly(compiled.inspect_llvm(signature.args))
    for callee in module.functions:
        if callee.is_declaration and callee.name.startswith(("numba", "NRT", "Py", "_Py", "__svml")):
            raise NeedsNumba(callee.name)
    symbol = compiled.overloads[signature.args].fndesc.llvm_func_name
    return SYMBOL, with_entry(kernel, symbol, module)


def _jitted(kernel: Kernel, **options: Any) -> tuple[Any, Any]:
    for step in STEPS:
        if step not in _registered:
            _registered.add(step)
            register_jitable(forceinline=True, error_model="numpy", no_cfunc_wrapper=True)(step)
    fastmath = {"reassoc", "nsz", "contract"} if kernel.reassociate else False
    signature = _numba_type(kernel.returns)(*map(_numba_type, kernel.parameters))
    return numba.njit(fastmath=fastmath, error_model="numpy", **options)(kernel.function), signature


def _numba_type(parameter: Any) -> Any:
    if parameter in _SCALARS:
        return _SCALARS[parameter]
    if get_origin(parameter) is Annotated:
        dtype, dimensions = parameter.__metadata__
        return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")
    types = [_numba_type(member) for member in members(parameter)]
    return numba.types.BaseTuple.from_types(types, None if get_origin(parameter) else parameter)
