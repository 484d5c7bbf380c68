"""The work folder: one file for each finished step of a registration."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.io import store
from atlasfuse.register.pair import Fit
from atlasfuse.register.transform import Transform

FORMAT = 2


def remembered(work: Path | None, key: Callable[[], object], compute: Callable[[], Fit]) -> Fit:
    """The fit that `work` holds under this key, or else a new one, which it then keeps.

    Whatever `compute` raises passes through, and so a lack of memory or disk is never remembered.
    """
    if work is None:
        return compute()

    def arrays() -> dict[str, Array]:
        fit = compute()
        return {"judged": np.array([fit.similarity, *fit.polarities]), **vars(fit.transform)}

    kept = store.remembered(cache_folder(work), key(), arrays)
    similarity, *polarities = kept["judged"].tolist()
    return Fit(Transform(kept["matrix"], kept["shifts"], kept["lattice"]), similarity, tuple(polarities))


def cache_folder(work: Path) -> Path:
    return work / f"registrations-v{FORMAT}"
