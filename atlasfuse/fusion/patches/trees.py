"""Breiman's classification trees, which answer their questions as they grow and are never stored.

A node tries `LANES` thresholds of each of its features at once, one to a lane: the values of that many of
its examples. That needs no sorting, and a branch that no question enters is not grown.
"""

from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, aligned, if_greater, largest, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_2d, i32_1d, i32_2d, u16_1d

_SHUFFLES = 64  # of the features, which the nodes go through in turn


class Problem(NamedTuple):
    examples: f32_2d  # (F, n)
    answers: u16_1d  # (n,) the class of each, counted from 0
    questions: f32_2d  # (F, m)
    features: int  # tried at each node; one that cannot split it does not count
    leaf: int  # the fewest examples in one


class _Scratch(NamedTuple):
    sizes: i32_1d  # of each class in the node
    present: i32_1d  # the classes in the node
    above: f32_2d  # (classes, LANES) how many of each lie above each threshold
    lanes: f32_2d  # (2, LANES) the thresholds, and the purity that each gives
    waiting: i32_2d  # nodes, as their spans of the examples and of the questions


def class_fractions(problem: Problem, samples: int, seeds: list[int]) -> Array:
    """(m, classes) float32, summed over a tree for each seed, each grown on its own bootstrap sample."""
    (features, count), classes = problem.questions.shape, int(problem.answers.max()) + 1
    total = np.zeros((count, classes), np.float32)
    sizes, present = np.empty((2, classes), np.int32)
    waiting = np.empty((samples + 1, 4), np.int32)
    scratch = _Scratch(sizes, present, aligned((classes, LANES)), aligned((2, LANES)), waiting)
    listed = np.tile(np.arange(features, dtype=np.int32), (_SHUFFLES, 1))
    for seed in seeds:
        random = np.random.default_rng(seed)
        drawn = random.integers(problem.answers.size, size=samples, dtype=np.int32)
        shuffles = np.ascontiguousarray(random.permuted(listed, axis=1))
        _grow(problem, drawn, np.arange(count, dtype=np.int32), shuffles, scratch, total)
    return total


@step
def _count_classes(answers: u16_1d, drawn: i32_1d, scratch: _Scratch) -> int:
    scratch.sizes[:] = 0
    for example in drawn:
        scratch.sizes[answers[np.uint32(example)]] += 1
    count = 0
    for number in range(scratch.sizes.size):
        if scratch.sizes[number]:
            scratch.present[count] = number
            count += 1
    return count


@step
def _try_thresholds(problem: Problem, feature: int, drawn: i32_1d, classes: int, scratch: _Scratch) -> None:
    """Purity is the sum over both sides of (class size)^2 / (side's size), which Gini's impurity lacks of n.

    It is 0 where a side is too small.
    """
    values, above = problem.examples[feature], scratch.above
    for lane in range(LANES):
        scratch.lanes[0, lane] = values[drawn[lane * drawn.size // LANES]]
    thresholds, zero, one = load(scratch.lanes, (0, 0), LANES), splat(0, LANES), splat(1, LANES)
    for number in scratch.present[:classes]:
        store(above, (number, 0), zero)
    for example in drawn:
        answer = problem.answers[np.uint32(example)]
        higher = if_greater(splat(values[np.uint32(example)], LANES), thresholds, one, zero)
        store(above, (answer, 0), load(above, (answer, 0), LANES) + higher)
    upper = upper_squares = lower_squares = zero
    for number in scratch.present[:classes]:
        high = load(above, (number, 0), LANES)
        low = splat(scratch.sizes[number], LANES) - high
        upper += high
        upper_squares = multiply_add(high, high, upper_squares)
        lower_squares = multiply_add(low, low, lower_squares)
    lower, too_few = splat(drawn.size, LANES) - upper, splat(problem.leaf - 1, LANES)
    purity = upper_squares / upper + lower_squares / lower
    store(scratch.lanes, (1, 0), if_greater(upper, too_few, if_greater(lower, too_few, purity, zero), zero))


@step
def _partition(values: Array, threshold: np.float32, members: i32_1d) -> int:
    """Move those that are not above the threshold to the front, and count them."""
    count = 0
    for i in range(members.size):
        member = members[i]
        members[i], members[count] = members[count], member
        count += values[np.uint32(member)] <= threshold
    return count


@kernel
def _grow(
    problem: Problem, drawn: i32_1d, asked: i32_1d, shuffles: i32_2d, scratch: _Scratch, total: f32_2d
) -> None:
    waiting, count, nodes = scratch.waiting, 1, 0
    waiting[0, 0], waiting[0, 1], waiting[0, 2], waiting[0, 3] = 0, drawn.size, 0, asked.size
    while count:
        count, nodes = count - 1, nodes + 1
        first, stop, first_asked, stop_asked = waiting[count]
        own, questions = drawn[first:stop], asked[first_asked:stop_asked]
        if not questions.size:
            continue
        classes = _count_classes(problem.answers, own, scratch)
        best, chosen, threshold, tried = np.float32(0), -1, np.float32(0), 0
        for i in range(shuffles.shape[1] if classes > 1 and own.size >= 2 * problem.leaf else 0):
            feature = shuffles[nodes % len(shuffles), (nodes // len(shuffles) + i) % shuffles.shape[1]]
            _try_thresholds(problem, feature, own, classes, scratch)
            purity = largest(load(scratch.lanes, (1, 0), LANES))
            if purity > best:
                best, chosen, threshold = purity, feature, scratch.lanes[0, scratch.lanes[1].argmax()]
            tried += purity > 0
            if tried == problem.features:
                break
        if chosen < 0:
            for number in scratch.present[:classes]:
                fraction = np.float32(scratch.sizes[number] / own.size)
                for question in questions:
                    total[np.uint32(question), number] += fraction
            continue
        cut = first + _partition(problem.examples[chosen], threshold, own)
        cut_asked = first_asked + _partition(problem.questions[chosen], threshold, questions)
        lower, upper = waiting[count], waiting[count + 1]
        lower[1], lower[3] = cut, cut_asked
        upper[0], upper[1], upper[2], upper[3] = cut, stop, cut_asked, stop_asked
        count += 2
