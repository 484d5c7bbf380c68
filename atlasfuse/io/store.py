"""Work that is worth keeping: arrays in a file named after all that decided them. Safe to delete."""

import functools
import hashlib
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io.outputs import atomic, file_digest

# Those whose arithmetic, or whose reading of a file, can reach a result.
_LIBRARIES = "numpy scipy numba llvmlite PyMaxflow nibabel pynrrd SimpleITK pydicom"


def remembered(folder: Path, key: object, compute: Callable[[], Mapping[str, Array]]) -> Mapping[str, Array]:
    """The arrays that `folder` holds under this key, or else new ones, which it then keeps."""
    file = folder / f"{fingerprint(key)[:32]}.npz"
    try:
        with file.open("rb") as stream, np.load(stream) as kept:
            return dict(kept)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        arrays = compute()
    with atomic(file) as temporary:
        np.savez(temporary, **arrays)  # type: ignore[arg-type]
    return arrays


def fingerprint(facts: object) -> str:
    """A digest of these facts, of our code and of the libraries' versions, so that nothing stale is used."""
    return hashlib.sha256(repr((_program(), facts)).encode()).hexdigest()


@functools.cache
def _program() -> tuple[list[str], list[str]]:
    from importlib.metadata import distributions

    versions = [found.version for name in _LIBRARIES.split() for found in distributions(name=name)]
    return [file_digest(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))], versions
