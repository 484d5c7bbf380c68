"""Random-forest labelling: each block of the region has a forest, learned from the atlases there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.tree import DecisionTreeClassifier

from atlasfuse.core.case import Case
from atlasfuse.core.masks import corner_of, places_in
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import ABSTAIN, LabelScores
from atlasfuse.core.volume import Array, Box, box_around, grow_box
from atlasfuse.fusion.patches.regions import Entries, axial_patch, gathered, region_boxes, voxels_to_label
from atlasfuse.runtime.workers import Workers

BLOCK_VOXELS = 10_000
SAMPLES = 300_000  # for one tree of every block together
TREE_SAMPLES = 2_000, 10_000  # the least and the most for one tree
POOL = 8  # a block's trees draw their samples from this many times as many
SMOOTHING = 1.0, 2.0  # of the context's intensities, in mean voxel edges
LEAF = 8
BALANCE = (
    0.1  # a forest under-predicts rare classes, so its fractions are divided by this power of their size
)
_OVERLAP = 2, 2, 2  # voxels around a block that it learns from too
_FLOOR = 0.01  # of an even share; smaller probabilities are dropped
_BATCH = 16  # trees whose predictions are held at once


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
    many = len(blocks) >= 4 * case.workers.threads
    over_blocks, over_trees = (
        (case.workers, Workers(1)) if many else (Workers(1, case.workers.progress), case.workers)
    )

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
        examples = np.concatenate([describe(i, known[:, columns[atlases == i]]) for i in np.unique(atlases)])
        questions = describe(-1, places)

        def grow(tree_seed: int) -> tuple[Array, Array]:
            drawn = np.random.default_rng(tree_seed).integers(len(answers), size=min(samples, len(answers)))
            tree = DecisionTreeClassifier(
                max_features=min(features, examples.shape[1]) or "sqrt",
                min_samples_leaf=LEAF if context else 1,
                random_state=tree_seed,
            ).fit(examples[drawn], answers[drawn], check_input=False)
            return tree.classes_, tree.predict_proba(questions, check_input=False).T.astype(np.float32)

        total = np.zeros((classes.size, len(questions)), np.float32)
        seeds = random.integers(2**31, size=trees).tolist()
        for start in range(0, trees, _BATCH):
            for seen, fractions in over_trees.map(grow, seeds[start : start + _BATCH]):
                total[seen] += fractions
        if context:
            total *= np.bincount(answers)[:, None] ** -BALANCE
        if context and not margin:  # as in voting, a voxel takes only a label that some atlas gives it
            votes = case.codes[:, *places]
            total = (total + 1e-6) * np.array([(votes == code).any(0) for code in classes])
        kept = np.nonzero(total > _FLOOR * total.sum(0) / classes.size)
        return np.ravel_multi_index(tuple(places), case.shape)[kept[1]], classes[kept[0]], total[kept]

    return gathered(case, [*filter(None, over_blocks.map(label, range(len(blocks)), "Growing forests"))])


def _split(places: Array, spacing: tuple[float, ...]) -> list[Array]:
    """Halve (3, n) indices across their longest extent until the parts are small enough."""
    if places.shape[1] <= BLOCK_VOXELS:
        return [places]
    order = np.argsort(places[np.argmax(places.std(1) * spacing)], kind="stable")
    return [block for half in np.array_split(order, 2) for block in _split(places[:, half], spacing)]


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
        """(n, F) float32 for (3, n) indices in an atlas or, as subject -1, in the target."""
        at = places - corner_of(self.box) + np.array(self.patch)[:, None] + 1
        columns = [*self._patches(subject, at, self.patch)]
        if self.classes is not None:
            for channel in self._images[subject]:
                columns += self._surroundings(channel.astype(np.float32), at)
            # An atlas is described by the others' votes, as the target will be.
            voters = [atlas for atlas in range(len(self.case.codes)) if atlas != subject]
            votes, own = self.case.codes[:, *places][voters], self._patches(subject, at, (1, 1, 1))
            distances = [((self._patches(atlas, at, (1, 1, 1)) - own) ** 2).sum(0) for atlas in voters]
            weights = (votes != ABSTAIN) / (np.reshape(distances, votes.shape) + 1.0).astype(float) ** 2
            weights /= weights.sum(0) + 1e-300
            columns += [*at, *((weights * (votes == code)).sum(0) for code in self.classes)]
        return np.ascontiguousarray(np.array(columns, np.float32).T)

    def _patches(self, subject: int, at: Array, radius: tuple[int, ...]) -> Array:
        """(P, n) float32, channel after channel."""
        image = self._images[subject]
        steps = np.array(image.strides) // image.itemsize
        offsets = np.argwhere(np.ones([len(image), *(2 * r + 1 for r in radius)])) - [0, *radius]
        return image.ravel().take((offsets @ steps)[:, None] + steps[1:] @ at).astype(np.float32)

    def _surroundings(self, channel: Array, at: Array) -> list[Array]:
        """At each scale: the smoothed intensity, its difference from the voxel's own, and its slopes."""
        edges, columns = np.array(self.case.spacing), []
        for scale in SMOOTHING:
            smooth = gaussian_filter(
                channel, scale * edges.prod() ** (1 / 3) / edges, mode="nearest", truncate=2
            )
            slopes = [np.gradient(smooth, axis=axis) for axis in range(3) if smooth.shape[axis] > 1]
            columns += [part[*at] for part in (smooth, channel - smooth, *slopes)]
        return columns
