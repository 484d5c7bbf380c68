"""The Python API. Every image or label argument is a path or a Volume; labels may be a Segmentation too."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atlasfuse.catalog import DEFAULT_METHOD, Recipe
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import UsageError
from atlasfuse.io.library import is_library
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.jobs.fuse import replanned
from atlasfuse.jobs.request import Channels, Image, Labels, PathLike, Request, label_source, listed
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Progress, Workers

if TYPE_CHECKING:
    from atlasfuse.evaluate.metrics import Measurement
    from atlasfuse.report.commissioning import Commissioning


def read_image(path: PathLike) -> Volume:
    """An image from a file or a DICOM series."""
    return open_image(Path(path)).read()


def read_labels(path: PathLike, *, reference: Grid | None = None) -> Segmentation:
    """A label map, .seg.nrrd, folder of masks, or an RTSTRUCT drawn on `reference`."""
    return open_segmentation(Path(path), reference=reference).read()


def write(path: PathLike, what: Volume | Segmentation | Result, *, reference: PathLike | None = None) -> None:
    """Save in the format that the name gives. An RTSTRUCT needs its DICOM series as `reference`."""
    if isinstance(what, Volume):
        write_volume(Path(path), what)
    else:
        segmentation = what.segmentation if isinstance(what, Result) else what
        write_segmentation(Path(path), segmentation, reference=Path(reference) if reference else None)


def fuse(
    target: Channels,
    atlases: PathLike | Sequence[tuple[Channels, Labels]],
    *,
    method: str = DEFAULT_METHOD,
    mrf: str = "none",
    refine: str = "none",
    preset: str = "default",
    select: int | None = None,
    mask: Image | None = None,
    exclude: Mapping[int | str, Image] | None = None,
    label_table: PathLike | None = None,
    aliases: PathLike | None = None,
    roi: Image | None = None,
    structures: str | Sequence[str | int] = (),
    skip: str | Sequence[str | int] = (),
    opinion: PathLike | None = None,
    channel_labels: Sequence[int] | None = None,
    register: bool = False,
    same_subject: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Label `target` from an atlas set, or from pairs of an image (or None) and its labels.

    The keywords are the options of `atlasfuse fuse`, with `_` for `-`. With `register`, the atlases are
    first registered to the target, as `atlasfuse segment` does. Those of a library always are.
    """
    settings = {name: value for name in vars(Alignment()) if (value := options.pop(name, None))}
    register = (
        register or same_subject or (isinstance(atlases, str | os.PathLike) and is_library(Path(atlases)))
    )
    if settings and not register:
        raise UsageError(f"{next(iter(settings))} is for register=True.")
    recipe = Recipe(method, mrf, refine, preset, options, select)
    folder, pairs = (Path(atlases), ()) if isinstance(atlases, str | os.PathLike) else (None, atlases)
    zones = list((exclude or {}).items())
    table, names = (Path(path) if path else None for path in (label_table, aliases))
    only, unwanted = _entries(structures), _entries(skip)
    request = Request(
        listed(target), folder, (), pairs, mask, zones, table, names, roi, structures=only, skip=unwanted
    )
    request = replace(request, opinion=Path(opinion) if opinion else None, channel_labels=channel_labels)
    request = replace(request, same_subject=same_subject)
    inputs, recipe, _ = replanned(request, request.open(), recipe, force=force)
    job = Job(inputs, Workers(threads, progress), Alignment(**settings) if register else None)
    return run(job, recipe, force=force)


def train(
    atlases: PathLike | Sequence[tuple[Channels, Labels]],
    output: PathLike,
    *,
    minutes: float | None = None,
    seed: int = 0,
    mirror: bool = False,
    network: bool = True,
    label_table: PathLike | None = None,
    aliases: PathLike | None = None,
    structures: str | Sequence[str | int] = (),
    skip: str | Sequence[str | int] = (),
    threads: int | None = None,
    progress: Progress | None = None,
) -> Commissioning:
    """Write a library, as `atlasfuse train` does. Its path then serves `fuse` as `atlases`."""
    from atlasfuse.jobs.train.run import train_files
    from atlasfuse.jobs.train.workshop import Training

    folder, pairs = (Path(atlases), ()) if isinstance(atlases, str | os.PathLike) else (None, atlases)
    table, names = (Path(path) if path else None for path in (label_table, aliases))
    request: Request = Request((), folder, (), pairs, label_table=table, aliases=names)
    request = replace(request, structures=_entries(structures), skip=_entries(skip))
    training = Training(minutes, seed, mirror, network)
    return train_files(request, Path(output), training, Workers(threads, progress))


def compare(
    result: Labels | Result,
    truth: Labels,
    *,
    convention: str = "deepmind",
    tolerance: float | None = None,
    label_table: PathLike | None = None,
    aliases: PathLike | None = None,
    criteria: PathLike | None = None,
    structures: str | Sequence[str | int] = (),
    skip: str | Sequence[str | int] = (),
    threads: int | None = None,
) -> list[Measurement]:
    """The metrics of `atlasfuse evaluate`, for each structure."""
    from atlasfuse.jobs.evaluate.scoring import Scoring

    found, true = (
        Path(side) if isinstance(side, str | os.PathLike) else label_source(side, name, None)
        for side, name in (
            (result.segmentation if isinstance(result, Result) else result, "the result"),
            (truth, "the truth"),
        )
    )
    table, names, limits = (Path(path) if path else None for path in (label_table, aliases, criteria))
    scoring = Scoring(convention, tolerance, table, names, limits, _entries(structures), _entries(skip))
    return scoring.compare(found, true, Workers(threads))


def _entries(choice: str | Sequence[str | int]) -> Sequence[str | int]:
    return [choice] if isinstance(choice, str | int) else choice
