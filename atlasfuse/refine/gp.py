"""Gaussian process regression on the label maps (Wachinger, Sharp and Golland, 2013)."""

import math
from collections.abc import Callable

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.masks import LabelMap, label_maps
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.refine.covariance import Covariance
from atlasfuse.refine.prior import Prior
from atlasfuse.refine.shrinkage import balanced
from atlasfuse.runtime.jit.simd import LANES
from atlasfuse.runtime.workers import Workers

TOLERANCE = 0.01  # of the residual at any voxel; smaller means are dropped too
MAX_ITERATIONS = 1000
PROBES = 125, 1024  # the fewest and the most, for the variance
_PROBE_BUDGET = 1e7  # probes times strips times neighbours, which small regions may spend on being exact


def gaussian_process(
    scores: LabelScores,
    case: Case,
    *,
    rho: float,
    noise_variance: float,
    reach: float | None,
    contour_scale: float | None,
    across_slices: bool,
    balance: float,
) -> LabelScores:
    """The posterior mean of every label's map (eq. 3), clipped at 0 and normalised."""
    prior = Prior(case, scores, rho, reach, contour_scale, across_slices)
    if not prior.region.any():
        return prior.described(scores, uncertainty=lambda: np.zeros(case.shape, np.float32))
    covariance = prior.covariance()

    def regress(label: LabelMap) -> LabelMap:
        # Far from where a label was proposed, both its map and its posterior mean are 0.
        strips, observed = covariance.around(*label[1:], prior.radius)
        mean = posterior_mean(covariance.products(strips)[1], observed, noise_variance)
        kept = mean > TOLERANCE
        return label[0], covariance.voxels(strips)[kept], mean[kept]

    largest_first = sorted(label_maps(scores, prior.region), key=lambda label: -label[1].size)
    means = case.workers.map(regress, largest_first, "Refining")
    refined = balanced(scores, means, balance)
    return prior.described(
        refined,  # the covariance is built again, since it is too large to keep for a map that few ask for
        uncertainty=lambda: posterior_variance(prior.covariance(), noise_variance, case.workers).reshape(
            case.shape
        ),
    )


def posterior_mean(
    times_k: Callable[[Array], Array], observed: Array, noise: float, tolerance: float = TOLERANCE
) -> Array:
    """K (K + noise I)^-1 observed, by conjugate gradients."""
    mean, residual, direction = np.zeros_like(observed), observed.copy(), observed.copy()
    size = _dot(residual, residual)
    for _ in range(MAX_ITERATIONS):
        if max(residual.max(), -residual.min()) <= tolerance:
            break
        smoothed = times_k(direction)
        length = size / (_dot(direction, smoothed) + noise * _dot(direction, direction))
        smoothed *= length
        mean += smoothed
        residual -= smoothed
        residual -= length * noise * direction
        size, before = _dot(residual, residual), size
        direction *= size / before
        direction += residual
    return mean


def posterior_variance(
    covariance: Covariance, noise: float, workers: Workers, probes: int | None = None
) -> Array:
    """(Z, Y, X) the diagonal of eq. 4, which is that of noise K (K + noise I)^-1; 0 outside the region.

    Each probe holds random signs on one coarse lattice of voxels, so a voxel's estimate is disturbed only by
    covariances a lattice step away. With as many probes as voxels it is exact.
    """
    strips, inside = np.arange(len(covariance.strips)), covariance.scales > 0
    voxels = covariance.voxels(strips)[inside]
    probes = probes or int(np.clip(_PROBE_BUDGET / (covariance.weights.size / LANES), *PROBES))
    places = np.array(np.unravel_index(voxels, covariance.shape))
    periods = _lattice(covariance.offsets.max(0), np.ptp(places, axis=1) + 1, probes)
    lattices = np.full(inside.shape, -1)
    lattices[inside] = np.ravel_multi_index(tuple(places % periods[:, None]), tuple(periods))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), inside.shape)
    found = np.zeros(inside.shape, np.float32)

    def probe(first: int, stop: int) -> None:
        times_k = covariance.products(strips)[1]
        for lattice in range(first, stop):
            own = lattices == lattice
            found[own] = (posterior_mean(times_k, signs * own, noise, TOLERANCE / 10) * signs)[own]

    workers.spans(probe, int(periods.prod()), 8, "Estimating the variance")
    variance = np.zeros(covariance.shape, np.float32)
    variance.ravel()[voxels] = np.clip(noise * found[inside], 0, 1)
    return variance


def draw_samples(covariance: Covariance, count: int, seed: int) -> Array:
    """(count, Z, Y, X) samples of GP(0, K): B times white noise."""
    strips, inside = np.arange(len(covariance.strips)), covariance.scales > 0
    times_b, random = covariance.products(strips)[0], np.random.default_rng(seed)
    samples = np.zeros((count, math.prod(covariance.shape)), np.float32)
    for sample in samples:
        sample[covariance.voxels(strips)[inside]] = times_b(random.standard_normal(inside.shape, np.float32))[
            inside
        ]
    return samples.reshape(count, *covariance.shape)


def _lattice(radius: Array, extent: Array, probes: int) -> Array:
    """The longest steps, in proportion to the covariance's radius, that make at most this many lattices."""
    periods = np.ones(3, np.int64)
    while True:
        growing = [a for a in range(3) if radius[a] and periods[a] < extent[a]]
        growing = [a for a in growing if periods.prod() // periods[a] * (periods[a] + 1) <= probes]
        if not growing:
            return periods
        periods[min(growing, key=lambda a: periods[a] / (radius[a] + 0.5))] += 1


def _dot(a: Array, b: Array) -> float:
    """Not through BLAS, whose sums depend on its thread count."""
    return float(np.einsum("ij,ij->", a, b))
