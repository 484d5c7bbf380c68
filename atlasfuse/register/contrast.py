"""Gives a registered atlas the target's contrast, so that fusion can compare their intensities."""

import numpy as np

from atlasfuse.core.volume import Array

SAME = 0.6  # the least polarity of two scans of one contrast; it is over 0.9 for nearly all
_BINS, _SAMPLES = 32, 200_000


def matched(values: Array, target: Array, region: Array) -> Array:
    """Each intensity becomes the mean of the target's where the atlas has it, in `region`. NaN stays."""
    voxels = np.flatnonzero(region & np.isfinite(values) & np.isfinite(target))
    voxels = voxels[:: 1 + voxels.size // _SAMPLES]
    if not voxels.size:
        return values
    own, wanted = values.ravel()[voxels], target.ravel()[voxels]
    # Equal counts resolve the common intensities, and equal widths the rare ones.
    low, high = np.quantile(own, [0.002, 0.998])
    edges = np.union1d(
        np.quantile(own, np.linspace(0, 1, _BINS + 1)[1:-1]), np.linspace(low, high, _BINS // 2)
    )
    bins = np.searchsorted(edges, own)
    counts = np.bincount(bins)
    used = counts >= min(20, counts.max())
    centres, means = (np.bincount(bins, each)[used] / counts[used] for each in (own, wanted))
    out = np.empty_like(values)
    for plane, result in zip(values, out, strict=True):
        result[...] = np.interp(plane, centres, means) + 0 * plane
    return out
