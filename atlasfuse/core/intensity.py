"""Puts the images of one channel on a common 16-bit scale, for CT and MRI alike.

Hounsfield units are comparable as they are. Anything else is matched to the target by its mean and
standard deviation in and around the structures.
"""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_3d, i16_3d

STEPS_PER_HU = 8
AIR = -1024  # scanners pad with anything below this
_MEAN, _DEVIATION = 2000, 1000  # of a target that is not CT
_SLAB = 1 << 17  # voxels that stay in the processor's cache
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
    hounsfield = is_hounsfield(image) and (like is None or like.hounsfield)
    mean, deviation = _moments(array[points])
    if hounsfield:
        gain, offset = float(STEPS_PER_HU), 0.0
    else:
        gain = (like.deviation if like else _DEVIATION) / (deviation or 1)
        offset = (like.mean if like else _MEAN) - gain * mean
    missing = None
    if _quantised(array, AIR if hounsfield else -np.inf, gain, offset, out):
        missing = ~np.isfinite(array)
        if not hounsfield:
            _quantised(array, 0.0 if missing.all() else float(array[~missing].min()), gain, offset, out)
    return Scale(hounsfield, gain * mean + offset, gain * deviation or _DEVIATION), missing


def _moments(samples: Array) -> tuple[float, float]:
    """Mean and standard deviation, with the extreme half per cent at each end pulled in."""
    samples = np.sort(samples[np.isfinite(samples)].astype(np.float32))
    if not samples.size:
        return 0.0, 0.0
    clipped = np.clip(samples, samples[samples.size // 200], samples[-1 - samples.size // 200]).astype(float)
    return float(clipped.mean()), float(clipped.std() or samples.std(dtype=float))


def _quantised(array: Array, darkest: float, gain: float, offset: float, out: Array) -> int:
    """Returns the number of values that are not finite. numpy is slow to reverse rows, so the kernel does."""
    backward, count = array.strides[2] < 0, 0
    array, planes = array[..., :: -1 if backward else 1], 1 + _SLAB // array[0].size
    for z in range(0, len(array), planes):
        slab = np.ascontiguousarray(array[z : z + planes], np.float32)
        count += _quantise(slab, backward, darkest, gain, offset, out[z : z + planes])
    return count


@kernel
def _quantise(values: f32_3d, backward: bool, darkest: float, gain: float, offset: float, out: i16_3d) -> int:
    floor, slope, intercept, most = (
        np.float32(darkest),
        np.float32(gain),
        np.float32(offset),
        np.float32(32767),
    )
    count, last = np.int32(0), values.shape[2] - 1
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            row, out_row = values[z, y], out[z, y]
            for x in range(row.size):
                value = row[np.uint64(last - x if backward else x)]
                finite = abs(value) < np.float32(np.inf)
                count = np.int32(count + (not finite))
                value = (value if finite & (floor < value) else floor) * slope + intercept
                value = most if value > most else -most if value < -most else value
                out_row[x] = np.int32(np.rint(value))
    return int(count)
