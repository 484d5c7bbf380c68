"""Puts the images of one channel on a common 16-bit scale, for CT and MRI alike.

Hounsfield units are comparable as they are. Anything else is matched to the target by its mean and
standard deviation in and around the structures.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from atlasfuse.core.changes import run_bounds
from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import bool_2d, f32_3d, i16_3d
from atlasfuse.runtime.workers import Workers

STEPS_PER_HU = 8
AIR = -1024  # scanners pad with anything below this
_MEAN, _DEVIATION = 2000, 1000  # of a target that is not CT
_SLAB = 1 << 17  # voxels that stay in the processor's cache
_REACH = 3  # voxels around the structures that are sampled too


def sample_points(foreground: Array, count: int = 50_000) -> tuple[Array, ...]:
    """Seeded indices in and around the foreground."""
    bounds = run_bounds(foreground.ravel())[int(not foreground.flat[0]) :]
    starts, stops = bounds[: bounds.size // 2 * 2].reshape(-1, 2).T
    random, chosen = np.random.default_rng(0), np.zeros(1, int)
    if starts.size:
        ends = np.cumsum(stops - starts)
        ranks = np.linspace(0, ends[-1] - 1, count).astype(int)
        chosen = ranks + (stops - ends)[np.searchsorted(ends, ranks, "right")]
    indices = zip(np.unravel_index(chosen, foreground.shape), foreground.shape, strict=True)
    return tuple(np.clip(at + random.integers(-_REACH, _REACH + 1, at.size), 0, n - 1) for at, n in indices)


def is_hounsfield(image: Volume) -> bool:
    """Is there both air near -1000 and soft tissue near 0?"""
    array = image.on(image.grid.canonical()).array
    values = array[tuple(slice(None, None, max(1, size // 32)) for size in array.shape)]
    air, tissue = (np.mean((values > low) & (values < high)) for low, high in ((-1100, -800), (-200, 300)))
    return bool(air > 0.002 and tissue > 0.01 and air > 0.5 * np.mean((values >= -800) & (values < -500)))


@dataclass(frozen=True)
class Scale:
    """What the target's channel looks like on the common scale, for the atlases to match."""

    hounsfield: bool
    mean: float
    deviation: float


class Quantised(NamedTuple):
    """An image on a case's grid, on its way to the common scale."""

    array: Array
    darkest: float  # which the voxels without a finite value get
    gain: float
    offset: float
    scale: Scale
    missing: Array | None  # those voxels, if there are any

    @classmethod
    def of(
        cls, image: Volume, grid: Grid, points: tuple[Array, ...], like: Scale | None = None
    ) -> "Quantised":
        """Matched to the target's scale, if `like` is that."""
        array = image.on(grid, np.float32("nan")).array
        hounsfield = is_hounsfield(image) and (like is None or like.hounsfield)
        mean, deviation = _moments(array[points])
        if hounsfield:
            gain, offset = float(STEPS_PER_HU), 0.0
        else:
            gain = (like.deviation if like else _DEVIATION) / (deviation or 1)
            offset = (like.mean if like else _MEAN) - gain * mean
        darkest, missing = AIR if hounsfield else -np.inf, None
        forward = array[..., :: -1 if array.strides[2] < 0 else 1]  # numpy is slow on reversed rows
        if array.dtype.kind == "f" and not np.isfinite(forward).all():
            missing = ~np.isfinite(array)
            if not hounsfield:
                darkest = 0.0 if missing.all() else float(array[~missing].min())
        scale = Scale(hounsfield, gain * mean + offset, gain * deviation or _DEVIATION)
        return cls(array, darkest, gain, offset, scale, missing)

    def write(self, out: Array, rows: Array | None = None) -> None:
        """Into an int16 array, or only its marked rows. numpy is slow to reverse rows, so the kernel does."""
        backward = self.array.strides[2] < 0
        array, wanted = (
            self.array[..., :: -1 if backward else 1],
            np.ones(out.shape[:2], bool) if rows is None else rows,
        )

        def slab(a: int, b: int) -> None:
            values = np.ascontiguousarray(array[a:b], np.float32)
            _quantise(values, wanted[a:b], backward, self.darkest, self.gain, self.offset, out[a:b])

        Workers.current().spans(slab, len(array), 1 + _SLAB // array[0].size)


def _moments(samples: Array) -> tuple[float, float]:
    """Mean and standard deviation, with the extreme half per cent at each end pulled in."""
    samples = np.sort(samples[np.isfinite(samples)].astype(np.float32))
    if not samples.size:
        return 0.0, 0.0
    clipped = np.clip(samples, samples[samples.size // 200], samples[-1 - samples.size // 200]).astype(float)
    return float(clipped.mean()), float(clipped.std() or samples.std(dtype=float))


@kernel
def _quantise(
    values: f32_3d, wanted: bool_2d, backward: bool, darkest: float, gain: float, offset: float, out: i16_3d
) -> None:
    floor, slope, intercept, most = (
        np.float32(darkest),
        np.float32(gain),
        np.float32(offset),
        np.float32(32767),
    )
    last = values.shape[2] - 1
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            row, out_row = values[z, y], out[z, y]
            for x in range(row.size if wanted[z, y] else 0):
                value = row[np.uint64(last - x if backward else x)]
                finite = abs(value) < np.float32(np.inf)
                value = (value if finite & (floor < value) else floor) * slope + intercept
                value = most if value > most else -most if value < -most else value
                out_row[x] = np.int32(np.rint(value))
