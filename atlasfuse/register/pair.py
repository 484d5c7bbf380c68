"""The steps that register one atlas to one target, and how well they went."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array, Box, clip_box
from atlasfuse.register.blocks import Blocks, Matches
from atlasfuse.register.descent import Level
from atlasfuse.register.descriptors import likeness
from atlasfuse.register.folds import faded, unfolded
from atlasfuse.register.scan import Lattice, edge_for
from atlasfuse.register.search import best_shifts, centred, header_start, poses
from atlasfuse.register.transform import Transform, mapped_box, scaling, whole
from atlasfuse.register.view import View
from atlasfuse.runtime.workers import Workers

# Longer shifts in the trial of a place would let an atlas shrink onto a part of its structures.
TRIAL = Blocks(across=16, radius=2, stiffness=0.3, reach=0.5)
AFFINE = Blocks(across=20, radius=3, stiffness=0.3, reach=0.3)
ELASTIC = Blocks(across=22, radius=4, stiffness=0.2, reach=0.2)
CANDIDATES = 2  # beside the place at the headers' orientation
HEADER_BONUS = 1.05  # so that nearly symmetric anatomy is not turned round
FINEST_VOXELS = 6_000_000  # at most
FINEST_ACROSS, COARSEST_ACROSS = 170, 20  # voxels across the structures, in gradient ascent
_JUDGED_ACROSS, _GLANCED_ACROSS = 24, 8


@dataclass(frozen=True, eq=False)
class Fit:
    """A transform from the target's indices to the atlas's, and the similarity that it gives."""

    transform: Transform
    similarity: float  # from 0 to 1
    polarities: tuple[float, ...] = ()  # as in `Level.polarities`


FAILED = Fit(Transform(np.eye(4)), 0.0)


class Pair(View):
    """`place`, `settle` and `deform`, in that order. The last two may start from any near transform."""

    def place(self, *, widely: bool = False) -> Fit:
        """Roughly where the atlas lies: the best of many shifts and turns."""
        header, *others = best_shifts(self, poses(self.target, self.atlas, widely=widely))
        others.sort(key=lambda found: -found[0])
        starts = [header[1], *(matrix for _, matrix in others[: CANDIDATES * (1 + widely)])]
        # Scans of one protocol are often framed alike, which counts when the images say little.
        framed = centred(self.target, self.atlas)
        if np.linalg.norm((framed - header[1])[:3, 3] * self.atlas.spacing) > self.zone.size / 5:
            starts.append(framed)
        tried = Workers.current().map(lambda matrix: self._match(TRIAL, Transform(matrix)), starts)
        merits = [matches.score * self._seen(matches.affine(self.target.spacing)) for matches in tried]
        merits[0] *= HEADER_BONUS
        return self._placed(tried[int(np.argmax(merits))])

    def place_near(self, matrix: Array) -> Fit:
        """As `place`, without the search."""
        return self._placed(self._match(TRIAL, Transform(matrix)))

    def shift(self) -> Array:
        """The headers' matrix, shifted to match best and not turned."""
        [(_, matrix)] = best_shifts(self, [header_start(self.target, self.atlas)])
        for blocks in (TRIAL, AFFINE, ELASTIC):
            matrix = matrix @ scaling(1, -self._match(blocks, Transform(matrix)).mean_shift())
        return matrix

    def settle(self, matrix: Array) -> Fit:
        """The affine that matches blocks best."""
        matrix = self._match(AFFINE, Transform(matrix)).affine(self.target.spacing)
        return Fit(Transform(matrix), self.similarity(Transform(matrix)))

    def deform(self, start: Transform, resolution: float | None = None) -> Fit:
        """Large movements by blocks, and then all that `refine` does."""
        return self.refine(self._match(ELASTIC, start).deformed(), resolution)

    def refine(self, transform: Transform, resolution: float | None = None, levels: int = 8) -> Fit:
        """Gradient ascent on at most `levels` ever finer lattices, down to voxels of `resolution` mm."""
        target, size = self.target, self.zone.size
        finest = max(resolution or size / FINEST_ACROSS, target.spacing.min())
        if not resolution:
            finest = max(
                finest, edge_for(target, self._box(transform, Level.reach(size, finest)), FINEST_VOXELS)
            )
        edges = [
            finest * 2**level
            for level in range(levels)
            if not level or finest * 2**level <= size / COARSEST_ACROSS
        ]
        polarities: tuple[float, ...] = ()
        for edge in reversed(edges):
            box = self._box(transform, Level.reach(size, edge))
            level = Level(self, Lattice.over(target, box, edge), transform, last=edge == finest)
            transform = level.ascend()
            polarities = polarities or level.polarities()
        transform = unfolded(faded(transform, box, target.grid.shape))
        return Fit(transform, self.similarity(transform), polarities)

    def similarity(self, transform: Transform) -> float:
        """The likeness of the scans' descriptors in and around the structures."""
        return self._likeness(transform, self._lattice(transform, 0.1, _JUDGED_ACROSS), 0.15)

    def similarity_at_large(self, transform: Transform) -> float:
        """The same, coarsely and far around them. A look-alike in another part of the body fails there."""
        return self._likeness(transform, self._lattice(transform, 1, _GLANCED_ACROSS), math.inf)

    def _likeness(self, transform: Transform, lattice: Lattice, reach: float) -> float:
        weights = self.zone.importance(transform.after(lattice.matrix), lattice.shape, reach)
        return likeness(self.described(transform, lattice), self.described(None, lattice), weights)

    def _placed(self, matches: Matches) -> Fit:
        moved = matches.deformed().about(matches.affine(self.target.spacing))
        return Fit(moved, round(self.similarity(moved) * self._seen(moved.matrix), 6))

    def _seen(self, matrix: Array) -> float:
        """A factor that discounts structures that lie beyond the target, since a part matches more easily."""
        to_target = Transform(np.linalg.solve(matrix, self.zone.lattice.matrix))
        inside = to_target.lands_in(self.target.grid.shape, whole(self.zone.lattice.shape))
        return math.sqrt(inside[self.zone.distance == 0].mean())

    def _match(self, blocks: Blocks, start: Transform) -> Matches:
        return blocks.match(self, self._lattice(start, 0.2, blocks.across * self.detail), start)

    def _lattice(self, transform: Transform, margin: float, across: float) -> Lattice:
        return Lattice.over(self.target, self._box(transform, margin), self.zone.size / across)

    def _box(self, transform: Transform, margin: float) -> Box:
        """The box of the target that the atlas's structures and a margin fall on."""
        shape = self.target.grid.shape
        box = self.zone.reached(transform) or mapped_box(np.linalg.inv(transform.matrix), self.zone.box)
        return self.target.around(clip_box(box, shape) or whole(shape), margin * self.zone.size)
