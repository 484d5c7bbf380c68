"""Joint label fusion (Wang et al., 2013), tile by tile: match patches, weigh the atlases, vote."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.entries import joined, merged, normalised
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.errors import UsageError
from atlasfuse.fusion.joint.ballot import Ballot, Votes
from atlasfuse.fusion.joint.matching import Matcher
from atlasfuse.fusion.joint.tiles import Sizes, Tile, Window, cover
from atlasfuse.fusion.joint.weighing import Weigher

_SLAB = 4  # planes whose votes are counted together


def joint_fusion(
    case: Case, *, patch_radius: Radius, search_radius: Radius, alpha: float, beta: float
) -> LabelScores:
    """Each atlas votes over whole patches, with weights that discount the errors that atlases share."""
    sizes = Sizes.of(case.radius(patch_radius), case.radius(search_radius), len(case.intensities()[0]))
    if not any(sizes.patch):
        raise UsageError("--patch-radius: a patch of one voxel has no correlation. Give at least 1.")
    if not case.region.voxels.size:
        return case.region.scored(np.empty(0, np.float32))
    rows = case.region.rows()
    local = threading.local()

    def fuse_tile(tile: Tile) -> Votes:
        if not hasattr(local, "steps"):
            window = Window.of(sizes, len(case.names))
            vote = Ballot(sizes, window, rows, case.values.size)
            local.steps = window, Matcher(sizes, window), Weigher(sizes, window, alpha, beta), vote
        window, match, weigh, vote = local.steps
        window.move_to(tile, case, sizes)
        matches = match(tile)
        return vote(tile, matches.corners, weigh(tile, matches))

    tiles = cover(rows >= 0, sizes.patch, case.workers)
    return _counted(case, case.workers.map(fuse_tile, tiles, "Fusing"))


def _counted(case: Case, votes: Sequence[Votes]) -> LabelScores:
    """Add up the tiles' votes, a slab of planes at a time."""
    region, slabs = case.region, defaultdict(list)
    for own in votes:
        for slab in range(own.first_plane // _SLAB, (own.first_plane + own.starts.size - 2) // _SLAB + 1):
            first = slab * _SLAB - own.first_plane
            part = slice(own.starts[max(first, 0)], own.starts[min(first + _SLAB, own.starts.size - 1)])
            if part.start < part.stop:
                slabs[slab].append((own.rows[part], own.codes[part], own.totals[part]))

    def count(slab: int) -> tuple[Array, Array, Array]:
        first, stop = np.searchsorted(
            region.voxels, np.array([slab, slab + 1]) * _SLAB * math.prod(case.shape[1:])
        )
        rows, codes, totals = map(np.concatenate, zip(*slabs[slab], strict=True))
        starts, codes, totals = merged(stop - first, [(rows - np.int32(first), codes, totals)])
        return starts, codes, normalised(starts, totals)

    starts, codes, scores = joined(case.workers.map(count, sorted(slabs)))
    return LabelScores(region.base, region.voxels, starts, codes, scores)
