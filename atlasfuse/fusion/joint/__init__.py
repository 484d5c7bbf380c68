"""Joint label fusion (Wang et al., 2013), tile by tile: match patches, weigh the atlases, vote."""

import threading

from atlasfuse.core.case import Case
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.errors import UsageError
from atlasfuse.fusion.joint.ballot import Ballot
from atlasfuse.fusion.joint.matching import Matcher
from atlasfuse.fusion.joint.tiles import Tile, Windows, cover
from atlasfuse.fusion.joint.weighing import Weigher


def joint_fusion(
    case: Case, *, patch_radius: Radius, search_radius: Radius, alpha: float, beta: float
) -> LabelScores:
    """Each atlas votes over whole patches, with weights that discount the errors that atlases share."""
    patch, search = case.radius(patch_radius), case.radius(search_radius)
    if not any(patch):
        raise UsageError("--patch-radius: a patch of one voxel has no correlation. Give at least 1.")
    region = case.region
    rows = region.rows()
    local = threading.local()

    def fuse_tile(tile: Tile) -> tuple[Array, Array, Array]:
        if not hasattr(local, "steps"):
            windows = Windows(case, patch, search)
            local.steps = windows, Matcher(windows), Weigher(windows, alpha, beta), Ballot(windows, rows)
        windows, match, weigh, vote = local.steps
        windows.move_to(tile)
        corners = match(tile)
        return vote(tile, corners, weigh(tile, corners))

    parts = case.workers.map(fuse_tile, cover(rows >= 0, patch), "Fusing")
    return LabelScores.from_parts(region.base, region.voxels, parts, case.workers)
