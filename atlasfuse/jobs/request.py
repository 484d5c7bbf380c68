"""Request: the inputs of one fusion as a user names them, by path or in memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.selection import Selection
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Grid, Source, Volume, in_memory
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.library import is_library, open_library
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image
from atlasfuse.quality.identity import same_patient

PathLike = str | os.PathLike[str]
Image = PathLike | Volume
Labels = PathLike | Volume | Segmentation
Channels = Image | Sequence[Image] | None
ImageT = TypeVar("ImageT", bound=Image)


@dataclass(frozen=True)
class Request(Generic[ImageT]):
    """Each field is an option of the commands, and an argument of `atlasfuse.fuse`."""

    target: Sequence[ImageT] = ()  # one for each channel
    atlases: Path | None = None
    atlas: Sequence[tuple[Path, Path]] = ()
    pairs: Sequence[tuple[Channels, Labels]] = ()  # atlases that may be in memory
    mask: ImageT | None = None
    exclude: Sequence[tuple[int | str, ImageT]] = ()
    label_table: Path | None = None
    aliases: Path | None = None
    roi: ImageT | None = None  # or "bone"
    probabilities: Path | None = None
    channel_labels: Sequence[int] | None = None
    structures: Sequence[str | int] = ()
    skip: Sequence[str | int] = ()
    same_subject: bool = False
    opinion: Path | None = None

    @property
    def scan(self) -> Path | None:
        """The file or DICOM series that the result belongs to."""
        return next((Path(first) for first in self.target[:1] if not isinstance(first, Volume)), None)

    def open(self) -> Inputs:
        """Check every header."""
        table = read_label_table(self.label_table) if self.label_table else {}
        listed = self.atlases or self.atlas
        library = open_library(self.atlases) if self.atlases and is_library(self.atlases) else None
        inputs = Inputs(
            [image_source(image, "the target") for image in self.target],
            open_atlases(library or self.atlases, self.atlas, table) if listed else _atlases(self.pairs),
            image_source(self.mask, "the mask") if self.mask else None,
            [(label, image_source(zone, f"the mask that excludes {label}")) for label, zone in self.exclude],
            table,
            read_aliases(self.aliases) if self.aliases else {},
            # Given probabilities are the patient's own, so a target volume among them is wanted.
            selection=Selection(self.structures or ["all"] * bool(self.probabilities), self.skip),
            library=library,
        )
        if self.roi:
            bone = isinstance(self.roi, str) and self.roi.lower() == "bone"
            inputs = replace(inputs, roi="bone" if bone else image_source(self.roi, "the region"))
        if self.probabilities:
            from atlasfuse.io.probabilities import with_probabilities

            inputs = with_probabilities(inputs, self.probabilities, self.channel_labels)
        if self.opinion:
            from atlasfuse.io.opinions import open_opinion

            inputs = replace(inputs, opinions=open_opinion(inputs, self.opinion, self.channel_labels))
        elif self.channel_labels and not self.probabilities:
            raise UsageError("--channel-labels is for --opinion.")
        return inputs

    def files(self, inputs: Inputs) -> list[Path]:
        """Everything that is read, given what `open` returned."""
        tables = [p for p in (self.atlases, self.label_table, self.aliases) if p and p.is_file()]
        given = [self.probabilities] if self.probabilities else []
        return tables + given + [file for source in inputs.sources() for file in source.files]

    def describe(self, inputs: Inputs) -> dict[str, Any]:
        """For the provenance file."""
        atlases = [
            {"name": a.name, "images": [image.name for image in a.images], "labels": a.labels.name}
            for a in ([] if self.probabilities else inputs.atlases)
        ]
        given = {"probabilities": str(self.probabilities), "channel_labels": self.channel_labels}
        return {
            "target": [str(path) for path in self.target] or [source.name for source in inputs.target],
            "atlases": atlases,
            **({"same_patient": names} if (names := same_patient(inputs.target, inputs.atlases)) else {}),
            "exclude": [{"label": label, "mask": str(path)} for label, path in self.exclude],
            **{
                name: (path := getattr(self, name)) and str(path)
                for name in ("mask", "label_table", "aliases", "roi")
            },
            **{name: chosen for name in ("structures", "skip") if (chosen := list(getattr(self, name)))},
            **(given if self.probabilities else {}),
            **({"opinion": str(self.opinion), "channel_labels": self.channel_labels} if self.opinion else {}),
            **({"library": {"path": own.name, "checksum": own.checksum}} if (own := inputs.library) else {}),
        }


def listed(images: Channels) -> Sequence[Image]:
    return [images] if isinstance(images, Volume | str | os.PathLike) else images or []


def image_source(image: Image, name: str) -> Source[Volume]:
    return in_memory(image, name) if isinstance(image, Volume) else open_image(Path(image))


def label_source(labels: Labels, name: str, reference: Grid | None) -> Source[Segmentation]:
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
        images = tuple(image_source(each, f"the image of atlas {number}") for each in listed(image))
        source = label_source(labels, f"the labels of atlas {number}", images[0].grid if images else None)
        atlases.append(Atlas(str(number), source, images))
    return atlases
