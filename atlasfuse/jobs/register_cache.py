"""The work folder: one file for each finished step of a registration, named after all that decided it."""

import functools
import hashlib
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from atlasfuse import register
from atlasfuse.io.outputs import atomic
from atlasfuse.register.pair import Fit
from atlasfuse.register.transform import Transform

FORMAT = 1


def remembered(work: Path | None, key: object, compute: Callable[[], Fit]) -> Fit:
    """The fit that `work` holds under this key, or else a new one, which it then keeps."""
    if work is None:
        return compute()
    file = cache_folder(work) / f"{hashlib.sha256(repr((_algorithm(), key)).encode()).hexdigest()[:32]}.npz"
    try:
        with file.open("rb") as stream, np.load(stream) as kept:
            return Fit(Transform(kept["matrix"], kept["shifts"], kept["lattice"]), float(kept["similarity"]))
    except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error):
        fit = compute()
    with atomic(file) as temporary:
        np.savez(temporary, similarity=fit.similarity, **vars(fit.transform))
    return fit


def cache_folder(work: Path) -> Path:
    return work / f"registrations-v{FORMAT}"


@functools.cache
def _algorithm() -> str:
    """A digest of the registration's source, settings included, so that no other version's result is used."""
    files = sorted(Path(register.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
