"""Cuts the region into cache-sized tiles, and copies out the voxels that a tile's patches can reach.

A patch is known by its corner: the flat index, in the window, of its first voxel.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, aligned, move, prefetch
from atlasfuse.runtime.jit.types import Triple, bool_3d, f32_3d, i16_3d, i16_5d, i32_2d, u16_2d, u16_4d
from atlasfuse.runtime.workers import Workers

ROW = 2 * LANES  # a row of patches is two vectors, so a tile is 2 patch radii narrower
TILE_DEPTH, TILE_HEIGHT = 16, 16
CENTRES = TILE_DEPTH * TILE_HEIGHT * ROW + LANES  # room for a tile's; a power of two would clash in the cache
LEVEL, GAIN = range(2)
CHUNK = 8  # voxels of a patch that are copied at once


class Tile(NamedTuple):
    origin: Triple
    shape: Triple
    centres: i32_2d  # (n, 3) the region's voxels in the tile, from its origin


def cover(region: Array, patch: Triple, workers: Workers) -> list[Tile]:
    """Tiles that hold each voxel of a mask once, each no larger than it must be."""
    width = ROW - 2 * patch[2]

    def along_x(start: tuple[int, int]) -> list[Tile]:
        (z, y), tiles = start, []
        columns = np.flatnonzero(region[z : z + TILE_DEPTH, y : y + TILE_HEIGHT].any((0, 1)))
        while columns.size:
            x, centres, box = int(columns[0]), np.empty((CENTRES, 3), np.int32), np.empty((2, 3), np.int32)
            count = _list_centres(region, (z, y, x), width, centres, box)
            tiles.append(Tile(*map(tuple, box.tolist()), centres[:count].copy()))  # type: ignore[call-arg, arg-type]
            columns = columns[columns >= x + width]
        return tiles

    starts = itertools.product(range(0, len(region), TILE_DEPTH), range(0, region.shape[1], TILE_HEIGHT))
    return [tile for tiles in workers.map(along_x, starts) for tile in tiles]


@kernel
def _list_centres(region: bool_3d, start: Triple, width: int, centres: i32_2d, box: i32_2d) -> int:
    """Returns their number. `box` gets the origin and the shape of the smallest box around them."""
    count = 0
    for z in range(start[0], min(start[0] + TILE_DEPTH, region.shape[0])):
        for y in range(start[1], min(start[1] + TILE_HEIGHT, region.shape[1])):
            for x in range(start[2], min(start[2] + width, region.shape[2])):
                centres[count, 0], centres[count, 1], centres[count, 2] = z, y, x
                count += region[z, y, x]
    for axis in range(3):
        low = high = centres[0, axis]
        for v in range(count):
            low, high = min(low, centres[v, axis]), max(high, centres[v, axis])
        for v in range(count):
            centres[v, axis] -= low
        box[0, axis], box[1, axis] = low, high + 1 - low
    return count


class Sizes(NamedTuple):
    """What the kernels are compiled for."""

    patch: Triple
    search: Triple
    channels: int
    row: int  # the window's strides
    plane: int
    voxels: int  # in a patch
    packed: int  # the same, in whole rows
    ranks: int  # a power of two that is no less than the number of offsets

    @classmethod
    def of(cls, patch: Triple, search: Triple, channels: int) -> "Sizes":
        row, voxels = ROW + 2 * search[2], math.prod(2 * radius + 1 for radius in patch)
        plane = (TILE_HEIGHT + 2 * (patch[1] + search[1])) * row
        ranks = 1 << (math.prod(2 * radius + 1 for radius in search) - 1).bit_length()
        return cls(
            patch, search, channels, row, -(-plane // ROW) * ROW, voxels, -(-voxels // ROW) * ROW, ranks
        )


class Window(NamedTuple):
    """The voxels around a tile. Past the case's edge, intensities repeat and labels are background."""

    images: i16_3d  # (N + 1, C, flat) the atlases, then the target
    scales: f32_3d  # (N + 1, C, 2) the level that the search takes from an image, and then its gain
    labels: u16_2d  # (N, flat)

    @classmethod
    def of(cls, sizes: Sizes, atlases: int) -> "Window":
        # Two spare planes, for the vectors that read past the last patch.
        size = (TILE_DEPTH + 2 * (sizes.patch[0] + sizes.search[0]) + 2) * sizes.plane
        images = aligned((atlases + 1, sizes.channels, size), np.int16)
        return cls(images, aligned((*images.shape[:2], 2)), aligned((atlases, size), CODE))

    def move_to(self, tile: Tile, case: Case, sizes: Sizes) -> None:
        target, images = case.intensities()
        _copy(sizes, tile, images, target[None], case.codes, self)


