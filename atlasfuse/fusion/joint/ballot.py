"""Each atlas votes, with its weight, for the labels of its whole matched patch."""

import numpy as np

from atlasfuse.core.scores import CODE
from atlasfuse.core.volume import Array
from atlasfuse.fusion.joint.tiles import NO_LABEL, ROW, Tile, Window, Windows, flat, own_corner
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.simd import LANES, aligned, load, splat, store, total
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, i32_1d, i32_2d, i32_3d, u16_1d, u32_1d


class Ballot:
    def __init__(self, windows: Windows, rows: Array) -> None:
        """`rows` gives each voxel's place in the region, or -1."""
        self.windows, self.rows = windows, rows
        patch = np.ndindex(*(2 * radius + 1 for radius in windows.window.patch))
        self.patch = np.array([flat(windows.window, *voxel) for voxel in patch], np.uint32)
        self.totals = np.empty((0, 0), np.float32)  # (slots, flat window); all 0 between tiles

    def __call__(self, tile: Tile, corners: Array, weights: Array) -> tuple[Array, Array, Array]:
        """The row, code and total of the votes from this tile, which reach into its neighbours."""
        window, codes = self.windows.window, self.windows.codes
        if len(self.totals) < codes.size:
            self.totals = aligned((2 * codes.size, window.slots[0].size))
        _cast(window, tile, self.patch, corners, weights, self.totals)
        most = np.count_nonzero(self.totals[: codes.size].view(np.int32)) + 1
        out = np.empty(most, np.int32), np.empty(most, CODE), np.empty(most, np.float32)
        count = _collect(window, tile, self.rows, codes, self.totals, *out)
        return out[0][:count].copy(), out[1][:count].copy(), out[2][:count].copy()


@kernel
def _cast(
    window: Window, tile: Tile, patch: u32_1d, corners: i32_2d, weights: f32_2d, totals: f32_2d
) -> None:
    for v in range(corners.shape[0]):
        here = totals[0, own_corner(window, tile, v) :]
        for i in range(corners.shape[1]):
            weight = weights[v, i]
            if weight > 0:
                slots = window.slots[i, 0, 0]
                corner, stride = np.uint64(corners[v, i]), np.uint64(totals.shape[1])
                for p in range(patch.size):
                    voxel = np.uint64(patch[p])  # unsigned indices spare a test for negative ones
                    here[np.uint64(slots[corner + voxel]) * stride + voxel] += weight


@kernel
def _collect(
    window: Window,
    tile: Tile,
    rows: i32_3d,
    codes: u16_1d,
    totals: f32_2d,
    out_rows: i32_1d,
    out_codes: u16_1d,
    out_totals: f32_1d,
) -> int:
    """List the totals that fall in the region, and clear them all."""
    (rz, ry, rx), (sz, sy, sx), count = window.patch, window.search, 0
    z0, y0, x0 = tile.origin[0] - rz, tile.origin[1] - ry, tile.origin[2] - rx
    for slot in range(codes.size):
        for z in range(tile.shape[0] + 2 * rz):
            for y in range(tile.shape[1] + 2 * ry):
                line = totals[slot, flat(window, z + sz, y + sy, sx) :]
                if total(load(line, (0,), LANES) + load(line, (LANES,), LANES)) == 0:
                    continue
                if slot != NO_LABEL and 0 <= z0 + z < rows.shape[0] and 0 <= y0 + y < rows.shape[1]:
                    for x in range(max(-x0, 0), min(ROW, rows.shape[2] - x0)):
                        row = rows[z0 + z, y0 + y, x0 + x]
                        out_rows[count], out_codes[count], out_totals[count] = row, codes[slot], line[x]
                        count += (row >= 0) & (line[x] > 0)
                store(line, (0,), splat(0, ROW))
    return count
