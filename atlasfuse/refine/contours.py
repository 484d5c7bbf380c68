"""The contour map: oriented gradients of intensity and of texture, summed over orientations and scales.

Contours lie on the faces between voxels, where the paper has them on pixels. So a voxel at a border is cut
off from the far side only, and still learns from its own.
"""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.intensity import STEPS_PER_HU
from atlasfuse.core.masks import dilated, voxels_in
from atlasfuse.core.volume import Array
from atlasfuse.refine.half_discs import MAX_RADIUS, MAX_WEIGHT, add_gradients
from atlasfuse.refine.textons import TEXTONS, textons
from atlasfuse.runtime.workers import Workers

INTENSITY_RADII = 1, 2, 3  # in units of the contour scale
TEXTURE_RADII = 2, 3
TURNS = -22.5, 22.5  # degrees from a face's normal, which makes four evenly spaced orientations in a slice
TEXTURE_SHARE = 0.1  # the paper's is a half, but the texton histograms of small discs are noisy
SOFT_TISSUE = -200 * STEPS_PER_HU, 300 * STEPS_PER_HU
_WINDOW = 1.5  # interquartile ranges
_BINS, _BIN_WIDTH = 16, 1.75
_SAMPLES = 100_000


def contour_map(
    channels: Array,
    region: Array,
    spacing: Sequence[float],
    *,
    scale: float,
    unit: float = 1.0,
    hounsfield: bool = False,
    across_slices: bool = True,
    needed: Array | None = None,
    workers: Workers,
) -> Array:
    """(3, Z, Y, X) float32 from 0 to 1: the contour between each voxel and the next along each axis.

    `channels` is (C, Z, Y, X) int16 and axis 0 counts slices. The intensity window and the textons are
    learned in `region`; contours are found where `needed`, by default there too. `scale` is in mm,
    and `unit` is `Case.unit`.
    """
    needed = region if needed is None else needed
    contours = np.zeros((3, *region.shape), np.float32)
    if not region.any():
        return contours
    seen = dilated(needed, [min(n + 1, MAX_RADIUS) for n in voxels_in(max(TEXTURE_RADII) * scale, spacing)])
    for number, channel in enumerate(channels):
        levels = windowed(channel, region, hounsfield and number == 0)
        classes = textons(levels, region, seen, [edge / unit for edge in spacing], workers)
        for image, bins, radii, share in (
            (levels, _soft_bins(), INTENSITY_RADII, 1 - TEXTURE_SHARE),
            (classes, np.eye(TEXTONS, dtype=np.int16), TEXTURE_RADII, TEXTURE_SHARE),
        ):
            discs = [(radius * scale, turn) for radius in radii for turn in TURNS]
            weight = share / len(channels)
            add_gradients(
                image, bins, needed, spacing[1:], discs, weight, {0: contours[1], 1: contours[2]}, workers
            )
            if across_slices:  # the same half-discs, in the coronal plane
                image, wanted, out = (array.swapaxes(0, 1) for array in (image, needed, contours[0]))
                add_gradients(image, bins, wanted, spacing[::2], discs, weight, {0: out}, workers)
    return contours


def windowed(image: Array, region: Array, hounsfield: bool) -> Array:
    """An int16 image as uint8, spread about the region's median; in CT, that of its soft tissue.

    The window's shoulders are soft, so bone and air are squeezed into its ends and keep some contrast.
    """
    samples = image[region]
    samples = samples[:: 1 + samples.size // _SAMPLES]
    if hounsfield:
        soft = samples[(samples > SOFT_TISSUE[0]) & (samples < SOFT_TISSUE[1])]
        samples = soft if soft.size > samples.size / 10 else samples
    low, middle, high = np.sort(samples)[samples.size * np.arange(1, 4) // 4].astype(float)
    width = _WINDOW * (high - low) or float(samples.std()) or 1.0
    values = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    return np.rint(127.5 + 127.5 * np.tanh((values - middle) / width)).astype(np.uint8)[image.view(np.uint16)]


def strongest_face(contours: Array) -> Array:
    """(Z, Y, X): the strongest contour on any face of each voxel, which is the map to look at."""
    strongest = contours.max(0)
    for axis, faces in enumerate(contours):
        after = strongest.swapaxes(0, axis)[1:]
        np.maximum(after, faces.swapaxes(0, axis)[:-1], out=after)
    return strongest


def _soft_bins() -> Array:
    """(256, bins) int16: each level's Gaussian share of the bins, so that noise makes no edge."""
    shares = np.exp(-0.5 * ((np.linspace(0, _BINS - 1, 256)[:, None] - np.arange(_BINS)) / _BIN_WIDTH) ** 2)
    totals = np.rint(MAX_WEIGHT * shares.cumsum(1) / shares.sum(1, keepdims=True))
    return np.diff(totals, prepend=0).astype(np.int16)
