"""DICOM Segmentation objects, through highdicom."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.layers import label_map, label_type, overlaps
from atlasfuse.core.naming import described, from_names, numbered
from atlasfuse.core.structures import Code, Segmentation, Structure
from atlasfuse.core.volume import Array, Grid, Volume, bounding_box, union_box
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom import derived
from atlasfuse.io.dicom.codes import code_elements, read_code
from atlasfuse.io.dicom.elements import EXPLICIT, Item, parsing, read_elements
from atlasfuse.io.dicom.files import File, read_slices
from atlasfuse.io.dicom.library import MISSING, read_dataset
from atlasfuse.io.dicom.planes import Slicing
from atlasfuse.io.dicom.rtstruct import Remark, distinct, planes_layer
from atlasfuse.io.dicom.stacks import Series
from atlasfuse.io.formats.header import lps_affine, make_grid
from atlasfuse.io.formats.slicer import ANATOMY, default_color

try:
    import highdicom
except ImportError:
    raise AtlasfuseError(MISSING) from None

_TISSUE = Code("85756007", "SCT", "Tissue")  # a segment must have a code, and this one claims nothing
_KIND = "RT ROI Interpreted Type: "  # begins a segment's description, for want of an element


def own_grid(file: File) -> Grid:
    """The box around a SEG's frames, for when its series is not at hand."""
    with parsing(file.path):
        frames = read_slices(file.path, read_elements(file.path))
    normal = np.cross(*frames[0].steps) / np.linalg.norm(np.cross(*frames[0].steps))
    heights = np.unique(np.round([each.position @ normal for each in frames], 3))
    span, gaps, stated = heights[-1] - heights[0], np.diff(heights), frames[0].thickness
    fits = stated and (np.abs(gaps / stated - np.maximum(np.round(gaps / stated), 1)) < 0.02).all()
    step = stated if fits else gaps.min(initial=span or 1)
    count = round(span / step)
    lowest, highest = (end(frames, key=lambda each: each.position @ normal) for end in (min, max))
    along = (highest.position - lowest.position) / count if count else normal * step
    return make_grid(
        file.path, (*lowest.size, count + 1), lps_affine(np.vstack([lowest.steps, along]), lowest.position)
    )


def read_seg(path: Path, grid: Grid, remark: Remark) -> Segmentation:
    """Binary, fractional (inside from a half upward) and label map objects alike."""
    dataset = read_elements(path)
    with parsing(path):
        segments = {item.short("SegmentNumber"): item for item in dataset.items("SegmentSequence")}
        segments.pop(0, None)  # a label map's background
        names = distinct([item.text("SegmentLabel") or f"Label_{n}" for n, item in segments.items()], remark)
        labels = dict(zip(segments, numbered(names, list(segments)), strict=True))
        structures = {
            labels[n]: _structure(name, segments[n]) for n, name in zip(segments, names, strict=True)
        }
        axis, drawn = _frames(path, dataset, grid)
    layers = []
    for number, label in labels.items():
        if not drawn[number]:
            continue
        slicing = Slicing.of(grid, axis)
        box = list(union_box(piece.grid.box_in(grid) for _, piece in drawn[number]))
        box[axis] = slice(0, grid.shape[axis])
        masks: dict[float, Array] = {}
        for height, piece in drawn[number]:
            plane = [*box[:axis], slice(0, 1), *box[axis + 1 :]]
            mask = piece.on(grid.crop(tuple(plane))).array.squeeze(axis)
            masks[height] = mask | masks.get(height, False)
        layer = planes_layer(slicing.stacked(masks, sparse=False), label, grid.crop(tuple(box)), axis)
        overlap = layer and layer.overlap(grid)
        outside = min(masks) < 0 or max(masks) > grid.shape[axis] - 1
        if not layer or not overlap or overlap[1].size < layer.array.size or outside:
            remark("segments that reach beyond the image, and are cut off", structures[label].name)
        layers += [Volume(overlap[1], grid.crop(overlap[0]))] if overlap else []
    return from_names(grid, layers or [label_map(Segmentation(grid, ()))], structures)


def _frames(path: Path, dataset: Item, grid: Grid) -> tuple[int, dict[int, list[tuple[float, Volume]]]]:
    """The grid's axis across the frames, and each segment's heights along it with its mask there.

    The masks are moved to the grid's slice 0, because an uneven series has slices between the grid's.
    """
    image = highdicom.seg.segread(path)
    shared = dataset.items("SharedFunctionalGroupsSequence")
    threshold = (dataset.short("MaximumFractionalValue") or 1) / 2
    frames, to_index = read_slices(path, dataset), np.linalg.inv(grid.affine)
    flat = to_index @ lps_affine(frames[0].steps, frames[0].position)
    axis = int(np.abs(flat[:3, :2]).sum(1).argmin())
    drawn = defaultdict(list)
    for frame, groups in zip(frames, dataset.items("PerFrameFunctionalGroupsSequence"), strict=True):
        affine = lps_affine(frame.steps, frame.position)
        height = (to_index @ affine)[axis, 3:]
        snapped, miss = (float(part[0]) for part in Slicing.of(grid, axis).snapped(height))
        affine[:, 2] = grid.affine[:, axis]
        affine[:, 3] -= (height if miss < 0.1 else height.round()) * grid.affine[:, axis]
        plane = Grid((*frame.size, 1), affine)
        plane.index_map(grid, str(path), "its image")
        pixels = image.get_stored_frame(frame.frame + 1).T[..., None]
        if dataset.word("SegmentationType") == "LABELMAP":
            masks = {number: pixels == number for number in np.unique(pixels).tolist()}
        else:
            [named, *_] = (
                item for each in (groups, *shared) for item in each.items("SegmentIdentificationSequence")
            )
            masks = {named.short("ReferencedSegmentNumber"): pixels >= threshold}
        for number, mask in masks.items():
            if number and mask.any():
                drawn[number].append((snapped, Volume(mask, plane).trimmed()))
    return axis, drawn


