"""Work that is worth keeping: arrays in a file named after all that decided them. Safe to delete."""

import functools
import hashlib
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io.outputs import atomic


def remembered(
    folder: Path, code: str, key: object, compute: Callable[[], Mapping[str, Array]]
) -> Mapping[str, Array]:
    """The arrays that `folder` holds under this key, or else new ones, which it then keeps.

    `code` names the subpackage that computes them, so that no other version's result is used.
    """
    file = folder / f"{hashlib.sha256(repr((_source_digest(code), key)).encode()).hexdigest()[:32]}.npz"
    try:
        with file.open("rb") as stream, np.load(stream) as kept:
            return dict(kept)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        arrays = compute()
    with atomic(file) as temporary:
        np.savez(temporary, allow_pickle=False, **arrays)
    return arrays


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@functools.cache
def _source_digest(code: str) -> str:
    files = sorted((Path(__file__).parents[1] / code).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
