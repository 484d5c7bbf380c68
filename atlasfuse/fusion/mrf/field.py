"""The field on which the energy lives: its nodes, their candidate labels, and who neighbours whom.

Nodes are the voxels with a choice of label, and those fixed voxels that touch one or lie on a boundary.
All other voxels add nothing to the pairwise terms.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.region import votes_at
from atlasfuse.core.scores import ABSTAIN, CODE, LabelScores, rows_of
from atlasfuse.core.volume import Array
from atlasfuse.fusion.constraints import constrain
from atlasfuse.fusion.voting import tally
from atlasfuse.fusion.weights import weights_at
from atlasfuse.refine.contours import windowed
from atlasfuse.runtime.jit.simd import LANES
from atlasfuse.runtime.jit.types import Triple, f32_1d, f32_2d, i16_1d, i32_1d, i64_1d, u16_1d, u16_2d
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True)
class Terms:
    """The weights in eq. 1, and how its terms are formed."""

    data: float
    smooth: float
    prior: float
    neighbors: int = 6
    as_printed: bool = False  # the paper's data term for shapes, and neighbours that count alike
    edge_sensitivity: float = 0


class Field(NamedTuple):
    """Nodes are laid out as in LabelScores. A labelling is the chosen entry of each node."""

    starts: i64_1d
    codes: u16_1d
    costs: f32_1d  # (E,) the data term
    places: i64_1d  # (V,) flat indices in `nodes`
    nodes: i32_1d  # the node at each voxel of the case, padded by one voxel; -1 for none
    shape: Triple  # of that
    offsets: i64_1d  # (K,) from a place to its neighbours
    shares: f32_1d  # (K,) of each neighbour: 1 / K where voxels are cubes and all lie equally far
    prior: float
    smooth: float
    intensities: i16_1d  # (V,) the target's
    edge_scale: float  # smoothing between two voxels falls by exp(-edge_scale * their difference squared)
    votes: u16_2d  # (V, N), for the prior
    weights: f32_2d  # (V, N)
    inverse_support: f32_1d  # (E,) one over eq. 8's denominator, or 0


def build_field(scores: LabelScores, case: Case, terms: Terms) -> tuple[Field, LabelScores]:
    """The field, and the same nodes and entries with their scores before smoothing."""
    steps, shares = _neighborhood(case, terms)
    start = _with_fixed_nodes(_candidates(scores, case, terms), steps)
    assert start.costs is not None
    shape = tuple(size + 2 for size in case.shape)

    def placed() -> tuple[Array, Array]:
        listed = np.zeros(case.shape, bool)
        listed.ravel()[start.voxels] = True
        places = np.flatnonzero(np.pad(listed, 1))
        return places, rows_of(places, shape).ravel()

    evidence, smoothing, (places, nodes) = case.workers.together(
        lambda: _prior_evidence(case, start, terms), lambda: _smoothing(case, start.voxels, terms), placed
    )
    costs, offsets = start.costs * np.float32(terms.data), steps @ [shape[1] * shape[2], shape[2], 1]
    field = Field(
        start.starts,
        start.codes,
        costs,
        places,
        nodes,
        shape,
        offsets,
        shares,
        terms.prior,
        *smoothing,
        *evidence,
    )
    return field, start


def _neighborhood(case: Case, terms: Terms) -> tuple[Array, Array]:
    """(K, 3) steps, and their shares, which fall with distance in mm and sum to 1."""
    steps = np.array(list(itertools.product(*([-1, 0, 1] if size > 1 else [0] for size in case.shape))))
    moved = np.abs(steps).sum(1)
    steps = steps[(moved > 0) & (moved <= {6: 1, 18: 2, 26: 3}[terms.neighbors])]
    nearness = np.ones(len(steps)) if terms.as_printed else 1 / np.linalg.norm(steps * case.spacing, axis=1)
    return steps, (nearness / nearness.sum()).astype(np.float32)


def _candidates(scores: LabelScores, case: Case, terms: Terms) -> LabelScores:
    """With costs. The prior allows exactly the labels that some atlas gives a voxel."""
    if terms.prior:
        region = case.region
        scores = scores.at(region.base, region.voxels, region.starts, region.codes)
    if scores.costs is None or not terms.as_printed:
        scores = replace(scores, costs=1 - scores.scores)
    return constrain(scores, case)


def _with_fixed_nodes(scores: LabelScores, steps: Array) -> LabelScores:
    labels = scores.base.copy()
    labels.ravel()[scores.voxels] = ABSTAIN
    is_node = labels == ABSTAIN
    for step in steps[: len(steps) // 2].tolist():
        here, there = (tuple(slice(max(s * d, 0), min(s * d, 0) or None) for d in step) for s in (1, -1))
        differs = labels[here] != labels[there]
        is_node[here] |= differs
        is_node[there] |= differs

    def slab(first: int, stop: int) -> LabelScores:
        return _with_nodes(
            scores.planes(first, stop), labels[first:stop], np.flatnonzero(is_node[first:stop])
        )

    return LabelScores.stacked(Workers.current().slabs(slab, labels.shape))


def _with_nodes(scores: LabelScores, labels: Array, voxels: Array) -> LabelScores:
    """The voxels where `labels` abstain have their scores, and the others that label alone."""
    codes = labels.ravel()[voxels]
    free = codes == ABSTAIN
    counts = np.ones(voxels.size, np.int64)
    counts[free] = np.diff(scores.starts)
    given, codes = np.repeat(free, counts), np.repeat(codes, counts)
    values, costs = np.ones(codes.size, np.float32), np.zeros(codes.size, np.float32)
    codes[given], values[given], costs[given] = scores.codes, scores.scores, scores.costs
    return LabelScores(scores.base, voxels, np.append(0, np.cumsum(counts)), codes, values, costs)


def _smoothing(case: Case, voxels: Array, terms: Terms) -> tuple[float, Array, float]:
    """Its weight, the nodes' levels, and the factor on their squared steps.

    Steps count relative to the mean one between neighbouring nodes along a row. They are taken in the
    contours' window, since bone and air would dwarf all others. Without a target, every step is the mean.
    """
    if not terms.edge_sensitivity or case.target is None or not voxels.size:
        return terms.smooth * math.exp(-terms.edge_sensitivity / 2), np.empty(0, np.int16), 0.0
    intensities = case.target[0].ravel()[voxels]
    levels = windowed(intensities, np.ones(voxels.size, bool), case.hounsfield).astype(np.int16)
    steps = np.diff(levels.astype(float))[np.diff(voxels) == np.diff(voxels).min(initial=1 << 62)]
    mean = max(float(np.mean(steps**2)) if steps.size else 1, 1)
    return terms.smooth, levels, terms.edge_sensitivity / (2 * mean)


def _prior_evidence(case: Case, nodes: LabelScores, terms: Terms) -> tuple[Array, Array, Array]:
    """Eq. 8 takes local weights, or equal ones where there are no images."""
    if not terms.prior:
        return np.empty((0, 0), CODE), np.empty((0, 0), np.float32), np.empty(0, np.float32)
    votes = votes_at(case.codes, nodes.voxels, case.workers)
    weights = weights_at(case, nodes.voxels, votes, "equal" if case.images is None else "local")
    in_vectors = len(votes), math.ceil(votes.shape[1] / LANES) * LANES
    wide_votes, wide_weights = np.zeros(in_vectors, CODE), np.zeros(in_vectors, np.float32)

    def widen(a: int, b: int) -> None:
        # However unlike the target, an atlas that alone gives a label must keep eq. 8's ratio defined.
        np.maximum(weights[a:b], (votes[a:b] != ABSTAIN) * np.float32(1e-20), out=weights[a:b])
        wide_votes[a:b, : votes.shape[1]], wide_weights[a:b, : votes.shape[1]] = votes[a:b], weights[a:b]

    case.workers.spans(widen, len(votes))
    support = tally(votes, weights, nodes.starts, nodes.codes, case.workers)
    return wide_votes, wide_weights, np.divide(1, support, out=np.zeros_like(support), where=support > 0)