def _structure(name: str, item: Item) -> Structure:
    shades = np.frombuffer(item.raw("RecommendedDisplayCIELabValue"), f"{item.order}u2").tolist()
    color = (
        highdicom.color.CIELabColor.from_dicom_value(shades).to_rgb(clip=True) if len(shades) == 3 else None
    )
    text, code = item.text("SegmentDescription"), read_code(item, "SegmentedPropertyTypeCodeSequence")
    kind = text.removeprefix(_KIND) if text.startswith(_KIND) else ""
    if code in (None, _TISSUE):
        return Structure(name, color, kind)
    modifier = read_code(
        item.items("SegmentedPropertyTypeCodeSequence")[0], "SegmentedPropertyTypeModifierCodeSequence"
    )
    return Structure(
        name, color, kind, code, read_code(item, "SegmentedPropertyCategoryCodeSequence"), modifier
    )


def check_seg(path: Path, series: Series) -> None:
    files = series.grid.stack.files
    if any(len(file.slices) > 1 and (len(files) > 1 or not file.multiframe) for file in files):
        raise AtlasfuseError(
            f"{path} would be a SEG, which cannot refer to the slices of {series.path}: they are a mosaic, "
            "or frames of several files. Write an RTSTRUCT (.dcm), .seg.nrrd or .nii.gz."
        )


def write_seg(path: Path, segmentation: Segmentation, series: Series) -> None:
    check_seg(path, series)
    structures = described(segmentation)
    if not structures:
        raise AtlasfuseError("there is no structure to write, and DICOM needs one. Write .nii.gz.")
    pixels, indices = _pixels(segmentation, list(structures), series)
    names = derived.fitting_names([structure.name for structure in structures.values()])
    segments = [_segment(n, *parts) for n, parts in enumerate(zip(names, structures.items(), strict=True), 1)]
    sources = []
    for file in dict.fromkeys(series.slices[index][0] for index in indices):
        with parsing(file.path):
            sources.append(scan := read_dataset(file.path))
            scan.update(derived.patient_and_study(scan))
            if not file.multiframe and not scan.get("SliceThickness"):
                scan.SliceThickness = f"{series.grid.spacing[2]:.6g}"
    with parsing(series.slices[0][0].path):
        dataset = highdicom.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            segments,
            series_instance_uid="2.25.1",
            sop_instance_uid="2.25.1",
            series_number=1,
            instance_number=1,
            manufacturer="atlasfuse",
            manufacturer_model_name="atlasfuse",
            software_versions=__version__,
            device_serial_number="1",
            series_description=derived.DESCRIPTION,
            content_label="ATLASFUSE",
            specific_character_set="ISO_IR 192",  # until it is saved
        )
        derived.save(path, dataset, EXPLICIT, sources[0].get("SpecificCharacterSet"))


def _pixels(segmentation: Segmentation, labels: list[int], series: Series) -> tuple[Array, list[int]]:
    """highdicom's array, and the slices that it is for: a map of segment numbers unless they overlap."""
    grid, layered = series.grid, bool(overlaps(segmentation))
    indices = sorted(range(len(series.slices)), key=lambda index: series.slices[index][1].frame)
    shape = (len(indices), *grid.shape[1::-1])
    pixels = np.zeros(
        (len(labels), *shape) if layered else shape, bool if layered else label_type([len(labels)])
    )
    for place, label in enumerate(labels):
        mask = label_map(segmentation, [label]).trimmed()
        if (overlap := mask.overlap(grid)) and bounding_box(overlap[1]):
            own, inside = derived.on_slices(mask, series, overlap[0])
            for index, plane in zip(own, inside.T, strict=True):
                frame = (pixels[place] if layered else pixels)[indices.index(index)]
                frame[overlap[0][1], overlap[0][0]][plane != 0] = place + 1
    return np.moveaxis(pixels, 0, -1) if layered else pixels, indices


def _segment(number: int, name: str, labelled: tuple[int, Structure]) -> Any:
    def concept(code: Code) -> Any:
        made: Any = highdicom.sr.CodedConcept(code.value, code.scheme, code.meaning[:64] or code.value)
        made.update(code_elements(code))
        return made

    label, structure = labelled
    segment = highdicom.seg.SegmentDescription(
        number,
        name,
        concept(structure.category or (ANATOMY if structure.code else _TISSUE)),
        concept(structure.code or _TISSUE),
        "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence(
            "atlasfuse", concept(Code("123110", "DCM", "Artificial Intelligence")), __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.color or default_color(label)),
    )
    if structure.kind:
        segment.SegmentDescription = _KIND + structure.kind
    if structure.modifier:
        modifier = concept(structure.modifier)
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [modifier]
    return segment
