"""The registration of one atlas to one target, and how well it went."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from atlasfuse.core.volume import Array, Box, clip_box
from atlasfuse.register.greedy import Greedy, RegistrationFailed
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.search import best_shift, centred, header_start, turned
from atlasfuse.register.transform import Transform, mapped_box, scaling
from atlasfuse.register.zone import REACH_MM, Zone

CONTEXT_MM = 40.0  # around the structures, for the search and the rigid step
COARSE_VOXELS, AFFINE_VOXELS, DEFORMABLE_VOXELS = 16_000, 32_000, 2_000_000
_ITERATIONS = (20, 40, 60, 60)  # of the deformable step, from the finest level down
_SMOOTHING = "-s 2vox 0.5vox"  # of each update, and of the whole field
_LAST_STEP = "0.6"  # voxels, at the finest level; whole ones overshoot there
_STRETCH = 1.8  # an affine that stretches or squeezes more has collapsed
_FULL_OVERLAP = 0.4  # a smaller share of the zone can match by chance, so its similarity is discounted
_CHANCE = 6  # over the root of the voxel count: the correlation that fitting finds in unrelated images
_FADE = 8  # voxels over which the displacements fall to zero beyond their lattice


@dataclass(frozen=True, eq=False)
class Fit:
    """A transform from the target's indices to the atlas's, and the similarity that it gives."""

    transform: Transform
    similarity: float  # from 0, which is also for a failure, to 1


FAILED = Fit(Transform(np.eye(4)), 0.0)


def best_fit(*fits: Fit) -> Fit:
    return max(fits, key=lambda fit: fit.similarity)


@dataclass(frozen=True, eq=False)
class Pair:
    target: Scan
    atlas: Scan
    zone: Zone
    greedy: Greedy

    def align(self) -> Fit:
        """The affine step from two starts at the headers' orientation: centred, and the best shift."""
        header = header_start(self.target, self.atlas)
        return self._affine([centred(header, self.target, self.atlas), self._search(header)[1]])

    def realign(self) -> Fit:
        """The affine step from other starts: the headers' own, and the best shifts after turns."""
        header = header_start(self.target, self.atlas)
        found = sorted(map(self._search, turned(header, self.target)), key=lambda start: -start[0])
        return self._affine([header, *(matrix for _, matrix in found[:5])])

    def deform(self, matrix: Array, resolution: float | None) -> Fit:
        """The deformable step after an affine one, on voxels of `resolution` mm."""
        try:
            box = self._in_target(matrix, REACH_MM)
            edge = resolution or edge_for(self.target, box, DEFORMABLE_VOXELS)
            lattice = Lattice.over(self.target, box, edge)
            fixed = self.target.sample(lattice.matrix, lattice.shape)
            moving = self.atlas.sample(matrix @ lattice.matrix, lattice.shape)
            fixed[np.isnan(moving)] = np.nan  # or the atlas is stretched over what it does not show
            levels = _levels(lattice, _ITERATIONS, 12)
            steps = "x".join(["1"] * levels.count("x") + [_LAST_STEP])
            options = f"{_metric(lattice, 1)} {levels} -e {steps} {_SMOOTHING}"
            shifts = self.greedy.deformable(options, fixed, lattice.spacing, moving) / self.target.spacing
            fade = _FADE * self.target.spatial
            shifts = np.pad(shifts, [*zip(fade, fade, strict=True), (0, 0)], "linear_ramp").astype(np.float16)
            placement = scaling(1, fade) @ np.linalg.inv(lattice.matrix)
            # greedy takes every step even where there is nothing to mend, so the affine may be the better.
            return best_fit(*(self._judged(Transform(matrix, u, placement)) for u in (shifts, 0 * shifts)))
        except RegistrationFailed:
            return FAILED

    def _search(self, matrix: Array) -> tuple[float, Array]:
        return best_shift(matrix, self.target, self.atlas, self.atlas.around(self.zone.box, CONTEXT_MM))

    def _affine(self, starts: list[Array]) -> Fit:
        """Rigid from each start, on all that is near; then affine from the best, on the zone alone.

        Left free from the start, an affine stretches the atlas to match the ends of the two scans.
        """
        rigid = best_fit(*(self._linear(start, rigid=True) for start in starts))
        return (
            best_fit(rigid, self._linear(rigid.transform.matrix, rigid=False)) if rigid.similarity else rigid
        )

    def _linear(self, start: Array, *, rigid: bool) -> Fit:
        try:
            margin, voxels = (CONTEXT_MM, COARSE_VOXELS) if rigid else (REACH_MM, AFFINE_VOXELS)
            lattice = self._lattice(start, margin, voxels)
            fixed = (
                self.target.sample(lattice.matrix, lattice.shape) if rigid else self._zoned(start, lattice)
            )
            source = Lattice.over(
                self.atlas, self.atlas.around(self.zone.box, 2 * margin), lattice.spacing.min()
            )
            to_atlas = start @ lattice.matrix @ scaling(1 / lattice.spacing)  # from mm on the lattice
            levels = _levels(lattice, (10, 40) if rigid else (25,), 8)
            found = self.greedy.affine(
                f"-dof {6 if rigid else 12} {_metric(lattice, 2)} {levels}",
                fixed,
                lattice.spacing,
                self.atlas.sample(source.matrix, source.shape),
                np.linalg.solve(to_atlas, source.matrix),
            )
            stretches = np.linalg.svd(found[:3, :3], compute_uv=False)
            if np.linalg.det(found) <= 0 or stretches.max() > _STRETCH or stretches.min() < 1 / _STRETCH:
                return FAILED
            return self._judged(Transform(to_atlas @ found @ np.linalg.solve(to_atlas, start)))
        except RegistrationFailed:
            return FAILED

    def _judged(self, transform: Transform) -> Fit:
        lattice = self._lattice(transform.matrix, REACH_MM, COARSE_VOXELS)
        fixed = self._zoned(transform.matrix, lattice)
        moving = self.atlas.sample(transform.after(lattice.matrix), lattice.shape)
        shared = max(1, int(np.isfinite(fixed + moving).all(0).sum()))
        possible = min(self.zone.volume * self.atlas.known, self.target.known * self.target.volume)
        overlap = min(1, shared * lattice.spacing.prod() / possible / _FULL_OVERLAP)
        chance = min(0.5, _CHANCE / math.sqrt(shared))
        similarity = max(0, local_correlation(fixed, moving) - chance) / (1 - chance) * overlap
        return Fit(transform, round(float(similarity), 6))

    def _zoned(self, matrix: Array, lattice: Lattice) -> Array:
        """The target on the lattice, with NaN outside the atlas's zone."""
        inside = self.zone.holds(matrix @ lattice.matrix, lattice.shape)
        return np.where(inside, self.target.sample(lattice.matrix, lattice.shape), np.float32("nan"))

    def _lattice(self, matrix: Array, margin: float, voxels: int) -> Lattice:
        box = self._in_target(matrix, margin)
        return Lattice.over(self.target, box, edge_for(self.target, box, voxels))

    def _in_target(self, matrix: Array, margin: float) -> Box:
        """The box of the target that the atlas's structures and a margin fall on."""
        box = clip_box(mapped_box(np.linalg.inv(matrix), self.zone.box), self.target.grid.shape)
        if box is None:
            raise RegistrationFailed
        return self.target.around(box, margin)


