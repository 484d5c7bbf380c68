"""A few (code, value) entries for each of many rows. Row v has those from `starts[v]` to the next."""

from collections.abc import Sequence

import numpy as np

from atlasfuse.runtime.arrays import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.types import f32_1d, i32_1d, i64_1d, u16_1d
from atlasfuse.runtime.workers import Workers

_ROWS = 1 << 15  # that are merged together
_FEW = 1 << 18  # values, which are not worth several threads


def concatenated(parts: Sequence[Array]) -> Array:
    """`np.concatenate` of one type, side by side. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    ends = np.cumsum([0, *map(len, parts)])
    out = np.empty((ends[-1], *parts[0].shape[1:]), parts[0].dtype)
    Workers.current().spans(
        lambda a, b: np.concatenate(parts[a:b], out=out[ends[a] : ends[b]]),
        len(parts),
        1 + len(parts) * _FEW // max(out.size, 1),
    )
    return out


def joined(parts: Sequence[Sequence[Array]]) -> list[Array]:
    """From the `starts` and other arrays of consecutive rows, those of them all."""
    starts, *others = zip(*parts, strict=True)
    rows, entries = np.cumsum([(0, 0), *((own.size - 1, own[-1]) for own in starts)], 0).T
    whole = np.zeros(rows[-1] + 1, np.int64)
    Workers.current().map(
        lambda i: np.add(starts[i][1:], entries[i], whole[rows[i] + 1 : rows[i + 1] + 1]), range(len(starts))
    )
    return [whole, *map(concatenated, others)]


def merged(count: int, parts: Sequence[tuple[Array, Array, Array]]) -> list[Array]:
    """The starts, codes and summed values of `count` rows, from (int32 row, code, value) triples.

    Codes ascend within a row, and its sums keep the order of the triples.
    """
    rows, codes, values = map(concatenated, zip(*parts, strict=True))
    # Every span of rows looks for its own in every ascending run, which pays only if the runs are long.
    runs = np.concatenate([[0], 1 + np.flatnonzero(rows[1:] < rows[:-1]), [rows.size]])
    size = max(_ROWS, 1 + 20 * count * runs.size // max(rows.size, 1))

    def merge(first: int, stop: int) -> tuple[Array, Array, Array]:
        starts, own = np.zeros(stop - first + 1, np.int64), np.empty(2 * (runs.size - 1), np.int64)
        total = _count(rows, runs, first, own, starts)
        out = starts, np.empty(total, np.uint16), np.empty(total, np.float32)
        used = _insert(rows, codes, values, own, first, starts[:-1].copy(), *out)
        return starts, out[1][:used].copy(), out[2][:used].copy()

    return joined(Workers.current().spans(merge, count, size) or [merge(0, 0)])


def ranges(firsts: Array, counts: Array) -> Array:
    """`counts[i]` consecutive numbers from each of `firsts`, joined."""
    return np.arange(counts.sum()) + np.repeat(firsts + counts - np.cumsum(counts), counts)


def group_by(codes: Array) -> list[Array]:
    """The ascending indices of each code that occurs."""

    def split(first: int, stop: int) -> dict[int, Array]:
        order, sizes = first + np.argsort(codes[first:stop], kind="stable"), np.bincount(codes[first:stop])
        ends = np.cumsum(sizes)
        return {code: order[ends[code] - sizes[code] : ends[code]] for code in np.flatnonzero(sizes).tolist()}

    workers = Workers.current()
    parts = workers.spans(split, codes.size, _FEW)
    if len(parts) == 1:
        return [*parts[0].values()]
    return workers.map(
        lambda code: np.concatenate([part[code] for part in parts if code in part]),
        sorted(set().union(*parts)),
    )


def normalised(starts: Array, scores: Array) -> Array:
    """Non-negative float32 scores scaled to sum to 1 in each row; all equal where they are all 0."""
    out = np.empty_like(scores)
    Workers.current().spans(lambda a, b: _normalise(starts[a : b + 1], scores, out), starts.size - 1)
    return out


@step
def _first_from(rows: Array, low: int, high: int, row: int) -> int:
    """By bisection, in an ascending run."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@kernel
def _count(rows: i32_1d, runs: i64_1d, first: int, own: i64_1d, starts: i64_1d) -> int:
    """Makes room for the rows from `first` on. `own` gets where they start and stop in each run."""
    for run in range(runs.size - 1):
        own[2 * run] = _first_from(rows, runs[run], runs[run + 1], first)
        own[2 * run + 1] = _first_from(rows, own[2 * run], runs[run + 1], first + starts.size - 1)
        for i in range(own[2 * run], own[2 * run + 1]):
            starts[rows[i] - first + 1] += 1
    for row in range(1, starts.size):
        starts[row] += starts[row - 1]
    return starts[starts.size - 1]


@kernel
def _insert(
    rows: i32_1d,
    new_codes: u16_1d,
    new_values: f32_1d,
    own: i64_1d,
    first: int,
    ends: i64_1d,
    starts: i64_1d,
    codes: u16_1d,
    values: f32_1d,
) -> int:
    """Add each value to its row's entry for that code, making the entry in its sorted place if need be."""
    for run in range(0, own.size, 2):
        for i in range(own[run], own[run + 1]):
            row, code = rows[i] - first, new_codes[i]
            place = ends[row]
            while place > starts[row] and codes[place - 1] > code:
                place -= 1
            if place > starts[row] and codes[place - 1] == code:
                values[place - 1] += new_values[i]
                continue
            for e in range(ends[row], place, -1):
                codes[e], values[e] = codes[e - 1], values[e - 1]
            codes[place], values[place] = code, new_values[i]
            ends[row] += 1
    return _close_gaps(starts, ends, codes, values)


@step
def _close_gaps(starts: Array, ends: Array, codes: Array, values: Array) -> int:
    used = 0
    for v in range(ends.size):
        first, starts[v] = starts[v], used
        for e in range(first, ends[v]):
            codes[used], values[used] = codes[e], values[e]
            used += 1
    starts[ends.size] = used
    return used


@kernel
def _normalise(starts: i64_1d, scores: f32_1d, out: f32_1d) -> None:
    for v in range(starts.size - 1):
        total = 0.0
        for e in range(starts[v], starts[v + 1]):
            total += scores[e]
        for e in range(starts[v], starts[v + 1]):
            out[e] = scores[e] / total if total > 0 else 1 / (starts[v + 1] - starts[v])
