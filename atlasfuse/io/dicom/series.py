"""DICOM series. No message quotes a header's text, because that may identify the patient."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.formats.header import lps_affine, make_grid, not_scalar
from atlasfuse.io.formats.streams import damaged
from atlasfuse.io.paths import check_file, entries, is_dicom

try:
    import pydicom
except ImportError:
    raise AtlasfuseError("DICOM needs pydicom. Install it with: pip install 'atlasfuse[dicom]'") from None

# pydicom's warnings quote the values that it dislikes.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.settings.writing_validation_mode = pydicom.config.IGNORE
warnings.filterwarnings("ignore", module="pydicom")

SLICE_TOLERANCE = 0.1  # how far a slice may lie from its place in an even stack, in slice steps


@dataclass(frozen=True, eq=False)
class SeriesGrid(Grid):
    """A series' grid, which knows the frame of reference that its contours must share."""

    frame: str = ""


@dataclass(frozen=True, eq=False)
class Slice:
    path: Path
    dataset: Any  # without its pixels
    frame: int  # within a multi-frame file
    position: Array  # LPS, of the first pixel
    steps: Array  # (2, 3) LPS, from one column and from one row to the next
    size: tuple[int, int]  # columns, rows
    rescale: tuple[float, float]  # slope, intercept


@dataclass(frozen=True, eq=False)
class Series:
    """An even stack of slices, indexed (column, row, slice)."""

    path: Path
    grid: SeriesGrid
    slices: list[Slice]

    def source(self) -> Source[Volume]:
        files = dict.fromkeys([self.path, *(each.path for each in self.slices)])
        return Source(str(self.path), self.grid, self.read, tuple(files))

    def read(self) -> Volume:
        """The rescaled values: int16 if they are whole and fit, otherwise float32."""
        array = np.empty(self.grid.shape, np.int16, "F")
        loaded, pixels = None, np.empty(0)
        for index, each in enumerate(self.slices):
            if each.path != loaded:
                loaded, pixels = each.path, _pixels(each)
            stored, (slope, intercept) = pixels[each.frame].T, each.rescale
            ends = [float(end) * slope + intercept for end in (stored.min(), stored.max())]
            whole = stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
            if not (whole and max(map(abs, [slope, intercept, *ends])) < 1 << 15):
                array = array.astype(np.float32, copy=False)
            # In int16 the product may wrap round, and the sum then wraps back.
            values, number = array[..., index], array.dtype.type
            np.multiply(stored, number(slope), out=values, dtype=array.dtype, casting="unsafe")
            values += number(intercept)
        return Volume(array, self.grid)


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """pydicom parses lazily, and fails on a damaged file in many ways."""
    try:
        yield
    except (AtlasfuseError, MemoryError, PermissionError):
        raise
    except Exception:
        raise damaged(path, "a DICOM element is missing or cannot be parsed") from None


def read_dataset(path: Path) -> Any:
    """A file's elements, up to its pixels."""
    check_file(path)
    with parsing(path):
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        if not dataset.SOPClassUID or not dataset.Modality:
            raise ValueError
    return dataset


def read_datasets(path: Path) -> dict[Path, Any]:
    """Of one file, or of a folder's DICOM files."""
    return {
        file: read_dataset(file) for file in (filter(is_dicom, entries(path)) if path.is_dir() else [path])
    }


def is_scan(dataset: Any) -> bool:
    """Is this part of a stack, and no dose, plan, report, scout view or screen capture?"""
    kind = dataset.SOPClassUID.name
    if "Secondary Capture" in kind:
        return "ImagePositionPatient" in dataset
    return "Image Storage" in kind and "RT " not in kind and "LOCALIZER" not in dataset.get("ImageType", ())


def open_series(path: Path) -> Series:
    """The one series in a folder, or the series that a file belongs to among those beside it."""
    chosen = None if path.is_dir() else read_dataset(path)
    if chosen is not None and not is_scan(chosen):
        raise AtlasfuseError(f"{path} is not a slice of a scan. Give the folder of the CT or MR series.")
    series: dict[str, dict[str, list[Slice]]] = defaultdict(dict)
    for file, dataset in read_datasets(path if chosen is None else path.parent).items():
        with parsing(file):
            if is_scan(dataset) and (chosen is None or dataset.SeriesInstanceUID == chosen.SeriesInstanceUID):
                slices = _slices(file, dataset)
                # A second copy of a file is dropped. Some anonymisers give all slices one UID.
                series[dataset.SeriesInstanceUID][f"{dataset.SOPInstanceUID}{slices[0].position}"] = slices
    if not series:
        raise AtlasfuseError(f"{path} holds no slices of a scan. Give the folder of the CT or MR series.")
    stacks = [[each for slices in files.values() for each in slices] for files in series.values()]
    if len(stacks) > 1:
        listed = ", ".join(f"{stack[0].path.name} ({len(stack)} slices)" for stack in stacks[:5])
        raise AtlasfuseError(
            f"{path} holds {len(stacks)} DICOM series. Name one file of the one that you mean: {listed}."
        )
    _check_no_stubs(stacks[0][0].path)
    return _stack(path, stacks[0])


