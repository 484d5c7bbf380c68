"""Multi-label STAPLE (Warfield et al., 2004; Rohlfing et al., 2004).

Expectation maximisation estimates each atlas's confusion matrix together with the true labels. Counted
over a whole scan, the easy background makes every atlas seem all but incapable of a false positive, so a
few votes outweigh the majority and structures swell. So by default only disputed voxels count.
"""

import math
from dataclasses import replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN, LabelScores
from atlasfuse.core.volume import Array
from atlasfuse.fusion.voting import vote
from atlasfuse.runtime.jit import kernel
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f64_2d, i32_2d, i64_1d, u16_1d, u16_2d

_PIECES = 8  # whose sums are added in order, so that the thread count changes nothing
_TOLERANCE = 1e-4  # on the mean change of a confusion, weighted by how often it occurs


def staple(case: Case, *, staple_region: str, iterations: int) -> LabelScores:
    """Starts from majority voting. A voxel's candidates are the labels that some atlas gives it."""
    region, voted = case.region, vote(case, weighting="equal")
    labels, atlases = case.values.size, len(case.names)
    if not region.voxels.size:
        return voted
    # Only labels that meet in some voxel can be confused, so the matrices are kept as a list of such pairs.
    pair_of = np.zeros((labels, labels), np.int32)
    np.fill_diagonal(pair_of, 1)
    _mark_pairs(region.starts, region.codes, pair_of)
    truths, _ = pairs = np.nonzero(pair_of)
    pair_of[pairs] = np.arange(truths.size)
    agreed = _undisputed_counts(case) if staple_region == "all" else np.zeros(labels)
    prior = np.bincount(region.codes, voted.scores, labels) + agreed
    log_prior = np.log(np.maximum(prior / prior.sum(), 1e-30)).astype(np.float32)
    posterior = voted.scores.copy()

    def sweep(log_confusion: Array) -> Array:
        def piece(a: int, b: int) -> Array:
            counts = np.zeros((truths.size, atlases))
            voxels = region.votes[a:b], region.starts[a : b + 1], region.codes
            _sweep(*voxels, pair_of, log_prior, log_confusion, posterior, counts)
            return counts

        counts = np.sum(
            case.workers.spans(piece, region.voxels.size, math.ceil(region.voxels.size / _PIECES)), 0
        )
        counts[pair_of.diagonal()] += agreed[:, None]
        return counts

    counts, done = sweep(np.empty((0, 0), np.float32)), 0
    while done < iterations:
        per_truth = np.add.reduceat(counts, np.searchsorted(truths, np.arange(labels)))[truths]
        confusion = np.maximum(counts / np.maximum(per_truth, 1e-30), 1e-30)
        counts, before, done = sweep(np.log(confusion).astype(np.float32)), counts, done + 1
        if np.abs(counts - before).sum() < _TOLERANCE * region.votes.size:
            break
    return replace(voted, scores=posterior, details={"staple_iterations": done})


def _undisputed_counts(case: Case) -> Array:
    """The voxels of each label on which all atlases agree, in the whole target."""
    region = case.region
    counts = np.bincount(region.base[~region.mask()], minlength=case.values.size).astype(float)
    counts[0] += case.voxels_outside
    return counts


@kernel
def _mark_pairs(starts: i64_1d, codes: u16_1d, pairs: i32_2d) -> None:
    for v in range(starts.size - 1):
        for first in codes[starts[v] : starts[v + 1]]:
            for second in codes[starts[v] : starts[v + 1]]:
                pairs[first, second] = 1


@kernel
def _sweep(
    votes: u16_2d,
    starts: i64_1d,
    codes: u16_1d,
    pair_of: i32_2d,
    log_prior: f32_1d,
    log_confusion: f32_2d,
    posterior: f32_1d,
    counts: f64_2d,
) -> None:
    """The E step, unless there is no confusion yet, and the sums for the next M step."""
    for v in range(votes.shape[0]):
        entries, said = range(starts[v], starts[v + 1]), votes[v]
        if log_confusion.size:
            top = np.float32(-np.inf)
            for e in entries:
                evidence, pairs = log_prior[codes[e]], pair_of[codes[e]]
                for atlas in range(said.size):
                    if said[atlas] != ABSTAIN:
                        evidence += log_confusion[np.uint32(pairs[said[atlas]]), atlas]
                posterior[e], top = evidence, max(top, evidence)
            total = np.float32(0)
            for e in entries:
                posterior[e] = np.exp(max(posterior[e] - top, np.float32(-60)))
                total += posterior[e]
            for e in entries:
                posterior[e] /= total
        for e in entries:
            share = posterior[e]
            if share > 1e-7:
                pairs = pair_of[codes[e]]
                for atlas in range(said.size):
                    if said[atlas] != ABSTAIN:
                        counts[np.uint32(pairs[said[atlas]]), atlas] += share
