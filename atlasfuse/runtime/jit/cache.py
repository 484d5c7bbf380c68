"""Machine code on disk: one checksummed file per kernel, named after everything that it depends on.

There is no index that two processes could leave inconsistent. The lock only spares them compiling the
same kernel at once.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from atlasfuse import __version__
from atlasfuse.errors import log

STEPS: list[Callable[..., Any]] = []
_engines: list[Any] = []  # machine code lives as long as its engine
_CHECKSUM_BYTES = 32


def load(
    function: Callable[..., Any], parameters: list[Any], returns: Any, reassociate: bool
) -> Callable[..., int]:
    """The kernel as a C function, compiled now if no run has compiled it before."""
    import llvmlite.binding as llvm

    file = _folder() / f"{function.__name__}-{_fingerprint(function.__module__)}"
    content = _read(file)
    if content is None:
        _announce()
        with _locked(file):
            content = _read(file) or _store(file, _compile(function, parameters, returns, reassociate))
    symbol, code = content.split(b"\n", 1)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(ctypes.c_int32)(engine.get_function_address(symbol.decode()))


def _compile(function: Callable[..., Any], parameters: list[Any], returns: Any, reassociate: bool) -> bytes:
    from atlasfuse.runtime.jit.compiler import compile_kernel

    symbol, module = compile_kernel(function, parameters, returns, reassociate, STEPS)
    return symbol.encode() + b"\n" + _target_machine().emit_object(module)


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
    with contextlib.suppress(OSError, NotImplementedError):  # unwritable, or a file system without locks
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(f"{file}.lock"))
    return stack


@functools.cache
def _announce() -> None:
    log.info("Compiling for this processor. Later runs reuse the code, if %s can be written.", _folder())


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("ATLASFUSE_CACHE") or os.path.join(home, "atlasfuse")
    return Path(root, f"{__version__}-{_processor()[0]}")


@functools.cache
def _fingerprint(module: str) -> str:
    """A digest of the processor, the compiler, and the source of every step that `module` can reach."""
    import llvmlite

    with_steps = {step.__module__ for step in STEPS}
    reached, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            owners = (getattr(value, "__module__", "") for value in vars(sys.modules[name]).values())
            pending += [owner for owner in owners if owner in with_steps]
    files = [Path(sys.modules[name].__file__ or "") for name in sorted(reached)]
    digest = hashlib.sha256(repr((module, _processor(), llvmlite.__version__)).encode())
    for file in files + sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:20]


@functools.cache
def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    import llvmlite.binding as llvm

    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as numba's own engine has it
    return target.create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
