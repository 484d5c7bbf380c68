"""Eq. 1, term by term. Every pair of neighbours appears in it twice, once from each side."""

import math
from functools import partial

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.fusion.mrf.field import Field
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, if_equal, load, multiply_add, splat, total
from atlasfuse.runtime.jit.types import f32_1d, i64_1d
from atlasfuse.runtime.workers import Workers


@step
def neighbor(field: Field, node: int, k: int) -> int:
    """The node in direction `k`, or -1."""
    return int(field.nodes[np.uint64(field.places[node] + field.offsets[k])])


@step
def pair_cost(field: Field, k: int, p: int, entry_p: int, q: int, entry_q: int) -> float:
    """All that the neighbours `p` and `q` add to the energy, with these entries chosen."""
    cost = 0.0
    if field.codes[entry_p] != field.codes[entry_q]:
        cost = 2 * field.smooth
        if field.edge_scale:
            cost *= math.exp(-field.edge_scale * (field.intensities[p] - field.intensities[q]) ** 2)
    if field.prior:
        cost += field.prior * (2 - _agreement(field, p, entry_p, q, entry_q))
    return float(field.shares[k] * cost)


@step
def _agreement(field: Field, p: int, entry_p: int, q: int, entry_q: int) -> float:
    """The ratio in eq. 8 from `p` to `q`, plus that from `q` to `p`."""
    zero = shared = splat(0, LANES)
    code_p, code_q = splat(field.codes[entry_p], LANES), splat(field.codes[entry_q], LANES)
    scale_p, scale_q = (
        splat(field.inverse_support[entry_p], LANES),
        splat(field.inverse_support[entry_q], LANES),
    )
    for i in range(0, field.votes.shape[1], LANES):
        both = multiply_add(
            load(field.weights, (p, i), LANES), scale_p, load(field.weights, (q, i), LANES) * scale_q
        )
        both = if_equal(load(field.votes, (p, i), LANES), code_p, both, zero)
        shared += if_equal(load(field.votes, (q, i), LANES), code_q, both, zero)
    return float(total(shared))


@step
def local_energy(field: Field, chosen: Array, p: int, entry: int) -> float:
    """The terms that involve one node, were it to take this entry."""
    energy = float(field.costs[entry])
    for k in range(field.offsets.size):
        q = neighbor(field, p, k)
        if q >= 0:
            energy += pair_cost(field, k, p, entry, q, chosen[q])
    return energy


def total_energy(field: Field, chosen: Array) -> float:
    return sum(Workers.current().spans(partial(_energy, field, chosen), chosen.size), 0.0)


@kernel
def _energy(field: Field, chosen: i64_1d, first: int, stop: int) -> float:
    energy = 0.0
    for p in range(first, stop):
        energy += field.costs[chosen[p]]
        for k in range(field.offsets.size // 2):
            q = neighbor(field, p, k)
            if q >= 0:
                energy += pair_cost(field, k, p, chosen[p], q, chosen[q])
    return energy


@kernel
def conditional_scores(field: Field, chosen: i64_1d, first: int, stop: int, out: f32_1d) -> None:
    """The probabilities nearest to minus the local energies: without pairwise terms, the old scores."""
    for p in range(first, stop):
        scores, own = out[field.starts[p] : field.starts[p + 1]], chosen[p] - field.starts[p]
        least = local_energy(field, chosen, p, chosen[p]) if scores.size > 1 else 0.0
        for i in range(scores.size):
            # The chosen label stays ahead in a tie.
            scores[i] = (
                0 if i == own else min(least - local_energy(field, chosen, p, field.starts[p] + i), -1e-6)
            )
        _project_on_simplex(scores)


@step
def _project_on_simplex(values: Array) -> None:
    level, kept = -np.inf, 0
    while True:
        above, count = 0.0, 0
        for value in values:
            if value > level:
                above, count = above + value, count + 1
        if count == kept:
            break
        level, kept = max(level, (above - 1) / count), count
    for i in range(values.size):
        values[i] = max(values[i] - level, 0.0)
