"""What a kernel's machine code depends on. An edit to anything else leaves its key as it was."""

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

import numpy as np

from atlasfuse.runtime.jit.types import members

STEPS: list[Callable[..., Any]] = []
_IDLE_SETTINGS = ("NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER", "NUMBA_CACHE_DIR")  # kernels are serial


def fingerprint(function: Callable[..., Any], *settings: Any) -> str:
    """A digest of the compiler, the settings, and the function with every step and constant that it uses."""
    facts = _toolchain(), *_facts(settings, set()), *_function_facts(function, set())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


@functools.cache
def _toolchain() -> str:
    import llvmlite

    # numba's _version.py stands for it: importing numba, or even its metadata, would slow every run.
    numba: Any = importlib.util.find_spec("numba")
    files = [*Path(numba.origin).parent.glob("_*.py"), *Path(__file__).parent.glob("*.py")]
    contents = sorted(file.read_bytes() for file in (*files, *Path().glob(".numba_config.yaml")))
    settings = [item for item in os.environ.items() if item[0].startswith("NUMBA_")]
    settings = sorted(item for item in settings if item[0] not in _IDLE_SETTINGS)
    versions = sys.version_info[:2], np.__version__, llvmlite.__version__
    return hashlib.sha256(repr((versions, settings)).encode() + b"".join(contents)).hexdigest()


def _function_facts(function: Any, seen: set[Any]) -> Iterator[Any]:
    """The code as it was imported, for its file may have changed since."""
    seen.add(function)
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield code.co_code, code.co_names, code.co_varnames, code.co_argcount, code.co_exceptiontable
        yield from _facts(tuple(c for c in code.co_consts if not isinstance(c, CodeType)), seen)
    yield from _facts((function.__defaults__, *(c.cell_contents for c in function.__closure__ or ())), seen)
    names = sorted({name for code in codes for name in code.co_names})
    scopes = [function.__globals__]
    for scope in scopes:
        for name in filter(scope.__contains__, names):
            yield name, *_facts(value := scope[name], seen)
            ours = isinstance(value, ModuleType) and value.__name__.split(".")[0] not in ("numpy", "math")
            if ours and not any(vars(value) is other for other in scopes):  # as in scores.LIMIT
                scopes.append(vars(value))


def _facts(value: Any, seen: set[Any]) -> Iterator[Any]:
    if isinstance(value, FunctionType) and value in STEPS and value not in seen:
        yield from _function_facts(value, seen)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, tuple | list):
        yield getattr(value, "_fields", len(value)), *(fact for item in value for fact in _facts(item, seen))
    elif hasattr(value, "_fields"):  # a NamedTuple's class
        yield value._fields, *_facts((members(value), *value._field_defaults.values()), seen)
    elif get_args(value):  # an annotation
        yield from _facts(get_args(value), seen)
    elif hasattr(value, "__name__"):  # a module, a class, or a function that numba has its own code for
        yield getattr(value, "__module__", None), value.__name__
    else:
        yield type(value).__name__, repr(value)
