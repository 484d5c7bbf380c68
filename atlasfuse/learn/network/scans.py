"""A scan as the network reads it: in the network's axes, on one intensity scale, at any points."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.intensity import AIR
from atlasfuse.core.radius import to_four_digits
from atlasfuse.core.scores import CODE
from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.learn.network.model import Plan
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i16_3d

STEPS = 4096  # of the stored integers in one unit of the network's input
DARKEST = -1.2  # the input for no signal, unless the channel is CT
RANGE = 3.0  # from there to the bright tissues
_SOFT_TISSUE, _WINDOW = 30, 80  # HU: the scale is linear within about this window, and logarithmic beyond


@dataclass(frozen=True, eq=False)
class Scan:
    """An atlas to learn from. All volumes are on the lattice of the first channel."""

    channels: Sequence[Volume]
    # For each group of labels a map of codes, perhaps cropped, with ABSTAIN where the atlas has no say;
    # None if it has none in the whole group.
    codes: Sequence[Volume | None]
    undrawn: Collection[tuple[int, int]] = ()  # groups and codes that may hide in this atlas's background

    @property
    def grid(self) -> Grid:
        return self.channels[0].grid.canonical()

    def code_map(self, group: int, axes: Sequence[int] = (0, 1, 2)) -> Array | None:
        codes = self.codes[group]
        return (
            None if codes is None else np.ascontiguousarray(codes.on(self.grid).array.transpose(axes), CODE)
        )


def spacing_of(grid: Grid, axes: Sequence[int] = (0, 1, 2)) -> Array:
    """In mm, rounded."""
    return np.array([to_four_digits(grid.spacing[axis]) for axis in axes])


class Image:
    """The channels of one scan. Points are indices of its voxels, in the network's axes."""

    def __init__(self, channels: Sequence[Volume], plan: Plan) -> None:
        if len(channels) != len(plan.hounsfield):
            raise AtlasfuseError(
                f"the network reads {len(plan.hounsfield)} channels, and the scan has {len(channels)}."
            )
        grid = channels[0].grid.canonical()
        self.shape = np.take(grid.shape, plan.axes)
        self.spacing = spacing_of(grid, plan.axes)
        self.stride = np.array(plan.spacing) / self.spacing  # the scan's voxels in one of the network's
        if plan.thick and (0.45 < self.stride[0] < 2.2 or self.shape[0] == 1 or max(plan.depths) == 1):
            self.stride[0] = 1
        # Interpolation averages two voxels; where a stride spans many more, they are averaged beforehand.
        self._bins = np.clip(self.stride // 1.3, 1, self.shape).astype(int)
        self._channels = []
        for channel, hounsfield in zip(channels, plan.hounsfield, strict=True):
            array = channel.on(grid, np.float32("nan")).array.transpose(plan.axes)
            self._channels.append(_normalised(array, hounsfield, self._bins))

    def at(self, points: Array) -> Array:
        """(C, ...) intensities at (3, ...) points. Past an edge, the edge continues."""
        bins = self._bins[:, None].astype(np.float32)
        places = np.ascontiguousarray((points.reshape(3, -1) - (bins - 1) / 2) / bins, np.float32)
        values = np.empty((len(self._channels), places.shape[1]), np.float32)
        for channel, out in zip(self._channels, values, strict=True):
            _interpolate(channel, places, out)
        return values.reshape(-1, *points.shape[1:])


def points_of(axes: Sequence[Array | list[float]]) -> Array:
    """(3, Z, Y, X) all combinations of the places along three axes."""
    return np.array(np.meshgrid(*axes, indexing="ij", copy=False), np.float32)


def signal_range(array: Array) -> tuple[float, float]:
    """The values of no signal and of the bright tissues, however much blank space surrounds them."""
    values = array[tuple(slice(None, None, max(1, size // 64)) for size in array.shape)].astype(np.float32)
    values = values[np.isfinite(values)]
    low = float(np.percentile(values, 0.5)) if values.size else 0.0
    if not (values > low).any():
        return low, low + 1
    values = values[values > low]
    return low, float(np.percentile(values[values >= (low + values.mean()) / 2], 98))


def _normalised(array: Array, hounsfield: bool, bins: Array) -> Array:
    low, high = (AIR, 3000) if hounsfield else signal_range(array)
    shape = array.shape // bins
    out = np.empty(shape, np.int16)
    for z, plane in enumerate(out):
        slab = array[z * bins[0] : (z + 1) * bins[0], : shape[1] * bins[1], : shape[2] * bins[2]]
        slab = np.fmin(np.fmax(slab.astype(np.float32, "C"), low), low + 1.6 * (high - low))
        if hounsfield:
            slab = np.arcsinh((slab - _SOFT_TISSUE) / _WINDOW)
        else:
            slab = (slab - low) * (RANGE / (high - low)) + DARKEST
        total = sum(slab[z, y :: bins[1], x :: bins[2]] for z, y, x in np.ndindex(*bins))
        plane[...] = np.rint(total * np.float32(STEPS / bins.prod()))
    return out


@step
def neighbours(place: float, size: int) -> tuple[int, int, float]:
    """The indices on either side of a place along an axis, and the weight of the second."""
    inside = min(max(place, 0.0), size - 1.0)
    below = int(inside)
    return below, min(below + 1, size - 1), inside - below


@step
def _in_plane(image: Array, z: int, row: float, column: float) -> float:
    y0, y1, down = neighbours(row, image.shape[1])
    x0, x1, right = neighbours(column, image.shape[2])
    upper = image[z, y0, x0] * (1 - right) + image[z, y0, x1] * right
    lower = image[z, y1, x0] * (1 - right) + image[z, y1, x1] * right
    return upper * (1 - down) + lower * down


@kernel
def _interpolate(image: i16_3d, places: f32_2d, out: f32_1d) -> None:
    for v in range(out.size):
        z0, z1, weight = neighbours(places[0, v], image.shape[0])
        value = _in_plane(image, z0, places[1, v], places[2, v])
        if weight > 0:
            value += weight * (_in_plane(image, z1, places[1, v], places[2, v]) - value)
        out[v] = value / STEPS
