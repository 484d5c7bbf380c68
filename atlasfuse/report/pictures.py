"""Contours on an image in three planes, to scale, seen as a radiologist sees them."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasfuse.core.unit import joined_axes, unit_of
from atlasfuse.core.volume import Array, Box, Grid, Volume, union_box
from atlasfuse.evaluate.runs import paint, runs_box
from atlasfuse.report.page import Html, tag

# For the plane across each canonical axis: its name, and the marks at the left, right, top and bottom.
_PLANES = ("axial", "RLAP"), ("coronal", "RLSI"), ("sagittal", "APSI")
_SOFT_TISSUE = -160.0, 240.0  # HU
_MARGIN_MM = 12  # for a person
MOST_PICTURES = 24  # in one report


class Contour(NamedTuple):
    runs: Array  # in the indices of a canonical grid
    color: str
    width: float = 1.6  # in pixels of the screen


def three_planes(image: Volume | None, grid: Grid, contours: Sequence[Contour]) -> Html:
    """The slices in which the structures are largest. `grid` is canonical, and `image` on its lattice."""
    contours = [contour for contour in contours if len(contour.runs)]
    view, side_mm, masks, greys = cut_planes(image, grid, contours)
    panels = []
    for axis in masks:
        layers = [
            tag("path", d=_outline(m), stroke=c.color, stroke_width=c.width)
            for c, m in zip(contours, masks[axis], strict=True)
        ]
        panels.append(_panel(axis, view, side_mm, greys.get(axis), layers))
    return tag("div", *panels, class_="planes")


def cut_planes(
    image: Volume | None, grid: Grid, contours: Sequence[Contour], margin_mm: float = _MARGIN_MM
) -> tuple[Grid, float, dict[int, list[Array]], dict[int, Array]]:
    """A cube around the contours, its side in mm, and for each axis a slice of the masks and the image."""
    whole = tuple(slice(0, size) for size in grid.shape)
    extent = union_box([runs_box(contour.runs) for contour in contours] or [whole])
    axes = joined_axes(grid.shape, grid.spacing)
    longest = max(np.multiply(grid.crop(extent).shape, grid.spacing)[axes])
    side_mm = 1.1 * longest + 2 * margin_mm * unit_of(grid)
    view = tuple(_widened(side, side_mm / edge) for side, edge in zip(extent, grid.spacing, strict=True))
    planes = {}
    for axis in range(3):
        if {axis, *axes} == {0, 1, 2}:  # a 2D image has one plane, and so have sections far apart
            index = _largest_slice(contours, axis, extent[axis])
            planes[axis] = (*view[:axis], slice(index, index + 1), *view[axis + 1 :])
    masks = {axis: [_facing(paint(c.runs, box), axis) for c in contours] for axis, box in planes.items()}
    greys = {} if image is None else _greys(image, grid, planes, masks)
    return grid.crop(view), side_mm, masks, greys


def _widened(side: slice, voxels: float) -> slice:
    margin = int(np.ceil((voxels - side.stop + side.start) / 2))
    return slice(side.start - margin, side.stop + margin)


def _largest_slice(contours: Sequence[Contour], axis: int, side: slice) -> int:
    """The slice that shows most of the structures, small or large; the middle one of several."""
    shown = np.zeros(side.stop - side.start)
    for runs, *_ in contours:
        if axis < 2:
            areas = np.bincount(runs[:, axis] - side.start, runs[:, 3] - runs[:, 2], shown.size)
        else:
            starts, stops = (np.bincount(runs[:, i] - side.start, minlength=shown.size + 1) for i in (2, 3))
            areas = np.cumsum(starts - stops)[:-1]
        shown += np.sqrt(areas / areas.max())
    best = np.flatnonzero(shown == shown.max())
    return side.start + int(best[best.size // 2])


def _facing(slab: Array, axis: int) -> Array:
    """Rows run down from anterior or superior, and columns from the patient's right or front."""
    return slab.squeeze(axis)[::-1, ::-1]


def _greys(
    image: Volume, grid: Grid, planes: dict[int, Box], masks: dict[int, list[Array]]
) -> dict[int, Array]:
    """Each plane as bytes, under one window: that of soft tissue, if these structures are that in CT."""
    slices = {axis: _facing(image.on(grid.crop(box), np.nan).array, axis) for axis, box in planes.items()}
    seen = np.concatenate([[], *(values[np.isfinite(values)] for values in slices.values())])
    if not seen.size:
        return {}
    low, high = np.percentile(seen, (0.5, 99.5))
    inside = np.concatenate([[], *(slices[axis][mask > 0] for axis in planes for mask in masks[axis])])
    soft = np.count_nonzero((inside > _SOFT_TISSUE[0]) & (inside < _SOFT_TISSUE[1])) > inside.size / 3
    if soft and (image.array[::2, ::4, ::4] < -500).any():  # only CT has air down there
        low, high = _SOFT_TISSUE
    scaled = {axis: np.clip((values - low) / (high - low or 1), 0, 1) for axis, values in slices.items()}
    return {axis: np.rint(np.nan_to_num(values) * 255).astype(np.uint8) for axis, values in scaled.items()}


def _panel(axis: int, view: Grid, side_mm: float, grey: Array | None, layers: list[Html]) -> Html:
    """A square of 100 units that shows `side_mm`."""
    rows, columns = np.delete(view.shape, axis).tolist()
    down, across = (np.delete(view.spacing, axis) * 100 / side_mm).tolist()
    if grey is not None:
        layers = [tag("image", href=_png(grey), width=columns, height=rows), *layers]
    transform = f"translate(50 50) scale({across:.5g} {down:.5g}) translate({-columns / 2} {-rows / 2})"
    name, marks = _PLANES[axis]
    places = (3.5, 51.5), (96.5, 51.5), (50, 5.5), (50, 97.5)
    bar = max(mm for power in range(-9, 3) for unit in (1, 2, 5) if (mm := unit * 10.0**power) <= side_mm / 4)
    return tag(
        "svg",
        tag("g", *layers, transform=transform),
        *(tag("text", m, x=x, y=y, text_anchor="middle") for m, (x, y) in zip(marks, places, strict=True)),
        tag("text", name, x=2, y=5.5),
        tag("rect", x=2, y=97, width=bar * 100 / side_mm, height=0.6),
        tag("text", f"{bar:g} mm", x=2, y=95.5, font_size=3.2),
        viewBox="0 0 100 100",
        role="img",
        aria_label=name,
    )


def _outline(mask: Array) -> str:
    """An SVG path along the edges between the pixels inside and outside a 2D mask."""
    padded = np.pad(mask, 1)
    strokes: list[str] = []
    for turned, stroke in (padded, "M{1} {0}h{2}"), (padded.T, "M{0} {1}v{2}"):
        edges = turned[1:] != turned[:-1]
        line, ends = np.nonzero(edges[:, 1:] != edges[:, :-1])  # each straight stretch's start and stop
        strokes += map(stroke.format, line[::2], ends[::2], ends[1::2] - ends[::2])
    return "".join(strokes)


def _png(grey: Array) -> str:
    """The data URI of an 8-bit grey picture."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(grey).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
