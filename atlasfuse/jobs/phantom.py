"""A seeded, synthetic head-and-neck CT at any size, with atlases as a registration might leave them.

The anatomy is in millimetres about the centre of the grid. Each subject's organs differ in size and place,
the whole is warped smoothly, and its contours stray a little from what its image shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.structures import Structure
from atlasfuse.core.volume import Array, Box, Grid, Volume, clip_box

FIELD_OF_VIEW = (180.0, 200.0, 130.0)  # mm, where no spacing is given
_AIR, _FAT, _NOISE = -1000, -70, 12  # HU
_WARPS = ((45.0, 2.2), (14.0, 0.9))  # the misregistration: pairs of a length and a size, in mm
_SLACK = 16.0  # mm that an organ may lie from its usual place


@dataclass(frozen=True)
class _Organ:
    name: str
    centre: tuple[float, float, float]  # right, anterior, superior
    radii: tuple[float, float, float]
    hounsfield: float
    texture: float = 0
    bend: float = 0  # how far back it curves at 40 mm from its middle, as the jaw does


def _pair(name: str, centre: tuple[float, float, float], *rest: object) -> list[_Organ]:
    sides = ("L", (-centre[0], *centre[1:])), ("R", centre)
    return [_Organ(f"{name}_{side}", place, *rest) for side, place in sides]  # type: ignore[arg-type]


_BODY = _Organ("Body", (0, 0, 0), (76, 88, 260), _FAT)
_UNLABELLED = [
    _Organ("Muscle", (0, -8, 0), (44, 62, 240), 50, 6),
    _Organ("Spine", (0, -26, -30), (15, 14, 170), 500, 90),
    _Organ("Airway", (0, 12, -30), (9, 7, 120), _AIR),
    *_pair("Masseter", (54, 24, 6), (8, 16, 26), 55, 5),
    *_pair("Sternomastoid", (52, -26, -40), (9, 17, 48), 55, 5),
]
_ORGANS = [
    *_pair("Parotid", (57, -6, 14), (12, 17, 25), -20, 22),
    _Organ("Mandible", (0, 66, -12), (47, 8, 13), 900, 120, 48),
    *_pair("Nodes_II", (42, -8, -32), (4, 15, 24), -30, 14),
    _Organ("Brainstem", (0, -24, 48), (12, 11, 20), 28, 3),
    _Organ("SpinalCord", (0, -28, -30), (5, 5, 60), 30, 3),
    *_pair("Submandibular", (26, 28, -36), (9, 11, 13), 15, 12),
    *_pair("Eye", (30, 60, 56), (12, 12, 12), 8, 2),
    *_pair("Nodes_III", (38, 6, -78), (4, 13, 20), -30, 14),
    *_pair("Thyroid", (18, 26, -104), (8, 10, 20), 110, 8),
    *_pair("Carotid", (27, 2, -46), (4, 4, 56), 140, 4),
    _Organ("OralCavity", (0, 40, 8), (22, 18, 16), 70, 15),
    _Organ("Larynx", (0, 32, -68), (14, 12, 14), 95, 30),
    _Organ("Esophagus", (0, -2, -112), (8, 6, 30), 20, 8),
]


def phantom_grid(shape: Sequence[int], spacing: Sequence[float] | None = None) -> Grid:
    """A centred RAS grid. Without a spacing it spans the parotids, the jaw and the upper neck."""
    edges = np.divide(FIELD_OF_VIEW, shape) if spacing is None else np.array(spacing, float)
    affine = np.diag([*edges, 1])
    affine[:3, 3] = -edges * (np.array(shape) - 1) / 2
    return Grid(tuple(shape), affine)


def phantom_structures(count: int = 5) -> dict[int, Structure]:
    """The names of the first `count` labels, of at most 20."""
    return {label: Structure(organ.name) for label, organ in enumerate(_ORGANS[:count], 1)}


def phantom(grid: Grid, seed: int, structures: int = 5) -> tuple[Volume, Volume]:
    """One subject's CT and labels on a `phantom_grid`. Any subject can be the target of the others."""
    random = np.random.default_rng(seed)
    axes = [grid.affine[a, a] * np.arange(grid.shape[a]) + grid.affine[a, 3] for a in (2, 1, 0)]
    warps = [[_smooth_field(random, axes, *warp) for warp in _WARPS] for _ in range(3)]
    texture, contouring = _smooth_field(random, axes, 3.5, 1), _smooth_field(random, axes, 18, 0.7)
    image, labels = np.full(grid.shape[::-1], _AIR, np.int16), np.zeros(grid.shape[::-1], np.uint8)
    edge = max(1.0, min(grid.spacing))
    organs = [(0, organ) for organ in (_BODY, *_UNLABELLED)] + list(enumerate(_ORGANS, 1))
    for label, organ in organs:
        centre = organ.centre + random.normal(0, 1.0, 3)
        radii = np.array(organ.radii) * np.exp(random.normal(0, 0.02 if organ is _BODY else 0.09, 3))
        hounsfield = organ.hounsfield + random.normal(0, 8)
        if (box := _surroundings(organ, axes)) is None:
            continue
        along = np.ix_(*(axis[side].astype(np.float32) for axis, side in zip(axes, box, strict=True)))[::-1]
        x, y, z = (along[a] - float(centre[a]) + sum(warp(box) for warp in warps[a]) for a in range(3))
        depth = _depth(x, y + organ.bend * (x / 40) ** 2, z, radii.tolist())
        share = np.clip(depth / edge + 0.5, 0, 1)
        tissue = hounsfield + (organ.texture * texture(box) if organ.texture else 0)
        image[box] = np.rint(image[box] + share * (tissue - image[box]))
        if 0 < label <= structures:
            labels[box][depth + contouring(box) > 0] = label
    body = image > _AIR + 200
    image[body] += np.rint(_NOISE * random.standard_normal(np.count_nonzero(body), np.float32)).astype(
        np.int16
    )
    return Volume(image.T, grid), Volume(labels.T, grid)


