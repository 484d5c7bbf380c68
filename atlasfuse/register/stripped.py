"""Atlases from which all but the structures was erased, such as skull-stripped brains.

Their outline is the strongest edge that they have. In a target that was not stripped it would settle on the
skin, so there the erased part must count as missing.
"""

import numpy as np

from atlasfuse.core.volume import Array, clip_box
from atlasfuse.register.scan import Lattice, Scan
from atlasfuse.register.transform import Transform
from atlasfuse.register.zone import Zone

SHELL = 0.12  # of the structures' size
_FLAT = 0.25  # of the variation in the structures: a shell with less is empty


def without_erased(atlas: Scan, zone: Zone) -> Scan | None:
    """The scan with NaN where it was erased, if most of a shell around the structures has one value."""
    places = np.nonzero((zone.distance > 0) & (zone.distance < SHELL))
    voxels = (
        np.rint(zone.lattice.matrix[a, a] * at + zone.lattice.matrix[a, 3]).astype(int)
        for a, at in enumerate(places)
    )
    shell = atlas.channels[:, *voxels]
    if not shell.size:
        return None
    fills = np.median(shell, 1)
    if not (erased := (shell == fills[:, None]).mean(1) > 0.5).any():
        return None
    fills = np.where(erased, fills, np.float32("nan")).reshape(-1, 1, 1, 1)
    return Scan(atlas.grid, lambda: np.where(atlas.channels == fills, np.float32("nan"), atlas.channels))


def erased_too(target: Scan, zone: Zone, transform: Transform) -> bool:
    """Is the target empty around the structures as well? Then the outline is worth matching."""
    box = clip_box(transform.origin_of(zone.box), target.grid.shape) or (slice(0, 1),) * 3
    lattice = Lattice.over(target, target.around(box, 2 * SHELL * zone.size), zone.size / 40)
    nearness = zone.importance(transform.after(lattice.matrix), lattice.shape, SHELL)
    images = target.sample(Transform(np.eye(4)), lattice)
    shell, inside = images[:, (nearness > 0) & (nearness < 0.7)], images[:, nearness == 1]
    return _spread(shell) <= _FLAT * _spread(inside)


def _spread(values: Array) -> float:
    """Between the quartiles, so that a rough alignment does not matter."""
    values = values[np.isfinite(values)]
    return float(np.diff(np.quantile(values, [0.25, 0.75]))[0]) if values.size else 0.0
