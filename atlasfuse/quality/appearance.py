"""How each structure of a result looks in the target, beside how the same voxels look in the atlases."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.volume import Array
from atlasfuse.quality.likeness import Samples, Steps, departure

_SAMPLES, _FEWEST, _MOST = 12_000, 96, 400  # in all, and for each structure
_STEP = 0.2  # of a structure's radius: how far to each side of its border the intensities are taken


@dataclass(frozen=True, eq=False)
class Appearance:
    """Each is (L,), by code. Those of an empty structure mean nothing."""

    match: Array  # of the steps across its border with the atlases' mean steps there
    usual: Array  # that of the atlases with each other
    contrast: Array  # the size of those steps, as a share of the atlases'
    level: Array  # of its intensity above the atlases', in standard deviations
    foreign: Array  # the share of it with an intensity that the atlases hardly have there

    @classmethod
    def of(cls, case: Case, code_map: Array, sizes: Array, tones: Array | None) -> "Appearance":
        each = int(np.clip(_SAMPLES // sizes.size, _FEWEST, _MOST))

        def steps_across() -> Steps:
            first, second = (
                Samples.at(case, end, tones).averaged()
                for end in _across_borders(case, code_map, sizes, each)
            )
            return Steps.between(first, second)

        def samples_inside() -> Samples:
            voxels = np.flatnonzero(code_map != 0)
            return Samples.at(case, voxels[_spread(code_map.ravel()[voxels], sizes.size, each)], tones)

        steps, inside = case.workers.together(steps_across, samples_inside)
        low, high = np.quantile(inside.atlases, (0.02, 0.98), (0, -1))[..., None]
        foreign = np.mean(inside.known.any(0) & ((inside.target < low) | (inside.target > high)), -1)
        return cls(
            steps.match, steps.usual, steps.contrast, departure(inside.target, inside.atlases), foreign
        )


def _across_borders(case: Case, code_map: Array, sizes: Array, each: int) -> list[Array]:
    """Two (5, L, each) arrays of flat voxels: inside each structure, and across its border from there."""
    flat, spacing = code_map.ravel(), np.array(case.spacing)
    strides = np.array(code_map.strides) // code_map.itemsize
    voxels, ways = [np.zeros(1, int)], [np.zeros(1, np.int8)]  # a way is twice its axis, and 1 if backward
    for axis in range(3):
        differs = np.zeros(case.shape, bool)
        turned = code_map.swapaxes(0, axis)
        np.not_equal(turned[1:], turned[:-1], out=differs.swapaxes(0, axis)[:-1])
        before = np.flatnonzero(differs)
        voxels += [before, before + strides[axis]]
        ways += [np.full(before.size, 2 * axis + back, np.int8) for back in (0, 1)]
    inner, way = np.concatenate(voxels), np.concatenate(ways)
    codes = flat[inner]
    radius = 3 * sizes / np.maximum(np.bincount(codes, (1 / spacing)[way >> 1], sizes.size), 1e-9)
    chosen = _spread(codes, sizes.size, each)
    axes, backward = np.divmod(way[chosen], 2)
    reach = np.maximum(_STEP * radius, 1.6 * spacing.min())[:, None]
    count = np.maximum(np.rint(reach / spacing[axes]), 1).astype(int)
    unit = (np.arange(3)[:, None, None] == axes) * (1 - 2 * backward)
    places = np.array(np.unravel_index(inner[chosen], case.shape))
    # A warped atlas is smoother than a scan. A mean along the border keeps the scan's noise from counting.
    along = [sign * np.roll(unit, turn, 0) for turn in (1, 2) for sign in (1, -1)]
    patch = places[:, None] + np.stack([0 * unit, *along], 1)
    ends = (patch + (n * unit)[:, None] for n in (1 - count, count))
    return [np.ravel_multi_index(tuple(end), case.shape, "clip") for end in ends]


def _spread(codes: Array, count: int, each: int) -> Array:
    """(count, each) places in `codes`, evenly spread over those of each code."""
    sizes = np.bincount(codes, minlength=count)
    places = (np.cumsum(sizes) - sizes)[:, None] + np.arange(each) * sizes[:, None] // each
    return np.argsort(codes, kind="stable")[np.minimum(places, codes.size - 1)]
