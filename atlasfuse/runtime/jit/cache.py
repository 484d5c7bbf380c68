"""Machine code on disk: one checksummed file per kernel, named after everything that it depends on.

There is no index that two processes could leave inconsistent. The lock only spares them compiling the
same kernel at once.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.errors import log
from atlasfuse.runtime.jit import elf
from atlasfuse.runtime.jit.key import fingerprint
from atlasfuse.runtime.jit.types import SCALARS, Kernel, Triple, converting, i16_2d

_engines: list[Any] = []  # machine code lives as long as its engine
_CHECKSUM_BYTES = 32
_PROCESSOR_FACTS = "vendor_id", "cpu family", "model", "stepping", "flags"
_PATIENCE = 20.0  # seconds. Without flock, the lock of a killed process stays for ever.


def load(kernel: Kernel) -> Callable[..., Any]:
    """The kernel as a Python function, compiled now if no run has compiled it before."""
    name = f"{kernel.function.__name__}-{fingerprint(*kernel, _processor())}"
    file = cache_folder() / name
    if (content := _read(file)) is None:
        from atlasfuse.runtime.jit import compiler, entry

        _announce()
        try:
            with _locked(file):
                content = _read(file) or (_store(file, _compile(kernel)) if _loader_holds() else None)
        except entry.NeedsNumba as error:
            log.warning("The kernel %s needs numba for %s, so it is slower to start.", name, error)
        if content is None:
            return compiler.dispatched(kernel, name)
    return _link(kernel, content)


def _compile(kernel: Kernel) -> bytes:
    from atlasfuse.runtime.jit.compiler import standalone

    symbol, module = standalone(kernel)
    return symbol.encode() + b"\n" + _target_machine().emit_object(module)


def _address_from_llvm(symbol: bytes, code: bytes) -> int:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(symbol.decode())


def _link(kernel: Kernel, content: bytes) -> Callable[..., Any]:
    symbol, code = content.split(b"\n", 1)
    address = elf.address_of(symbol, code) or _address_from_llvm(symbol, code)
    native = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)(address)
    returns = SCALARS.get(kernel.returns)

    def enter(*arguments: Any, otherwise: Callable[..., Any] | None = None) -> Any:
        result = (returns or ctypes.c_void_p)()
        status = native(ctypes.addressof(result), arguments)
        if status < 0 and otherwise:
            return otherwise(*arguments)
        if status:
            raise RuntimeError(f"the kernel {kernel.function.__name__} failed")
        return result.value if returns else None

    return functools.partial(enter, otherwise=converting(enter, kernel))


def _probe(array: Any, scale: float, place: Any, flag: bool) -> float:
    """Depends on every word that it is passed, and follows no pointer: a wrong layout cannot crash it."""
    total = array.ctypes.data % 65521 * scale + flag
    for word in (array.size, array.itemsize, *array.shape, *array.strides, *place):
        total = 3 * total + word
    return total


@functools.cache
def _loader_holds() -> bool:
    """Does machine code that we call ourselves give what numba's own dispatch gives?"""
    from atlasfuse.runtime.jit.compiler import dispatched

    probe = Kernel(_probe, [i16_2d, float, Triple, bool], float)
    arguments = np.zeros((5, 7), np.int16), 0.5, (11, -13, 17), True
    with contextlib.suppress(Exception):  # a later numba may have changed in any way
        if _link(probe, _compile(probe))(*arguments) == dispatched(probe)(*arguments):
            return True
    log.info("This version of numba must load the kernels itself, so every run is slower to start.")
    return False


def _read(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    return None


def _store(file: Path, content: bytes) -> bytes:
    with contextlib.suppress(OSError):  # a reader that meets half a file sees a wrong checksum
        file.write_bytes(hashlib.sha256(content).digest() + content)
    return content


def _locked(file: Path) -> contextlib.ExitStack:
    from filelock import FileLock

    stack = contextlib.ExitStack()
    with contextlib.suppress(OSError, NotImplementedError):  # unwritable, no locks, or out of patience
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(f"{file}.lock", timeout=_PATIENCE))
    return stack


@functools.cache
def _announce() -> None:
    log.info("Compiling for this processor. Later runs reuse the code, if %s can be written.", cache_folder())


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("ATLASFUSE_CACHE") or os.path.join(home, "atlasfuse")
    return Path(root, f"{__version__}-{hashlib.sha256(_processor().encode()).hexdigest()[:8]}")


@functools.cache
def _processor() -> str:
    """Tells processors apart. Linux on x86 does that sooner than LLVM can be loaded."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        first = {name.strip(): value.strip() for name, _, value in pairs}
        if all(fact in first for fact in _PROCESSOR_FACTS):
            return " ".join(first[fact] for fact in _PROCESSOR_FACTS)
    return " ".join(_name_and_features())


def _name_and_features() -> tuple[str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # numba's settings for another processor hold here too. LLVM also calls a processor that is newer than
    # itself generic, and that one keeps its features, for numba's code relies on them.
    chosen = os.environ.get("NUMBA_CPU_NAME")
    features = "" if (chosen or "").lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return chosen or llvm.get_host_cpu_name(), os.environ.get("NUMBA_CPU_FEATURES", features)


def _target_machine() -> Any:
    import llvmlite.binding as llvm

    cpu, features = _name_and_features()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as numba's own engine has it
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
