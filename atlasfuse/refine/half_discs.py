"""Oriented gradients: the chi-squared distance between the histograms of the two halves of a disc."""

from collections.abc import Mapping, Sequence

import numpy as np

from atlasfuse.core.volume import Array, bounding_box
from atlasfuse.runtime.jit import step, summing_kernel
from atlasfuse.runtime.jit.types import bool_2d, f32_1d, f32_3d, i16_1d, i16_2d, i64_1d, i64_2d, u8_2d
from atlasfuse.runtime.workers import Workers

MAX_RADIUS = 12  # pixels; with `MAX_WEIGHT` it keeps a half-disc's counts within int16
MAX_WEIGHT = 100
_CHUNK = 32  # pixels whose histograms fit the first-level cache


def half_disc(spacing: Sequence[float], axis: int, radius: float, turn: float) -> tuple[Array, Array]:
    """(n, 2) offsets from a pixel: the halves of a disc centred on its face with the next pixel along `axis`.

    The radius is in mm, and the diameter lies `turn` degrees off the face. Each half holds at least the pixel
    on its side of the face.
    """
    offsets = np.mgrid[-MAX_RADIUS : MAX_RADIUS + 1, -MAX_RADIUS : MAX_RADIUS + 1].reshape(2, -1).T
    link = np.eye(2, dtype=np.int64)[axis]
    places = (offsets - link / 2) * np.array(spacing) / min(spacing)
    angle = np.arctan2(*link) + np.radians(turn)
    inside = np.hypot(*places.T) <= min(radius / min(spacing), MAX_RADIUS - 1) + 1e-6
    near = offsets[inside & (places @ [np.sin(angle), np.cos(angle)] < -1e-6) | ~offsets.any(1)]
    return near, link - near


def add_gradients(
    classes: Array,
    bins: Array,
    needed: Array,
    spacing: Sequence[float],
    discs: Sequence[tuple[float, float]],
    weight: float,
    outs: Mapping[int, Array],
    workers: Workers,
) -> None:
    """To `outs[axis]` add, at each `needed` pixel of each slice, `weight` times the mean chi-squared
    distance (0 to 1) across its face on that axis of the slice. `discs` lists radii and turns.

    A pixel of class c adds the int16 row `bins[c]` to a histogram; all rows have the same sum. Slices
    continue past their edges with their edge pixels.
    """
    halves = [half for axis in outs for disc in discs for half in half_disc(spacing, axis, *disc)]
    margin = max(int(np.abs(half).max()) for half in halves)
    rows = [_rows(half + margin) for half in halves]
    runs, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    weights = np.array(
        [weight / (2 * len(half) * bins[0].sum() * len(discs)) for half in halves[::2]], np.float32
    )
    padded = np.pad(classes, [(0, 0), (margin, margin), (margin, margin)], "edge")

    def one_slice(z: int) -> None:
        if (box := bounding_box(needed[z])) is not None:
            part = np.ascontiguousarray(padded[z][tuple(slice(s.start, s.stop + 2 * margin) for s in box)])
            wanted = np.ascontiguousarray(needed[z][box])
            found = np.zeros((len(outs), *wanted.shape), np.float32)
            sums = np.empty((len(part), (part.shape[1] + 1) * bins.shape[1]), np.int16)
            size = _CHUNK * bins.shape[1]
            scratch = np.empty(size, np.int16), np.empty(size, np.int16), np.empty(size, np.float32)
            _gradients(part, bins, wanted, runs, starts, weights, sums, *scratch, found)
            for out, gradient in zip(outs.values(), found, strict=True):
                out[z][box] += gradient

    workers.map(one_slice, range(len(classes)))


def _rows(offsets: Array) -> Array:
    """A convex set of pixels as (y, first x, last x + 1)."""
    columns = {y: offsets[offsets[:, 0] == y, 1] for y in sorted(set(offsets[:, 0].tolist()))}
    return np.array([(y, x.min(), x.max() + 1) for y, x in columns.items()], np.int64)


@step
def _running_histograms(classes: u8_2d, bins: i16_2d, sums: i16_2d) -> None:
    """Along each row. They may wrap round; their differences are right all the same."""
    width = bins.shape[1]
    for y in range(classes.shape[0]):
        sums[y, :width] = 0
        for x in range(classes.shape[1]):
            before, after, added = sums[y, x * width :], sums[y, (x + 1) * width :], bins[classes[y, x]]
            for b in range(width):
                after[b] = before[b] + added[b]


@step
def _histograms(sums: i16_2d, runs: i64_2d, y: int, x: int, width: int, out: i16_1d) -> None:
    out[:] = 0
    for r in range(len(runs)):
        row = sums[y + runs[r, 0]]
        low, high = row[(x + runs[r, 1]) * width :], row[(x + runs[r, 2]) * width :]
        for i in range(out.size):
            out[i] += high[i] - low[i]


@summing_kernel
def _gradients(
    classes: u8_2d,
    bins: i16_2d,
    needed: bool_2d,
    runs: i64_2d,
    starts: i64_1d,
    weights: f32_1d,
    sums: i16_2d,
    near: i16_1d,
    far: i16_1d,
    terms: f32_1d,
    out: f32_3d,
) -> None:
    _running_histograms(classes, bins, sums)
    width, scales = bins.shape[1], weights.size // len(out)
    for y in range(needed.shape[0]):
        x = 0
        while x < needed.shape[1]:
            count = 0
            while count < _CHUNK and x + count < needed.shape[1] and needed[y, x + count]:
                count += 1
            size = count * width
            for link in range(len(out) if count else 0):
                terms[:size] = 0
                for disc in range(link * scales, (link + 1) * scales):
                    _histograms(sums, runs[starts[2 * disc] : starts[2 * disc + 1]], y, x, width, near[:size])
                    _histograms(
                        sums, runs[starts[2 * disc + 1] : starts[2 * disc + 2]], y, x, width, far[:size]
                    )
                    weight = weights[disc]
                    for i in range(size):
                        g, h = np.float32(near[i]), np.float32(far[i])
                        terms[i] += weight * (g - h) * (g - h) / (g + h + np.float32(1e-9))
                for pixel in range(count):
                    total, own = np.float32(0), terms[pixel * width :]
                    for b in range(width):
                        total += own[b]
                    out[link, y, x + pixel] = total
            x += max(count, 1)
