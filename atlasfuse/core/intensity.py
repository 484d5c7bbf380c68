"""Puts the images of one channel on a common 16-bit scale, for CT and MRI alike.

Hounsfield units are comparable as they are. Anything else is matched to the target by its mean and
standard deviation in and around the structures.
"""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, i16_1d

STEPS_PER_HU = 8
AIR = -1024  # scanners pad with anything below this
_MEAN, _DEVIATION = 2000, 1000  # of a target that is not CT
_REACH = 3  # voxels around the structures that are sampled too


def sample_points(foreground: Array, count: int = 50_000) -> tuple[Array, ...]:
    """Seeded indices in and around the foreground."""
    voxels = np.flatnonzero(foreground)
    random = np.random.default_rng(0)
    chosen = voxels[np.linspace(0, voxels.size - 1, count).astype(int)] if voxels.size else np.zeros(1, int)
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


def standardise(
    image: Volume, grid: Grid, points: tuple[Array, ...], out: Array, like: Scale | None = None
) -> tuple[Scale, Array | None]:
    """Write an image into the int16 array `out`, on `grid`, matched to the target's scale if `like` is that.

    Returns its scale and, if some voxels have no finite value, their mask. They get the darkest value.
    """
    array = image.on(grid, np.float32("nan")).array
    missing = None
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        missing = ~finite
    hounsfield = is_hounsfield(image) and (like is None or like.hounsfield)
    mean, deviation = _moments(array[points])
    if hounsfield:
        gain, offset = float(STEPS_PER_HU), 0.0
    else:
        gain = (like.deviation if like else _DEVIATION) / (deviation or 1)
        offset = (like.mean if like else _MEAN) - gain * mean
    darkest = AIR if hounsfield else -np.inf
    if missing is not None and not hounsfield:
        darkest = float(array[finite].min()) if finite.any() else 0.0
    for plane, out_plane in zip(np.array_split(array, 8), np.array_split(out, 8), strict=True):
        _quantise(np.ascontiguousarray(plane, np.float32).ravel(), darkest, gain, offset, out_plane.ravel())
    return Scale(hounsfield, gain * mean + offset, gain * deviation or _DEVIATION), missing


def _moments(samples: Array) -> tuple[float, float]:
    """Mean and standard deviation, with the extreme half per cent at each end pulled in."""
    samples = np.sort(samples[np.isfinite(samples)].astype(np.float32))
    if not samples.size:
        return 0.0, 0.0
    clipped = np.clip(samples, samples[samples.size // 200], samples[-1 - samples.size // 200]).astype(float)
    return float(clipped.mean()), float(clipped.std() or samples.std(dtype=float))


@kernel
def _quantise(values: f32_1d, darkest: float, gain: float, offset: float, out: i16_1d) -> None:
    floor, slope, intercept, most = (
        np.float32(darkest),
        np.float32(gain),
        np.float32(offset),
        np.float32(32767),
    )
    for v in range(values.size):
        value = values[v] if (floor < values[v]) & (values[v] < np.float32(np.inf)) else floor
        value = value * slope + intercept
        value = most if value > most else -most if value < -most else value
        out[v] = np.int32(np.rint(value))
