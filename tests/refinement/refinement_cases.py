"""Small cases, and slow twins written straight from the equations."""

import itertools
from fractions import Fraction

import numpy as np
from scipy.ndimage import gaussian_filter

from atlasfuse.catalog import Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Grid
from atlasfuse.pipeline.stages import score_case
from atlasfuse.runtime.workers import Workers

ONE = Workers(1)


def make_case(target, labels, images=None, spacing=(1, 1, 1), threads=1, **fields):
    """From (Z, Y, X) or (C, Z, Y, X) intensities and (N, Z, Y, X) codes."""
    labels = np.ascontiguousarray(labels, np.uint16)
    target = np.ascontiguousarray(target, np.int16).reshape(-1, *labels.shape[1:])
    if images is not None:
        images = np.ascontiguousarray(images, np.int16).reshape(len(labels), *target.shape)
    grid = Grid(labels.shape[1:], np.diag([*spacing[::-1], 1.0])[:, [2, 1, 0, 3]])
    values = np.arange(labels[labels < 65535].max() + 1)
    names = tuple(map(str, range(len(labels))))
    return Case(grid, values, names, labels, images, target, workers=Workers(threads), **fields)


def blobs(seed, shape=(10, 24, 28), atlases=5, **fields):
    """A case of two noisy blobs that every atlas draws a little differently, and the target's codes."""
    random = np.random.default_rng(seed)

    def subject():
        labels = np.zeros(shape, np.uint16)
        for code, place in enumerate((0.3, 0.7), 1):
            centre = np.array(shape) * [0.5, 0.5, place] + random.normal(0, 0.8, 3) * (np.array(shape) > 1)
            offsets = (np.moveaxis(np.indices(shape), 0, -1) - centre) / np.maximum(
                np.array(shape) * [0.35, 0.3, 0.16], 2
            )
            labels[(offsets**2).sum(-1) < 1] = code
        return gaussian_filter(1000.0 + 600 * labels, 0.4) + random.normal(0, 120, shape), labels

    (target, truth), *others = (subject() for _ in range(atlases + 1))
    images, labels = zip(*others, strict=True)
    return make_case(target, labels, images, **fields), truth


def dense_scores(probabilities):
    """LabelScores from (L, Z, Y, X)."""
    codes, voxels = np.nonzero(probabilities.reshape(len(probabilities), -1))
    base = np.zeros(probabilities.shape[1:], np.uint16)
    return LabelScores.from_entries(base, voxels, codes, probabilities[probabilities != 0])


def all_probabilities(scores, count):
    return np.array([scores.probability(code) for code in range(count)])


def run(case, name, scores=None, preset="default", **options):
    """A method, or a refinement of `scores`."""
    method, refine = (name, "none") if scores is None else (None, name)
    return score_case(case, Recipe(method, refine=refine, preset=preset, options=options), scores)


def dice(found, truth):
    codes = range(1, truth.max() + 1)
    return np.mean(
        [2 * np.sum((found == c) & (truth == c)) / ((found == c).sum() + (truth == c).sum()) for c in codes]
    )


def twin_kernel(contours, region, spacing, rho, reach):
    """K = B B^T among the voxels of the region, in C order, by walking along every line."""
    places = [tuple(place) for place in np.argwhere(region).tolist()]
    weights = np.eye(len(places))
    for (i, a), (j, b) in itertools.combinations(enumerate(places), 2):
        line = [q - p for p, q in zip(a, b, strict=True)]
        squared = sum((n * edge) ** 2 for n, edge in zip(line, spacing, strict=True) if n) / reach**2
        if squared < 1:
            at, strongest = list(a), 0.0
            crossings = [
                (Fraction(2 * k + 1, 2 * abs(n)), axis) for axis, n in enumerate(line) for k in range(abs(n))
            ]
            for _, axis in sorted(crossings):
                before = tuple(at)
                at[axis] += np.sign(line[axis])
                strongest = max(
                    strongest, contours[axis][min(before, tuple(at))] if region[tuple(at)] else np.inf
                )
            stored = np.float32(np.rint(255 * np.exp(-strongest / rho))) * np.float32(1 - squared)
            weights[i, j] = weights[j, i] = np.floor(stored + 0.5) / 255
    rows = weights / np.linalg.norm(weights, axis=1, keepdims=True)
    return rows @ rows.T


def as_matrix(kernel):
    """The fast kernel's K among the voxels of its region, column by column."""
    inside = kernel.scales > 0
    times_k = kernel.products(np.arange(len(inside)))[1]
    columns = []
    for unit in np.eye(inside.sum(), dtype=np.float32):
        vector = np.zeros(inside.shape, np.float32)
        vector[inside] = unit
        columns.append(times_k(vector)[inside])
    return np.array(columns, float)
