"""Where the atlases together put the structures in the target. That guides each one's second, closer look."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.layers import labels_in
from atlasfuse.core.naming import structure_key
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Box, Volume, clip_box, union_box
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.transform import Transform, start_of, whole
from atlasfuse.runtime.workers import Workers

_SKETCH_VOXELS, _GUIDE_VOXELS = 40_000, 80_000
_KINDS = 4  # more structures than this share their maps, which blurs little of what they say


@dataclass(frozen=True, eq=False)
class Sketch:
    """An atlas's structures in one coarse map."""

    keys: tuple[str, ...]  # what each code from 1 on stands for, alike in all atlases
    codes: Array
    lattice: Lattice

    @classmethod
    def of(cls, segmentation: Segmentation, layers: Sequence[Volume], atlas: Scan, box: Box) -> Sketch:
        box = atlas.around(box, edge := edge_for(atlas, box, _SKETCH_VOXELS))
        lattice = Lattice.over(atlas, box, edge)
        places = np.diag(lattice.matrix)[:3], lattice.matrix[:3, 3] - start_of(box), lattice.shape
        nearest = np.ix_(
            *(
                np.rint(step * np.arange(n) + first).astype(int)
                for step, first, n in zip(*places, strict=True)
            )
        )
        maps = [layer.on(atlas.grid.crop(box)).array[nearest] for layer in layers]

        def key(label: int) -> str:
            return (
                structure_key(segmentation.structures[label].name) if segmentation.named else f"{label:010}"
            )

        keys = sorted({key(label) for labels in maps for label in labels_in(labels)})
        codes = np.zeros(lattice.shape, np.uint16)
        for labels in maps:
            values = [0, *labels_in(labels)]
            own = np.array([0, *(keys.index(key(label)) + 1 for label in values[1:])], np.uint16)
            np.maximum(codes, own[np.searchsorted(values, labels)], out=codes)
        return cls(tuple(keys), codes, lattice)

    def maps(self, keys: Sequence[str], transform: Transform, shape: Sequence[int]) -> Array:
        """(kinds, Z, Y, X) shares, on a grid that `transform` takes to the atlas."""
        kinds = np.array([-1, *(keys.index(key) % _KINDS for key in self.keys)], np.int8)[self.codes]
        masks = kinds == np.arange(min(len(keys), _KINDS), dtype=np.int8)[:, None, None, None]
        return transform.then(np.linalg.inv(self.lattice.matrix)).image(masks, whole(shape), extend=True)


@dataclass(frozen=True, eq=False)
class Guide:
    keys: list[str]
    lattice: Lattice  # in the target
    shares: Array  # (kinds, Z, Y, X): of the atlases that have a kind of structure, how many put it there

    @classmethod
    def of(
        cls, target: Scan, placed: Sequence[tuple[Sketch, Transform, float]], workers: Workers
    ) -> tuple[Guide, list[float]]:
        """From each atlas's sketch, transform and similarity. Also how well each agrees with the rest."""
        keys = sorted({key for sketch, _, _ in placed for key in sketch.keys})
        boxes = (
            t.then(np.linalg.inv(s.lattice.matrix)).origin_of(whole(s.codes.shape)) for s, t, _ in placed
        )
        box = clip_box(union_box(boxes), target.grid.shape) or whole(target.grid.shape)
        lattice = Lattice.over(target, box, edge_for(target, box, _GUIDE_VOXELS))
        maps = workers.map(lambda own: own[0].maps(keys, own[1].after(lattice.matrix), lattice.shape), placed)
        present = np.array([each.any((1, 2, 3), keepdims=True) for each in maps])
        similarities = np.array([similarity for _, _, similarity in placed])
        weights = fitting = (similarities / max(similarities.max(), 1e-9)) ** 4 + 1e-6
        for _ in range(2):  # the second time, those that strayed count for little
            parts = [np.float32(weight) * each for weight, each in zip(weights, maps, strict=True)]
            total, counts = (
                sum(parts[1:], parts[0]),
                (weights.reshape(-1, 1, 1, 1, 1) * present).astype(np.float32),
            )
            agreements = [
                _overlap(each, has * (total - part) / np.maximum(counts.sum(0) - count, 1e-9))
                for each, has, part, count in zip(maps, present, parts, counts, strict=True)
            ]
            weights = fitting * (np.array(agreements) + 0.01) ** 2
        return cls(keys, lattice, total / np.maximum(counts.sum(0), 1e-9)), agreements

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            repr(self.keys).encode() + self.lattice.matrix.tobytes() + self.shares.tobytes()
        ).hexdigest()

    def scene(self, lattice: Lattice) -> Array:
        to_own = Transform(np.linalg.solve(self.lattice.matrix, lattice.matrix))
        return np.nan_to_num(to_own.image(self.shares, whole(lattice.shape)), copy=False)

    def template(self, sketch: Sketch, transform: Transform, shape: Sequence[int]) -> Array:
        """What to multiply the scene with: positive in each structure, and negative outside it."""
        maps = sketch.maps(self.keys, transform, shape)
        return (maps - np.float32(0.5)) * maps.any((1, 2, 3), keepdims=True)


def _overlap(first: Array, second: Array) -> float:
    return (
        2 * float((first * second).sum()) / max(float((first * first).sum() + (second * second).sum()), 1e-9)
    )
