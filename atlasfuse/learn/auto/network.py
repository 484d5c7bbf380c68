"""A small neural network that corrects the odds of each voxel's candidate labels.

    logit = offset + output . relu(relu(features W1 + embedding[label]) W2 + bias)

with a softmax over the voxel's candidates, trained by Adam on the cross-entropy. A layer is one vector
wide. Every sum has a fixed order, so the same examples give the same bits on any number of threads.

No library trains it, because importing PyTorch or scikit-learn takes as long as a small `auto`.
"""

import math
from typing import NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import (
    aligned,
    if_greater,
    inverse_root,
    load,
    multiply_add,
    splat,
    store,
    total,
)
from atlasfuse.runtime.jit.types import f32_1d, f32_2d, f32_3d, f64_2d, i64_1d, i64_2d, u16_1d

WIDTH = 32
BATCH = 128  # voxels
_RATE, _DECAY, _WARM_UP = 3e-3, 0.1, 20
# The parameters are the rows of one matrix: W2, its bias, the output, W1, and each label's embedding.
_BIAS, _OUTPUT, _FIRST = WIDTH, WIDTH + 1, WIDTH + 2


class Examples(NamedTuple):
    """Voxels and their candidates, laid out as in LabelScores."""

    starts: i64_1d
    codes: u16_1d
    offsets: f32_1d  # (E,) the logits before correction
    features: f32_2d  # (E, F)


class _Pass(NamedTuple):
    """One batch on its way through the network, with a row for each candidate and three to spare."""

    entries: i64_1d
    inputs: f32_2d
    first: f32_2d  # the layers' activations, and then the loss's derivatives with respect to them
    second: f32_2d
    odds: f32_1d
    spare: f32_2d  # (WIDTH, WIDTH)


def train(examples: Examples, truth: Array, labels: int, steps: int, seed: int) -> Array:
    """The parameters that predict `truth`, each voxel's right entry."""
    random, features = np.random.default_rng(seed), examples.features.shape[1]
    state = aligned((4, _FIRST + features + labels + 3, WIDTH))  # parameters, gradient, and Adam's two means
    state[0, :WIDTH] = random.standard_normal((WIDTH, WIDTH)) * math.sqrt(2 / WIDTH)
    state[0, _OUTPUT] = random.standard_normal(WIDTH) * 0.1 / math.sqrt(WIDTH)
    state[0, _FIRST : _FIRST + features] = random.standard_normal((features, WIDTH)) / math.sqrt(features)
    batches = random.integers(0, truth.size, (steps, BATCH))
    done = np.arange(steps)
    rates = _RATE * np.minimum((done + 1) / _WARM_UP, 1) * (1 - done / steps)
    schedule = np.stack([rates * np.sqrt(1 - 0.99 ** (done + 1)), 1 - rates * _DECAY], 1)
    _train(examples, truth, batches, schedule, _scratch(examples), state)
    return state[0]


def predict(parameters: Array, examples: Examples) -> Array:
    """(E,) probabilities."""
    out = np.empty(examples.codes.size, np.float32)
    _predict(parameters, examples, np.arange(examples.starts.size - 1), _scratch(examples), out)
    return out


def _scratch(examples: Examples) -> _Pass:
    rows = BATCH * int(np.diff(examples.starts).max()) + 3
    inputs, odds = aligned((rows, examples.features.shape[1] + 3)), aligned((rows,))
    layers = aligned((2, rows, WIDTH))
    return _Pass(np.empty(rows, np.int64), inputs, layers[0], layers[1], odds, aligned((WIDTH, WIDTH)))


@kernel
def _predict(parameters: f32_2d, examples: Examples, voxels: i64_1d, batch: _Pass, out: f32_1d) -> None:
    for first in range(0, voxels.size, BATCH):
        for row in range(_forward(parameters, examples, voxels[first : first + BATCH], batch)):
            out[batch.entries[row]] = batch.odds[row]


@kernel
def _train(
    examples: Examples, truth: i64_1d, batches: i64_2d, schedule: f64_2d, batch: _Pass, state: f32_3d
) -> None:
    for done in range(batches.shape[0]):
        rows, row = _forward(state[0], examples, batches[done], batch), 0
        for v in batches[done]:
            batch.odds[row + truth[v] - examples.starts[v]] -= 1  # now the derivatives of the loss
            row += examples.starts[v + 1] - examples.starts[v]
        _backward(state[0], examples, rows, batch, state[1])
        _adam(state, schedule[done, 0], schedule[done, 1])


@step
def _multiply(left: Array, across: int, along: int, rows: int, depth: int, right: Array, out: Array) -> None:
    """out[i] = the sum over k of left[i * across + k * along] right[k], for rows rounded up to four."""
    for i in range(0, rows, 4):
        a = b = c = d = splat(0, WIDTH)
        for k in range(depth):
            row, at = load(right, (k, 0), WIDTH), i * across + k * along
            a = multiply_add(splat(left[np.uint64(at)], WIDTH), row, a)
            b = multiply_add(splat(left[np.uint64(at + across)], WIDTH), row, b)
            c = multiply_add(splat(left[np.uint64(at + 2 * across)], WIDTH), row, c)
            d = multiply_add(splat(left[np.uint64(at + 3 * across)], WIDTH), row, d)
        store(out, (i, 0), a)
        store(out, (i + 1, 0), b)
        store(out, (i + 2, 0), c)
        store(out, (i + 3, 0), d)


