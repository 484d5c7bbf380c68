"""Held-out scans: each goes through the one flow as a target, and is then compared with its labels."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.layers import label_map
from atlasfuse.core.library import Library
from atlasfuse.core.scores import CODE
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.columns import rounded
from atlasfuse.evaluate.metrics import measure
from atlasfuse.jobs.train.workshop import Workshop, silence
from atlasfuse.learn.library.rule import Outcome
from atlasfuse.pipeline.result import Result
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment

FEWEST_PEOPLE = 4  # to spare one for a trial
_MOST_HELD_OUT = 6
_DISTANCES = "hd95", "assd"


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
    """One atlas, labelled from those of other people. It keeps none of the flow's large arrays."""

    atlas: Atlas
    segmentation: Segmentation
    dice: Mapping[int, float]
    outcomes: Sequence[Outcome]
    network: Mapping[int, float]  # its Dice alone

    @classmethod
    def of(cls, shop: Workshop, atlas: Atlas, library: Library | None) -> Trial | None:
        """Without a library, as a plain set does it. None if the flow refuses it."""
        job = Job(replace(shop.leaving_out(atlas), library=library), shop.workers, Alignment(shop.folder))
        try:
            with silence():
                marks = _Marks(shop, atlas, run(job, Recipe(), force=True))
        except AtlasfuseError as error:
            log.warning("Atlas %s could not be labelled from the others: %s", atlas.name, error)
            return None
        outcomes = marks.outcomes() if library else []
        return cls(atlas, marks.result.segmentation, marks.dice, outcomes, marks.dice_of("network"))

    def record(self, shop: Workshop, plain: Mapping[int, float]) -> dict[str, Any]:
        """Each structure's outcome, its distances in mm, and the Dice of the network and of a plain set."""
        outcomes = {each.label: each for each in self.outcomes}
        measured = {
            each.label: each.values for each in measure(self.segmentation, shop.segmentations[self.atlas])
        }

        def row(label: int) -> dict[str, Any]:
            distances = {
                name: measured[label][name] if label in self.dice else math.nan for name in _DISTANCES
            }
            return (
                asdict(outcomes.get(label, Outcome(label, None)))
                | {"network": self.network.get(label), "plain": plain.get(label)}
                | {name: rounded(mm) if math.isfinite(mm) else None for name, mm in distances.items()}
            )

        return {"atlas": shop.keys[self.atlas.name], "structures": [*map(row, sorted({*outcomes, *plain}))]}


@dataclass(frozen=True, eq=False)
class _Marks:
    """Compares a result with the atlas's own labels."""

    shop: Workshop
    atlas: Atlas
    result: Result

    @property
    def truth(self) -> Segmentation:
        return self.shop.segmentations[self.atlas]

    @cached_property
    def dice(self) -> dict[int, float]:
        return self.dice_of(None)

    def dice_of(self, part: str | None) -> dict[int, float]:
        """Of each structure that the atlas has, or that it speaks against and the result invents.

        A `part` is "atlases" or "network", for what that gives alone.
        """
        found = {}
        for (case, own), (codes, sizes) in zip(self.result.groups(), self._true_codes, strict=True):
            if part == "network" and part not in own.maps:
                continue
            labels = own.map(part) if part and part in own.maps else own.code_map()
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

    def outcomes(self) -> list[Outcome]:
        estimates = {row["label"]: row["estimated_dice"] for row in self.result.quality["structures"]}
        rows = [row for scores in self.result.scores for row in scores.details.get("network", ())]
        agreements, alone = {row["label"]: row["agreement"] for row in rows}, self.dice_of("atlases")
        return [
            Outcome(
                label, self.dice.get(label), alone.get(label), agreements.get(label), estimates.get(label)
            )
            for label in sorted({*self.dice, *alone})
        ]
