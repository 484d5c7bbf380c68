"""Reading DICOM RT structure sets."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.layers import label_map, label_type
from atlasfuse.core.naming import from_names, numbered
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Array, Grid, Source, Volume, clip_box
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.contours import fill
from atlasfuse.io.dicom.series import SeriesGrid, is_scan, open_series, parsing, read_dataset, read_datasets
from atlasfuse.io.formats.header import LPS
from atlasfuse.io.labels import NotLabelsError

PLANE_TOLERANCE = 0.25  # how far a contour may lie from a slice, in slice steps
_REMEDY = "Use the series that it was drawn on as the reference"


@dataclass(frozen=True, eq=False)
class _Roi:
    number: int
    structure: Structure
    frame: str
    contours: list[Array]  # each (N, 3), LPS


def open_rtstruct(path: Path, reference: Grid | None) -> Source[Segmentation]:
    """A structure set, or the one in a folder, to be rasterised on `reference` or the series beside it."""
    file, dataset = _find(path)
    files: tuple[Path, ...] = (file,)
    if reference is None:
        scans = [other for other, each in read_datasets(file.parent).items() if is_scan(each)]
        if not scans:
            raise AtlasfuseError(
                f"{file} is an RTSTRUCT, which has no grid of its own. Give the image that it was drawn on "
                "(for convert, with --reference), or put that series in the same folder."
            )
        series = open_series(file.parent).source()
        reference, files = series.grid, (file, *series.files)
    grid = reference

    def read() -> Segmentation:
        with parsing(file):
            rois = _rois(read_dataset(file))
        labels = numbered([roi.structure.name for roi in rois], [roi.number for roi in rois])
        layers = _rasterise(file, dict(zip(labels, rois, strict=True)), grid)
        return from_names(
            grid, layers, {label: roi.structure for label, roi in zip(labels, rois, strict=True)}
        )

    with parsing(file):
        frames = {roi.get("ReferencedFrameOfReferenceUID") for roi in dataset.StructureSetROISequence} - {
            None,
            "",
        }
    if isinstance(grid, SeriesGrid) and grid.frame and frames and grid.frame not in frames:
        raise AtlasfuseError(
            f"{file} belongs to another scan: its frame of reference is not the series'. {_REMEDY}; if "
            "anonymisation changed the identifier, convert the series to NIfTI and use that."
        )
    return Source(str(path), grid, read, files)


def _find(path: Path) -> tuple[Path, Any]:
    found = [
        (file, dataset) for file, dataset in read_datasets(path).items() if dataset.Modality == "RTSTRUCT"
    ]
    if not found:
        raise NotLabelsError(f"{path} is DICOM, but no RTSTRUCT. Give the structure set as the labels.")
    if len(found) > 1:
        raise AtlasfuseError(f"{path} holds {len(found)} structure sets. Name one, such as {found[0][0]}.")
    return found[0]


def _rois(dataset: Any) -> list[_Roi]:
    """The regions, without points of interest and lines."""
    if any(element.length > len(element.value or b"") for element in dataset.elements() if _is_raw(element)):
        raise EOFError
    drawn = {int(item.ReferencedROINumber): item for item in dataset.ROIContourSequence}
    kinds = {
        item.get("ReferencedROINumber"): str(item.get("RTROIInterpretedType") or "").strip().upper()
        for item in dataset.get("RTROIObservationsSequence") or ()
    }
    rois = []
    for roi in dataset.StructureSetROISequence:
        number = int(roi.ROINumber)
        item = drawn.get(number, {})
        listed = item.get("ContourSequence") or []
        contours = [_points(each) for each in listed if each.ContourGeometricType.startswith("CLOSED")]
        if contours or not listed:
            shades = [min(max(int(part), 0), 255) for part in item.get("ROIDisplayColor") or ()]
            color = (shades[0], shades[1], shades[2]) if len(shades) == 3 else None
            structure = Structure(
                roi.get("ROIName", "").strip() or f"Label_{number}", color, kinds.get(number, "")
            )
            frame = roi.get("ReferencedFrameOfReferenceUID", "")
            rois.append(_Roi(number, structure, frame, [points for points in contours if len(points) > 2]))
    return rois


def _is_raw(element: Any) -> bool:
    return element.is_raw and element.length != 0xFFFFFFFF


def _points(contour: Any) -> Array:
    # The unparsed bytes, because pydicom would make an object of each number.
    text = (contour.get_item("ContourData").value or b"").strip(b" \0")
    points = np.array(text.split(b"\\") if text else [], float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError
    return points


def _rasterise(path: Path, rois: dict[int, _Roi], grid: Grid) -> list[Volume]:
    to_index = np.linalg.inv(LPS @ grid.affine)
    # Rounded, so that a contour through pixel centres falls the same way whatever the header's precision.
    placed = {
        label: [(points @ to_index[:3, :3].T + to_index[:3, 3]).round(3) for points in roi.contours]
        for label, roi in rois.items()
        if not (isinstance(grid, SeriesGrid) and grid.frame and roi.frame) or roi.frame == grid.frame
    }
    contours = [points for own in placed.values() for points in own]
    if not contours:
        return [label_map(Segmentation(grid, ()))]
    axis = _slice_axis(path, contours, grid)
    layers = [layer for label, own in placed.items() if own and (layer := _roi_layer(own, label, grid, axis))]
    if not layers:
        raise AtlasfuseError(f"{path} has no contour inside the reference image. {_REMEDY}.")
    planes = np.array([points[0, axis] for points in contours]).round()
    if beyond := np.count_nonzero((planes < 0) | (planes >= grid.shape[axis])):
        log.warning(f"{path}: {beyond} contour(s) lie beyond the reference image's slices, and are cut off.")
    return layers


def _slice_axis(path: Path, contours: list[Array], grid: Grid) -> int:
    """The axis of the grid whose slices the contours lie in."""
    points = np.concatenate(contours)
    starts = np.repeat([each[0] for each in contours], [len(each) for each in contours], axis=0)
    misses = np.abs(points - starts.round()).max(0)
    axis = int(misses.argmin())
    if misses[axis] > PLANE_TOLERANCE:
        raise AtlasfuseError(
            f"{path} does not fit the reference image: its contours lie up to "
            f"{misses[axis] * grid.spacing[axis]:.3g} mm off the slices. {_REMEDY}."
        )
    planes = np.unique(starts[:, axis].round())
    if planes.size > 3 and (gap := np.diff(planes).min()) > 1 and np.median(np.diff(planes)) == gap:
        raise AtlasfuseError(
            f"{path} has contours every {gap * grid.spacing[axis]:.3g} mm, but the reference has slices "
            f"every {grid.spacing[axis]:.3g} mm. {_REMEDY}, or interpolate the contours before export."
        )
    return axis


def _roi_layer(contours: list[Array], label: int, grid: Grid, axis: int) -> Volume | None:
    points = np.concatenate(contours)
    corners = (
        side.round().clip(-1, max(grid.shape)).astype(int).tolist() for side in (points.min(0), points.max(0))
    )
    box = clip_box(tuple(slice(low, high + 1) for low, high in zip(*corners, strict=True)), grid.shape)
    if box is None:
        return None
    inside = grid.crop(box)
    array = np.zeros(inside.shape, label_type([label]), "F")
    slices, within = np.moveaxis(array, axis, 0), [other for other in range(3) if other != axis]
    by_slice = defaultdict(list)
    for contour in contours:
        local = contour - [side.start for side in box]
        by_slice[round(local[0, axis])].append(local[:, within])
    for index, polygons in by_slice.items():
        if 0 <= index < len(slices):
            slices[index][fill(polygons, slices.shape[1:])] = label
    return Volume(array, inside)
