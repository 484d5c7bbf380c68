"""For each voxel of a tile and each atlas, the patch in the search window that correlates best."""

from typing import NamedTuple

import numpy as np

from atlasfuse.fusion.joint.moments import INVERSE_NORM, describe, narrow
from atlasfuse.fusion.joint.sweeps import WORST, Sweeps, align, best_rank, plan, sweep
from atlasfuse.fusion.joint.tiles import CENTRES, ROW, Sizes, Tile, Window, flat, has_label, own_corner
from atlasfuse.runtime.jit import specialised_kernel, step
from atlasfuse.runtime.jit.simd import aligned
from atlasfuse.runtime.jit.types import bool_1d, f32_3d, f32_4d, i32_1d, i32_2d, i32_3d


class Matches(NamedTuple):
    """For each atlas and then the target, by centre. Where there is nothing to match, a patch stays put."""

    corners: i32_2d  # (N + 1, CENTRES)
    moments: f32_4d  # (N + 1, C, 2, CENTRES)


class _Scratch(NamedTuple):
    ranks: i32_3d  # of each offset, by x, z and y
    offsets: i32_1d  # of each rank, flat
    sums: i32_2d  # for `describe`
    moments: f32_3d  # (C, 2, flat)
    textured: bool_1d  # (CENTRES,) is the target's patch not flat?
    sweeps: Sweeps


class Matcher:
    def __init__(self, sizes: Sizes, window: Window) -> None:
        self.sizes, self.window = sizes, window
        images, channels, size = window.images.shape
        self.matches = Matches(aligned((images, CENTRES), np.int32), aligned((images, channels, 2, CENTRES)))
        sides = 2 * np.array(sizes.search) + 1
        offsets = np.indices(sides).reshape(3, -1)
        nearest = np.argsort(np.square(offsets.T - sizes.search).sum(1), kind="stable")
        self.scratch = _Scratch(
            np.argsort(nearest).reshape(sides).transpose(2, 0, 1).astype(np.int32, order="C"),
            flat(sizes, *offsets[:, nearest]).astype(np.int32),  # type: ignore[attr-defined]
            aligned((4, sizes.plane + 2 * ROW), np.int32),
            aligned((channels, 2, size)),
            np.zeros(CENTRES, bool),
            Sweeps.of(sizes),
        )

    def __call__(self, tile: Tile) -> Matches:
        """Narrows the window's images too. The result lasts until the next call."""
        _match(self.sizes, self.window, tile, self.scratch, self.matches)
        return self.matches


@specialised_kernel
def _match(sizes: Sizes, window: Window, tile: Tile, scratch: _Scratch, matches: Matches) -> None:
    (sz, _, sx), target, sweeps = sizes.search, window.labels.shape[0], scratch.sweeps
    plan(sizes, tile, sweeps.tasks)
    for image in range(target, -1, -1):
        for c in range(sizes.channels):
            narrow(sizes, tile, window.images[image, c], window.scales[image, c])
            describe(sizes, tile, window.images[image, c], scratch.sums, scratch.moments[c])
        sweeps.best[:] = WORST
        for x in range(sx, sx + 1) if image == target else range(2 * sx + 1):
            rows = sweeps.target if image == target else sweeps.atlas
            align(sizes, tile, window.images[image], scratch.moments, x, rows)
            for z in range(0 if image == target else tile.shape[0]):
                for oz in range(2 * sz + 1):
                    sweep(sizes, sweeps, z, oz, scratch.ranks[x, oz])
        _record(sizes, window, tile, scratch, image, matches)


@step
def _record(
    sizes: Sizes, window: Window, tile: Tile, scratch: _Scratch, image: int, matches: Matches
) -> None:
    """The target comes first: where it is flat, it has no best match."""
    corners, is_target = matches.corners[image], image == window.labels.shape[0]
    for v in range(tile.centres.shape[0]):
        corner = own_corner(sizes, tile, v)
        if not is_target and scratch.textured[v]:
            z, y, x = tile.centres[v, 0], tile.centres[v, 1], tile.centres[v, 2]
            found = (
                flat(sizes, z, y, x) + scratch.offsets[np.uint64(best_rank(sizes, scratch.sweeps, z, y, x))]
            )
            corner = found if has_label(sizes, window, image, found) else corner
        corners[v], textured = corner, False
        for c in range(sizes.channels):
            for moment in range(2):
                matches.moments[image, c, moment, v] = scratch.moments[c, moment, np.uint64(corner)]
            textured |= scratch.moments[c, INVERSE_NORM, np.uint64(corner)] > 0
        if is_target:
            scratch.textured[v] = textured
