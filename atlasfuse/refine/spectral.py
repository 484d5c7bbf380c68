"""Spectral label fusion (Wachinger and Golland, 2012): regions from the affinities' eigenvectors, then a vote
in each region."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, eigsh, splu

from atlasfuse.core.case import Case
from atlasfuse.core.entries import group_by
from atlasfuse.core.masks import from_label_maps, label_maps
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.refine.covariance import Covariance
from atlasfuse.refine.prior import Prior

EIGENVECTORS = 16
REGION_SIZE = 2  # in contour scales
OPEN_FACES = 0.3  # the weakest share of a slice's faces, across which regions may join
_DENSE = 200  # pixels up to which a dense decomposition is the quicker
_SHIFT = -1e-3  # just below the Laplacian's smallest eigenvalue


def spectral_vote(
    scores: LabelScores,
    case: Case,
    *,
    rho: float,
    reach: float | None,
    contour_scale: float | None,
    region_size: float | None,
) -> LabelScores:
    """Every pixel takes the mean probabilities of its region. Regions lie within one slice."""
    prior = Prior(case, scores, rho, reach, contour_scale, across_slices=False)
    if not prior.region.any():
        return prior.described(scores)
    pixels = (region_size or REGION_SIZE * prior.scale) ** 2 / (prior.spacing[1] * prior.spacing[2])
    contours, covariance = prior.contours, prior.covariance()

    def partition(z: int) -> Array:
        inside = prior.region[z]
        embedding = spectral_embedding(slice_affinities(covariance, z, inside))
        return grow_regions(inside, embedding, contours[1:, z], pixels)

    slices = case.workers.map(partition, np.flatnonzero(prior.region.any((1, 2))).tolist(), "Finding regions")
    firsts = np.cumsum([0, *(own.max() + 1 for own in slices)])
    regions = np.concatenate([own + first for own, first in zip(slices, firsts, strict=False)])
    voxels, sizes = np.flatnonzero(prior.region), np.bincount(regions)
    members = sparse.csr_array((np.ones(voxels.size, bool), (regions, voxels)))
    maps = []
    for code, where, values in label_maps(scores, prior.region):
        voters, groups = np.unique(regions[np.searchsorted(voxels, where)], return_inverse=True)
        means = (np.bincount(groups, values) / sizes[voters]).astype(np.float32)
        maps.append((code, members[voters].indices.astype(np.int64), np.repeat(means, sizes[voters])))
    return prior.described(from_label_maps(scores.code_map(), maps))


def slice_affinities(covariance: Covariance, z: int, inside: Array) -> sparse.csr_array:
    """W among the pixels of the region in one slice, in C order."""
    first, stop = np.searchsorted(covariance.strips[:, 0], [z, z + 1])
    used = covariance.scales[first:stop] > 0
    weights = covariance.weights[first:stop].swapaxes(1, 2)[used]
    rows, neighbors = np.nonzero(weights)
    numbers = np.cumsum(inside) - 1
    columns = numbers[
        np.flatnonzero(inside)[rows] + (covariance.offsets[:, 1:] @ [inside.shape[1], 1])[neighbors]
    ]
    return sparse.csr_array((weights[rows, neighbors].astype(float), (rows, columns)), (len(weights),) * 2)


def spectral_embedding(affinities: sparse.csr_array) -> Array:
    """(n, EIGENVECTORS) the first non-trivial solutions of (D - W) v = lambda D v, each over sqrt(lambda),
    for each connected part of the graph."""
    embedding = np.zeros((affinities.shape[0], EIGENVECTORS))
    for part in group_by(connected_components(affinities, directed=False)[1]):
        if part.size > 1:
            own = affinities[part][:, part]
            scale = sparse.diags_array(own.sum(1) ** -0.5)
            laplacian = sparse.eye_array(part.size) - scale @ own @ scale
            if part.size <= _DENSE:
                values, vectors = np.linalg.eigh(laplacian.toarray())
            else:
                values, vectors = _lowest_modes(laplacian)
            kept = np.argsort(values)[1 : EIGENVECTORS + 1]
            embedding[part, : kept.size] = scale @ vectors[:, kept] / np.sqrt(np.maximum(values[kept], 1e-12))
    return embedding


def _lowest_modes(laplacian: sparse.csr_array) -> tuple[Array, Array]:
    """By shift and invert. The matrix is positive definite, so it needs no pivoting, which would fill it."""
    size = laplacian.shape[0]
    shifted = (laplacian - _SHIFT * sparse.eye_array(size)).tocsc()
    factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    # The transpose is the same matrix, and SuperLU solves for it more quickly.
    inverse = LinearOperator(shifted.shape, lambda vector: factors.solve(vector, "T"), dtype=float)
    start = np.random.default_rng(0).random(size)
    values, vectors = eigsh(laplacian, EIGENVECTORS + 1, sigma=_SHIFT, v0=start, tol=1e-4, OPinv=inverse)
    return values, vectors


def grow_regions(inside: Array, embedding: Array, contours: Array, pixels: float) -> Array:
    """A region number for each pixel inside: a watershed of the spectral and the local contours together.

    Every region of fewer than `pixels` joins the neighbour behind its weakest face, until none can.
    """
    numbers = np.cumsum(inside).reshape(inside.shape) - 1
    down, right = inside[:-1] & inside[1:], inside[:, :-1] & inside[:, 1:]
    before = np.concatenate([numbers[:-1][down], numbers[:, :-1][right]])
    after = np.concatenate([numbers[1:][down], numbers[:, 1:][right]])
    local = np.concatenate([contours[0, :-1][down], contours[1, :, :-1][right]])
    spectral = np.linalg.norm(embedding[before] - embedding[after], axis=1)
    strength = local / (local.sum() or 1) + spectral / (spectral.sum() or 1)
    faces = np.stack([before, after], 1)[
        np.argsort(strength, kind="stable")[: int(OPEN_FACES * strength.size)]
    ]
    regions = np.arange(len(embedding))
    while True:
        faces = faces[regions[faces[:, 0]] != regions[faces[:, 1]]]
        sizes, sides = np.bincount(regions), regions[faces]
        bordering, weakest = np.unique(sides.ravel(), return_index=True)
        joins = sides[weakest[sizes[bordering] < pixels] // 2]
        if not joins.size:
            return regions
        graph = sparse.coo_array((np.ones(len(joins)), tuple(joins.T)), (sizes.size,) * 2)
        regions = connected_components(graph, directed=False)[1][regions]
