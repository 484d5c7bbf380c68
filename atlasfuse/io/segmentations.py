"""Segmentations in any form: a label map, Slicer's .seg.nrrd, a folder of masks, RTSTRUCT or SEG."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from atlasfuse.core.layers import label_map, label_type, masks_in
from atlasfuse.core.naming import described, from_names, name_key, numbered
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Source, Volume, union_box
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.io.formats import slicer
from atlasfuse.io.formats.header import Header, make_grid
from atlasfuse.io.labels import as_labels, read_mask
from atlasfuse.io.outputs import atomic_folder, check_folder, write_chunks
from atlasfuse.io.paths import entries, extension, is_dicom, stem, volume_files
from atlasfuse.io.volumes import check_single, check_volume_output, open_header, write_volume

# What a file's name cannot hold is written as in a URL. The percent sign of "Isodose 95%" is left alone.
_ESCAPE = re.compile(r"%([01][0-9A-F]|2[25AEF]|3[ACEF]|5C|7C)")
_UNFIT = re.compile(rf'^\.|[/\\:*?"<>|\x00-\x1f]|(?={_ESCAPE.pattern})%')


@dataclass(frozen=True, eq=False, kw_only=True)
class _LabelMap(Source[Segmentation]):
    header: Header


def open_segmentation(path: Path, *, reference: Grid | None = None) -> Source[Segmentation]:
    """Check the headers now. An RTSTRUCT is rasterised on `reference`, or else on the series beside it."""
    if path.is_dir() and (files := volume_files(path)):
        return _open_masks(path, files)
    if path.is_dir() or is_dicom(path):
        from atlasfuse.io.dicom.labels import open_labels

        return open_labels(path, reference)
    header = open_header(path)
    if slicer.has_segments(header):
        if reference and header.grid.shape == (1, 1, 1):  # Slicer's sign that all is empty; it lies nowhere
            header = replace(header, grid=reference.crop((slice(0, 1),) * 3))
        return Source(str(path), header.grid, lambda: slicer.read(header), header.files)
    check_single(header)

    def read() -> Segmentation:
        return Segmentation(header.grid, (as_labels(header, header.stored()),))

    return _LabelMap(str(path), header.grid, read, header.files, header=header)


def names_structures(path: Path, *, scans_first: bool) -> bool:
    """Is this masks, a .seg.nrrd or an RTSTRUCT? `scans_first`: a series beside an RTSTRUCT is an image."""
    if path.is_dir() and volume_files(path):
        return not any(map(is_dicom, entries(path)))
    if path.is_dir() or is_dicom(path):
        from atlasfuse.io.dicom.labels import holds_labels

        return holds_labels(path, scans_first=scans_first)
    return extension(path).endswith(("nrrd", "nhdr")) and slicer.has_segments(open_header(path))


def labelled_extent(labels: Source[Segmentation], grid: Grid) -> Source[Volume] | None:
    """The part of `grid` where a label map is not NaN, if it is of a type that could be."""
    if not isinstance(labels, _LabelMap) or labels.header.dtype.kind != "f":
        return None

    def read() -> Volume:
        array = labels.header.stored().array
        # A map without a single 0 uses NaN for its background, as SPM's do.
        missing = np.isnan(array) & (array == 0).any()
        return Volume(Volume(missing, labels.grid).on(grid).array == 0, grid)

    return Source(labels.name, grid, read, labels.files)


def _open_masks(folder: Path, files: list[Path]) -> Source[Segmentation]:
    masks: dict[str, list[Header]] = defaultdict(list)
    for file in files:
        header = open_header(file)
        check_single(header)
        # PTV-3mm and PTV_3mm are two masks of one export, unless their formats show that they are not.
        alike = masks[name_key(_mask_name(file))]
        if alike and extension(alike[0].path) != extension(file):
            raise AtlasfuseError(
                f"{alike[0].path} and {file} are masks of one structure. Remove or rename one."
            )
        alike.append(header)
    headers = [header for key in sorted(masks) for header in masks[key]]
    grid = _common_grid(headers)
    names = [_mask_name(header.path) for header in headers]
    labels = numbered(names)

    def read() -> Segmentation:
        layers = list(map(read_mask, headers, labels))
        return from_names(grid, layers, dict(zip(labels, map(Structure, names), strict=True)))

    return Source(str(folder), grid, read, (folder, *(file for header in headers for file in header.files)))


def _mask_name(path: Path) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), stem(path))


def _common_grid(headers: list[Header]) -> Grid:
    """Masks may each be cropped to their structure; the grid is the box around them all."""
    largest = max(headers, key=lambda header: math.prod(header.grid.shape))
    boxes = [header.grid.box_in(largest.grid, str(header.path), str(largest.path)) for header in headers]
    grid = largest.grid.crop(union_box(boxes))
    if grid.shape == largest.grid.shape:
        return largest.grid
    return make_grid(largest.path.parent, grid.shape, grid.affine)


def is_mask_folder(path: Path) -> bool:
    """Is an output of this name a folder of masks? x.png is a mistake, and x.2024 a folder."""
    return not extension(path) and (
        path.is_dir() or not re.fullmatch(r"(?i)\.([a-z]\w{0,4}|rtstruct)", path.suffix)
    )


def holds_overlap(path: Path) -> bool:
    """Can an output of this name hold structures that overlap?"""
    return extension(path) in (".seg.nrrd", ".dcm") or is_mask_folder(path)


def check_overlap(path: Path, pair: tuple[int, int], structures: Mapping[int, Structure]) -> None:
    """Refuse an output that cannot hold this pair of overlapping structures."""
    if not holds_overlap(path):
        first, second = (
            structures[label].name if label in structures else f"label {label}" for label in pair
        )
        raise AtlasfuseError(
            f"{first} and {second} overlap, and {path} can hold only one label in a voxel. Write a "
            ".seg.nrrd, a folder of masks or an RTSTRUCT, or give --flatten to let the smaller structure win."
        )


def is_rtstruct_output(path: Path) -> bool:
    return extension(path) == ".dcm" and not path.name.lower().endswith(".seg.dcm")


def check_segmentation_output(
    path: Path, *, reference: Path | None = None, add_to: Path | None = None
) -> None:
    """Refuse an output whose format is unknown, or impossible without a DICOM series as `reference`."""
    if add_to and not is_rtstruct_output(path):
        raise UsageError(
            f"--add-to writes an RTSTRUCT, which {path} would not be. Give an output like x.dcm."
        )
    if extension(path) == ".dcm":
        from atlasfuse.io.dicom.derived import referenced_series

        series = referenced_series(path, reference)
        if add_to:
            from atlasfuse.io.dicom.rtstruct_writer import original_for

            original_for(path, add_to, series)
    elif is_mask_folder(path):
        check_folder(path)
    elif extension(path) != ".seg.nrrd":
        check_volume_output(path, ", .seg.nrrd, .dcm, .seg.dcm, or no extension for a folder of masks")


def write_segmentation(
    path: Path,
    segmentation: Segmentation,
    *,
    reference: Path | None = None,
    add_to: Path | None = None,
    probability: Callable[[int], Volume | None] = lambda label: None,
) -> None:
    """Write atomically. In a single label map, the smaller of two overlapping structures wins.

    An RTSTRUCT also holds the ROIs of `add_to`, and its outlines follow each label's `probability`.
    """
    grid = segmentation.grid
    if extension(path) == ".dcm":
        from atlasfuse.io.dicom.derived import referenced_series

        series = referenced_series(path, reference)
        grid.check_on(series.grid, "the segmentation", str(reference))
        if not (described(segmentation) or add_to or (segmentation.landmarks and is_rtstruct_output(path))):
            raise AtlasfuseError("there is no structure to write, and DICOM needs one. Write .nii.gz.")
        if is_rtstruct_output(path):
            from atlasfuse.io.dicom.rtstruct_writer import write_rtstruct

            write_rtstruct(path, segmentation, series, add_to, probability)
        else:
            from atlasfuse.io.dicom.seg import write_seg

            write_seg(path, segmentation, series)
    elif extension(path) == ".seg.nrrd":
        write_chunks(path, slicer.encode(segmentation))
    elif is_mask_folder(path):
        _write_masks(path, segmentation)
    else:
        check_segmentation_output(path)
        labels = label_map(segmentation)
        array = labels.array.astype(label_type([int(labels.array.max())]), copy=False)
        write_volume(path, Volume(array, labels.grid).on(grid))


def _write_masks(path: Path, segmentation: Segmentation) -> None:
    structures = described(segmentation)
    keys = [unicodedata.normalize("NFC", structure.name).casefold() for structure in structures.values()]
    masks = masks_in(segmentation, structures)
    with atomic_folder(path) as folder:
        for (label, structure), key, mask in zip(structures.items(), keys, masks, strict=True):
            name = structure.name if keys.count(key) == 1 else f"{structure.name}_{label}"
            name = _UNFIT.sub(lambda match: f"%{ord(match[0]):02X}", name)
            write_volume(folder / f"{name}.nii.gz", mask.on(segmentation.grid))