@step
def _forward(parameters: Array, examples: Examples, voxels: Array, batch: _Pass) -> int:
    """Leave the probabilities in `batch.odds`, and return how many there are."""
    rows, features, zero = 0, examples.features.shape[1], splat(0, WIDTH)
    for v in voxels:
        for e in range(examples.starts[v], examples.starts[v + 1]):
            batch.entries[rows], source, inputs = e, examples.features[e], batch.inputs[rows]
            for f in range(features):
                inputs[f] = source[f]
            rows += 1
    _multiply(batch.inputs[0], batch.inputs.shape[1], 1, rows, features, parameters[_FIRST:], batch.first)
    for row in range(rows):
        embedding = load(parameters, (_FIRST + features + examples.codes[batch.entries[row]], 0), WIDTH)
        first = load(batch.first, (row, 0), WIDTH) + embedding
        store(batch.first, (row, 0), if_greater(first, zero, first, zero))
    _multiply(batch.first[0], WIDTH, 1, rows, WIDTH, parameters, batch.second)
    for row in range(rows):
        second = load(batch.second, (row, 0), WIDTH) + load(parameters, (_BIAS, 0), WIDTH)
        second = if_greater(second, zero, second, zero)
        store(batch.second, (row, 0), second)
        correction = total(second * load(parameters, (_OUTPUT, 0), WIDTH))
        batch.odds[row] = examples.offsets[batch.entries[row]] + correction
    row = 0
    for v in voxels:
        count = examples.starts[v + 1] - examples.starts[v]
        _softmax(batch.odds[row : row + count])
        row += count
    return rows


@step
def _softmax(logits: Array) -> None:
    top, odds_sum = logits[0], np.float32(0)
    for logit in logits:
        top = max(top, logit)
    for i in range(logits.size):
        logits[i] = np.exp(max(logits[i] - top, np.float32(-25)))  # smaller odds lead to slow denormals
        odds_sum += logits[i]
    for i in range(logits.size):
        logits[i] /= odds_sum


@step
def _backward(parameters: Array, examples: Examples, rows: int, batch: _Pass, gradient: Array) -> None:
    features, zero = examples.features.shape[1], splat(0, WIDTH)
    output = bias = zero
    for row in range(rows):
        second, slope = load(batch.second, (row, 0), WIDTH), splat(batch.odds[row], WIDTH)
        output = multiply_add(slope, second, output)
        second = if_greater(second, zero, slope * load(parameters, (_OUTPUT, 0), WIDTH), zero)
        store(batch.second, (row, 0), second)
        bias += second
    store(gradient, (_OUTPUT, 0), output)
    store(gradient, (_BIAS, 0), bias)
    _multiply(batch.first[0], 1, WIDTH, WIDTH, rows, batch.second, gradient)
    for i in range(WIDTH):
        for j in range(WIDTH):
            batch.spare[i, j] = parameters[j, i]
    for row in range(0, rows, 4):  # in place: four rows are read whole before they are written
        _multiply(batch.second[row], WIDTH, 1, 4, WIDTH, batch.spare, batch.second[row:])
    for row in range(rows):
        store(
            batch.first,
            (row, 0),
            if_greater(load(batch.first, (row, 0), WIDTH), zero, load(batch.second, (row, 0), WIDTH), zero),
        )
    _multiply(batch.inputs[0], 1, batch.inputs.shape[1], features, rows, batch.first, gradient[_FIRST:])
    gradient[_FIRST + features :][:] = 0
    for row in range(rows):
        at = _FIRST + features + examples.codes[batch.entries[row]], 0
        store(gradient, at, load(gradient, at, WIDTH) + load(batch.first, (row, 0), WIDTH))


@step
def _adam(state: Array, rate: float, retention: float) -> None:
    tiny = splat(1e-12, WIDTH)  # also keeps the means of an idle unit from decaying into slow denormals
    for row in range(state.shape[1]):
        gradient, mean, square = (
            load(state, (1, row, 0), WIDTH),
            load(state, (2, row, 0), WIDTH),
            load(state, (3, row, 0), WIDTH),
        )
        mean += splat(0.1, WIDTH) * (gradient + tiny - mean)
        square += splat(0.01, WIDTH) * (multiply_add(gradient, gradient, tiny) - square)
        kept = load(state, (0, row, 0), WIDTH) * splat(retention, WIDTH)
        store(state, (0, row, 0), kept - splat(rate, WIDTH) * mean * inverse_root(square))
        store(state, (2, row, 0), mean)
        store(state, (3, row, 0), square)
