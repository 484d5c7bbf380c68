"""The one flow: atlases and target, work region, method, scores, MRF, refinement, labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.catalog import METHODS, Recipe, Stage
from atlasfuse.core.case import Case
from atlasfuse.core.layers import label_map
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Volume
from atlasfuse.errors import log
from atlasfuse.fusion.constraints import constrain
from atlasfuse.fusion.weights import most_similar
from atlasfuse.pipeline.prepare import Prepared
from atlasfuse.quality.estimate import assess
from atlasfuse.quality.survey import Survey


@dataclass(frozen=True, eq=False)
class Result:
    """The scores of each of the prepared cases, and what can be had from them on the target's grid."""

    prepared: Prepared
    scores: Sequence[LabelScores]
    misfit: str | None = None  # why the atlases do not fit the target

    @cached_property
    def segmentation(self) -> Segmentation:
        """One layer, unless the atlases' structures overlap."""
        layers = []
        for case, scores in self.layers():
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
        rows = [row for case, scores in self.layers() for row in assess(case, scores, names, fits)]
        rows.sort(key=lambda row: (not row["review"], row["estimated_dice"] or 0, row["label"]))
        return {"fits": fits, "structures": rows}

    def layers(self) -> list[tuple[Case, LabelScores]]:
        return list(zip(self.prepared.cases, self.scores, strict=True))

    def probability(self, label: int, layer: int | None = None) -> Volume:
        """The probability of one label, in the given layer or else the first that has it."""
        for case, scores in self.layers() if layer is None else [self.layers()[layer]]:
            for code in np.flatnonzero(case.values == label).tolist():
                return Volume(scores.probability(code), case.grid).on(self.prepared.grid, int(label == 0))
        raise KeyError(f"no atlas has label {label}")

    def map(self, name: str) -> Volume:
        """A by-product that was asked for; of several layers, the largest value."""
        maps = [Volume(scores.map(name), case.grid).on(self.prepared.grid) for case, scores in self.layers()]
        return Volume(np.maximum.reduce([volume.array for volume in maps]), self.prepared.grid)


def run(prepared: Prepared, recipe: Recipe) -> Result:
    misfit = next(filter(None, (Survey(case).misfit() for case in prepared.cases)), None)
    if misfit:
        log.warning(
            "THE ATLASES DO NOT FIT THIS TARGET: %s. Do not use the result; check the registration.", misfit
        )
    return Result(prepared, [score_case(case, recipe) for case in prepared.cases], misfit)


def score_case(case: Case, recipe: Recipe, scores: LabelScores | None = None) -> LabelScores:
    """Run a recipe's stages, from `scores` if it has no method. Recipes that start alike share that work."""
    if recipe.select and recipe.select < len(case.names):
        everyone, count = case, recipe.select
        case = case.shared(("select", count), lambda: everyone.with_atlases(most_similar(everyone, count)))
    history: tuple[Any, ...] = (scores,)
    for stage in recipe.stages:
        settings = recipe.settings(stage)
        history += (stage.name, *settings.items())
        scores = case.shared(history, lambda: _run_stage(stage, settings, case, scores))  # noqa: B023
    assert scores is not None
    return replace(
        scores,
        details={
            "atlases_used": sorted(case.names),
            "disputed_voxels": case.region.voxels.size,
            **scores.details,
        },
    )


def _run_stage(
    stage: Stage, settings: Mapping[str, Any], case: Case, before: LabelScores | None
) -> LabelScores:
    arguments = (case,) if stage.name in METHODS else (before, case)
    after = constrain(stage.load()(*arguments, **stage.fixed, **settings), case)
    if before is None:
        return after
    return replace(after, details={**before.details, **after.details}, maps={**before.maps, **after.maps})
