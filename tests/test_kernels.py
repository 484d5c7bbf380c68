"""The kernel cache never changes a result, and there is a way round it."""

import importlib.util
import math
import os
import platform
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest
from cases import blobs, save

from atlasfuse.errors import AtlasfuseError, collected_warnings
from atlasfuse.runtime import limits
from atlasfuse.runtime.jit import cache, compiler, elf, entry, kernel, key, simd, step
from atlasfuse.runtime.jit.types import Triple, f32_1d, f64_1d, i16_1d, u8_1d

SOURCE = """
from atlasfuse.runtime.jit import step
from typing import NamedTuple
import numpy as np

LIMIT, TABLE, UNUSED = 3, np.arange(2000), 4

class Pair(NamedTuple):
    low: int
    high: int

@step
def inner(x, scale=5):
    return x * scale + TABLE[x]

@step
def outer(x):
    return sum([inner(x) for _ in range(6)])
"""


def key_of(source):
    other = types.ModuleType("other")
    exec(source, vars(other))
    names = {"other": other, "outer": other.outer}
    exec("def add(x): return outer(x) + other.LIMIT", names)
    return key.fingerprint(names["add"], [other.Pair], int)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("ATLASFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "numba"))
    yield cache.cache_folder()
    cache._loader_holds.cache_clear()
    key._toolchain.cache_clear()


@pytest.mark.parametrize(
    "old, new",
    [
        ("= 3,", "= 3.0,"),
        ("np.arange(2000)", "np.where(np.arange(2000) == 999, 0, np.arange(2000))"),
        ("scale=5", "scale=7"),
        ("x * scale", "x - scale"),
        ("range(6)", "range(8)"),
        ("high: int", "high: float"),
        ("low: int\n    high", "high: int\n    low"),
    ],
)
def test_the_key_follows_all_that_a_kernel_uses_in_any_module(old, new):
    assert old in SOURCE and key_of(SOURCE.replace(old, new)) != key_of(SOURCE)


def test_the_key_ignores_what_a_kernel_does_not_use():
    assert key_of("# moved down\n" + SOURCE.replace(", 4\n", ", 9\n")) == key_of(SOURCE)


def test_the_key_follows_numba_and_its_settings(cold, tmp_path, monkeypatch):
    def fresh():
        key._toolchain.cache_clear()
        return key_of(SOURCE)

    keys = [fresh()]
    monkeypatch.setenv("NUMBA_NUM_THREADS", str(numba.config.NUMBA_NUM_THREADS))
    assert fresh() == keys[0]
    monkeypatch.setenv("NUMBA_LOOP_VECTORIZE", "0")
    keys.append(fresh())
    version = Path(numba.__file__).with_name("_version.py").read_text("utf-8")
    assert numba.__version__ in version
    spec = types.SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: spec)
    for text in (version, version.replace(numba.__version__, "9.9")):
        (tmp_path / "_version.py").write_text(text, "utf-8")
        keys.append(fresh())
    assert len(set(keys)) == 4


class Parts(NamedTuple):
    values: i16_1d
    place: Triple


@step
def _squares(values):
    total = 0
    for value in values:
        total += value * value
    return total


def _mixed(parts: Parts, scale: float, wrapped: u8_1d, out: f32_1d) -> int:
    simd.store(out, (0,), simd.load(parts.values, (0,), 4) * simd.splat(scale, 4))
    wrapped[0] = parts.values[0] + parts.place[2]
    return _squares(parts.values)


def check_mixed():
    """Read-only input, loosely typed scalars, and sums that overflow the arrays' types."""
    values, wrapped, out = np.array([300, -2, 400, 1], np.int16), np.zeros(1, np.uint8), np.zeros(4, "f4")
    values.flags.writeable = False
    run = kernel(types.FunctionType(_mixed.__code__, globals()))
    run.__wrapped__.__annotations__ = _mixed.__annotations__
    assert run(Parts(values, [1, 2, np.int32(3)]), 2, wrapped, out) == 250005
    assert wrapped[0] == 303 - 256 and out.tolist() == [600, -4, 800, 2]
    with pytest.raises(TypeError, match="C-ordered"):
        run(Parts(values[::2], (1, 2, 3)), 2, wrapped, out)


@kernel
def _scaled_sum(values: i16_1d, scale: float, place: Triple, negated: bool) -> float:
    return (_squares(values) * scale + place[1]) * (-1 if negated else 1)


@pytest.mark.parametrize(
    "values",
    [
        np.frombuffer(b"\0" + np.array([3, 4], np.int16).tobytes(), np.int16, offset=1),
        np.array([3, 4], np.dtype(np.int16).newbyteorder("=")),
        np.array([[5, 6], [3, 4]], np.int16)[1],
        np.array([5, 9], np.int16)[::2],
    ],
)
def test_a_kernel_takes_any_array_of_its_type_and_keeps_no_reference(values):
    before = sys.getrefcount(values)
    assert _scaled_sum(values, np.float32(2), (0, np.int8(7), 0), np.True_) == -57
    assert _scaled_sum(values, 2, np.arange(3), 0) == 51
    assert sys.getrefcount(values) == before


