"""Textons: each pixel's class among the responses of a filter bank (Arbelaez et al., 2011)."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from atlasfuse.core.volume import Array
from atlasfuse.runtime.workers import Workers

TEXTONS = 64
FILTER_MM = 1.0  # the standard deviation along a filter; half of it across
_SAMPLES = 4096
_ROUNDS = 10


def filter_bank(spacing: Sequence[float]) -> Array:
    """(17, H, W): odd and even Gaussian derivatives at 8 orientations, and a centre-surround filter.

    Each sums to 0 and has unit absolute sum. The scale is kept between 1 and 2.5 pixels.
    """
    sigmas = np.clip(FILTER_MM / np.array(spacing), 1, 2.5)
    y, x = np.meshgrid(*(np.arange(-int(2.5 * s), int(2.5 * s) + 1) / s for s in sigmas), indexing="ij")
    filters = [np.exp(-2 * (x * x + y * y)) - np.exp(-(x * x + y * y) / 2) / 4]
    for angle in np.arange(8) * np.pi / 8:
        along, across = x * np.cos(angle) + y * np.sin(angle), 2 * (y * np.cos(angle) - x * np.sin(angle))
        gaussian = np.exp(-(along**2 + across**2) / 2)
        filters += [across * gaussian, (across**2 - 1) * gaussian]
    bank = np.array(filters)
    bank -= bank.mean((1, 2), keepdims=True)
    return (bank / np.abs(bank).sum((1, 2), keepdims=True)).astype(np.float32)


def textons(levels: Array, region: Array, needed: Array, spacing: Sequence[float], workers: Workers) -> Array:
    """(Z, Y, X) uint8 classes of the `needed` pixels of each slice, learned from those in `region`."""
    bank = filter_bank(spacing[1:])
    padded = np.pad(levels, [(0, 0), *((n // 2, n // 2) for n in bank.shape[1:])], "edge")
    windows = sliding_window_view(padded, bank.shape[1:], (1, 2))
    filters = 16 * bank.reshape(len(bank), -1).T

    def responses(patches: Array) -> Array:
        # In sixteenths of a level, so that rounding errors make no texture of a flat patch.
        return np.rint(patches.reshape(-1, len(filters)).astype(np.float32) @ filters)

    voxels = np.flatnonzero(region)
    chosen = voxels[np.linspace(0, voxels.size - 1, min(voxels.size, _SAMPLES)).astype(np.int64)]
    centres = k_means(responses(windows[np.unravel_index(chosen, region.shape)]), TEXTONS)
    classes = np.zeros(levels.shape, np.uint8)

    def classify(z: int) -> None:
        classes[z][needed[z]] = _nearest(responses(windows[z][needed[z]]), centres)

    workers.map(classify, range(len(levels)))
    return classes


def k_means(points: Array, count: int) -> Array:
    """(count, D) centres by Lloyd's algorithm, started from evenly spaced points."""
    centres = points[np.linspace(0, len(points) - 1, count).astype(np.int64)]
    for _ in range(_ROUNDS):
        nearest = _nearest(points, centres)
        sizes = np.bincount(nearest, minlength=count)
        sums = np.stack([np.bincount(nearest, column, count) for column in points.T], 1)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres


def _nearest(points: Array, centres: Array) -> Array:
    closeness = points @ centres.T
    closeness -= (centres**2).sum(1) / 2
    return closeness.argmax(1)
