"""Reading DICOM RT structure sets."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasfuse.core.layers import label_map, label_type
from atlasfuse.core.naming import distinct, from_names, numbered
from atlasfuse.core.structures import Landmark, Segmentation, Structure
from atlasfuse.core.volume import Array, Grid, Volume, clip_box
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom.codes import read_code
from atlasfuse.io.dicom.contours import fill
from atlasfuse.io.dicom.elements import Item, parsing, read_elements
from atlasfuse.io.dicom.planes import PLANE_TOLERANCE, Slicing
from atlasfuse.io.dicom.stacks import SeriesGrid
from atlasfuse.io.formats.header import LPS

REAL_GAPS = "Contoured on every slice; gaps between slices are intended"  # in an ROI that we wrote
POINTS, FILLED = "points of interest, which enclose no voxels", "skipped slices that were filled in"
_REMEDY = "Use the series that it was drawn on as the reference"

# Called with what is remarkable, in words that follow "has", and the structure that it is true of.
Remark = Callable[[str, str], None]


@dataclass(frozen=True, eq=False)
class _Contour:
    points: Array  # (N, 3), LPS, or indices once it is placed
    kind: str
    part: int  # which of the ROI's items it is in


@dataclass(frozen=True, eq=False)
class _Roi:
    number: int
    structure: Structure
    frame: str
    contours: list[_Contour]
    sparse: bool  # may it have been drawn on some slices only?

    def of_kind(self, start: str) -> list[_Contour]:
        return [each for each in self.contours if each.kind.startswith(start)]


def read_rtstruct(path: Path, grid: Grid, remark: Remark) -> Segmentation:
    with parsing(path):
        rois = _rois(read_elements(path), remark)
    # An image that names no frame of reference is taken to lie in that of most ROIs.
    frame = grid.stack.first.frame if isinstance(grid, SeriesGrid) else ""
    frames = [roi.frame for roi in rois if roi.frame and roi.contours]
    frame = frame or max(frames, key=frames.count, default="")
    to_index = np.linalg.inv(LPS @ grid.affine)
    landmarks, regions = [], []
    for roi in rois:
        name, closed, points = roi.structure.name, roi.of_kind("CLOSED"), roi.of_kind("POINT")
        if frame and roi.frame and roi.frame != frame:
            remark("structures in another frame of reference, which are left out", name)
            continue
        if points:
            remark(POINTS, name)
            landmarks.append(
                Landmark(roi.structure, np.concatenate([p.points for p in points]) @ LPS[:3, :3])
            )
        if len(closed) + len(points) < len(roi.contours):
            remark("open lines, which enclose no voxels and are left out", name)
        if closed or not roi.contours:
            placed = [replace(c, points=c.points @ to_index[:3, :3].T + to_index[:3, 3]) for c in closed]
            regions.append(replace(roi, contours=placed))
    labels = numbered([roi.structure.name for roi in regions], [roi.number for roi in regions])
    by_label = dict(zip(labels, regions, strict=True))
    slicings = _slicings(path, {label: roi for label, roi in by_label.items() if roi.contours}, grid, remark)
    layers = [
        layer for label, own in slicings.items() if (layer := _layer(by_label[label], label, own, remark))
    ]
    if slicings and not layers:
        raise AtlasfuseError(f"{path} has no contour inside the reference image. {_REMEDY}.")
    structures = {
        label: roi.structure for label, roi in by_label.items() if label in slicings or not roi.contours
    }
    segmentation = from_names(grid, layers or [label_map(Segmentation(grid, ()))], structures)
    return replace(segmentation, landmarks=tuple(landmarks))


def _rois(dataset: Item, remark: Remark) -> list[_Roi]:
    def by_number(keyword: str, number: str = "ReferencedROINumber") -> dict[int, list[Item]]:
        items = defaultdict(list)
        for item in dataset.items(keyword):
            items[int(item.number(number))].append(item)
        return items

    listed, drawn = by_number("StructureSetROISequence", "ROINumber"), by_number("ROIContourSequence")
    observed = by_number("RTROIObservationsSequence")
    numbers = list(listed | drawn)
    names = [listed[number][0].text("ROIName") if listed[number] else "" for number in numbers]
    names = distinct([name or f"Label_{n}" for name, n in zip(names, numbers, strict=True)], remark)
    # That release contoured every slice, but did not yet say so.
    unmarked = (dataset.word("Manufacturer"), dataset.word("SoftwareVersions")) == ("atlasfuse", "0.1.0")
    rois = []
    for number, name in zip(numbers, names, strict=True):
        roi, *others = listed[number] or [Item()]
        if any(other.text("ROIName") != roi.text("ROIName") for other in others):
            remark("structures that share a number, so that their contours are left out", name)
            continue
        contours = [
            contour
            for part, item in enumerate(drawn[number])
            for each in item.items("ContourSequence")
            if (contour := _contour(each, part))
        ]
        structure = _structure(name, drawn[number], observed[number])
        ours = unmarked and roi.word("ROIGenerationAlgorithm") == "AUTOMATIC"
        sparse = not ours and roi.text("ROIGenerationDescription") != REAL_GAPS and structure.kind != "MARKER"
        rois.append(_Roi(number, structure, roi.word("ReferencedFrameOfReferenceUID"), contours, sparse))
    return rois


def _structure(name: str, drawn: list[Item], observed: list[Item]) -> Structure:
    shades = [min(max(int(part), 0), 255) for item in drawn for part in item.numbers("ROIDisplayColor")]
    observation = observed[0] if observed else Item()
    identification = observation.items("RTROIIdentificationCodeSequence") or [Item()]
    return Structure(
        name,
        (shades[0], shades[1], shades[2]) if len(shades) >= 3 else None,
        observation.word("RTROIInterpretedType").upper(),
        code=read_code(observation, "RTROIIdentificationCodeSequence"),
        category=read_code(observation, "SegmentedPropertyCategoryCodeSequence"),
        modifier=read_code(identification[0], "SegmentedPropertyTypeModifierCodeSequence"),
    )


def _contour(item: Item, part: int) -> _Contour | None:
    points, kind = item.numbers("ContourData").reshape(-1, 3), item.word("ContourGeometricType").upper()
    returns = len(points) > 3 and np.array_equal(points[0], points[-1])
    if not kind or (kind == "OPEN_PLANAR" and returns):
        kind = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
    return _Contour(points, kind, part) if len(points) else None


def _slicings(path: Path, rois: dict[int, _Roi], grid: Grid, remark: Remark) -> dict[int, Slicing]:
    """The slices that each ROI is drawn in. If most ROIs miss them, it is the grid that is wrong."""
    tilts = {
        label: np.max([np.ptp(c.points, axis=0) for c in roi.contours], 0) for label, roi in rois.items()
    }
    usual = Counter(int(2 - tilt[::-1].argmin()) for tilt in tilts.values()).most_common(1)
    slicings, misses = {}, {}
    for label, tilt in tilts.items():
        axis = usual[0][0] if tilt[usual[0][0]] <= 2 * PLANE_TOLERANCE else int(tilt.argmin())
        if tilt[axis] > 2 * PLANE_TOLERANCE:
            misses[label] = tilt[axis] / 2 * grid.spacing[axis]
            remark(
                "contours that are not parallel to the slices, which are left out", rois[label].structure.name
            )
            continue
        slicings[label] = Slicing.of(grid, axis)
        own = slicings[label].snapped(_heights(rois[label], axis))[1]
        if np.mean(own > PLANE_TOLERANCE) > 0.25:
            misses[label] = own.max() * grid.spacing[axis]
    if len(misses) == len(rois) > 0 or (not isinstance(grid, SeriesGrid) and len(misses) > 0.75 * len(rois)):
        raise AtlasfuseError(
            f"{path} does not fit the reference image: its contours lie up to {max(misses.values()):.3g} mm "
            f"off the slices. {_REMEDY}."
        )
    for label in sorted(misses.keys() & slicings.keys()):
        remark("contours between the slices, which are interpolated onto them", rois[label].structure.name)
    return slicings


def _heights(roi: _Roi, axis: int) -> Array:
    return np.array([contour.points[:, axis].mean() for contour in roi.contours])


def _layer(roi: _Roi, label: int, slicing: Slicing, remark: Remark) -> Volume | None:
    grid, axis, name = slicing.grid, slicing.axis, roi.structure.name
    points = np.concatenate([contour.points for contour in roi.contours])
    corners = (
        side.round().clip(-1, max(grid.shape)).astype(int).tolist() for side in (points.min(0), points.max(0))
    )
    whole = [slice(low, high + 1) for low, high in zip(*corners, strict=True)]
    heights = _on_planes(_heights(roi, axis), slicing)
    if heights.min() < -0.5 or heights.max() > grid.shape[axis] - 0.5:
        remark("contours beyond the image's slices, which are cut off", name)
    whole[axis] = slice(0, grid.shape[axis])
    box = clip_box(tuple(whole), grid.shape)
    if box is None:
        remark("contours beside the image, which are cut off", name)
        return None
    origin, shape = zip(*((box[a].start, box[a].stop - box[a].start) for a in slicing.within), strict=True)
    parts: dict[tuple[float, int], list[_Contour]] = defaultdict(list)
    for height, contour in zip(heights.tolist(), roi.contours, strict=True):
        parts[height, contour.part].append(contour)
    masks: dict[float, Array] = {}
    for (height, _), contours in parts.items():
        polygons = [each.points[:, slicing.within] - origin for each in contours]
        mask = fill(polygons, shape, xor=any(each.kind.endswith("XOR") for each in contours))
        masks[height] = masks[height] | mask if height in masks else mask
    if roi.sparse and slicing.skipped(np.array(sorted(masks))).any():
        remark(FILLED, name)
    return planes_layer(slicing.stacked(masks, sparse=roi.sparse), label, grid.crop(box), axis)


def _on_planes(heights: Array, slicing: Slicing) -> Array:
    """A structure with finer planes than the scan has several near a slice, and only the nearest is on it."""
    snapped, misses = slicing.snapped(heights)
    for height in np.unique(snapped[misses > 0.05]):
        rivals = (snapped == height) & (misses > misses[snapped == height].min() + 0.05)
        snapped[rivals] = heights[rivals].round(2)
    return snapped


def planes_layer(slices: dict[int, Array], label: int, grid: Grid, axis: int) -> Volume | None:
    """The part of `grid` that holds these masks of its slices."""
    if not slices:
        return None
    box = [slice(0, size) for size in grid.shape]
    box[axis] = slice(min(slices), max(slices) + 1)
    inside = grid.crop(tuple(box))
    array = np.zeros(inside.shape, label_type([label]), "F")
    for index, mask in slices.items():
        np.multiply(mask, array.dtype.type(label), out=np.moveaxis(array, axis, 0)[index - box[axis].start])
    return Volume(array, inside)
