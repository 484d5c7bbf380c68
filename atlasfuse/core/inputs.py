"""Inputs: the sources of one fusion, wherever they come from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from atlasfuse.core.library import Library, Part
from atlasfuse.core.selection import Selection
from atlasfuse.core.structures import Atlas, Segmentation, Structure
from atlasfuse.core.volume import Source, Volume


@dataclass(frozen=True, eq=False)
class Probabilities:
    """Maps of labels that exclude each other, and their label values if those are known."""

    name: str
    channels: Sequence[Source[Volume]]
    labels: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that one fusion reads. Nothing has been read yet but headers."""

    target: Sequence[Source[Volume]]  # one for each channel, or none
    atlases: Sequence[Atlas]
    mask: Source[Volume] | None = None
    exclusions: Sequence[tuple[int | str, Source[Volume]]] = ()  # a label or its name, and where it is barred
    table: Mapping[int, Structure] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    roi: Source[Volume] | Literal["bone"] | None = None  # where unregistered atlases are shifted to
    probabilities: Sequence[Probabilities] = ()  # scores from elsewhere, in place of atlases
    selection: Selection = field(default_factory=Selection)
    same_subject: bool = False  # is the atlas this patient's earlier scan, whose points are wanted too?
    library: Library | None = None  # what was learnt from the atlases, if they come from one
    placement: Part | None = None  # from the target to that library's template, once it is aligned
    opinions: Sequence[Probabilities] = ()  # scores from elsewhere, beside the atlases

    @cached_property
    def reference(self) -> Source[Volume] | Source[Segmentation]:
        """Whose grid the result takes: the target's, or else that of the largest atlas."""
        if self.target:
            return self.target[0]
        return min((a.labels for a in self.atlases), key=lambda s: (-math.prod(s.grid.shape), s.name))

    def sources(self) -> list[Source[Volume] | Source[Segmentation]]:
        of_atlases = [source for a in self.atlases for source in (*a.images, a.labels, a.coverage)]
        listed = [*self.target, *of_atlases, self.mask, *(zone for _, zone in self.exclusions)]
        listed += [channel for given in (*self.probabilities, *self.opinions) for channel in given.channels]
        return [source for source in (*listed, self.roi) if isinstance(source, Source)]
