"""The Python API. Every image or label argument is a path or a Volume; labels may be a Segmentation too."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from atlasfuse.catalog import DEFAULT_METHOD, Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.naming import unify
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Grid, Source, Volume, in_memory
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.pipeline.prepare import prepare
from atlasfuse.pipeline.run import Result, run
from atlasfuse.runtime.workers import Progress, Workers

if TYPE_CHECKING:
    from atlasfuse.evaluate.metrics import Measurement

PathLike = str | os.PathLike[str]
Image = PathLike | Volume
Labels = PathLike | Volume | Segmentation
Channels = Image | Sequence[Image] | None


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
    exclude: Mapping[int, Image] | None = None,
    register: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Label `target` from an atlas set, or from pairs of an image (or None) and its labels.

    The keywords are the options of `atlasfuse fuse`, with `_` for `-`. With `register`, the atlases are
    first registered to the target, as `atlasfuse segment` does.
    """
    recipe, workers = Recipe(method, mrf, refine, preset, options, select), Workers(threads, progress)
    inputs = Inputs(
        _channels(target, "the target"),
        open_atlases(Path(atlases)) if isinstance(atlases, str | os.PathLike) else _atlases(atlases),
        None if mask is None else _image(mask, "the mask"),
        [(label, _image(zone, f"the mask that excludes {label}")) for label, zone in (exclude or {}).items()],
    )
    if register:
        from atlasfuse.pipeline.align import register_atlases

        registered = register_atlases(inputs.target, inputs.atlases, workers=workers, select=select)
        inputs = replace(inputs, atlases=registered)
    return run(prepare(inputs, [recipe], workers), recipe)


def compare(
    result: Labels | Result,
    truth: Labels,
    *,
    convention: str = "deepmind",
    tolerance: float = 2.0,
    threads: int | None = None,
) -> list[Measurement]:
    """The metrics of `atlasfuse evaluate`, for each structure."""
    from atlasfuse.evaluate.metrics import measure

    true = _labels(truth, "the truth", None)
    found = _labels(result.segmentation if isinstance(result, Result) else result, "the result", true.grid)
    found.grid.check_on(true.grid, found.name, true.name)
    pair = unify([found.read(), true.read()])
    return measure(pair[0], pair[1], convention=convention, tolerance=tolerance, workers=Workers(threads))


def _image(image: Image, name: str) -> Source[Volume]:
    return in_memory(image, name) if isinstance(image, Volume) else open_image(Path(image))


def _channels(images: Channels, name: str) -> tuple[Source[Volume], ...]:
    listed = [images] if isinstance(images, Volume | str | os.PathLike) else images or []
    return tuple(_image(image, name) for image in listed)


def _labels(labels: Labels, name: str, reference: Grid | None) -> Source[Segmentation]:
    if isinstance(labels, Volume):
        array = labels.array
        if not (
            np.isfinite(array).all()
            and array.min() >= 0
            and (array.dtype.kind != "f" or not np.any(array % 1))
        ):
            raise AtlasfuseError(f"{name} has values that are not labels, which are whole numbers from 0 up.")
        layer = Volume(array.astype(np.min_scalar_type(int(array.max())), copy=False), labels.grid)
        labels = Segmentation(labels.grid, (layer,))
    if isinstance(labels, Segmentation):
        return in_memory(labels, name)
    return open_segmentation(Path(labels), reference=reference)


def _atlases(pairs: Sequence[tuple[Channels, Labels]]) -> list[Atlas]:
    atlases = []
    for number, (image, labels) in enumerate(pairs, 1):
        images = _channels(image, f"the image of atlas {number}")
        source = _labels(labels, f"the labels of atlas {number}", images[0].grid if images else None)
        atlases.append(Atlas(str(number), source, images))
    return atlases
