"""What simple votes say of each disputed voxel's candidates."""

from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import CODE
from atlasfuse.core.volume import Array
from atlasfuse.fusion.shape import average_shapes
from atlasfuse.fusion.voting import vote
from atlasfuse.learn.auto.lattice import (
    Lattice,
    Steps,
    lattice_around,
    place_of,
    points_around,
    steps_in,
    take_steps,
)
from atlasfuse.learn.auto.search import MOVED, UNMOVED, Matches, match, moves_for
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, if_equal, load, splat, total
from atlasfuse.runtime.jit.types import f32_2d, i64_1d, u16_1d, u16_2d

_NEAR = 27  # centres around a voxel, at most
_LEAST = 0.01  # each candidate's due, in steps of a weight, so that they are level where no atlas has any


class _Ballot(NamedTuple):
    """Of one voxel."""

    reached: i64_1d  # the voxel that each move leads to
    centres: i64_1d  # whose patches hold it
    codes: u16_2d  # (centres + 1, atlases) that the matches give it; last, that the atlases do as they lie


def opinions(case: Case) -> Array:
    """(K, E) the candidates' scores. The starting point is a mix of the first two."""
    region = case.region
    found = np.empty((2 if case.images is None else 3, region.codes.size), np.float32)
    if case.images is None:
        shapes = average_shapes(case, weighting="equal")
        found[0] = shapes.at(region.base, region.voxels, region.starts, region.codes).scores
    elif region.voxels.size:
        _vote_by_patches(case, found)
    found[-1] = vote(case, weighting="equal").scores
    return found


def _vote_by_patches(case: Case, out: Array) -> None:
    """Around each centre, each atlas votes for the labels of a whole patch: its best match, and its own."""
    region, (lattice, count) = case.region, lattice_around(case)
    matches, steps = match(case, lattice, count), steps_in(case.shape, moves_for(case)[0])
    codes = case.codes.reshape(len(case.names), -1)

    def count_votes(a: int, b: int) -> None:
        given = np.zeros((_NEAR + 1, matches.moves.shape[1]), CODE)
        ballot = _Ballot(np.empty_like(steps.flat), np.empty(_NEAR, np.int64), given)
        _vote(
            codes, lattice, steps, matches, region.voxels[a:b], region.starts[a:], region.codes, ballot, out
        )

    case.workers.spans(count_votes, region.voxels.size, 4096, "Voting")


@kernel
def _vote(
    codes: u16_2d,
    lattice: Lattice,
    steps: Steps,
    matches: Matches,
    voxels: i64_1d,
    starts: i64_1d,
    candidates: u16_1d,
    ballot: _Ballot,
    out: f32_2d,
) -> None:
    for v in range(voxels.size):
        take_steps(steps, voxels[v], ballot.reached)
        count = _list_centres(lattice, place_of(steps.shape, voxels[v]), ballot.centres)
        for atlas in range(codes.shape[0]):
            own = codes[atlas]
            ballot.codes[_NEAR, atlas] = own[np.uint64(voxels[v])]
            for n in range(count):
                move = matches.moves[np.uint64(ballot.centres[n]), atlas]
                ballot.codes[n, atlas] = own[np.uint64(ballot.reached[move])]
        all_moved = all_unmoved = np.float32(0)
        for e in range(starts[v], starts[v + 1]):
            moved, unmoved = _tally(matches.weights, ballot, count, candidates[e])
            out[MOVED, e], out[UNMOVED, e] = moved, unmoved
            all_moved, all_unmoved = all_moved + moved, all_unmoved + unmoved
        for e in range(starts[v], starts[v + 1]):
            out[MOVED, e] /= all_moved
            out[UNMOVED, e] /= all_unmoved


@step
def _near(lattice: Lattice, axis: int, index: int) -> range:
    """The points whose patches hold a voxel."""
    before, after = points_around(lattice, axis, index)
    return range(before - (before == after), after + 1 + (before == after))


@step
def _list_centres(lattice: Lattice, place: tuple[int, int, int], centres: Array) -> int:
    count = 0
    for k in _near(lattice, 0, place[0]):
        for j in _near(lattice, 1, place[1]):
            for i in _near(lattice, 2, place[2]):
                centres[np.uint64(count)] = number = lattice.numbers[np.uint64(k), np.uint64(j), np.uint64(i)]
                count += number >= 0
    return count


@step
def _tally(weights: Array, ballot: _Ballot, count: int, candidate: int) -> tuple[Any, Any]:
    code = splat(candidate, LANES)
    moved = unmoved = nothing = splat(0, LANES)
    for first in range(0, weights.shape[2], LANES):
        lying = nothing
        for n in range(count):
            weight = load(weights, (MOVED, ballot.centres[n], first), LANES)
            moved += if_equal(load(ballot.codes, (n, first), LANES), code, weight, nothing)
            lying += load(weights, (UNMOVED, ballot.centres[n], first), LANES)
        unmoved += if_equal(load(ballot.codes, (_NEAR, first), LANES), code, lying, nothing)
    return total(moved) + np.float32(_LEAST), total(unmoved) + np.float32(_LEAST)
