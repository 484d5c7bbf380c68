"""Each atlas votes, with its weight, for the labels of its whole matched patch.

A voxel's patches hold few labels. So the votes for each are summed over the atlases in registers, as
16-bit shares, and only those sums are spread over the tile.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.tiles import CHUNK, ROW, TILE_DEPTH, TILE_HEIGHT, Sizes, Tile, Window, pack
from atlasfuse.runtime.jit import kernel, specialised_kernel, step
from atlasfuse.runtime.jit.simd import (
    aligned,
    convert,
    fetch,
    held,
    if_equal,
    if_greater,
    less,
    lowest_bit,
    move,
    smallest,
    splat_like,
    store,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i32_1d, i32_2d, i32_3d, i64_1d, u16_1d, u16_2d

_HELD = 4 * ROW  # sums in registers


class _Scratch(NamedTuple):
    packed: u16_2d  # (N, padded patch) the labels of the atlases that have weight; abstentions pad them
    voters: u16_1d  # (N,) which those are
    shares: u16_1d  # (N,) their weights
    sums: u16_1d  # (padded patch,) for one label
    in_row: i32_1d  # all bits set for the voxels of a patch's row, and none for the rest of its last chunk
    slot_of: i32_1d  # of each code, in `totals`; -1 between tiles
    codes: u16_1d  # of each slot


class Votes(NamedTuple):
    """Those from one tile, which reach into its neighbours."""

    first_plane: int
    starts: i64_1d  # of each plane's entries
    rows: i32_1d
    codes: u16_1d
    totals: f32_1d


class Ballot:
    def __init__(self, sizes: Sizes, window: Window, rows: Array, labels: int) -> None:
        """`rows` gives each voxel's place in the region, or -1."""
        self.sizes, self.window, self.rows = sizes, window, rows
        self.scratch = _Scratch(
            aligned((len(window.labels), sizes.packed + ROW), CODE),
            np.zeros(len(window.labels), CODE),
            np.zeros(len(window.labels), CODE),
            aligned((sizes.packed + ROW,), CODE),
            -(np.arange(ROW) <= 2 * sizes.patch[2]).astype(np.int32),
            np.full(labels, -1, np.int32),
            np.zeros(labels, CODE),
        )
        self.scratch.packed[:] = ABSTAIN
        self._make_room(min(labels, 64))

    def _make_room(self, slots: int) -> None:
        """The totals are all 0 between tiles."""
        self.totals = aligned((slots, _row(self.sizes, TILE_DEPTH + 2 * self.sizes.patch[0], 1)), np.int32)
        self.scratch.slot_of[:] = -1

    def __call__(self, tile: Tile, corners: Array, weights: Array) -> Votes:
        sizes, scratch = self.sizes, self.scratch
        while (slots := _cast(sizes, self.window, tile, corners, weights, scratch, self.totals)) < 0:
            self._make_room(2 * len(self.totals))
        codes, totals = scratch.codes[:slots], self.totals[:slots]
        scratch.slot_of[codes] = -1
        most, planes = np.count_nonzero(totals) + 1, tile.shape[0] + 2 * sizes.patch[0]
        out = np.empty(most, np.int32), np.empty(most, CODE), np.empty(most, np.float32)
        votes = Votes(tile.origin[0] - sizes.patch[0], np.zeros(planes + 1, np.int64), *out)
        _collect(sizes, tile, self.rows, codes, totals, votes)
        return Votes(*votes[:2], *(part[: votes.starts[-1]].copy() for part in out))


@step
def _row(sizes: Sizes, z: int, y: int) -> int:
    """Where a row starts in a slot's totals."""
    return (z * (TILE_HEIGHT + 2 * sizes.patch[1]) + y) * ROW


@specialised_kernel
def _cast(
    sizes: Sizes,
    window: Window,
    tile: Tile,
    corners: i32_2d,
    weights: f32_2d,
    scratch: _Scratch,
    totals: i32_2d,
) -> int:
    """Returns the number of slots, or -1 if `totals` has too few."""
    slots = 0
    for v in range(tile.centres.shape[0]):
        voters = _pack_voters(sizes, window, corners, weights, v, scratch)
        corner = _row(sizes, tile.centres[v, 0], tile.centres[v, 1]) + tile.centres[v, 2]
        code = _tally(sizes, scratch, voters, -1)
        while code != ABSTAIN:
            if scratch.slot_of[code] < 0:
                if slots == totals.shape[0]:
                    return -1
                scratch.slot_of[code], scratch.codes[slots] = slots, code
                slots += 1
            following = _tally(sizes, scratch, voters, code)
            _spread(sizes, scratch, totals[scratch.slot_of[code]], corner)
            code = following
    return slots


