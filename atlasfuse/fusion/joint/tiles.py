"""Cuts the region into cache-sized tiles, and copies out the voxels that a tile's patches can reach.

A patch is known by its corner: the flat index, in the window, of its first voxel.
"""

import itertools
from typing import NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.volume import Array, bounding_box
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, aligned, move
from atlasfuse.runtime.jit.types import Triple, i16_5d, i32_2d, u16_1d, u16_4d

ROW = 32  # a row of patches is one vector of this width, so a tile is 2 patch radii narrower
TILE_DEPTH, TILE_HEIGHT = 16, 16
NO_LABEL, BEYOND = 0, 1  # the slots of abstentions, and of voxels past the edge: background, as in ANTs


class Tile(NamedTuple):
    origin: Triple
    shape: Triple
    centres: i32_2d  # (n, 3) the region's voxels in the tile, from its origin


def cover(region: Array, patch: Triple) -> list[Tile]:
    """Tiles that hold each voxel of a mask once, each no larger than it must be."""
    width = ROW - 2 * patch[2]
    tiles = []
    for z, y in itertools.product(range(0, len(region), TILE_DEPTH), range(0, region.shape[1], TILE_HEIGHT)):
        beam = region[z : z + TILE_DEPTH, y : y + TILE_HEIGHT]
        columns = np.flatnonzero(beam.any((0, 1)))
        while columns.size:
            x = int(columns[0])
            block = beam[:, :, x : x + width]
            box = bounding_box(block)
            assert box is not None
            centres = np.argwhere(block[box]).astype(np.int32, order="C")
            tiles.append(Tile((z + box[0].start, y + box[1].start, x), block[box].shape, centres))
            columns = columns[columns >= x + width]
    return tiles


class Window(NamedTuple):
    """The voxels around a tile. Intensities repeat beyond the edge of the case."""

    patch: Triple
    search: Triple
    images: i16_5d  # (N + 1, C, ...) the atlases, then the target
    slots: u16_4d  # (N, ...) the atlases' labels, numbered afresh for each tile


class Windows:
    """One thread's window, and the labels in it."""

    def __init__(self, case: Case, patch: Triple, search: Triple) -> None:
        self.case = case
        depth, height = (
            size + 2 * (patch[a] + search[a]) for a, size in enumerate((TILE_DEPTH, TILE_HEIGHT))
        )
        # Whole vectors in a row, and a spare plane for the vectors that read past the last patch.
        self.shape = depth + 1, height, -(-(ROW + 2 * search[2]) // LANES) * LANES
        atlases, channels = case.intensities()[1].shape[:2]
        images = aligned((atlases + 1, channels, *self.shape), np.int16)
        self.window = Window(patch, search, images, aligned((atlases, *self.shape), CODE))
        self.codes = np.empty(0, CODE)  # of each slot
        self._slot_of = np.zeros(ABSTAIN + 1, CODE)

    def move_to(self, tile: Tile) -> None:
        target, images = self.case.intensities()
        _copy_images(images, 0, tile, self.window)
        _copy_images(target[None], len(images), tile, self.window)
        codes = np.empty(self.case.values.size + 2, CODE)
        self.codes = codes[: _copy_labels(self.case.codes, tile, self.window, self._slot_of, codes)]


@step
def flat(window: Window, z: int, y: int, x: int) -> int:
    """The flat index of a place in the window."""
    return (z * window.slots.shape[2] + y) * window.slots.shape[3] + x


@step
def own_corner(window: Window, tile: Tile, centre: int) -> int:
    """The corner of the patch around one of the tile's centres."""
    (sz, sy, sx), at = window.search, tile.centres[centre]
    return flat(window, at[0] + sz, at[1] + sy, at[2] + sx)


@step
def _reach(window: Window, tile: Tile, axis: int) -> tuple[int, int]:
    """Where the window starts in the case, and how much of it the tile uses."""
    margin = window.patch[axis] + window.search[axis]
    return tile.origin[axis] - margin, tile.shape[axis] + 2 * margin


@kernel
def _copy_images(images: i16_5d, first: int, tile: Tile, window: Window) -> None:
    (z0, depth), (y0, height), x0 = (
        _reach(window, tile, 0),
        _reach(window, tile, 1),
        _reach(window, tile, 2)[0],
    )
    width, (count, channels, z_end, y_end, x_end) = window.images.shape[4], images.shape
    for i in range(count):
        for c in range(channels):
            for z in range(depth):
                for y in range(height):
                    row = images[i, c, min(max(z0 + z, 0), z_end - 1), min(max(y0 + y, 0), y_end - 1)]
                    out = window.images[first + i, c, z, y]
                    for x in range(0, width, LANES):
                        if 0 <= x0 + x <= x_end - LANES:
                            move(row, (x0 + x,), out, (x,), LANES)
                        else:
                            for lane in range(x, x + LANES):
                                out[lane] = row[min(max(x0 + lane, 0), x_end - 1)]


@kernel
def _copy_labels(labels: u16_4d, tile: Tile, window: Window, slot_of: u16_1d, codes: u16_1d) -> int:
    """Returns the number of slots, having put their codes in `codes`. Leaves `slot_of` as it found it."""
    (z0, depth), (y0, height), (x0, width) = (
        _reach(window, tile, 0),
        _reach(window, tile, 1),
        _reach(window, tile, 2),
    )
    count, codes[BEYOND] = BEYOND + 1, 0
    for i in range(labels.shape[0]):
        window.slots[i][:] = BEYOND
        for z in range(max(-z0, 0), min(depth, labels.shape[1] - z0)):
            for y in range(max(-y0, 0), min(height, labels.shape[2] - y0)):
                row = labels[i, z0 + z, y0 + y, max(x0, 0) : x0 + width]
                out = window.slots[i, z, y, max(-x0, 0) :]
                for x in range(row.size):
                    code = row[x]
                    if slot_of[code] == NO_LABEL and code != ABSTAIN:
                        slot_of[code], codes[count] = count, code
                        count += 1
                    out[x] = slot_of[code]
    for slot in range(BEYOND + 1, count):
        slot_of[codes[slot]] = NO_LABEL
    return count
