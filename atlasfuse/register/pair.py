"""The registration of one atlas to one target, and how well it went."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from atlasfuse.register.greedy import Greedy, RegistrationFailed
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.search import best_shift, centred, header_start, turned
from atlasfuse.register.transform import Transform, mapped_box, scaling
from atlasfuse.volume import Array, Box, clip_box

CONTEXT_MM, MARGIN_MM = 40.0, 20.0  # around the structures, for the affine and the deformable step
AFFINE_VOXELS, DEFORMABLE_VOXELS = 16_000, 2_000_000
_STRETCH = 1.8  # an affine that stretches or squeezes more has collapsed
_FADE = 8  # voxels over which the displacements fall to zero beyond their lattice
TUNE = dict(aff="-n 50", r=2, it=[20, 40, 60], opt="-s 1.732vox 0.55vox")


@dataclass(frozen=True, eq=False)
class Fit:
    """A transform from the target's indices to the atlas's, and the similarity that it gives; 0 if it failed."""

    transform: Transform
    similarity: float


FAILED = Fit(Transform(np.eye(4)), 0.0)


@dataclass(frozen=True, eq=False)
class Pair:
    target: Scan
    atlas: Scan
    structures: Box  # of the atlas
    greedy: Greedy

    def align(self) -> Fit:
        """The better affine step from two starts at the headers' orientation: centred, and the best shift."""
        header = header_start(self.target, self.atlas)
        return self._best_affine([centred(header, self.target, self.atlas), self._search(header)[1]])

    def realign(self) -> Fit:
        """The best affine step from other starts: the headers' own, and the best shifts after turns."""
        header = header_start(self.target, self.atlas)
        found = sorted(map(self._search, turned(header, self.target)), key=lambda start: -start[0])
        return self._best_affine([header, *(matrix for _, matrix in found[:4])])

    def deform(self, matrix: Array, resolution: float | None) -> Fit:
        """The deformable step after an affine one, around the structures, on voxels of `resolution` mm."""
        try:
            box = self._in_target(matrix, MARGIN_MM)
            edge = resolution or edge_for(self.target, box, DEFORMABLE_VOXELS)
            lattice = Lattice.over(self.target, box, edge)
            fixed, moving = self._images(lattice, matrix)
            levels = 1 + sum(_shortest(lattice) >= size for size in (16, 64))
            iterations = "x".join(map(str, reversed(TUNE["it"][:levels])))
            options = f"{_metric(lattice, TUNE['r'])} -n {iterations} {TUNE['opt']}"
            shifts = self.greedy.deformable(options, fixed, lattice.spacing, moving) / self.target.spacing
        except RegistrationFailed:
            return FAILED
        fade = _FADE * self.target.spatial
        shifts = np.pad(shifts, [*zip(fade, fade, strict=True), (0, 0)], "linear_ramp").astype(np.float16)
        transform = Transform(matrix, shifts, scaling(1, fade) @ np.linalg.inv(lattice.matrix))
        return Fit(transform, self._similarity(transform))

    def _search(self, matrix: Array) -> tuple[float, Array]:
        return best_shift(matrix, self.target, self.atlas, self.atlas.around(self.structures, CONTEXT_MM))

    def _best_affine(self, starts: list[Array]) -> Fit:
        return max(map(self._affine, starts), key=lambda fit: fit.similarity)

    def _affine(self, start: Array) -> Fit:
        try:
            lattice = self._coarse(start, CONTEXT_MM)
            source = Lattice.over(
                self.atlas, self.atlas.around(self.structures, 2 * CONTEXT_MM), lattice.spacing.min()
            )
            to_atlas = start @ lattice.matrix @ scaling(1 / lattice.spacing)  # from mm on the lattice
            found = self.greedy.affine(
                f"{_metric(lattice, 2)} {TUNE['aff']}",
                self.target.sample(lattice.matrix, lattice.shape),
                lattice.spacing,
                self.atlas.sample(source.matrix, source.shape),
                np.linalg.solve(to_atlas, source.matrix),
            )
        except RegistrationFailed:
            return FAILED
        stretches = np.linalg.svd(found[:3, :3], compute_uv=False)
        if np.linalg.det(found) <= 0 or stretches.max() > _STRETCH or stretches.min() < 1 / _STRETCH:
            return FAILED
        transform = Transform(to_atlas @ found @ np.linalg.solve(to_atlas, start))
        return Fit(transform, self._similarity(transform))

    def _similarity(self, transform: Transform) -> float:
        try:
            lattice = self._coarse(transform.matrix, MARGIN_MM)
        except RegistrationFailed:
            return 0.0
        fixed = self.target.sample(lattice.matrix, lattice.shape)
        return local_correlation(fixed, self.atlas.sample(transform.after(lattice.matrix), lattice.shape))

    def _in_target(self, matrix: Array, margin: float) -> Box:
        """The box of the target that the atlas's structures and a margin fall on."""
        box = clip_box(mapped_box(np.linalg.inv(matrix), self.structures), self.target.grid.shape)
        if box is None:
            raise RegistrationFailed
        return self.target.around(box, margin)

    def _coarse(self, matrix: Array, margin: float) -> Lattice:
        box = self._in_target(matrix, margin)
        return Lattice.over(self.target, box, edge_for(self.target, box, AFFINE_VOXELS))

    def _images(self, lattice: Lattice, matrix: Array) -> tuple[Array, Array]:
        fixed = self.target.sample(lattice.matrix, lattice.shape)
        return fixed, self.atlas.sample(matrix @ lattice.matrix, lattice.shape)


def local_correlation(first: Array, second: Array, block: int = 4) -> float:
    """The correlation of two (C, Z, Y, X) images about the means of small blocks, over their finite voxels.

    Blocks count by their contrast, so air counts for nothing, and neither does a bias field.
    """
    known = np.isfinite(first) & np.isfinite(second)
    blocks = np.indices(first.shape)[:, known] // np.array([1, block, block, block])[:, None]
    index = np.ravel_multi_index(tuple(blocks), first.shape)
    count = np.maximum(np.bincount(index), 1)
    a, b = (image[known] - (np.bincount(index, image[known]) / count)[index] for image in (first, second))
    spread = np.sqrt((a * a).sum() * (b * b).sum())
    return round(max(0.0, float((a * b).sum() / spread)), 6) if spread > 1e-9 else 0.0


def _shortest(lattice: Lattice) -> int:
    return min(size for size in lattice.shape if size > 1)


def _metric(lattice: Lattice, radius: int) -> str:
    """Local correlation that leaves out missing voxels."""
    return "-m WNCC " + "x".join(
        str(min(radius, (size - 1) // 2)) for size in lattice.shape[::-1] if size > 1
    )
