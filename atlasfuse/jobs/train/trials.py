"""Held-out scans: each goes through the one flow as a target, and is then compared with its labels."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.layers import label_map
from atlasfuse.core.library import Library
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.metrics import measure
from atlasfuse.jobs.train.workshop import Workshop, silence
from atlasfuse.learn.library.panel import Panel
from atlasfuse.learn.library.rule import WEIGHTS, Outcome
from atlasfuse.pipeline.library import network_opinions
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment

FEWEST_PEOPLE = 4  # to spare one for a trial
_MOST_HELD_OUT = 6


def held_out(shop: Workshop, candidates: Sequence[Atlas], count: int | None = None) -> list[Atlas]:
    """Scans of a quarter of the people, such that every structure stays in some other atlas."""
    people = len({atlas.subject for atlas in shop.atlases})
    count = min(count or round(people / 4), _MOST_HELD_OUT) * (people >= FEWEST_PEOPLE)
    chosen: list[Atlas] = []
    for atlas in sorted(candidates, key=lambda a: (a.name.endswith("_mirrored"), -len(shop.present[a]))):
        others = shop.without([*chosen, atlas])
        spared = set().union(*(shop.present[each] for each in others)) == shop.structures.keys()
        if len(chosen) < count and spared and atlas.subject not in {each.subject for each in chosen}:
            chosen.append(atlas)
    return chosen


@dataclass(frozen=True, eq=False)
class Trial:
    """One atlas, labelled from those of other people."""

    shop: Workshop
    atlas: Atlas
    result: Result
    expected: Mapping[int, float] = field(default_factory=dict)  # by label, as in `Calibration`

    @classmethod
    def of(cls, shop: Workshop, atlas: Atlas, library: Library | None) -> Trial | None:
        """Without a library, as a plain set does it. None if the flow refuses it."""
        job = Job(replace(shop.leaving_out(atlas), library=library), shop.workers, Alignment(shop.folder))
        try:
            with silence():
                return cls(shop, atlas, run(job, Recipe(), force=True))
        except AtlasfuseError as error:
            log.warning("Atlas %s could not be labelled from the others: %s", atlas.name, error)
            return None

    @property
    def truth(self) -> Segmentation:
        return self.shop.segmentations[self.atlas]

    @cached_property
    def dice(self) -> dict[int, float]:
        return self.dice_of(self.result.scores)

    def dice_of(self, scores: Sequence[LabelScores]) -> dict[int, float]:
        """Of each structure that the atlas has, or that it speaks against and the scores invent."""
        found = {}
        for (case, own), (codes, sizes) in zip(
            zip(self.result.prepared.cases, scores, strict=True), self._true_codes, strict=True
        ):
            labels = own.code_map()
            drawn = np.flatnonzero(labels)
            mine, true = labels.ravel()[drawn], codes.ravel()[drawn]
            common, total = (np.bincount(each, minlength=sizes.size) for each in (mine[mine == true], mine))
            for code, label in list(enumerate(case.values.tolist()))[1:]:
                if sizes[code] or (total[code] and label not in self._undrawn):
                    found[label] = round(float(2 * common[code] / (total[code] + sizes[code])), 4)
        return found

    @cached_property
    def _undrawn(self) -> Collection[int]:
        """What the atlas lacks and does not speak against."""
        lacking = self.shop.structures.keys() - self.shop.present[self.atlas]
        never = {label for label, names in self.shop.undrawn.items() if self.atlas.name in names}
        return lacking if self.truth.named else never

    @cached_property
    def _true_codes(self) -> list[tuple[Array, Array]]:
        """For each case: the true codes in its box, and their counts in the whole scan."""
        found = []
        for case in self.result.prepared.cases:
            labels = label_map(self.truth, case.values[1:].tolist())
            sizes = np.bincount(
                np.searchsorted(case.values, labels.array.ravel()), minlength=case.values.size
            )
            found.append((np.searchsorted(case.values, labels.on(case.grid).array).astype(CODE), sizes))
        return found

    def panels(self, library: Library) -> list[Panel | None]:
        """Each case's scores, with those of the library's network if it has one."""
        if "network" not in library.parts:
            return [None] * len(self.result.scores)
        labels, channels = {v: v for v in self.shop.structures}, [image.read() for image in self.atlas.images]
        opinions = network_opinions(library, labels, channels, self.result.prepared.cases)
        groups = zip(self.result.groups(), opinions, strict=True)
        return [Panel(case, scores, own) if own else None for (case, scores), own in groups]

    def weighed(self, panels: Sequence[Panel | None], weights: Mapping[int, float]) -> Trial:
        """As a library with these weights would label it."""
        scores, expected = [*self.result.scores], dict[int, float]()
        for number, panel in enumerate(panels):
            if panel:
                labels = panel.case.values.tolist()
                decided, own = panel.decided(np.array([weights.get(label, 0) for label in labels]))
                scores[number] = replace(decided, details=scores[number].details)
                expected |= dict(zip(labels, own.round(4).tolist(), strict=True))
        return replace(self, result=replace(self.result, scores=scores), expected=expected)

    def _dice_at(self, panels: Sequence[Panel | None], weight: float) -> dict[int, float]:
        pairs = zip(self.result.scores, panels, strict=True)
        return self.dice_of([p.mixed(np.full(p.case.values.size, weight)) if p else own for own, p in pairs])

    def outcomes(self, panels: Sequence[Panel | None]) -> list[Outcome]:
        """With the Dice at each weight of the network. A structure that is rightly left empty scores 1."""
        weights = WEIGHTS if any(panels) else ()
        curves = [self._dice_at(panels, weight) for weight in weights]
        agreements = {
            label: round(dice, 4)
            for case, panel in zip(self.result.prepared.cases, panels, strict=True)
            if panel
            for label, dice in zip(case.values.tolist(), panel.agreement().tolist(), strict=True)
            if math.isfinite(dice)
        }
        return [
            Outcome(v, self.dice.get(v, 1), [curve.get(v, 1) for curve in curves], agreements.get(v))
            for v in sorted(set(self.dice).union(*curves))
        ]

    def rows(self) -> dict[int, dict[str, Any]]:
        """Each structure's Dice, its distances in mm, and the estimate of Dice that the atlases give."""
        estimates = {row["label"]: row["estimated_dice"] for row in self.result.quality["structures"]}
        measured = {each.label: each.values for each in measure(self.result.segmentation, self.truth)}
        return {
            label: {
                "dice": dice,
                "expected": self.expected.get(label),
                "by_atlases": estimates.get(label),
                **{
                    n: round(mm, 3) if math.isfinite(mm := measured[label][n]) else None
                    for n in ("hd95", "assd")
                },
            }
            for label, dice in self.dice.items()
        }
