"""Result: what the flow returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.layers import label_map
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.pipeline.prepare import Prepared
from atlasfuse.quality.estimate import assess


@dataclass(frozen=True, eq=False)
class Result:
    """The scores of each of the prepared cases, and what can be had from them on the target's grid."""

    prepared: Prepared
    recipe: Recipe
    scores: Sequence[LabelScores]
    misfit: str | None  # why the atlases do not fit the target
    warnings: Sequence[str]

    @cached_property
    def segmentation(self) -> Segmentation:
        """One layer, unless the atlases' structures overlap."""
        layers = []
        for case, scores in self.groups():
            values = case.values.astype(np.min_scalar_type(case.values[-1]))
            layers.append(Volume(values[scores.code_map()], case.grid))
        prepared = self.prepared
        whole = Segmentation(prepared.grid, tuple(layers), prepared.structures, prepared.named)
        return whole if prepared.overlap or len(layers) == 1 else replace(whole, layers=(label_map(whole),))

    @property
    def labels(self) -> Volume:
        """One label map. Where structures overlap, the smaller wins."""
        return label_map(self.segmentation).on(self.prepared.grid)

    @property
    def details(self) -> Mapping[str, Any]:
        """What the stages found, for the provenance file."""
        found = [dict(scores.details) for scores in self.scores]
        return found[0] if len(found) == 1 else {"layers": found}

    @cached_property
    def quality(self) -> dict[str, Any]:
        """`structures`: volume, estimated Dice and review flag, worst first. `fits`: do the atlases?"""
        fits, names = self.misfit is None, self.prepared.structures
        rows = [row for case, scores in self.groups() for row in assess(case, scores, names, fits)]
        rows.sort(key=lambda row: (not row["review"], row["estimated_dice"] or 0, row["label"]))
        return {"fits": fits if self.recipe.method else None, "structures": rows}

    def groups(self) -> list[tuple[Case, LabelScores]]:
        return list(zip(self.prepared.cases, self.scores, strict=True))

    def probability(self, label: int, group: int | None = None) -> Volume:
        """The probability of one label, in the given group or else the first that has it."""
        for case, scores in self.groups() if group is None else [self.groups()[group]]:
            for code in np.flatnonzero(case.values == label).tolist():
                return Volume(scores.probability(code), case.grid).on(self.prepared.grid, int(label == 0))
        raise KeyError(f"no atlas has label {label}")

    def map(self, name: str) -> Volume:
        """The map "uncertainty", or "contours" after a refinement that finds them. Of groups, the largest."""
        if name not in ("uncertainty", *self.scores[0].maps):
            raise AtlasfuseError(
                f"{self.recipe.name} gives no map {name!r}. Contours come from gp or spectral."
            )
        maps = [Volume(scores.map(name), case.grid).on(self.prepared.grid) for case, scores in self.groups()]
        return Volume(np.maximum.reduce([volume.array for volume in maps]), self.prepared.grid)
