"""Alpha-expansion that is safe for terms that are not submodular.

In a move, each node either stays or takes the move's label. The energy then changes by

    sum over p of change[p] x[p]  -  sum over pairs of bonus[p, q] x[p] x[q].

A graph cut minimises this only if no bonus is negative, and eq. 8 makes some so. Such a pair's penalty is
charged to its two nodes in halves instead. That bounds the true change from above, so a move that lowers
the bound lowers the energy. Single changes that the bound hides are made afterwards.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from atlasfuse.core.entries import group_by
from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.fusion.mrf.energy import local_energy, neighbor, pair_cost
from atlasfuse.fusion.mrf.field import Field
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import bool_1d, f64_1d, i32_1d, i32_2d, i64_1d
from atlasfuse.runtime.workers import Workers

try:
    import maxflow
except ImportError:
    raise AtlasfuseError(
        "--mrf and --method prior need PyMaxflow, which is missing: it has no wheel for some platforms. "
        "With a C++ compiler installed, run: pip install 'PyMaxflow>=1.3.2'. Nothing else needs it."
    ) from None

_MOST_SWEEPS = 4
_SPAN = 4096  # movers that one thread prices
_ENOUGH = 0.01  # a sweep that gains less than this share of what the first gained is the last
_LEAST_GAIN = 1e-6  # less than this is rounding


class _Move(NamedTuple):
    movers: i64_1d  # the nodes that may change
    entries: i64_1d  # what each would take
    change: f64_1d
    pairs: i32_2d  # places in `movers`
    bonus: f64_1d
    owed: f64_1d  # by the second of each pair, to its change


def minimise(field: Field, chosen: Array, workers: Workers) -> None:
    """Improve a labelling in place."""
    counts = np.diff(field.starts)
    node_of = np.repeat(np.arange(counts.size, dtype=np.int32), counts)

    def offer(entries: Array) -> tuple[Array, Array]:
        nodes = node_of[entries].astype(np.int64)
        free = counts[nodes] > 1
        return nodes[free], entries[free]

    offers = [each for each in workers.map(offer, group_by(field.codes)) if each[0].size]
    rounds, place_of = _rounds(field, offers, workers), np.full(chosen.size, -1, np.int32)

    def move(offered: tuple[Array, Array]) -> float:
        return expand(field, chosen, *offered, place_of, workers)

    gains = []
    for _ in range(_MOST_SWEEPS):
        gains.append(sum(sum(workers.map(move, together)) for together in rounds))
        if gains[-1] <= _ENOUGH * gains[0]:
            break
    pending = np.empty(chosen.size, bool)
    workers.spans(partial(_find_improvable, field, chosen, pending), chosen.size)
    _improve_singly(field, chosen, pending)


def _rounds(
    field: Field, offers: Sequence[tuple[Array, Array]], workers: Workers
) -> list[list[tuple[Array, Array]]]:
    """Offers that are nowhere near each other can be made at once. The others keep their order."""

    def corners(nodes: Array) -> tuple[Array, Array]:
        places = np.array(np.unravel_index(field.places[nodes], field.shape))
        return places.min(1), places.max(1)

    low, high = np.reshape(workers.map(corners, [nodes for nodes, _ in offers]), (-1, 2, 3)).swapaxes(0, 1)
    turns = np.zeros(len(offers), int)
    for i in range(len(offers)):
        near = ((low[:i] <= high[i] + 1) & (low[i] <= high[:i] + 1)).all(1)
        turns[i] = turns[:i][near].max(initial=-1) + 1
    return [sorted((offers[i] for i in own), key=lambda each: -each[0].size) for own in group_by(turns)]


def expand(
    field: Field, chosen: Array, nodes: Array, entries: Array, place_of: Array, workers: Workers
) -> float:
    """Offer one label, as `entries` of `nodes`. Returns a lower bound of the fall in energy.

    `place_of` is scratch, -1 for every node.
    """
    others = chosen[nodes] != entries
    count, most = int(others.sum()), int(others.sum()) * (field.offsets.size // 2)
    of_pairs = np.empty((most, 2), np.int32), np.empty(most), np.empty(most)
    move = _Move(nodes[others], entries[others], np.empty(count), *of_pairs)
    place_of[move.movers] = np.arange(count, dtype=np.int32)
    workers.spans(partial(_price, field, chosen, move, place_of), count, _SPAN)
    place_of[move.movers] = -1
    count, pairs = divmod(_prune(move, _settle(move), np.empty(count), np.empty(count, np.int32)), most + 1)
    if not count:
        return 0.0
    change, bonus, (p, q) = move.change[:count], move.bonus[:pairs], move.pairs[:pairs].T
    # -b x y = (b / 2) (|x - y| - x - y)
    linear = change - (np.bincount(p, bonus, count) + np.bincount(q, bonus, count)) / 2
    graph = maxflow.Graph[float](count, pairs)
    ids = graph.add_nodes(count)
    graph.add_grid_tedges(ids, np.maximum(linear, 0), np.maximum(-linear, 0))
    graph.add_edges(p, q, bonus / 2, bonus / 2)
    graph.maxflow()
    takes = graph.get_grid_segments(ids)
    gain = float(bonus[takes[p] & takes[q]].sum() - change[takes].sum())
    if gain <= _LEAST_GAIN:
        return 0.0
    chosen[move.movers[:count][takes]] = move.entries[:count][takes]
    return gain


@kernel
def _price(field: Field, chosen: i64_1d, move: _Move, place_of: i32_1d, first: int, stop: int) -> None:
    """Fill in some movers' changes, and their pairs with later movers, each in a place of its own."""
    half = field.offsets.size // 2  # the later neighbours are the second half
    for i in range(first, stop):
        p, new_p = move.movers[i], move.entries[i]
        move.change[i] = field.costs[new_p] - field.costs[chosen[p]]
        move.pairs[i * half : (i + 1) * half] = -1
        for k in range(field.offsets.size):
            q = neighbor(field, p, k)
            j = place_of[max(q, 0)]
            if q < 0 or 0 <= j < i:
                continue
            stay = pair_cost(field, k, p, chosen[p], q, chosen[q])
            p_alone = pair_cost(field, k, p, new_p, q, chosen[q]) - stay
            move.change[i] += p_alone
            if j < 0:
                continue
            q_alone = pair_cost(field, k, p, chosen[p], q, move.entries[j]) - stay
            bonus = p_alone + q_alone - (pair_cost(field, k, p, new_p, q, move.entries[j]) - stay)
            move.change[i] -= min(bonus, 0.0) / 2
            n = i * half + k - half
            move.pairs[n, 0], move.pairs[n, 1], move.bonus[n] = i, j, bonus
            move.owed[n] = q_alone - min(bonus, 0.0) / 2