def _surroundings(organ: _Organ, axes: Sequence[Array]) -> Box | None:
    reach = np.array(organ.radii) * 1.2 + _SLACK
    low, high = organ.centre - reach - (0, 2 * organ.bend, 0), organ.centre + reach
    box = tuple(slice(*np.searchsorted(axis, (low[2 - a], high[2 - a]))) for a, axis in enumerate(axes))
    return clip_box(box, map(len, axes))


def _depth(x: Array, y: Array, z: Array, radii: Sequence[float]) -> Array:
    """About how many mm inside an ellipsoid: its implicit function over that function's slope."""
    level = np.sqrt((x / radii[0]) ** 2 + (y / radii[1]) ** 2 + (z / radii[2]) ** 2)
    slope = np.sqrt((x / radii[0] ** 2) ** 2 + (y / radii[1] ** 2) ** 2 + (z / radii[2] ** 2) ** 2)
    return (1 - level) * (level + 1e-6) / (slope + 1e-6 / min(radii))


def _smooth_field(
    random: np.random.Generator, axes: Sequence[Array], length: float, size: float
) -> Callable[[Box], Array]:
    """Gaussian noise of this standard deviation that varies over `length` mm, the same on any grid."""
    knots = [np.arange(-half, half + length, length) for half in (320, 130, 120)]
    values = size * random.standard_normal([len(k) for k in knots], np.float32)
    bases = []
    for axis, positions in zip(axes, knots, strict=True):
        basis = np.exp(-np.minimum(((axis[:, None] - positions) / length) ** 2 * math.sqrt(2), 30))
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        bases.append(np.where(basis > 1e-6, basis, 0).astype(np.float32))  # denormal products are slow

    def field(box: Box) -> Array:
        z, y, x = (basis[side] for basis, side in zip(bases, box, strict=True))
        return y @ np.tensordot(z, values, 1) @ x.T

    return field
