"""The regions of interest that patch methods label, search and learn from."""

import itertools
from collections.abc import Sequence

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.entries import concatenated
from atlasfuse.core.masks import dilated, voxels_in
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Array, Box, bounding_box, shift_box

Entries = tuple[Array, Array, Array]  # flat voxels, codes and positive scores


def gathered(case: Case, parts: Sequence[Entries]) -> LabelScores:
    """The scores of all parts of the region; elsewhere, what the atlases agree on."""
    nothing = np.empty(0, np.int64), np.empty(0, CODE), np.empty(0, np.float32)
    return LabelScores.from_entries(case.region.base, *map(concatenated, zip(nothing, *parts, strict=True)))


def axial_patch(case: Case, radius: Radius | None, default: tuple[int, ...]) -> tuple[int, ...]:
    """The user's patch radius, or else one that is laid on axial slices however the file is stored."""
    if radius is not None:
        return case.radius(radius)
    return tuple(r if size > 1 else 0 for r, size in zip(default, case.shape, strict=True))


def voxels_to_label(case: Case, margin: float) -> Array:
    """(Z, Y, X) bool: the disputed voxels and, given a margin in mm, all so near to any atlas's structure."""
    wanted = case.region.mask()
    if margin:
        wanted = dilated(
            wanted | (case.region.base > 0), np.minimum(voxels_in(margin, case.spacing), case.shape).tolist()
        )
    return wanted if case.mask is None else wanted & case.mask


def region_boxes(wanted: Array) -> list[Box]:
    """Disjoint boxes around the parts of a mask that empty planes separate, such as the two parotids."""
    box = bounding_box(wanted)
    if box is None:
        return []
    for axis, side in enumerate(box):
        used = wanted[box].any(tuple(other for other in range(3) if other != axis))
        if not used.all():
            cuts = itertools.pairwise((side.start, side.start + int(used.argmin()), side.stop))
            halves = [(*box[:axis], slice(a, b), *box[axis + 1 :]) for a, b in cuts]
            return [
                shift_box(b, [s.start for s in half]) for half in halves for b in region_boxes(wanted[half])
            ]
    return [box]