@step
def _pack_voters(
    sizes: Sizes, window: Window, corners: Array, weights: Array, v: int, scratch: _Scratch
) -> int:
    atlases, voters = weights.shape[0], 0
    whole = np.float32(0xFFFF - atlases // 2 - 1)  # so that the rounded shares add up within 16 bits
    for i in range(atlases):
        scratch.shares[voters] = share = int(weights[i, v] * whole + np.float32(0.5))
        scratch.voters[voters] = i
        voters += share > 0
    for k in range(voters):
        atlas, packed = scratch.voters[k], scratch.packed[k]
        pack(sizes, window.labels[atlas], corners[atlas, v], packed)
        store(packed, (sizes.voxels,), splat_like(fetch(packed, (0,), CHUNK), ABSTAIN))
    return voters


@step
def _tally(sizes: Sizes, scratch: _Scratch, voters: int, code: int) -> int:
    """Put the votes for a code in `sums`. Returns the next higher code in the patches."""
    sums, zero = held(scratch.sums, _HELD), splat_like(fetch(scratch.sums, (0,), ROW), 0)
    # Unsigned subtraction wraps the codes up to this one round to the top.
    wanted, floor = splat_like(zero, code), splat_like(zero, code + 1)
    gap = splat_like(zero, ABSTAIN) - floor
    for first in range(0, sizes.packed, _HELD):
        size = min(_HELD, sizes.packed - first)
        for p in range(0, size, ROW):
            store(sums, (p,), zero)
        for k in range(voters):
            share, nearest = splat_like(zero, scratch.shares[k]), splat_like(zero, ABSTAIN)
            for p in range(0, size, ROW):
                codes = fetch(scratch.packed, (k, first + p), ROW)
                store(sums, (p,), fetch(sums, (p,), ROW) + if_equal(codes, wanted, share, zero))
                nearest = if_greater(nearest, codes - floor, codes - floor, nearest)
            gap = if_greater(gap, nearest, nearest, gap)
        for p in range(0, size, ROW):
            move(sums, (p,), scratch.sums, (first + p,), ROW)
    return code + 1 + int(smallest(gap))


@step
def _spread(sizes: Sizes, scratch: _Scratch, totals: Array, corner: int) -> None:
    height, width = 2 * sizes.patch[1] + 1, 2 * sizes.patch[2] + 1
    for x in range(0, width, CHUNK):
        in_row = fetch(scratch.in_row, (x,), CHUNK)
        for z in range(2 * sizes.patch[0] + 1):
            for y in range(height):
                votes = convert(fetch(scratch.sums, ((z * height + y) * width + x,), CHUNK), np.int32)
                at = (corner + _row(sizes, z, y) + x,)
                store(totals, at, fetch(totals, at, CHUNK) + (votes & in_row))


@kernel
def _collect(sizes: Sizes, tile: Tile, rows: i32_3d, codes: u16_1d, totals: i32_2d, votes: Votes) -> None:
    """List the totals that fall in the region, and clear them all."""
    y0, x0, count = tile.origin[1] - sizes.patch[1], tile.origin[2] - sizes.patch[2], np.uint64(0)
    for z in range(votes.starts.size - 1):
        for y in range(tile.shape[1] + 2 * sizes.patch[1]):
            at, place = _row(sizes, z, y), (votes.first_plane + z, y0 + y)
            wanted = _in_region(rows, place[0], place[1], x0)
            for slot in range(codes.size):
                line = fetch(totals, (slot, at), ROW)
                voted = less(splat_like(line, 0), line)
                listed = voted & wanted
                while listed:
                    x = lowest_bit(listed)
                    votes.rows[count], votes.codes[count] = rows[place[0], place[1], x0 + x], codes[slot]
                    votes.totals[count] = totals[slot, at + x]
                    listed, count = listed & (listed - 1), count + np.uint64(1)
                if voted:
                    store(totals, (slot, at), splat_like(line, 0))
        votes.starts[z + 1] = count


@step
def _in_region(rows: Array, z: int, y: int, x0: int) -> int:
    """A bit for each voxel of a row."""
    found = 0
    if 0 <= z < rows.shape[0] and 0 <= y < rows.shape[1]:
        for x in range(max(-x0, 0), min(ROW, rows.shape[2] - x0)):
            found |= int(rows[z, y, np.uint64(x0 + x)] >= 0) << x
    return found
