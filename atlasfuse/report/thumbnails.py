"""A result in a few kilobytes, so that thousands fit on one page."""

import io

import numpy as np
from PIL import Image

from atlasfuse.core.masks import dilated
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Array, Volume
from atlasfuse.evaluate.runs import structure_runs
from atlasfuse.io.formats.slicer import default_color
from atlasfuse.report.pictures import Contour, cut_planes

SIDE = 128  # pixels, of each plane


def thumbnail(image: Volume | None, result: Segmentation) -> bytes:
    """A WebP file of the outlines in three planes, side by side and to scale."""
    grid = result.grid.canonical()
    runs = structure_runs(result, grid)
    colors = [(own.color if (own := result.structures.get(v)) else None) or default_color(v) for v in runs]
    view, side_mm, masks, greys = cut_planes(image, grid, [Contour(each, "") for each in runs.values()], 3)
    width = 2 if len(runs) <= 12 else 1  # WebP halves the resolution of colour, but many lines hide the scan
    pixels = np.zeros((3, SIDE, SIDE, 3), np.uint8)
    for axis in masks:
        side = side_mm / np.delete(view.spacing, axis)
        if axis in greys:
            pixels[axis] = _resized(greys[axis], side)[..., None]
        for color, mask in zip(colors, masks[axis], strict=True):
            if mask.any():
                shade = _resized(mask * np.uint8(255), side)
                # A structure that is thinner than a pixel still shows.
                pixels[axis][_border(shade > min(127, shade.max() // 2), width)] = color
    file = io.BytesIO()
    Image.fromarray(np.hstack([*pixels])).save(file, "WEBP", quality=60)
    return file.getvalue()


def _resized(plane: Array, side: Array) -> Array:
    """The square in the middle of a plane, whose side is so many rows and so many columns."""
    top, left = np.maximum(plane.shape - side, 0) / 2
    box = left, top, plane.shape[1] - left, plane.shape[0] - top
    return np.asarray(Image.fromarray(plane).resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


def _border(mask: Array, width: int) -> Array:
    return mask & dilated(~mask, (width, width))