@pytest.mark.parametrize(
    "values",
    [
        np.ones(4, np.uint16),
        np.ones(4, np.dtype(np.int16).newbyteorder()),
        np.ones(4, np.float16),
        np.ones((2, 2), np.int16),
        np.ones((), np.int16),
        np.ones(4, np.int16)[::-1],
    ],
)
def test_a_kernel_refuses_any_other(values):
    with pytest.raises(TypeError, match="C-ordered 1D int16"):
        _scaled_sum(values, 1.0, (0, 0, 0), False)


def test_a_kernel_refuses_too_few_arguments_or_members():
    for rest in (1.0, (0, 0, 0)), (1.0, (0, 0), False), (None, (0, 0, 0), False):
        with pytest.raises((TypeError, ValueError)):
            _scaled_sum(np.ones(2, np.int16), *rest)


def stored(folder):
    return [file for file in folder.glob("*") if file.suffix != ".lock"]


def test_this_numba_passes_the_check_and_a_warm_cache_compiles_nothing(cold, monkeypatch):
    check_mixed()
    assert len(stored(cold)) == 1
    monkeypatch.setattr(compiler, "_jitted", None)
    check_mixed()


def test_code_that_only_llvm_can_load_gives_the_same(cold, monkeypatch):
    assert elf.address_of(b"name", b"\xcf\xfa\xed\xfe" + bytes(60)) is None  # Mach-O
    monkeypatch.setattr(elf, "_X86_64", None)
    engines = len(cache._engines)
    check_mixed()
    assert len(cache._engines) > engines


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64")
def test_a_warm_run_loads_no_compiler():
    script = (
        "import sys, atlasfuse; atlasfuse.fuse(sys.argv[1] + '/target.nii.gz', sys.argv[1], method='staple')"
    )
    script += "; print({'numba', 'llvmlite.binding'} & set(sys.modules))"
    command = [sys.executable, "-c", script, Path(__file__).parents[1] / "sample_data"]
    assert [subprocess.check_output(command, text=True) for _ in range(2)][1] == "set()\n"


@pytest.mark.parametrize("change", ["layout", "option"])
def test_a_numba_that_fails_the_check_runs_the_kernels_itself(cold, monkeypatch, change):
    cache._loader_holds.cache_clear()
    if change == "layout":
        array = entry._Entry.array

        def swapped(*arguments):
            return (lambda w: [*w[:2], w[3], w[2], *w[4:]])(array(*arguments))

        monkeypatch.setattr(entry._Entry, "array", swapped)
    else:
        monkeypatch.setitem(compiler._BARE, "no_longer_known", True)
    check_mixed()
    assert not stored(cold)


def test_a_kernel_that_needs_numbas_runtime_gets_it(cold):
    @kernel
    def wrap(values: f64_1d) -> float:
        return math.frexp(values[0])[0]

    with collected_warnings() as warnings:
        assert wrap(np.ones(1)) == 0.5
    assert "needs numba" in warnings[0] and not stored(cold)


def test_without_the_compiler_kernels_run_as_python(cold, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    check_mixed()
    assert not cold.exists()


def test_a_lock_that_is_never_released_is_passed_by(cold, monkeypatch):
    import filelock

    check_mixed()
    [file] = stored(cold)
    file.unlink()
    monkeypatch.setattr(cache, "_PATIENCE", 0.1)
    with filelock.FileLock(f"{file}.lock"):
        check_mixed()
    assert file.exists()


@pytest.mark.parametrize("variables, megabytes", [("NODE=300 CPU=7", 300), ("CPU=100", 300)])
def test_memory_honours_slurm(monkeypatch, variables, megabytes):
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_MEM_PER_{variable}".split("="))
    assert limits.available_memory() == megabytes << 20


def test_without_pymaxflow_the_mrf_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "maxflow", None)
    for name in ("atlasfuse.fusion.mrf", "atlasfuse.fusion.mrf.expansion"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(AtlasfuseError, match="pip install 'PyMaxflow"):
        importlib.import_module("atlasfuse.fusion.mrf")


@pytest.mark.parametrize(
    "options", ["--method jlf --patch-radius 1 --search-radius 1", "--method sba --mrf full"]
)
def test_a_job_run_as_python_gives_the_compiled_labels(atlasfuse, tmp_path, options):
    job = "fuse", *save(tmp_path, *blobs(1, (8, 7, 6), 3, (0, 1, 2))), *options.split(), "--threads", 1
    atlasfuse(*job, "-o", tmp_path / "a.nii")
    as_python = os.environ | {"NUMBA_DISABLE_JIT": "1", "ATLASFUSE_CACHE": str(tmp_path / "unused")}
    atlasfuse(*job, "-o", tmp_path / "b.nii", env=as_python)
    assert (tmp_path / "a.nii").read_bytes() == (tmp_path / "b.nii").read_bytes()
    assert not (tmp_path / "unused").exists()


def test_a_processor_that_llvm_does_not_know_keeps_its_features(monkeypatch):
    import llvmlite.binding as llvm

    from atlasfuse.runtime.jit.cache import _name_and_features

    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    for name in "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES":
        monkeypatch.delenv(name, raising=False)
    assert _name_and_features() == ("generic", llvm.get_host_cpu_features().flatten())
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert _name_and_features() == ("generic", "")
