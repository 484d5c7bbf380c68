"""The work folder: one file for each finished step of a registration."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io import store
from atlasfuse.register.pair import Fit
from atlasfuse.register.transform import Transform

FORMAT = 1


def remembered(work: Path | None, key: object, compute: Callable[[], Fit]) -> Fit:
    """The fit that `work` holds under this key, or else a new one, which it then keeps."""
    if work is None:
        return compute()

    def arrays() -> dict[str, Array]:
        fit = compute()
        return {"similarity": np.array(fit.similarity), **vars(fit.transform)}

    kept = store.remembered(cache_folder(work), key, arrays)
    return Fit(Transform(kept["matrix"], kept["shifts"], kept["lattice"]), float(kept["similarity"]))


def cache_folder(work: Path) -> Path:
    return work / f"registrations-v{FORMAT}"
