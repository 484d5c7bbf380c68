"""From a Python function to an object file. Only a cold cache imports this, and numba with it."""

from collections.abc import Callable
from typing import Annotated, Any, get_origin

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import register_jitable

import atlasfuse.runtime.jit.vectors  # noqa: F401
from atlasfuse.runtime.jit.types import members

# Without numba's runtime (_nrt) the code needs nothing of numba once it is compiled.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean, type(None): numba.void}
_registered: set[Callable[..., Any]] = set()

# Our loops over a patch's side are a few turns long. Unrolled for long ones, they run and compile slower.
llvm.set_option("", "-unroll-runtime=false")


def compile_kernel(
    function: Callable[..., Any],
    parameters: list[Any],
    returns: Any,
    reassociate: bool,
    steps: list[Callable[..., Any]],
) -> tuple[str, llvm.ModuleRef]:
    """The kernel's symbol, and optimised LLVM code that defines it."""
    for step in steps:
        if step not in _registered:
            _registered.add(step)
            register_jitable(forceinline=True, **_OPTIONS)(step)
    signature = _numba_type(returns)(*map(_numba_type, parameters))
    fastmath = {"reassoc", "nsz", "contract"} if reassociate else False
    compiled = numba.njit(signature, fastmath=fastmath, **_OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm(signature.args))
    for callee in module.functions:
        if callee.is_declaration and callee.name.startswith(("numba", "NRT", "Py", "_Py")):
            raise TypeError(f"the kernel {function.__name__} needs numba's runtime, for {callee.name}")
    return compiled.overloads[signature.args].fndesc.llvm_func_name, module


def _numba_type(parameter: Any) -> Any:
    if parameter in _SCALARS:
        return _SCALARS[parameter]
    if get_origin(parameter) is Annotated:
        dtype, dimensions = parameter.__metadata__
        return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")
    types = [_numba_type(member) for member in members(parameter)]
    return numba.types.BaseTuple.from_types(types, None if get_origin(parameter) else parameter)
