"""Result: what the flow returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.case import Case
from atlasfuse.core.layers import label_map
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.columns import rounded
from atlasfuse.pipeline.prepare import Prepared
from atlasfuse.quality.calibration import Calibration
from atlasfuse.quality.fit import Fit
from atlasfuse.quality.flags import Judge
from atlasfuse.quality.pairs import side_reasons


@dataclass(frozen=True, eq=False)
class Result:
    """The scores of each of the prepared cases, and what can be had from them on the target's grid."""

    prepared: Prepared
    recipe: Recipe
    scores: Sequence[LabelScores]
    fits: Sequence[Fit]  # of each case, if there is a target
    misfit: str | None  # why the atlases do not fit the target
    warnings: Sequence[str]
    calibrations: Sequence[Calibration | None] = ()  # of each case, from a library

    @cached_property
    def segmentation(self) -> Segmentation:
        """One layer, unless the atlases' structures overlap."""
        layers = []
        for case, scores in self.groups():
            values = case.values.astype(np.min_scalar_type(case.values[-1]))
            layers.append(Volume(values[scores.code_map()], case.grid))
        prepared = self.prepared
        whole = Segmentation(
            prepared.grid, tuple(layers), prepared.structures, prepared.named, prepared.landmarks
        )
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
        """`fits`: do the atlases? `structures`: volume, estimated Dice, flag and reasons, worst first."""
        structures = self.prepared.structures
        judges = [
            Judge(
                case,
                scores.code_map(),
                scores.details["atlases_used"] * bool(self.recipe.method),
                fit,
                self.prepared.native,
                calibration,
                self.prepared.same_subject,
                scores.details.get("expected_dice"),
            )
            for (case, scores), fit, calibration in zip_longest(self.groups(), self.fits, self.calibrations)
        ]
        for judge in [] if self.misfit else judges:
            judge.measure()
        of_sides = [] if self.misfit else list(side_reasons(judges, structures))
        rows: list[dict[str, Any]] = []
        for judge in judges:
            for code, label in list(enumerate(judge.case.values.tolist()))[1:]:
                if self.misfit:
                    reasons = ["the atlases do not fit"]
                else:
                    reasons = [*judge.reasons(code), *(reason for own, reason in of_sides if own == label)]
                known = not self.misfit and np.isfinite(judge.estimates[code])
                rows.append(
                    {
                        "label": label,
                        "name": structures[label].name if label in structures else "",
                        "volume_ml": rounded(int(judge.sizes[code]) * judge.case.grid.voxel_ml),
                        "estimated_dice": round(float(judge.estimates[code]), 3) if known else None,
                        "review": bool(reasons),
                        "reasons": reasons,
                    }
                )
        rows.sort(key=lambda row: (not row["review"], row["estimated_dice"] or 0, row["label"]))
        fits = False if self.misfit else True if self.recipe.method else None
        return {"fits": fits, **({"misfit": self.misfit} if self.misfit else {}), "structures": rows}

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
