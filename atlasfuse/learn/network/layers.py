"""The network without PyTorch. Each layer turns a stream of slices into another.

A slice is dropped as soon as no layer needs it, so memory follows the area of a slice and not the volume.
Every sum has one fixed order, whatever the number of threads.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.learn.network.model import Convolution, Level, Model, folded
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import LANES, Vector, aligned, if_greater, load, multiply_add, splat, store
from atlasfuse.runtime.jit.types import f32_1d, f32_3d, f32_4d
from atlasfuse.runtime.workers import Workers

# A slice is (rows, columns, channels) in a frame of zeros, one voxel wide but for the right side, which has
# room for the last run of voxels to overshoot.
Slices = Iterator[Array]
_RUN = 8  # voxels whose sums are held in registers together
_FRAME = 2 + 2 * _RUN
_PIECE = 30_000_000  # products that are worth a thread


def framed(rows: int, columns: int, channels: int) -> Array:
    return aligned((rows + 2, columns + _FRAME, channels))


def inside(plane: Array) -> Array:
    """A view of a slice without its frame."""
    return plane[1:-1, 1 : 1 - _FRAME]


class Filter:
    """An (outputs, inputs, depth, side, side) kernel, laid out for vectors of outputs."""

    def __init__(self, kernel: Array, bias: Array | None = None, floor: float = -np.inf) -> None:
        outputs, inputs, depth, side, _ = kernel.shape
        padded = np.pad(kernel, [(0, -outputs % LANES)] + [(0, 0)] * 4)
        self.weights = aligned((depth, len(padded) // LANES, side, side * inputs, LANES))
        blocks = padded.reshape(-1, LANES, *kernel.shape[1:]).transpose(3, 0, 4, 5, 2, 1)
        self.weights[...] = blocks.reshape(self.weights.shape)
        self.bias = np.full(len(padded), -1e30, np.float32)  # so that no padding ever wins a voxel
        self.bias[:outputs] = 0 if bias is None else bias
        self.floor = floor

    def __call__(self, planes: Sequence[Array | None], workers: Workers, stride: int = 1) -> Array:
        """One slice from the `depth` around it, which are None past the ends."""
        terms = [pair for pair in zip(planes, self.weights, strict=True) if pair[0] is not None]
        assert terms[0][0] is not None
        rows, columns = (size // stride for size in inside(terms[0][0]).shape[:2])
        out = framed(rows, columns, self.bias.size)

        def fill(first: int, stop: int) -> None:
            for number, (plane, weights) in enumerate(terms):
                assert plane is not None
                floor = self.floor if number == len(terms) - 1 else -np.inf
                _accumulate(plane, weights, self.bias, number == 0, floor, stride, first, stop, out)

        workers.spans(fill, rows, _PIECE // (columns * self.weights.size) + 1)
        out[:, 1 - _FRAME :] = 0
        return out


def features(model: Model, slices: Slices, workers: Workers, hints: Slices | None, number: int = 0) -> Slices:
    """What a level makes of the slices that enter it, with the help of all levels below."""
    level, *below = model.plan.levels[number:]
    slices = _convolved(model, level.enter, slices, workers)
    if hints and number == 1:
        slices = workers.stream(lambda pair: np.add(*pair, out=pair[0]), zip(slices, hints, strict=True))
    slices = _convolved(model, level.encode, slices, workers)
    if below:
        skips: deque[Array] = deque()
        lower = features(model, _remembered(slices, skips), workers, hints, number + 1)
        slices = _risen(model, below[0], lower, skips, workers)
    return _convolved(model, level.decode, slices, workers)


def _remembered(slices: Slices, memory: deque[Array]) -> Slices:
    for plane in slices:
        memory.append(plane)
        yield plane


def _convolved(model: Model, layer: Convolution, slices: Slices, workers: Workers) -> Slices:
    apply = Filter(*folded(model.weights, layer.name), floor=0)
    ends = [None] * (layer.depth // 2)

    def windows() -> Iterator[list[Array | None]]:
        window: deque[Array | None] = deque(maxlen=layer.depth)
        for first, plane in enumerate(itertools.chain(ends, slices, ends), 1 - layer.depth):
            window.append(plane)
            if first >= 0 and first % layer.stride[0] == 0:
                yield list(window)

    return workers.stream(lambda window: apply(window, workers, layer.stride[1]), windows())


def _risen(model: Model, level: Level, lower: Slices, skips: deque[Array], workers: Workers) -> Slices:
    """The skipped slices plus the transposed convolution of the lower ones."""
    kernels = model.weights[f"{level.rise}.kernel"].transpose(2, 3, 4, 1, 0)
    filters = [Filter(each.reshape(-1, level.enter.outputs, 1, 1, 1)) for each in kernels]

    def rise(item: tuple[Filter, Array, Array]) -> Array:
        apply, plane, skipped = item
        out = skipped.copy()  # the level below may still be reading it
        for row, half in enumerate(np.split(inside(apply([plane], workers)), 2, axis=2)):
            pairs = inside(out)[row::2].reshape(half.shape)
            pairs += half
        return out

    return workers.stream(rise, ((apply, plane, skips.popleft()) for plane in lower for apply in filters))


@step
def _plus(total: Vector, source: Array, row: int, place: int, weights: Vector) -> Vector:
    # Unsigned, or every index would be tested for counting from the end.
    return multiply_add(splat(source[np.uint64(row), np.uint64(place)], LANES), weights, total)


@step
def _begun(out: Array, y: int, x: int, channel: int, bias: Array, fresh: bool) -> Vector:
    return load(bias, (channel,), LANES) if fresh else load(out, (y, x, channel), LANES)


@step
def _end(out: Array, y: int, x: int, channel: int, total: Vector, floor: float) -> None:
    least = splat(floor, LANES)
    store(out, (y, x, channel), if_greater(total, least, total, least))


@kernel
def _accumulate(
    plane: f32_3d,
    weights: f32_4d,
    bias: f32_1d,
    fresh: bool,
    floor: float,
    stride: int,
    first: int,
    stop: int,
    out: f32_3d,
) -> None:
    """Add one slice's part of a convolution to some rows of `out`, or to the bias if they are `fresh`."""
    blocks, side, span, _ = weights.shape
    channels, skip = plane.shape[2], 1 - side // 2
    gap = stride * channels
    for y in range(first + 1, stop + 1):
        for block in range(blocks):
            channel = block * LANES
            for x in range(1, out.shape[1] - _FRAME + 1, _RUN):
                a, b = _begun(out, y, x, channel, bias, fresh), _begun(out, y, x + 1, channel, bias, fresh)
                c, d = (
                    _begun(out, y, x + 2, channel, bias, fresh),
                    _begun(out, y, x + 3, channel, bias, fresh),
                )
                e, f = (
                    _begun(out, y, x + 4, channel, bias, fresh),
                    _begun(out, y, x + 5, channel, bias, fresh),
                )
                g, h = (
                    _begun(out, y, x + 6, channel, bias, fresh),
                    _begun(out, y, x + 7, channel, bias, fresh),
                )
                column = (x - 1) * stride + skip
                for dy in range(side):
                    source = plane[(y - 1) * stride + skip + dy]
                    for k in range(span):  # on past the voxel's own channels, into its neighbours'
                        w = load(weights, (block, dy, k, 0), LANES)
                        a, b = _plus(a, source, column, k, w), _plus(b, source, column, k + gap, w)
                        c = _plus(c, source, column, k + 2 * gap, w)
                        d = _plus(d, source, column, k + 3 * gap, w)
                        e = _plus(e, source, column, k + 4 * gap, w)
                        f = _plus(f, source, column, k + 5 * gap, w)
                        g = _plus(g, source, column, k + 6 * gap, w)
                        h = _plus(h, source, column, k + 7 * gap, w)
                for offset, total in enumerate((a, b, c, d, e, f, g, h)):
                    _end(out, y, x + offset, channel, total, floor)