@step
def flat(sizes: Sizes, z: int, y: int, x: int) -> int:
    """The flat index of a place in the window."""
    return z * sizes.plane + y * sizes.row + x


@step
def own_corner(sizes: Sizes, tile: Tile, centre: int) -> int:
    """The corner of the patch around one of the tile's centres."""
    (sz, sy, sx), v = sizes.search, np.uint64(centre)
    return flat(sizes, tile.centres[v, 0] + sz, tile.centres[v, 1] + sy, tile.centres[v, 2] + sx)


@step
def has_label(sizes: Sizes, window: Window, atlas: int, corner: int) -> bool:
    """Has the atlas data at the middle of this patch?"""
    return bool(window.labels[np.uint64(atlas), np.uint64(corner + flat(sizes, *sizes.patch))] != ABSTAIN)


@step
def pack(sizes: Sizes, source: Array, corner: int, out: Array) -> None:
    """Copy a patch's voxels to the start of `out`, and less than a chunk of others after them."""
    height, width = 2 * sizes.patch[1] + 1, 2 * sizes.patch[2] + 1
    for z in range(2 * sizes.patch[0] + 1):
        for y in range(height):
            for x in range(0, width, CHUNK):
                move(source, (corner + flat(sizes, z, y, x),), out, ((z * height + y) * width + x,), CHUNK)


@step
def reach(sizes: Sizes, tile: Tile, axis: int) -> tuple[int, int]:
    """Where the window starts in the case, and how much of it the tile uses."""
    margin = sizes.patch[axis] + sizes.search[axis]
    return tile.origin[axis] - margin, tile.shape[axis] + 2 * margin


@kernel
def _copy(sizes: Sizes, tile: Tile, images: i16_5d, target: i16_5d, labels: u16_4d, window: Window) -> None:
    atlases = labels.shape[0]
    for i in range(atlases + 1):
        for c in range(sizes.channels):
            _copy_box(sizes, tile, images[i, c] if i < atlases else target[0, c], 1, window.images[i, c])
    for i in range(atlases):
        _copy_box(sizes, tile, labels[i], 0, window.labels[i])


@step
def _copy_box(sizes: Sizes, tile: Tile, volume: Array, beyond: int, out: Array) -> None:
    """Past the edge, voxels are the nearest one times `beyond`."""
    (z0, depth), (y0, height), x0 = reach(sizes, tile, 0), reach(sizes, tile, 1), reach(sizes, tile, 2)[0]
    z_end, y_end, x_end = volume.shape
    for z in range(z0, z0 + depth):
        for y in range(y0, y0 + height):
            near_z, near_y = min(max(z, 0), z_end - 1), min(max(y, 0), y_end - 1)
            factor, first = 1 if near_z == z and near_y == y else beyond, flat(sizes, z - z0, y - y0, 0)
            for x in range(0, sizes.row + ROW - 1, ROW):  # rows are too short for the processor to foresee
                prefetch(volume, (near_z + 2, near_y, x0 + min(x, sizes.row - 1)))
            for piece in range(0, sizes.row, LANES):
                x = min(piece, sizes.row - LANES)
                if factor and 0 <= x0 + x <= x_end - LANES:
                    move(volume, (near_z, near_y, x0 + x), out, (first + x,), LANES)
                    continue
                for lane in range(x, x + LANES):
                    near_x = min(max(x0 + lane, 0), x_end - 1)
                    value = volume[np.uint64(near_z), np.uint64(near_y), np.uint64(near_x)]
                    out[np.uint64(first + lane)] = value * (factor if near_x == x0 + lane else beyond)
