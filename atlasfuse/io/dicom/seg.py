"""DICOM Segmentation objects. highdicom makes the header and decodes what is compressed.

Binary frames are packed here one by one, for highdicom wants every segment on the whole scan at once.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.layers import label_map, labels_in, masks_in
from atlasfuse.core.naming import described, distinct, from_names, numbered
from atlasfuse.core.structures import Code, Segmentation, Structure
from atlasfuse.core.volume import Array, Box, Grid, Volume, bounding_box, shift_box, union_box
from atlasfuse.errors import AtlasfuseError, GridError
from atlasfuse.io.dicom import derived
from atlasfuse.io.dicom.codes import code_elements, read_code
from atlasfuse.io.dicom.derived import encode_item, image_reference, make_item
from atlasfuse.io.dicom.elements import Item, parsing, read_elements
from atlasfuse.io.dicom.files import File, Slice, read_slices
from atlasfuse.io.dicom.library import MISSING, pydicom, read_dataset
from atlasfuse.io.dicom.planes import Slicing
from atlasfuse.io.dicom.rtstruct import Remark, planes_layer
from atlasfuse.io.dicom.stacks import Series
from atlasfuse.io.formats.header import LPS, lps_affine, make_grid
from atlasfuse.io.formats.slicer import ANATOMY, default_color

try:
    import highdicom
except ImportError:
    raise AtlasfuseError(MISSING) from None

_TISSUE = Code("85756007", "SCT", "Tissue")  # a segment must have a code, and this one claims nothing
_KIND = "RT ROI Interpreted Type: "  # begins a segment's description, for want of an element
_DERIVATION = encode_item(CodeValue="113076", CodingSchemeDesignator="DCM", CodeMeaning="Segmentation")
_PURPOSE = encode_item(
    CodeValue="121322",
    CodingSchemeDesignator="DCM",
    CodeMeaning="Source image for image processing operation",
)


def own_grid(file: File) -> Grid:
    """The box around a SEG's frames, for when its series is not at hand."""
    with parsing(file.path):
        frames = read_slices(file.path, read_elements(file.path))
    normal = frames[0].normal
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
        frames = read_slices(path, dataset)
        slicing, corners, heights = _placed(path, frames, grid)
        drawn: dict[int, list[tuple[float, Box, Array]]] = defaultdict(list)
        for index, number, mask in _masks(path, dataset, frames[0].size):
            if box := bounding_box(mask):
                drawn[number].append((heights[index], shift_box(box, corners[index]), mask[box].copy("K")))
    layers, depth = [], slicing.grid.shape[2]
    for number, label in labels.items():
        if not (pieces := drawn.pop(number, [])):
            continue
        box = union_box(own for _, own, _ in pieces)
        inside = slicing.grid.crop((*box, slice(0, depth)))
        masks = {height: np.zeros(inside.shape[:2], bool, "F") for height, _, _ in pieces}
        for height, own, mask in pieces:
            masks[height][shift_box(own, [-side.start for side in box])] |= mask
        layer = planes_layer(slicing.stacked(masks, sparse=False), label, inside, 2)
        overlap = layer and layer.overlap(grid)
        outside = min(masks) < 0 or max(masks) > depth - 1
        if not layer or not overlap or overlap[1].size < layer.array.size or outside:
            remark("segments that reach beyond the image, and are cut off", structures[label].name)
        layers += [Volume(overlap[1], grid.crop(overlap[0]))] if overlap else []
    return from_names(grid, layers or [label_map(Segmentation(grid, ()))], structures)


def _placed(path: Path, frames: Sequence[Slice], grid: Grid) -> tuple[Slicing, list[list[int]], list[float]]:
    """The grid's slices with the frames' own axes in them, and each frame's corner and height there."""
    affine = lps_affine(frames[0].steps, frames[0].position)
    flat = np.linalg.solve(grid.affine, affine)
    axis = int(np.abs(flat[:3, :2]).sum(1).argmin())
    affine[:, 2] = grid.affine[:, axis]
    affine[:, 3] -= flat[axis, 3] * grid.affine[:, axis]
    slicing = Slicing(Grid((*frames[0].size, grid.shape[axis]), affine), 2, Slicing.of(grid, axis).planes)
    slicing.grid.index_map(grid, str(path), "its image")
    places = np.linalg.solve(LPS @ affine, np.transpose([[*each.position, 1] for each in frames]))[:3]
    heights, misses = slicing.snapped(places[2])
    off = np.abs(places - places.round())
    off[2] = np.minimum(off[2], misses)  # an uneven series has slices between the grid's
    if off.max() > 0.1 or np.ptp([each.steps for each in frames], axis=0).max() > 1e-3:
        raise GridError(
            f"{path} is not on the grid of its image: its frames lie between the voxels.",
            "Use the series that it was drawn on as the reference.",
        )
    return slicing, places[:2].T.round().astype(int).tolist(), heights.tolist()


