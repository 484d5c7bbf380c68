"""From a mask to smooth polygons that fill back to the same voxels. Pixel centres lie at whole coordinates.

Each point of an outline lies on the line from a pixel inside to its neighbour outside. Wherever it slides
along that line the outline encloses the same centres, so it is placed where the curve comes out smooth.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom.library import MISSING

try:
    import contourpy
except ImportError:
    raise AtlasfuseError(MISSING) from None

_SLIDE = 0.38  # how far from midway between the two pixels a point may lie
_SLACK = 0.025  # how far a point may be from straight and be dropped; three times this is within the margin
_ROUNDS = 12


def outlines(mask: Array, probability: Array | None = None) -> list[list[Array]]:
    """For each slice along axis 2, one (N, 2) polygon for each island.

    A hole is joined to its island's outline by a channel of no width (DICOM's keyhole). So no polygon
    overlaps another, and readers that unite a slice's polygons agree with those that take their XOR.
    """
    islands = list(_traced(mask))
    polygons: list[list[Array]] = [[] for _ in range(mask.shape[2])]
    if not islands:
        return polygons
    sizes = np.array([len(ring) for _, rings in islands for ring in rings])
    midway = np.concatenate([ring for _, rings in islands for ring in rings])
    points = midway.copy()
    if probability is not None:
        slices = np.repeat([index for index, rings in islands for _ in rings], sizes)
        points += _crossings(midway, slices, mask, probability)
    points = _smoothed(points, midway, sizes)
    with_holes = np.repeat([len(rings) > 1 for _, rings in islands for _ in rings], sizes)
    kept = _corners(points, sizes, with_holes & (midway[:, 1] % 1 == 0))
    ends = np.cumsum(np.add.reduceat(kept, np.cumsum(sizes) - sizes, dtype=np.intp))
    smooth = iter(np.split(points[kept], ends[:-1]))
    for index, rings in islands:
        polygons[index].append(_keyholed([next(smooth) for _ in rings]))
    return polygons


def _traced(mask: Array) -> Iterator[tuple[int, list[Array]]]:
    """Each island's slice, with its outline and then its holes, through the points midway between pixels."""
    y, x = np.indices((mask.shape[1] + 2, mask.shape[0] + 2), float) - 1
    z = np.zeros_like(x)
    options: Any = {"corner_mask": False, "quad_as_tri": False, "z_interp": contourpy.ZInterp.Linear}
    options |= {"line_type": contourpy.LineType.Separate, "fill_type": contourpy.FillType.OuterOffset}
    for index in np.flatnonzero(mask.any((0, 1))).tolist():
        z[1:-1, 1:-1] = mask[..., index].T
        # contour_generator would take longer to check the arrays than this takes to trace them.
        tracer = contourpy.SerialContourGenerator(x, y, z, None, **options)  # type: ignore[arg-type]
        # Just over a half, so that pixels which touch by a corner stay apart.
        for points, offsets in zip(*tracer.filled(0.501, 2), strict=True):
            yield index, [ring[:-1] for ring in np.split((2 * points).round() / 2, offsets[1:-1])]


def _crossings(midway: Array, slices: Array, mask: Array, probability: Array) -> Array:
    """The moves to where the probability passes a half, between those pixels where it does."""
    ends = [(*side.astype(np.intp).T, slices) for side in (np.floor(midway) + 1, np.ceil(midway) + 1)]
    padding = ((1, 1), (1, 1), (0, 0))
    inside, padded = np.pad(mask, padding)[ends[0]], np.pad(probability, padding)
    before, after = (padded[end].astype(float) - 0.5 for end in ends)
    passes = (before * after < 0) & ((before > 0) == inside)
    share = np.divide(before, before - after, out=np.full(len(midway), 0.5), where=passes)
    return (share - 0.5).clip(-_SLIDE, _SLIDE)[:, None] * (midway % 1 != 0)


def _neighbors(sizes: Array) -> tuple[Array, Array]:
    """The index of the point before and of the point after each, round its ring."""
    stops = np.cumsum(sizes)
    before, after = np.arange(-1, stops[-1] - 1), np.arange(1, stops[-1] + 1)
    before[stops - sizes], after[stops - 1] = stops - 1, stops - sizes
    return before, after


def _smoothed(points: Array, midway: Array, sizes: Array) -> Array:
    """Taubin's smoothing, which takes out the steps and does not shrink, with each point held to its line."""
    before, after = _neighbors(sizes)
    free = midway % 1 != 0
    # One number for each point, x + iy, so that a neighbour is fetched at once.
    own, line = points.view(complex)[:, 0], free @ np.array([1, 1j])
    anchor = midway.view(complex)[:, 0]
    for _ in range(_ROUNDS):
        target = own
        for weight in (0.6, -0.62):
            target = target + weight * ((target[before] + target[after]) / 2 - target)
        own = anchor + line * ((target - anchor) * line.conj()).real.clip(-_SLIDE, _SLIDE)
    return np.column_stack([own.real, own.imag])


def _corners(points: Array, sizes: Array, needed: Array) -> Array:
    """Which points to keep. Each round drops every other one, where the outline runs straight."""
    kept, rings = np.arange(len(points)), np.repeat(np.arange(len(sizes)), sizes)
    own = points.view(complex)[:, 0]
    for _ in range(3):
        sizes = np.bincount(rings[kept])
        before, after = (own[kept[side]] for side in _neighbors(sizes))
        straight = np.abs(((own[kept] - before) * (after - before).conj()).imag) < _SLACK * np.abs(
            after - before
        )
        odd = (np.arange(len(kept)) - np.repeat(np.cumsum(sizes) - sizes, sizes)) % 2 == 1
        kept = kept[~(straight & odd & ~needed[kept] & np.repeat(sizes > 6, sizes))]
    return np.bincount(kept, minlength=len(points)) > 0


def _keyholed(rings: list[Array]) -> Array:
    """Each channel runs along a row of pixels, from the hole's first to the nearest outline before it."""

    def mouth(hole: Array) -> int:
        return int(np.where(hole[:, 1] % 1 == 0, hole[:, 0], np.inf).argmin())

    polygon = rings[0]
    for hole in sorted(
        (np.roll(each, -mouth(each), axis=0) for each in rings[1:]), key=lambda each: each[0, 0]
    ):
        level = (polygon[:, 1] == hole[0, 1]) & (polygon[:, 0] < hole[0, 0])
        shore = int(np.where(level, polygon[:, 0], -np.inf).argmax())
        polygon = np.concatenate([polygon[: shore + 1], hole, hole[:1], polygon[shore:]])
    return polygon