def local_correlation(first: Array, second: Array, block: int = 4) -> float:
    """The correlation of two (C, Z, Y, X) images about the means of small blocks, over their finite voxels.

    Blocks count by their contrast, so air counts for nothing, and neither does a bias field.
    """
    known = np.isfinite(first) & np.isfinite(second)
    blocks = np.indices(first.shape)[:, known] // np.array([1, block, block, block])[:, None]
    index = np.ravel_multi_index(tuple(blocks), first.shape)
    count = np.maximum(np.bincount(index), 1)
    a, b = (image[known] - (np.bincount(index, image[known]) / count)[index] for image in (first, second))
    spread = math.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / spread) if spread > 1e-9 else 0.0


def _levels(lattice: Lattice, iterations: tuple[int, ...], smallest: int) -> str:
    """A pyramid that halves the lattice for as long as each side keeps `smallest` voxels."""
    shortest = min(size for size in lattice.shape if size > 1)
    kept = [count for level, count in enumerate(iterations) if not level or shortest >> level >= smallest]
    return "-n " + "x".join(map(str, reversed(kept if len(kept) > 1 else [max(iterations)])))


def _metric(lattice: Lattice, radius: int) -> str:
    """Local correlation that leaves out missing voxels."""
    return "-m WNCC " + "x".join(
        str(min(radius, (size - 1) // 2)) for size in lattice.shape[::-1] if size > 1
    )
