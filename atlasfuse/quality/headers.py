"""Headers that leave left and right in doubt. A mirrored body looks sound, so no later check would notice."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.core.naming import described
from atlasfuse.core.sides import split_side
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Grid, Source
from atlasfuse.errors import AtlasfuseError, GridError, log

_SAMPLED_ATLASES = 5
_APART = 2.5  # centres' distance over the sum of spreads; 2.24 for balls that touch
# The most that twins' spreads differ, as a ratio. Neighbours that touch are often alike by chance.
_ALIKE_APART, _ALIKE_TOUCHING = 1.6, 1.15


def check_sides(sources: Sequence[Source], segmentations: Sequence[Segmentation] = ()) -> None:
    """Refuse a header in doubt if these structures' sides could be exchanged by it; otherwise warn.

    Files that all have the same header are all mirrored or none is, so they pass in silence.
    """
    doubtful = list({source.name: source for source in sources if source.grid.doubt}.values())
    if not doubtful or (sources[1:] and all(_same_header(each.grid, doubtful[0].grid) for each in sources)):
        return
    others = f" ({len(doubtful) - 1} more files are in doubt too)" * (len(doubtful) > 1)
    cause = f"{doubtful[0].name} does not tell left from right: {doubtful[0].grid.doubt}{others}."
    if sided := _sided(segmentations):
        raise AtlasfuseError(
            f"{cause} That matters, because {sided}. Convert it from DICOM again, or check a landmark and "
            "set its orientation (for NIfTI: fslorient -copysform2qform if the sform is right, or "
            "-copyqform2sform if the qform is)."
        )
    log.warning("%s It may be taken for its mirror image.", cause)


def _same_header(grid: Grid, other: Grid) -> bool:
    try:
        same_axes = np.array_equal(grid.index_map(other)[:3, :3], np.eye(3))
    except GridError:
        return False
    turns = [np.eye(3) if each.to_qform is None else each.to_qform[:3, :3] for each in (grid, other)]
    return bool(grid.doubt) and same_axes and np.allclose(turns[0], turns[1], atol=0.01)


def _sided(segmentations: Sequence[Segmentation]) -> str | None:
    """Why sides matter: a name gives one, or else the shapes of most atlases do."""
    for name in sorted({structure.name for each in segmentations for structure in described(each).values()}):
        if split_side(name)[0]:
            return f"{name} has a side"
    return sided_by_shape(segmentations)


def sided_by_shape(segmentations: Sequence[Segmentation]) -> str | None:
    """Why the structures of most atlases seem to have sides, if they do."""
    sure = [each for each in segmentations if not each.grid.doubt] or segmentations
    found = [_twins_or_aside(each) for each in sure[:_SAMPLED_ATLASES]]
    reasons = list(filter(None, found))
    return reasons[0] if reasons and 2 * len(reasons) >= len(found) else None


class _Blob(NamedTuple):
    centre: Array  # RAS mm
    covariance: Array

    def spread(self, direction: Array) -> float:
        return float(np.sqrt(direction @ self.covariance @ direction))


def _twins_or_aside(segmentation: Segmentation) -> str | None:
    grid, blobs = segmentation.grid, _blobs(segmentation)
    for (first, a), (second, b) in itertools.combinations(blobs.items(), 2):
        distance = float(np.linalg.norm(a.centre - b.centre))
        direction = (a.centre - b.centre) / (distance or 1)
        apart = distance > _APART * (a.spread(direction) + b.spread(direction))
        ratios = np.sqrt(np.linalg.eigvalsh(a.covariance) / np.linalg.eigvalsh(b.covariance))
        alike = max(*ratios, *1 / ratios) < (_ALIKE_APART if apart else _ALIKE_TOUCHING)
        # Under a header in doubt, any axis may be the one from left to right.
        if alike and (abs(direction[0]) > 0.8 or (apart and grid.doubt)):
            return f"labels {first} and {second} look like a left and a right"
    middle = (grid.affine @ grid.corners().mean(1))[0]
    offsets = [(blob.centre[0] - middle) / blob.spread(np.eye(3)[0]) for blob in blobs.values()]
    if offsets and (min(offsets) > _APART or max(offsets) < -_APART):
        return "the structures all lie on one side of the scan"
    return None


def _blobs(segmentation: Segmentation) -> dict[int, _Blob]:
    blobs = {}
    for layer in segmentation.layers:
        axes, places = layer.grid.affine[:3, :3], np.nonzero(layer.array)
        labels, points = layer.array[places], np.transpose(places) @ axes.T + layer.grid.affine[:3, 3]
        order = np.argsort(labels, kind="stable")
        values, starts = np.unique(labels[order], return_index=True)
        for label, own in zip(values.tolist(), np.split(points[order], starts[1:]), strict=False):
            blobs[label] = _Blob(
                own.mean(0), np.cov(own.T, bias=True) + axes @ axes.T / 12
            )  # and a voxel's own
    return blobs
