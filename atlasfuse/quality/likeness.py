"""Compares a target with its atlases at chosen pairs of voxels, and the atlases with each other.

What is compared is the step in intensity within each pair. Steps line up only where edges do, so they tell
a fit from a near miss far better than intensities can, and shading hardly changes them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.quality.agreement import median_where


@dataclass(frozen=True, eq=False)
class Samples:
    """First-channel intensities. The last axis lists the voxels of one comparison."""

    target: Array  # (..., n)
    atlases: Array  # (N, ..., n), with the others' mean where an atlas has no data
    known: Array  # (N, ..., n) where each has data

    @classmethod
    def at(cls, case: Case, voxels: Array, tones: Array | None = None) -> "Samples":
        """`tones` gives, for the bits of each of the target's intensities, that of the atlases."""
        target, images = case.intensities()
        atlases = np.array([image[0].ravel()[voxels] for image in images], np.float32)
        if case.held is not None and case.sketches is not None:
            # A voxel whose row is not held gives way to one near it that the sketches have.
            far, voxels = ~case.held.ravel()[voxels // case.shape[2]], voxels.copy()
            steps = np.array(case.sketch_steps)[:, None]
            places = np.array(np.unravel_index(voxels[far], case.shape)) // steps
            voxels[far] = np.ravel_multi_index(tuple(places * steps), case.shape)
            atlases[:, far] = case.sketches[:, *places]
        own = target[0].ravel()[voxels]
        known = np.array([codes.ravel()[voxels] != ABSTAIN for codes in case.codes])
        if not known.all():
            atlases = np.where(known, atlases, np.sum(atlases * known, 0) / np.maximum(known.sum(0), 1))
        return cls(own.astype(np.float32) if tones is None else tones[own.view(np.uint16)], atlases, known)

    def averaged(self) -> "Samples":
        """Over the first axis of the voxels."""
        return Samples(self.target.mean(0), self.atlases.mean(1), self.known.min(1))


@dataclass(frozen=True, eq=False)
class Steps:
    """From the samples at one end of each pair to those at the other."""

    target: Array
    atlases: Array  # 0 where an atlas has no data
    known: Array

    @classmethod
    def between(cls, first: Samples, second: Samples, counted: Array | bool = True) -> "Steps":
        """Extremes are pulled in, so that metal, bone and air do not decide everything."""
        low, high = np.quantile(
            np.concatenate([first.atlases[:3], second.atlases[:3]]), (0.05, 0.95), (0, -1)
        )
        low, high = (
            bound[..., None].astype(np.float32) for bound in (1.25 * low - high / 4, 1.25 * high - low / 4)
        )
        known = counted & first.known & second.known

        def step(start: Array, end: Array) -> Array:
            return np.clip(start, low, high) - np.clip(end, low, high)

        target, atlases = step(first.target, second.target), step(first.atlases, second.atlases)
        return cls(target * known.any(0), atlases * known, known)

    @cached_property
    def typical(self) -> Array:
        return self.atlases.sum(0) / np.maximum(self.known.sum(0, dtype=np.float32), 1)

    @cached_property
    def match(self) -> Array:
        """Of the target with the atlases' mean: from 1, through 0 for no relation, to -1."""
        return cosine(self.target, self.typical)

    @cached_property
    def usual(self) -> Array:
        """The median match of an atlas with the mean of the others."""
        others = self.known.sum(0, dtype=np.float32) - 1
        mean = (self.atlases.sum(0) - self.atlases) / np.maximum(others, 1) * self.known
        return median_where(cosine(self.atlases * (others > 0), mean), self.known.max(-1))

    @property
    def contrast(self) -> Array:
        """The size of the target's steps, as a share of the median atlas's."""
        sizes = np.abs(self.atlases).sum(-1) / np.maximum(self.known.sum(-1), 1) * self.known.any(0).sum(-1)
        return np.abs(self.target).sum(-1) / (median_where(sizes, self.known.max(-1)) + 1e-6)


def cosine(first: Array, second: Array) -> Array:
    return np.vecdot(first, second) / (
        np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1) + 1e-6
    )


def departure(own: Array, usual: Array) -> Array:
    """How far the median of `own` lies from those of the (N, ..., n) `usual`, in standard deviations.

    These are between scans, but no less than half of those within one, as few scans may agree by chance.
    """
    low, levels, high = np.quantile(usual, (0.16, 0.5, 0.84), -1)
    level = np.median(levels, 0)
    between, within = 1.5 * np.median(np.abs(levels - level), 0), np.median(high - low, 0) / 2
    return (np.median(own, -1) - level) / (np.hypot(between, within / 2) + 1e-6)
