"""Labelled structures, and the atlases that carry them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from atlasfuse.core.volume import Array, Grid, Source, Volume


@dataclass(frozen=True, order=True)
class Code:
    """A term of a scheme such as SNOMED CT or FMA. `details` are DICOM's further fields, by keyword."""

    value: str
    scheme: str
    meaning: str
    details: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Structure:
    """What a label stands for. The colour is red, green and blue from 0 to 255.

    `kind` is DICOM's RT ROI Interpreted Type (ORGAN, PTV, SUPPORT...) in upper case, or '' if unknown.
    `code` says what it is, within a `category` and with a `modifier` such as its side. `tags` are Slicer's.
    """

    name: str
    color: tuple[int, int, int] | None = None
    kind: str = ""
    code: Code | None = None
    category: Code | None = None
    modifier: Code | None = None
    tags: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, eq=False)
class Landmark:
    """A point of interest, such as an isocentre, or several under one name: (N, 3) in RAS millimetres."""

    structure: Structure
    points: Array


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Structures on a grid, in layers so that they can overlap.

    Each layer is a map of unsigned integer labels on the grid's lattice, perhaps cropped or turned, with
    0 for background. A label lies in one layer only. A plain label map is one layer.

    If `named`, structures are known by name (masks, .seg.nrrd, RTSTRUCT) and `structures` lists them
    all; otherwise they are known by label value and `structures` only adds names and colours.
    """

    grid: Grid
    layers: tuple[Volume, ...]
    structures: Mapping[int, Structure] = field(default_factory=dict)
    named: bool = False
    landmarks: tuple[Landmark, ...] = ()


@dataclass(frozen=True, eq=False)
class Atlas:
    """One labelled scan: its labels, an image per channel (or none), and where it has data, if recorded."""

    name: str
    labels: Source[Segmentation]
    images: tuple[Source[Volume], ...] = ()
    coverage: Source[Volume] | None = None
    subject: str | None = None
