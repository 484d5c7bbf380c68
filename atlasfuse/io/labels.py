"""Telling label maps and masks from images and from labels that were interpolated."""

import numpy as np

from atlasfuse.core.layers import label_type
from atlasfuse.core.volume import Array, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats.header import Header

MAX_LABEL = (1 << 32) - 1
_SWAPPED = "If it is an image, take it from among the labels"


class NotLabelsError(AtlasfuseError):
    """The file is sound, but its values are not labels."""


def as_labels(header: Header, volume: Volume) -> Volume:
    """A file's stored values as labels of the smallest unsigned type. NaN becomes background."""
    array = volume.array
    if header.scaled or array.dtype.kind == "f":
        array = _whole_numbers(header, array)
    lowest, highest = 0 if array.dtype.kind == "u" else array.min(), array.max()
    if lowest < 0 or float(highest) > MAX_LABEL:
        raise NotLabelsError(
            f"{header.path} is not a label map: it holds the value {lowest if lowest < 0 else highest:g}, "
            f"and labels run from 0 to {MAX_LABEL:,}. {_SWAPPED}; otherwise renumber them."
        )
    array = array.astype(label_type([int(highest)]), copy=False)
    if highest >= 32 and _looks_like_image(array):
        raise NotLabelsError(
            f"{header.path} looks like an image, not a label map: its values, up to {highest:g}, change from "
            "each voxel to the next. Take it from among the labels, and check the order of the files."
        )
    return Volume(array, volume.grid)


def read_mask(header: Header, label: int) -> Volume:
    """The smallest box around a mask of 0 and one other value, which becomes `label`."""
    volume = as_labels(header, header.stored(cropped=not header.intercept)).trimmed()
    inside = volume.array != 0
    if np.count_nonzero(volume.array == (volume.array.max() or 1)) != np.count_nonzero(inside):
        values = np.unique(volume.array[inside])
        raise AtlasfuseError(
            f"{header.path} is not a mask of one structure: it holds {values.size} values besides 0, from "
            f"{values[0]} to {values[-1]}. Move it out of the folder of masks, or threshold it."
        )
    return Volume(inside * label_type([label]).type(label), volume.grid)


def _whole_numbers(header: Header, stored: Array) -> Array:
    # A scale factor stores a whole number to within half of its step.
    step = abs(header.slope) if stored.dtype.kind != "f" and abs(header.slope) < 0.5 else 0
    values = stored * np.float64(header.slope) + header.intercept if header.scaled else stored
    values[np.isnan(values)] = 0
    rounded = np.rint(values)
    with np.errstate(invalid="ignore"):
        fractional = np.abs(values - rounded) > 1e-3 + step / 2
    if fractional.any():
        raise NotLabelsError(
            f"{header.path} is not a label map: it holds fractional values, like {values[fractional][0]:g}. "
            f"{_SWAPPED}; if labels were interpolated, resample them again with nearest neighbours."
        )
    return rounded


def _looks_like_image(array: Array) -> bool:
    """Labels form patches, so along some axis most labelled voxels equal their neighbour."""
    sample = array.T.ravel()
    places = np.arange(0, sample.size, (sample.size >> 15) * 2 + 1)
    places = places[sample[places] != 0]
    values = sample[places]
    if places.size < 2000 or np.count_nonzero(np.diff(np.sort(values))) < 24:
        return False
    steps = np.cumprod([1, *array.shape[:2]])[np.array(array.shape) > 1]
    return all(np.mean(sample.take(places + step, mode="wrap") == values) < 0.4 for step in steps)
