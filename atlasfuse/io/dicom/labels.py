"""Opening a structure set or SEG, and saying once what was remarkable in it."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Grid, Source
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.files import File, find_files, read_file
from atlasfuse.io.dicom.rtstruct import FILLED, POINTS, read_rtstruct
from atlasfuse.io.dicom.series import LABEL_KINDS, check_drawn_on, choose_labels, series_for
from atlasfuse.io.dicom.stacks import SeriesGrid, find_stacks


class Remarked(NamedTuple):
    """Goes with a message as its `remark`, so that those of many files can be gathered."""

    file: Path
    what: str
    structures: list[str]


def find_labels(path: Path) -> File:
    """A structure set or SEG, or the one in a folder or else below it."""
    if not path.is_dir():
        if (file := read_file(path)).damaged:
            raise AtlasfuseError(file.fault)
        return choose_labels(path, [file])
    files = find_files(path, deep=False)
    files = files if any(file.kind in LABEL_KINDS for file in files) else find_files(path)
    if not files:
        raise AtlasfuseError(
            f"{path} holds no masks and no RTSTRUCT. Give a label file, or a folder of either."
        )
    return choose_labels(path, files)


def holds_labels(path: Path, *, scans_first: bool) -> bool:
    files = find_files(path) if path.is_dir() else [read_file(path)]
    return any(file.kind in LABEL_KINDS for file in files) and not (scans_first and find_stacks(files))


def open_labels(path: Path, reference: Grid | None) -> Source[Segmentation]:
    """To be read onto `reference`, or else onto its series in the same folder or below."""
    file = find_labels(path)
    files: tuple[Path, ...] = (file.path,)
    if reference is None:
        try:
            series = series_for(file, path if path.is_dir() else path.parent).source()
            reference, files = series.grid, (file.path, *series.files)
        except AtlasfuseError:
            if file.kind != "SEG":
                raise
            from atlasfuse.io.dicom.seg import own_grid

            reference = own_grid(file)
    if isinstance(reference, SeriesGrid):
        check_drawn_on(file, reference.stack)
    grid, said = reference, set[str]()

    def read() -> Segmentation:
        remarks: dict[str, list[str]] = defaultdict(list)
        reader = read_rtstruct
        if file.kind == "SEG":
            from atlasfuse.io.dicom.seg import read_seg as reader
        segmentation = reader(file.path, grid, lambda remark, name: remarks[remark].append(name))
        for remark, names in remarks.items():
            if remark not in said:
                said.add(remark)
                level = logging.INFO if remark in (POINTS, FILLED) else logging.WARNING
                extra = {"remark": Remarked(file.path, remark, names)}
                log.log(level, "%s has %s: %s.", file.path, remark, ", ".join(names), extra=extra)
        return segmentation

    return Source(str(path), grid, read, files)
