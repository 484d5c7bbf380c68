"""Inputs: the sources of one fusion, wherever they come from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from atlasfuse.core.case import Store
from atlasfuse.core.structures import Atlas, Segmentation, Structure
from atlasfuse.core.volume import Source, Volume


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that one fusion reads. Nothing has been read yet but headers."""

    target: Sequence[Source[Volume]]  # one for each channel, or none
    atlases: Sequence[Atlas]
    mask: Source[Volume] | None = None
    exclusions: Sequence[tuple[int | str, Source[Volume]]] = ()  # a label or its name, and where it is barred
    table: Mapping[int, Structure] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    store: Store | None = None

    @cached_property
    def reference(self) -> Source[Volume] | Source[Segmentation]:
        """Whose grid the result takes: the target's, or else that of the largest atlas."""
        if self.target:
            return self.target[0]
        return min((a.labels for a in self.atlases), key=lambda s: (-math.prod(s.grid.shape), s.name))

    def sources(self) -> list[Source[Volume] | Source[Segmentation]]:
        of_atlases = [source for a in self.atlases for source in (*a.images, a.labels, a.coverage)]
        listed = [*self.target, *of_atlases, self.mask, *(zone for _, zone in self.exclusions)]
        return [source for source in listed if source is not None]
