"""Non-local means (Coupe et al., 2011): the nearest atlas patches vote for the labels at their centres."""

import itertools
import math

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.masks import places_in
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array, Box, bounding_box, shift_box
from atlasfuse.errors import UsageError
from atlasfuse.fusion.patches.regions import Entries, axial_patch, gathered, region_boxes, voxels_to_label
from atlasfuse.fusion.patches.search import TILE, nearest_patches

MAX_COMPARISONS = 1e13  # of two patches; about an hour of one processor


def non_local_means(
    case: Case,
    *,
    patch_radius: Radius | None,
    search_radius: Radius,
    search: str,
    matches: int,
    bandwidth: str,
    margin: float,
) -> LabelScores:
    """Eq. 1 with the `matches` nearest patches over all atlases, in a window or in the whole region."""
    target, images = case.intensities()
    patch = axial_patch(case, patch_radius, (1, 3, 3))
    wanted = voxels_to_label(case, margin)
    if search == "window":
        reach, boxes = case.radius(search_radius), [tuple(slice(0, size) for size in case.shape)]
    else:
        reach, boxes = case.shape, region_boxes(wanted)
        comparisons = len(images) * sum(float(wanted[box].sum()) * wanted[box].size for box in boxes)
        if comparisons > MAX_COMPARISONS:
            raise UsageError(
                f"searching the whole region takes {comparisons:.1g} patch comparisons here; the limit is "
                f"{MAX_COMPARISONS:.0g}. Use --search window."
            )

    def label(piece: tuple[Box, Box]) -> Entries:
        tile, box = piece
        tile = shift_box(bounding_box(wanted[tile]) or (), [side.start for side in tile])
        found = nearest_patches(target, images, case.codes, tile, wanted[tile], patch, reach, box, matches)
        weights = patch_weights(found[0], bandwidth)
        rows, columns = np.nonzero(weights)
        voxels = np.ravel_multi_index(tuple(places_in(wanted, tile)), case.shape)
        return _summed(voxels[rows], found[1][rows, columns], weights[rows, columns])

    pieces = [(tile, box) for box in boxes for tile in _tiles(wanted, box)]
    return gathered(case, case.workers.map(label, pieces, "Matching patches"))


def patch_weights(distances: Array, bandwidth: str) -> Array:
    """Eq. 1's weights, up to a factor for each row of ascending squared distances.

    The paper divides by the smallest distance; `squared`, which no intensity scale affects, by its square.
    """
    smallest = np.nan_to_num(distances[:, :1], posinf=0)
    width = np.maximum(smallest if bandwidth == "squared" else np.sqrt(smallest), 1e-3)
    return np.exp((smallest - distances) / width)


def _summed(voxels: Array, codes: Array, weights: Array) -> Entries:
    keys, groups = np.unique(voxels << 16 | codes, return_inverse=True)
    return keys >> 16, keys.astype(np.uint16), np.bincount(groups, weights).astype(np.float32)


def _tiles(wanted: Array, box: Box) -> list[Box]:
    """Boxes of at most `TILE` voxels that cover what is wanted in `box`."""
    cuts = []
    for side, size in zip(box, TILE, strict=True):
        edges = np.linspace(side.start, side.stop, math.ceil((side.stop - side.start) / size) + 1).astype(int)
        cuts.append([slice(a, b) for a, b in itertools.pairwise(edges.tolist())])
    return [tile for tile in itertools.product(*cuts) if wanted[tile].any()]