@kernel
def _settle(move: _Move) -> int:
    """Charge the later movers what they owe, and keep the pairs that have a bonus. Returns their number."""
    pairs = 0
    for n in range(move.bonus.size):
        i, j, bonus = move.pairs[n, 0], move.pairs[n, 1], move.bonus[n]
        if j >= 0:
            move.change[j] += move.owed[n]
            move.pairs[pairs, 0], move.pairs[pairs, 1], move.bonus[pairs] = i, j, bonus
            pairs += bonus > 0
    return pairs


@kernel
def _prune(move: _Move, pairs: int, hope: f64_1d, renumbered: i32_1d) -> int:
    """Drop the movers that would lose even with all their bonuses: some best move leaves them be.

    Most are such, so the graph shrinks a lot. Returns the movers and the pairs left, packed in one number.
    """
    count, before = move.movers.size, -1
    while count and (before < 0 or count < 0.9 * before):
        before, count, kept = count, 0, 0
        hope[:before] = 0
        for n in range(pairs):
            hope[move.pairs[n, 0]] += move.bonus[n]
            hope[move.pairs[n, 1]] += move.bonus[n]
        for i in range(before):
            stays = move.change[i] - hope[i] > -_LEAST_GAIN
            move.movers[count], move.entries[count], move.change[count] = (
                move.movers[i],
                move.entries[i],
                move.change[i],
            )
            renumbered[i] = -1 if stays else count
            count += not stays
        for n in range(pairs):
            i, j = renumbered[move.pairs[n, 0]], renumbered[move.pairs[n, 1]]
            move.pairs[kept, 0], move.pairs[kept, 1], move.bonus[kept] = i, j, move.bonus[n]
            kept += min(i, j) >= 0
        pairs = kept
    return count * (move.bonus.size + 1) + pairs


@step
def _best_entry(field: Field, chosen: Array, p: int) -> int:
    best = own = chosen[p]
    if field.starts[p + 1] - field.starts[p] > 1:
        least = local_energy(field, chosen, p, own) - _LEAST_GAIN
        for entry in range(field.starts[p], field.starts[p + 1]):
            energy = np.inf if entry == own else local_energy(field, chosen, p, entry)
            if energy < least:
                best, least = entry, energy
    return int(best)


@kernel
def _find_improvable(field: Field, chosen: i64_1d, out: bool_1d, first: int, stop: int) -> None:
    for p in range(first, stop):
        out[p] = _best_entry(field, chosen, p) != chosen[p]


@kernel
def _improve_singly(field: Field, chosen: i64_1d, pending: bool_1d) -> None:
    """Give nodes their best label, one at a time, until none gains."""
    changed = True
    while changed:
        changed = False
        for p in range(chosen.size):
            if not pending[p]:
                continue
            pending[p], own = False, chosen[p]
            chosen[p] = _best_entry(field, chosen, p)
            if chosen[p] != own:
                changed = True
                for k in range(field.offsets.size):
                    q = neighbor(field, p, k)
                    if q >= 0:
                        pending[q] = True
