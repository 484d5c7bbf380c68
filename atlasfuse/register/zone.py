"""Zone: the surroundings of an atlas's structures, which is where its registration matters."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.volume import Array, Box, Volume, bounding_box, union_box
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.transform import Transform, whole

REACH_MM = 20.0  # at most; less around small structures
_VOXELS = 30_000


@dataclass(frozen=True, eq=False)
class Zone:
    box: Box  # of the structures, in the atlas
    lattice: Lattice
    distance: Array  # float32 mm from the structures, on the lattice

    @classmethod
    def of(cls, layers: Sequence[Volume], atlas: Scan) -> Zone | None:
        """None if no label lies on the scan."""
        overlaps = filter(None, (layer.trimmed().overlap(atlas.grid) for layer in layers))
        parts = [(box, labels != 0) for box, labels in overlaps if bounding_box(labels)]
        if not parts:
            return None
        box = union_box(box for box, _ in parts)
        around = atlas.around(box, REACH_MM)
        lattice = Lattice.over(atlas, around, edge_for(atlas, around, _VOXELS))
        squared = np.full(lattice.shape, np.inf, np.float32)
        for sides, mask in parts:
            # Whole cells are marked, so that no structure is too thin to count.
            cells = [
                np.rint((np.arange(side.start, side.stop) - row[3]) / row[axis]).astype(np.int16)
                for axis, (side, row) in enumerate(zip(sides, lattice.matrix, strict=False))
            ]
            squared[tuple(np.broadcast_to(cell, mask.shape)[mask] for cell in np.ix_(*cells))] = 0
        for edge in lattice.spacing:  # each pass treats the first axis and moves it to the end
            at = edge * np.arange(len(squared), dtype=np.float32)
            squared = (squared[..., None] + (at[:, None, None, None] - at) ** 2).min(0)
        return cls(box, lattice, np.sqrt(squared, dtype=np.float32))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.box).encode() + self.distance.tobytes()).hexdigest()

    @property
    def reach(self) -> float:
        return min(REACH_MM, 5 * float(self.lattice.spacing.max()))

    @cached_property
    def volume(self) -> float:
        return float(np.count_nonzero(self.distance <= self.reach) * self.lattice.spacing.prod())

    def holds(self, matrix: Array, shape: Sequence[int]) -> Array:
        """Which voxels of a grid lie in the zone, if `matrix` takes their indices to the atlas's."""
        return (
            Transform(np.linalg.solve(self.lattice.matrix, matrix)).image(self.distance, whole(shape))
            <= self.reach
        )
