"""Notices a target that is stored mirrored, upside down or back to front under its header.

Registration would turn the atlases until they fit, and so exchange left and right without a trace. A turn
alone is harmless; what tells the two apart is whether the atlases' mirror images fit better.
"""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.structures import Atlas
from atlasfuse.pipeline.registration import Registration
from atlasfuse.pipeline.transform_cache import remembered
from atlasfuse.quality.headers import sided_by_shape
from atlasfuse.register.apply import turn
from atlasfuse.register.mirror import mirrored
from atlasfuse.register.pair import Fit, Pair
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

SUSPECT_TURN = 135  # degrees; only so large a turn can exchange left and right
_AT_FIRST, _ENOUGH, _AT_MOST = 2, 4, 7  # atlases that are tried both ways
_LEVEL = 1.08  # similarities within this factor say nothing
_CLEARLY = 1.15, 1.4, np.inf  # the gain that convinces, by the number of grounds for doubt
_REMEDY = "It may be stored mirrored, upside down or back to front under its header: check a landmark"


def wrong_hand(
    target: Scan, kept: Sequence[Registration], alignment: Alignment, workers: Workers
) -> str | None:
    """Why the target's left may be its right, if it may."""
    angles = [turn(each.final.transform.matrix, target.grid, each.scan.grid) for each in kept if each.final]
    turned = bool(np.median(angles) > SUSPECT_TURN)
    witnesses = sorted(kept, key=lambda each: each.digest)[:_AT_MOST]
    # The mirror image of a structure on one side lands on its twin, which may just be more typical.
    one_sided = any(map(_on_one_side, witnesses))
    if not turned and (alignment.mirror or (one_sided and len(witnesses) < _ENOUGH)):
        return None  # no gain would convince

    def similarity(atlas: Atlas, key: object) -> float:
        def place() -> Fit:
            scan = Scan.of(atlas.images, atlas.coverage)
            zone = Zone.of(atlas.labels.read(), scan)
            assert zone
            return Pair(target, scan, zone).place(widely=turned)

        return remembered(alignment.work, lambda: (target.digest, key, turned), place).similarity + 1e-3

    def gains_of(some: Sequence[Registration], stage: str | None = None) -> list[float]:
        def gain(each: Registration) -> float:
            searched = each.placed and not turned
            own = each.placed if searched else similarity(each.atlas, (each.digest, "as it is"))
            return similarity(mirrored(each.atlas), (each.digest, "mirrored")) / own

        return workers.map(gain, some, stage)

    gains = gains_of(witnesses[:_AT_FIRST])
    if turned or np.median(gains) > _LEVEL:
        gains += gains_of(witnesses[_AT_FIRST:], "Trying mirror images")
    doubts = (len(gains) < _ENOUGH) + one_sided
    if not alignment.mirror and np.median(gains) > _CLEARLY[doubts]:
        return f"their mirror images fit it better. {_REMEDY}. If it shows the other side, give --mirror"
    undecided = turned and np.median(gains) > 1 / _LEVEL
    if undecided and (sided := sided_by_shape([each.atlas.labels.read() for each in witnesses])):
        return f"they fit only when turned by {np.median(angles):.0f} degrees, and {sided}. {_REMEDY}"
    return None


def _on_one_side(each: Registration) -> bool:
    assert each.zone
    across = each.zone.box[2]
    return not across.start < each.scan.grid.shape[2] / 2 < across.stop