def _check_no_stubs(sample: Path) -> None:
    """A slice cut too short to be known as DICOM would go unmissed at either end. Its name gives it away."""
    pattern = re.sub(r"\d+", "0", sample.name)
    for file in entries(sample.parent):
        if re.sub(r"\d+", "0", file.name) == pattern and file.is_file() and not is_dicom(file):
            raise damaged(file, "it is named like the slices beside it, but is not DICOM")


def _slices(path: Path, dataset: Any) -> list[Slice]:
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise not_scalar(path)
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]
    if len(frames) != int(dataset.get("NumberOfFrames") or 1):
        raise AtlasfuseError(f"{path} has frames without positions, as a time series does. Export a 3D scan.")
    shared = dataset.get("SharedFunctionalGroupsSequence") or []

    def value(frame: Any, group: str, keyword: str) -> Any:
        holders = [each[group][0] for each in (frame, *shared) if each.get(group)]
        return next((each.get(keyword) for each in (*holders, dataset) if keyword in each), None)

    slices = []
    for index, frame in enumerate(frames):
        position = np.array(value(frame, "PlanePositionSequence", "ImagePositionPatient"), float).reshape(3)
        axes = np.array(value(frame, "PlaneOrientationSequence", "ImageOrientationPatient"), float)
        spacing = np.array(value(frame, "PixelMeasuresSequence", "PixelSpacing"), float)[::-1]
        steps = axes.reshape(2, 3) * spacing.reshape(2, 1)
        slope = float(value(frame, "PixelValueTransformationSequence", "RescaleSlope") or 1)
        intercept = float(value(frame, "PixelValueTransformationSequence", "RescaleIntercept") or 0)
        if not np.isfinite([*position, *steps.ravel(), slope, intercept]).all() or not np.cross(*steps).any():
            raise ValueError
        size = int(dataset.Columns), int(dataset.Rows)
        slices.append(Slice(path, dataset, index, position, steps, size, (slope, intercept)))
    return slices


def _stack(path: Path, slices: list[Slice]) -> Series:
    first = slices[0]
    for each in slices:
        if each.size != first.size or not np.allclose(each.steps, first.steps, atol=1e-3):
            raise AtlasfuseError(
                f"{each.path} differs from {first.path.name} in size, spacing or direction, so {path} is "
                "not one stack. Move the odd slices out."
            )
    normal = np.cross(*first.steps) / np.linalg.norm(np.cross(*first.steps))
    slices = sorted(slices, key=lambda each: each.position @ normal)
    positions = np.array([each.position for each in slices])
    if len(slices) > 1:
        step = (positions[-1] - positions[0]) / (
            len(slices) - 1
        )  # not along the normal if the gantry is tilted
        _check_even(path, slices, positions @ normal, positions - np.outer(range(len(slices)), step))
    else:
        with parsing(first.path):
            step = normal * float(first.dataset.get("SliceThickness") or 1)
    affine = lps_affine(np.vstack([slices[0].steps, step]), positions[0])
    grid = make_grid(path, (*first.size, len(slices)), affine)
    return Series(
        path, SeriesGrid(grid.shape, grid.affine, first.dataset.get("FrameOfReferenceUID", "")), slices
    )


def _check_even(path: Path, slices: list[Slice], heights: Array, origins: Array) -> None:
    """`origins` holds, for each slice, where an even stack through it would begin."""
    gaps = np.diff(heights)
    usual = float(np.sort(gaps)[(gaps.size - 1) // 2])
    at = int(gaps.argmin() if gaps.min() < 1e-3 else np.abs(gaps - usual).argmax())
    pair = f"{slices[at].path.name} and {slices[at + 1].path.name}"
    if gaps[at] < 1e-3:
        raise AtlasfuseError(
            f"{path} has several images at one position ({pair}), as a time series or a scan with several "
            "echoes has. Keep one volume's files in the folder."
        )
    if abs(gaps[at] - usual) > 0.4 * usual:
        raise AtlasfuseError(
            f"{path} has missing slices or uneven spacing: {pair} lie {gaps[at]:.4g} mm apart, and most "
            f"others {usual:.4g} mm. Export the whole series again, or resample it to even slices."
        )
    if (drift := np.linalg.norm(origins - origins[0], axis=1).max()) > SLICE_TOLERANCE * usual:
        raise AtlasfuseError(
            f"{path} has uneven spacing: its slices lie up to {drift:.3g} mm from an even stack. "
            "Resample it to even slices."
        )


def _pixels(each: Slice) -> Array:
    """(frames, rows, columns) of the slice's file, as stored."""
    with parsing(each.path):
        dataset = pydicom.dcmread(each.path, force=True)
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
        by_itk = syntax.is_compressed and syntax != pydicom.uid.RLELossless
        pixels = _pixels_by_itk(each) if by_itk else dataset.pixel_array
        return pixels.reshape(int(dataset.get("NumberOfFrames") or 1), *each.size[::-1])


def _pixels_by_itk(each: Slice) -> Array:
    """ITK decodes the JPEG family without plug-ins, but insists on rescaling."""
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    image = SimpleITK.ReadImage(str(each.path), SimpleITK.sitkFloat64, "GDCMImageIO")
    return np.rint((SimpleITK.GetArrayFromImage(image) - each.rescale[1]) / each.rescale[0])
