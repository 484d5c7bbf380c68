"""What default lengths are measured in, so that a mouse costs and scores what a person does.

A default is written as the millimetres that suit a person, and multiplied by `unit_of` the scan. Lengths
that a user states, and all outputs, are true millimetres.
"""

import math
from collections.abc import Sequence

from atlasfuse.core.volume import Grid

_HUMAN_EDGES = 0.5, 10.0  # mm: the finest edge of a person's scan, however closely it is cropped
_HUMAN_AREA = 10.0  # a finer scan is a person's if that edge times its width is this: 25 mm wide at 0.4 mm
_USUAL_WIDTH = 300.0  # mm
_THICKEST = 16  # times the edge in their plane; slices that lie further apart are separate pictures


def unit_of(grid: Grid) -> float:
    """The millimetres that stand for one of a person's: exactly 1 for any scan that may be of a person.

    Otherwise the scan is taken for one with voxels of 1 mm or, if that makes it wider, one 300 mm wide. Its
    width is its second longest side, which neither a thin slab nor a long body misleads. The labels play no
    part, so a lens is not taken for a mouse, and the choice of structures changes nothing.

    >>> import numpy as np
    >>> [unit_of(Grid((100, 100, 30), np.diag([e, e, 5 * e, 1]))) for e in (0.05, 0.4, 1, 4, 10)]
    [0.05, 1.0, 1.0, 1.0, 10.0]
    """
    axes = [(size, edge) for size, edge in zip(grid.shape, grid.spacing, strict=True) if size > 1]
    if not axes:
        return 1.0
    finest = min(edge for _, edge in axes)
    width = sorted(size * edge for size, edge in axes)[-2:][0]
    # Rounded, so that the precision of a header tips no scan over a bound.
    unit, area = (float(f"{each:.6g}") for each in (max(finest, width / _USUAL_WIDTH), finest * width))
    human = (unit >= _HUMAN_EDGES[0] or area >= _HUMAN_AREA) and unit < _HUMAN_EDGES[1]
    return 1.0 if human else unit


def joined_axes(shape: Sequence[int], spacing: Sequence[float]) -> list[int]:
    """The axes along which voxels make one picture: not a flat one, nor one across sections far apart."""
    axes = [axis for axis, size in enumerate(shape) if size > 1] or [0, 1, 2]
    in_plane = sorted(spacing[axis] for axis in axes)[:2][-1]
    return [axis for axis in axes if spacing[axis] <= _THICKEST * in_plane]


def mean_edge(shape: Sequence[int], spacing: Sequence[float]) -> float:
    """The geometric mean of a voxel's edges along the joined axes, in mm.

    >>> round(mean_edge((9, 9, 9), (1, 2, 4)), 6), round(mean_edge((9, 9, 9), (0.01, 0.01, 10)), 6)
    (2.0, 0.01)
    """
    edges = [spacing[axis] for axis in joined_axes(shape, spacing)]
    return math.prod(edges) ** (1 / len(edges))
