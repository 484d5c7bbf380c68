"""Chooses the network's voxels, patch, levels and steps from the atlases alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.intensity import is_hounsfield
from atlasfuse.core.radius import to_four_digits
from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.learn.network.anatomy import Anatomy, typical
from atlasfuse.learn.network.model import Plan
from atlasfuse.learn.network.scans import Scan, spacing_of

_THICK = 2  # slices this many times as thick as a voxel is wide are taken one by one
_ACROSS = 15  # voxels across a typical structure; finer ones cost time and add little
_LARGEST_BOX = 6e6  # voxels around all structures
_PATCH = 50_000  # voxels
_WIDTHS = (16, 32, 64, 96, 128)  # multiples of the widest vectors
_MANY = 24  # structures that need a prior, and larger patches to be told apart
_LEAST_TURN = 0.2


def plan(
    scans: Sequence[Scan], classes: Sequence[int], *, mirror: Sequence[Sequence[int]] | None = None
) -> Plan:
    """`classes` counts each group's codes, with the background.

    `mirror` says what each group's codes become when left and right are exchanged, with 0 for one that has
    no twin. Without it, scans are mirrored only if their labels are symmetric.
    """
    anatomy = Anatomy.of(scans, classes) if sum(classes) > len(classes) else None
    if anatomy is None or np.isnan(anatomy.volumes).all():
        raise AtlasfuseError("the atlases hold no labelled voxel, so there is nothing to learn.")
    native = typical(np.array([spacing_of(scan.grid) for scan in scans]))
    shape = typical(np.array([scan.grid.shape for scan in scans]))
    field = typical(np.array([scan.grid.shape * spacing_of(scan.grid) for scan in scans]))
    first = int(shape.argmin() if shape.min() == 1 else native.argmax())
    if shape.min() > 1 and native[first] < _THICK * np.median(native):
        first = 0
    axes = [first, *(axis for axis in range(3) if axis != first)]
    flat = bool(shape[first] == 1)
    extent = typical(anatomy.extents)[axes]
    spacing = _spacing(native[axes], typical(anatomy.chords)[:, axes], extent, flat)
    thick = flat or bool(spacing[0] >= _THICK * spacing[1])
    many = sum(classes) - len(classes) > _MANY
    patch = _patch(spacing, np.minimum(1.5 * extent, field[axes]), thick, _PATCH * (2.5 if many else 1))
    patch[0] = 1 if flat else patch[0]
    depths, strides = _levels(spacing, patch)
    pairs = anatomy.mirror(classes) if mirror is None else tuple(tuple(map(int, each)) for each in mirror)
    draft = Plan(
        classes=tuple(map(int, classes)),
        hounsfield=tuple(
            2 * sum(map(is_hounsfield, channel)) > len(scans)
            for channel in zip(*(scan.channels for scan in scans), strict=True)
        ),
        axes=tuple(axes),
        spacing=tuple(to_four_digits(edge) for edge in spacing),
        thick=thick,
        patch=(),
        widths=_WIDTHS[: len(depths)],
        depths=depths,
        strides=strides,
        guided=many,
        turn=round(max(_LEAST_TURN, anatomy.turn(axes[1:])), 2),
        mirror=pairs,
        steps=_steps(np.prod(extent / spacing) / patch.prod()),
    )
    sizes = (max(1, round(size / unit)) * unit for size, unit in zip(patch.tolist(), draft.unit, strict=True))
    return replace(draft, patch=tuple(sizes))


def _steps(patches: float) -> int:
    """More where the structures fill many patches, but not in proportion: most lessons hold everywhere."""
    return int(np.clip(round(2800 * patches**0.38, -2), 2000, 8000))


def _spacing(native: Array, chords: Array, extent: Array, flat: bool) -> Array:
    """Square in the plane, and as coarse as the structures allow."""
    # An error of one voxel costs each structure Dice in proportion to the inverse of its thickness.
    edge = 1 / np.nanmean(1 / chords[:, 1:]) / _ACROSS
    finest = math.sqrt(native[1] * native[2])
    if not flat:
        finest = min(finest, native.prod() ** (1 / 3))
    edge = finest if edge < 1.15 * finest else edge
    while True:
        spacing = np.array([native[0] if flat or edge < 1.5 * native[0] else edge, edge, edge])
        if np.prod(extent / spacing) <= _LARGEST_BOX:
            return spacing
        edge *= 1.1


def _patch(spacing: Array, wanted: Array, thick: bool, voxels: float) -> Array:
    """What fits of `wanted` mm in a cube of so many voxels, or in half a cube of thick slices."""
    side = wanted.max()
    while True:
        patch = np.maximum(np.minimum(wanted, [side / 2 if thick else side, side, side]) / spacing, 1)
        if patch.prod() <= voxels:
            return np.maximum(patch, [1, 16, 16])
        side *= 0.98


def _levels(spacing: Array, patch: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each level's kernel depth and stride across slices. Slices join in once voxels are nearly cubes."""
    depths: list[int] = []
    strides = [1]
    thickness, slices = spacing[0], patch[0]
    while True:
        edge = spacing[1] * 2 ** len(depths)
        depths.append(3 if thickness < _THICK * edge and slices > 1 else 1)
        if len(depths) == len(_WIDTHS) or patch[1:].min() / 2 ** len(depths) < (
            3.5 if len(depths) < 4 else 7
        ):
            return tuple(depths), tuple(strides)
        strides.append(2 if thickness < 1.5 * edge and slices >= 7 else 1)
        thickness, slices = thickness * strides[-1], slices / strides[-1]
