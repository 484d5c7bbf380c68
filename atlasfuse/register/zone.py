"""Zone: the surroundings of an atlas's structures, which is where its registration matters."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Box, bounding_box, union_box
from atlasfuse.register.guide import Sketch
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.transform import Transform, mapped_box, sizes_of, whole
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f32_2d
from atlasfuse.runtime.lazy import cached_property

_VOXELS = 40_000
_LEAST_SIZE = 40  # voxels: smaller structures are placed by what lies around them


@dataclass(frozen=True, eq=False)
class Zone:
    box: Box  # of the structures, in the atlas
    size: float  # mm: the mean side of that box. Every length in registration is a share of it.
    lattice: Lattice
    distance: Array  # float32, from the structures, on the lattice, in units of `size`
    sketch: Sketch

    @classmethod
    def of(cls, segmentation: Segmentation, atlas: Scan) -> Zone | None:
        """None if no label lies on the scan."""
        layers = [layer.trimmed() for layer in segmentation.layers]
        overlaps = filter(None, (layer.overlap(atlas.grid) for layer in layers))
        parts = [(box, labels) for box, labels in overlaps if bounding_box(labels)]
        if not parts:
            return None
        box = union_box(box for box, _ in parts)
        size = max(
            float((atlas.spacing * sizes_of(box))[atlas.spatial].mean()), _LEAST_SIZE * atlas.spacing.min()
        )
        around = atlas.around(box, size / 2)
        lattice = Lattice.over(atlas, around, edge_for(atlas, around, _VOXELS))
        squared = np.full(lattice.shape, np.inf, np.float32)
        for sides, labels in parts:
            # Whole cells are marked, so that no structure is too thin to count.
            cells, mask = [], labels != 0
            for axis, (side, row) in enumerate(zip(sides, lattice.matrix, strict=False)):
                at = np.rint((np.arange(side.start, side.stop) - row[3]) / row[axis]).astype(int)
                own, firsts = np.unique(at, return_index=True)
                mask = np.stack([part.any(axis) for part in np.split(mask, firsts[1:], axis)], axis)
                cells.append(slice(own[0], own[-1] + 1))
            squared[tuple(cells)][mask] = 0
        for edge in lattice.spacing / size:  # each pass treats the first axis and moves it to the end
            at, spread = np.float32(edge) * np.arange(len(squared), dtype=np.float32), squared.copy()
            _spread(squared.reshape(len(at), -1), at, spread.reshape(len(at), -1))
            squared = np.ascontiguousarray(np.moveaxis(spread, 0, 2))
        return cls(box, size, lattice, np.sqrt(squared), Sketch.of(segmentation, layers, atlas, box))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            repr((self.box, self.sketch.keys)).encode()
            + self.distance.tobytes()
            + self.sketch.codes.tobytes()
        ).hexdigest()

    def importance(self, transform: Transform, shape: Sequence[int], reach: float) -> Array:
        """On a grid that `transform` takes to the atlas: 1 in the structures, and 0 from `reach` on."""
        distance = transform.then(np.linalg.inv(self.lattice.matrix)).image(
            self.distance, whole(shape), extend=True
        )
        return np.maximum(1 - distance / np.float32(reach), 0)

    def reached(self, transform: Transform) -> Box | None:
        """The box of the indices that `transform` takes into the structures, if it has nodes there."""
        to_indices = np.linalg.inv(transform.lattice)
        inside = self.importance(transform.after(to_indices), transform.nodes, self.lattice.edge / self.size)
        box = bounding_box(inside > 0) if inside.size > 1 else None
        return box and mapped_box(to_indices, box)


@kernel
def _spread(squared: f32_2d, at: f32_1d, out: f32_2d) -> None:
    """Lower `out` to the squared distances by way of any other plane. The planes lie `at` these places."""
    for own in range(at.size):
        for other in range(at.size):
            gap = (at[other] - at[own]) * (at[other] - at[own])
            for v in range(out.shape[1]):
                way = squared[other, v] + gap
                out[own, v] = way if way < out[own, v] else out[own, v]