def _masks(path: Path, dataset: Item, size: tuple[int, int]) -> Iterator[tuple[int, int, Array]]:
    """Each frame's index, with the number and mask of each segment in it."""
    image = (
        None if dataset.uncompressed and dataset.short("BitsAllocated") == 1 else highdicom.seg.segread(path)
    )
    packed, count = np.frombuffer(dataset.view("PixelData"), np.uint8), size[0] * size[1]
    shared = dataset.items("SharedFunctionalGroupsSequence")
    threshold = ((dataset.short("MaximumFractionalValue") or 1) + 1) // 2
    for index, groups in enumerate(dataset.items("PerFrameFunctionalGroupsSequence")):
        if image is None:  # a frame may begin in the middle of a byte
            start, skip = divmod(index * count, 8)
            bits = np.unpackbits(packed[start : start + count // 8 + 2], bitorder="little")
            pixels = bits[skip : skip + count].reshape(size, order="F")
        else:
            pixels = image.get_stored_frame(index + 1).T
        if dataset.word("SegmentationType") == "LABELMAP":
            yield from ((index, number, pixels == number) for number in labels_in(pixels))
        else:
            [named, *_] = (
                item for each in (groups, *shared) for item in each.items("SegmentIdentificationSequence")
            )
            yield index, named.short("ReferencedSegmentNumber"), pixels >= threshold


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


def write_seg(path: Path, segmentation: Segmentation, series: Series) -> None:
    structures = described(segmentation)
    names = derived.fitting_names([structure.name for structure in structures.values()])
    segments = [_segment(n, *parts) for n, parts in enumerate(zip(names, structures.items(), strict=True), 1)]
    file, first = series.slices[0]
    groups, chunks, rest = [], [], np.empty(0, bool)
    for number, index, pixels in _frames(masks_in(segmentation, structures), series):
        groups.append(_groups(number, index, series))
        bits = np.concatenate([rest, pixels.ravel("F")])
        chunks.append(np.packbits(bits[: bits.size // 8 * 8], bitorder="little").tobytes())
        rest = bits[bits.size // 8 * 8 :]
    with parsing(file.path):
        scan = read_dataset(file.path)
        dataset = _header(scan, series, segments)
        images = [
            make_item(ReferencedSOPClassUID=each.sop_class, ReferencedSOPInstanceUID=each.uid)
            for each in dict.fromkeys(each for each, _ in series.slices)
        ]
        dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = images
        for keyword in ("SourceImageSequence", "DimensionOrganizationType", "SegmentsOverlap"):
            dataset.pop(keyword, None)  # true of the one slice that highdicom saw
        dataset.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
        dataset.Columns, dataset.Rows, dataset.NumberOfFrames = *first.size, len(groups)
        dataset.PixelData = b"".join([*chunks, np.packbits(rest, bitorder="little").tobytes()])
        derived.attach(dataset, "PerFrameFunctionalGroupsSequence", b"".join(groups))
        derived.save(path, dataset, scan.get("SpecificCharacterSet"))


def _frames(masks: Iterator[Volume], series: Series) -> Iterator[tuple[int, int, Array]]:
    """The segment, slice and pixels of each frame that is not empty. A SEG needs at least one."""
    pixels, found = np.zeros(series.grid.shape[:2], bool, "F"), False
    for number, mask in enumerate(masks, 1):
        if overlap := mask.overlap(series.grid):
            indices, inside = derived.on_slices(mask, series, overlap[0])
            for place in np.flatnonzero(inside.any((0, 1))):
                pixels[overlap[0][:2]], found = inside[..., place], True
                yield number, indices[place], pixels
            pixels[...] = False
    if not found:
        yield 1, 0, pixels


def _groups(number: int, index: int, series: Series) -> bytes:
    source = encode_item(
        **image_reference(series, index),
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=_PURPOSE,
    )
    position = "%.9g\\%.9g\\%.9g" % tuple(series.slices[index][1].position)  # noqa: UP031
    return encode_item(
        DerivationImageSequence=encode_item(SourceImageSequence=source, DerivationCodeSequence=_DERIVATION),
        FrameContentSequence=encode_item(DimensionIndexValues=struct.pack("<II", number, index + 1)),
        PlanePositionSequence=encode_item(ImagePositionPatient=position),
        SegmentIdentificationSequence=encode_item(ReferencedSegmentNumber=struct.pack("<H", number)),
    )


def _header(scan: Any, series: Series, segments: list[Any]) -> Any:
    """highdicom's SEG of one pixel of the series, whatever kind of files that has."""
    spacing, steps = series.grid.spacing, series.slices[0][1].steps
    thickness = abs(series.slices[0][1].normal @ (LPS @ series.grid.affine)[:3, 2])
    geometry: dict[str, Any] = {
        "ImagePositionPatient": [0, 0, 0],
        "ImageOrientationPatient": (steps.T / spacing[:2]).T.ravel(),
        "PixelSpacing": spacing[1::-1],
        "SliceThickness": [thickness],
        "SpacingBetweenSlices": [thickness],
    }
    source = make_item(
        **derived.patient_and_study(scan),
        **{key: scan.get(key) for key in ("SOPInstanceUID", "SeriesInstanceUID")},
        **{keyword: [f"{value:.9g}" for value in values] for keyword, values in geometry.items()},
        **{key: scan.get(key) for key in dir(scan) if key.startswith("LossyImageCompression")},
        SOPClassUID=pydicom.uid.CTImageStorage,
        Modality="CT",
        Rows=1,
        Columns=1,
    )
    return highdicom.seg.Segmentation(
        [source],
        np.ones((1, 1, 1), np.uint8),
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
