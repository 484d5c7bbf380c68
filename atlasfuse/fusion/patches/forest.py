"""Random-forest labelling: each block of the region has a forest, learned from the atlases there."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter

from atlasfuse.core.case import Case
from atlasfuse.core.masks import corner_of, places_in
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import ABSTAIN, CODE, LabelScores
from atlasfuse.core.unit import mean_edge
from atlasfuse.core.volume import Array, Box, box_around, grow_box
from atlasfuse.fusion.patches.regions import Entries, axial_patch, gathered, region_boxes, voxels_to_label
from atlasfuse.fusion.patches.trees import Problem, class_fractions
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_2d, i16_2d, i32_2d, i64_1d
from atlasfuse.runtime.lazy import cached_property
from atlasfuse.runtime.workers import Workers

BLOCK_VOXELS = 10_000
SAMPLES = 300_000  # for one tree of every block together
TREE_SAMPLES = 2_000, 10_000  # the least and the most for one tree
POOL = 8  # a block's trees draw their samples from this many times as many
SMOOTHING = 1.0, 2.0  # of the context's intensities, in mean voxel edges
LEAF = 8
BALANCE = 0.1  # a forest under-predicts rare classes, so fractions are divided by this power of their size
_OVERLAP = 2, 2, 2  # voxels around a block that it learns from too
_FLOOR = 0.01  # of an even share; smaller probabilities are dropped
_BATCH = 10  # trees that one thread grows in a row


def random_forest(
    case: Case,
    *,
    patch_radius: Radius | None,
    trees: int,
    features: int,
    context: bool,
    margin: float,
    seed: int,
) -> LabelScores:
    """The mean of the trees' class fractions. `features` are tried at each split; 0 means the square root.

    Without `context` a forest sees patches alone, and each separate part of the region is one block.
    """
    patch = axial_patch(case, patch_radius, (0, 1, 1) if context else (1, 3, 3))
    wanted = voxels_to_label(case, margin)
    parts = [places_in(wanted, box) for box in region_boxes(wanted)]
    blocks = [block for part in parts for block in _split(part, case.spacing)] if context else parts
    samples = int(np.clip(SAMPLES // max(len(blocks), 1), *TREE_SAMPLES))

    def label(number: int) -> Entries | None:
        places, random = blocks[number], np.random.default_rng([seed, number])
        near = grow_box(box_around(places), _OVERLAP, case.shape)
        known = places_in(wanted, near)
        codes = case.codes[:, *known]
        usable = np.flatnonzero(codes != ABSTAIN)
        if not usable.size:
            return None
        chosen = np.sort(random.choice(usable, min(usable.size, POOL * samples), replace=False))
        atlases, columns = np.divmod(chosen, known.shape[1])
        classes, answers = np.unique(codes.ravel()[chosen], return_inverse=True)
        box = grow_box(near, np.maximum(patch, 4).tolist(), case.shape)
        describe = _Features(case, box, patch, classes if context else None)
        parts = [describe(i, known[:, columns[atlases == i]]) for i in np.unique(atlases).tolist()]
        examples = np.concatenate(parts, 1)
        tried = features or math.isqrt(len(examples))
        problem = Problem(examples, answers.astype(CODE), describe(-1, places), tried, LEAF if context else 1)
        seeds = random.integers(2**31, size=trees).tolist()
        batches = [seeds[start : start + _BATCH] for start in range(0, trees, _BATCH)]
        grow = partial(class_fractions, problem, min(samples, answers.size))
        total = np.zeros((classes.size, places.shape[1]), np.float32)
        for fractions in case.workers.stream(grow, batches):
            total += fractions.T
        if context:
            total *= np.bincount(answers)[:, None] ** -BALANCE
        if context and not margin:  # as in voting, a voxel takes only a label that some atlas gives it
            votes = case.codes[:, *places]
            total = (total + 1e-6) * np.array([(votes == code).any(0) for code in classes])
        kept = np.nonzero(total > _FLOOR * total.sum(0) / classes.size)
        return np.ravel_multi_index(tuple(places), case.shape)[kept[1]], classes[kept[0]], total[kept]

    return gathered(case, [*filter(None, case.workers.map(label, range(len(blocks)), "Growing forests"))])


def _split(places: Array, spacing: tuple[float, ...]) -> list[Array]:
    """Halve (3, n) indices across their longest extent until the parts are small enough."""
    if places.shape[1] <= BLOCK_VOXELS:
        return [places]
    order = np.argsort(places[np.argmax(places.std(1) * spacing)], kind="stable")
    halves = Workers.current().map(lambda half: _split(places[:, half], spacing), np.array_split(order, 2))
    return halves[0] + halves[1]


@dataclass(frozen=True, eq=False)
class _Features:
    """Describes voxels in a box by their patches and, if `classes` are given, their context."""

    case: Case
    box: Box
    patch: tuple[int, ...]
    classes: Array | None

    @cached_property
    def _images(self) -> Array:
        """(N + 1, C, Z, Y, X) the atlases and then the target, with room around the box for any patch."""
        target, images = self.case.intensities()
        stack = np.concatenate([images[:, :, *self.box], target[None, :, *self.box]])
        return np.pad(stack, [(0, 0), (0, 0), *((r + 1, r + 1) for r in self.patch)], "edge")

    def __call__(self, subject: int, places: Array) -> Array:
        """(F, n) float32 for (3, n) indices in an atlas or, as subject -1, in the target."""
        at = places - corner_of(self.box) + np.array(self.patch)[:, None] + 1
        image = self._images[subject]
        voxels = np.ravel_multi_index(tuple(at), image.shape[1:])
        parts = [image.ravel().take(self._offsets(self.patch)[:, None] + voxels)]
        if self.classes is not None:
            parts += [self._surroundings(channel.astype(np.float32), voxels) for channel in image]
            parts += [at, self._votes(subject, places, voxels, self.classes)]
        return np.concatenate(parts, dtype=np.float32)

    @cached_property
    def _steps(self) -> Array:
        """To the next channel, and to the next voxel along each axis."""
        return np.array(self._images.strides[1:]) // self._images.itemsize

    def _offsets(self, radius: tuple[int, ...]) -> Array:
        """(P,) from a voxel to those of its patch, channel after channel."""
        patch = np.ones([self._images.shape[1], *(2 * r + 1 for r in radius)])
        return (np.argwhere(patch) - [0, *radius]) @ self._steps

    def _surroundings(self, channel: Array, voxels: Array) -> Array:
        """At each scale: the smoothed intensity, its difference from the voxel's own, and its slopes."""
        widths, rows = mean_edge(self.case.shape, self.case.spacing) / np.array(self.case.spacing), []
        for scale in SMOOTHING:
            smooth = gaussian_filter(channel, scale * widths, mode="nearest", truncate=2).ravel()
            rows += [smooth[voxels], channel.ravel()[voxels] - smooth[voxels]]
            rows += [smooth[voxels + step] - smooth[voxels - step] for step in self._steps[1:]]
        return np.array(rows)

    def _votes(self, subject: int, places: Array, voxels: Array, classes: Array) -> Array:
        """(classes, n) locally weighted. An atlas gets only the others' votes, as the target will."""
        rows = np.full(ABSTAIN + 1, classes.size, np.int32)
        rows[classes], rows[ABSTAIN] = np.arange(classes.size), -1
        votes = np.ascontiguousarray(rows[self.case.codes[:, *places]])
        if subject >= 0:
            votes[subject] = -1
        images, totals = (
            self._images.reshape(len(self._images), -1),
            np.zeros((classes.size + 1, voxels.size), np.float32),
        )
        _add_votes(images, subject % len(images), voxels, self._offsets((1, 1, 1)), votes, totals)
        return totals[:-1] / (totals.sum(0) + np.float32(1e-37))


@kernel
def _add_votes(
    images: i16_2d, subject: int, voxels: i64_1d, offsets: i64_1d, votes: i32_2d, totals: f32_2d
) -> None:
    """Each atlas adds the inverse square of its patch's squared distance to the row that it votes for."""
    own = images[subject]
    for atlas in range(len(votes)):
        other = images[atlas]
        for v in range(voxels.size):
            if votes[atlas, v] >= 0:
                distance = np.int64(1)
                for offset in offsets:
                    at = np.uint64(voxels[v] + offset)
                    distance += (np.int64(own[at]) - np.int64(other[at])) ** 2
                totals[votes[atlas, v], v] += 1 / float(distance) ** 2
