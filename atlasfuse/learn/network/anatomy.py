"""What the atlases' labels show: how thick the structures are, how scans are turned, which come in pairs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.entries import group_by
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.learn.network.scans import Scan, signal_range, spacing_of


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Of S scans and the L structures of all groups; in mm along the canonical axes; NaN if absent."""

    volumes: Array  # (S, L)
    centres: Array  # (S, L, 3)
    spreads: Array  # (S, L, 3) standard deviations
    chords: Array  # (S, L, 3) the mean length of a structure's runs along each axis
    extents: Array  # (S, 3) of the box around all structures
    midlines: Array  # (S,) where the middle of the body lies from left to right

    @classmethod
    def of(cls, scans: Sequence[Scan], classes: Sequence[int]) -> "Anatomy":
        return cls(*map(np.array, zip(*(_measure(scan, classes) for scan in scans), strict=True)))

    def turn(self, plane: Sequence[int]) -> float:
        """How far the scans are turned against each other in this plane, in radians; 0 if nothing tells."""
        places = self.centres[..., plane[0]] + 1j * self.centres[..., plane[1]]
        places = np.nan_to_num(places - _quietly(np.nanmean, places, 1)[:, None])
        reference = places[np.count_nonzero(places, 1).argmax()]
        # Structures that share a centre point nowhere.
        if np.abs(reference).max() < 0.5 * np.nanmedian(self.spreads[..., plane]):
            return 0.0
        turns = places @ reference.conj()
        turns = turns[turns != 0] / np.abs(turns[turns != 0])
        return float(np.sqrt(np.mean(np.angle(turns / turns.sum()) ** 2)))

    def mirror(self, classes: Sequence[int]) -> tuple[tuple[int, ...], ...] | None:
        """What each code becomes in a mirror, or None unless the structures are symmetric as a whole."""
        group = np.repeat(np.arange(len(classes)), np.subtract(classes, 1))
        own = np.arange(group.size)
        middles = _quietly(np.nanmean, self.centres, 1)
        partners = self._partners(middles, group)
        if partners is None or not (partners > own).any():
            # Without a pair to show the midline, a structure could be one of two, with the other unlabelled.
            partners = self._partners(np.column_stack([middles[:, :2], self.midlines]), group)
        if partners is None:
            return None
        codes = np.where(partners < 0, 0, partners - np.searchsorted(group, group) + 1)
        return tuple((0, *codes[group == g].tolist()) for g in range(len(classes)))

    def _partners(self, middles: Array, group: Array) -> Array | None:
        """Each structure's twin, which may be itself, or -1; None if too many have none."""
        centres, spreads, volumes = (
            typical(each) for each in (self.centres - middles[:, None], self.spreads, self.volumes)
        )
        radii = np.linalg.norm(spreads, axis=1)
        gaps = np.linalg.norm(centres[:, None] - centres * [1, 1, -1], axis=2) / radii
        # 1 is a gap of a structure's own radius, or a third more in width or half more in volume.
        shapes = np.abs(np.log(spreads[:, None] / spreads)).max(2)
        misfit = np.maximum.reduce([gaps, shapes / 0.3, np.abs(np.log(volumes[:, None] / volumes)) / 0.4])
        misfit = np.where(np.isnan(misfit) | (group[:, None] != group), np.inf, misfit)
        own, partners = np.arange(group.size), misfit.argmin(1)
        mutual = (partners[partners] == own) & np.isfinite(volumes)
        if (mutual & (misfit[own, partners] < 1))[np.isfinite(volumes)].mean() < 0.9:
            return None
        return np.where(mutual & (misfit[own, partners] < 2), partners, -1)


def typical(values: Array) -> Array:
    """The median along the first axis, of the values that there are."""
    return _quietly(np.nanmedian, values, 0)


def _quietly(average: Callable[..., Array], values: Array, axis: int) -> Array:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN is the answer for none
        return average(values, axis)


def _measure(scan: Scan, classes: Sequence[int]) -> tuple[Array | float, ...]:
    spacing, count = spacing_of(scan.grid), sum(classes) - len(classes)
    volumes = np.full(count, np.nan)
    centres, spreads, chords, lows, highs = np.full((5, count, 3), np.nan)
    for group in range(len(classes)):
        if (codes := scan.code_map(group)) is None:
            continue
        flat = codes.ravel()
        voxels = np.flatnonzero((flat != 0) & (flat != ABSTAIN))
        for members in group_by(flat[voxels]):
            own = voxels[members]
            row = sum(classes[:group]) - group + int(flat[own[0]]) - 1
            places = np.array(np.unravel_index(own, codes.shape))
            before = flat[np.maximum(own - np.array(codes.strides)[:, None] // codes.itemsize, 0)]
            runs = ((places == 0) | (before != flat[own[0]])).sum(1)
            volumes[row], chords[row] = own.size * spacing.prod(), own.size / runs * spacing
            centres[row], spreads[row] = places.mean(1) * spacing, np.sqrt(places.var(1) + 1 / 12) * spacing
            lows[row], highs[row] = places.min(1) * spacing, (places.max(1) + 1) * spacing
    extent = np.fmax.reduce(highs) - np.fmin.reduce(lows)
    return volumes, centres, spreads, chords, extent, _midline(scan) * spacing[2]


def _midline(scan: Scan) -> float:
    image = scan.channels[0].on(scan.grid).array
    low, high = signal_range(image)
    body = (image > low + 0.1 * (high - low)).sum((0, 1)) + 1e-9
    return float(np.average(np.arange(body.size), weights=body))
