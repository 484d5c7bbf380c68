"""The steps of `train`, in order, from stored atlases to a library and its report."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from atlasfuse.core.library import Library, Part
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import log
from atlasfuse.jobs.train.network import FIRST_SHARE, Course
from atlasfuse.jobs.train.route import choose_route, plain_dice
from atlasfuse.jobs.train.template import Template
from atlasfuse.jobs.train.trials import Trial, held_out
from atlasfuse.jobs.train.workshop import Training, Workshop
from atlasfuse.learn.library.rule import Outcome, learn_normal, learn_weights
from atlasfuse.pipeline.template import DIRECT
from atlasfuse.report.commissioning import Sample

_MOST_SUSPECTS = 5
_WRONG = 0.2  # of Dice below the held-out scans', for a suspect's labels to look wrong
_FOR_NETWORK = 0.9, 0.2  # of the time that is left; and of the whole budget, however little that is

Rows = list[dict[str, Any]]


@dataclass(eq=False)
class Builder:
    shop: Workshop
    training: Training
    started: float  # by `time.monotonic`
    earlier: Library | None  # of some of these atlases: its template serves
    continued: bool  # and so does all else that it learnt
    samples: list[Sample] = field(default_factory=list)  # for the report's pictures

    def build(self, facts: Mapping[str, Any]) -> Library:
        shop, kept = self.shop, self.earlier if self.continued else None
        log.info("Registering the atlases to a template.")
        template = Template.extend(shop, self.earlier) if self.earlier else Template.build(shop)
        shop.undrawn.update(template.prepared.notes.get("never_drawn", {}))
        sound = [atlas for atlas in shop.atlases if atlas.name not in template.swapped]
        known = [a for a in shop.atlases if kept and shop.keys[a.name] in kept.keys.values()]
        # What an earlier library has not seen needs no first stage to be held out from.
        unseen = [atlas for atlas in shop.without(known) if atlas in sound and atlas is not template.frame]
        spared = held_out(shop, unseen, len(unseen) if kept else None)
        draft, plain, trials = self._by_atlases(template, spared, kept, facts)
        final = template.auto_models(shop.atlases)
        course = None
        if self.training.network and (trials or (kept and kept.facts["network"])):
            course = Course(shop, self.training, sound, kept.facts["network"] if kept else None)
        weights = kept.parts.get("network") if kept else None
        if course and not kept:
            log.info("Training the network on %d atlases.", len(shop.without(spared)))
            weights = course.stage(shop.without(spared), FIRST_SHARE, self._seconds(FIRST_SHARE), None)
        network = course.facts if course else kept and kept.facts["network"]
        draft = _with(draft, {"network": weights} if weights else {}, network=network)
        records = self._judged(draft, trials, plain, kept.facts["trials"] if kept else [])
        del trials
        structures = self._structures(records)
        # A network without weight would gain none by training on, for nothing would be left to try it on.
        if course and len(known) < len(shop.atlases) and any(own["weight"] for own in structures):
            log.info("Training the network on all atlases.")
            weights = course.stage(sound, FIRST_SHARE if kept else 1 - FIRST_SHARE, self._seconds(1), weights)
        parts = {**template.parts, **final, **({"network": weights} if weights else {})}
        library = _with(replace(draft, parts={}), parts, structures=structures, trials=records)
        before = kept.facts["doubts"] if kept else {}
        return _with(library, {}, doubts=before | self._doubts(template, library, known))

    def _by_atlases(
        self, template: Template, spared: Sequence[Atlas], kept: Library | None, facts: Mapping[str, Any]
    ) -> tuple[Library, dict[Atlas, dict[int, float]], list[Trial]]:
        """A library that has not learnt from the spared scans; their Dice from a plain set; their trials."""
        shop = self.shop
        if spared:
            log.info("Holding out %s.", ", ".join(sorted(atlas.name for atlas in spared)))
        draft = _with(
            template.library,
            template.auto_models(shop.without(spared)) if spared else {},
            **facts,
            hounsfield=template.prepared.cases[0].hounsfield,
            template={"atlas": shop.keys[template.frame.name], "route": DIRECT, "similarity": 0},
            structures=[{"label": label, "name": own.name} for label, own in shop.structures.items()],
        )
        plain = {atlas: dice for atlas in spared if (dice := plain_dice(shop, atlas))}
        if kept:
            draft = _with(draft, {}, template=kept.facts["template"])
            return draft, plain, [trial for atlas in plain if (trial := Trial.of(shop, atlas, draft))]
        if len(plain) > 1:  # a scan would be too easy to register to a mean that it is part of
            draft = _with(draft, {"template": template.mean(shop.without(spared))})
        draft, trials = choose_route(shop, draft, plain)
        return draft, plain, trials

    def _judged(
        self,
        draft: Library,
        trials: Sequence[Trial],
        plain: Mapping[Atlas, Mapping[int, float]],
        earlier: Rows,
    ) -> Rows:
        """Each scan is labelled with the weights that the others teach, so that its Dice is honest."""
        panels = [trial.panels(draft) for trial in trials]
        outcomes = [trial.outcomes(own) for trial, own in zip(trials, panels, strict=True)]
        records, labels = [], [*self.shop.structures]
        overall = learn_weights([*map(_outcomes, earlier), *outcomes], labels)
        for number, trial in enumerate(trials):
            others = [*map(_outcomes, earlier), *outcomes[:number], *outcomes[number + 1 :]]
            weights = learn_weights(others, labels) if others and any(overall.values()) else overall
            final = trial.weighed(panels[number], weights)
            rows = final.rows()
            missing = {"dice": None, "by_atlases": None, "hd95": None, "assd": None}
            invented = plain[trial.atlas].keys() - {own.label for own in outcomes[number]}  # by the plain set
            structures = [
                asdict(own) | rows.get(own.label, missing) | {"plain": plain[trial.atlas].get(own.label)}
                for own in (*outcomes[number], *(Outcome(label, None) for label in sorted(invented)))
            ]
            records.append({"atlas": self.shop.keys[trial.atlas.name], "structures": structures})
            self.samples.append(Sample(trial.atlas, final.result.segmentation, final.dice))
        return [*earlier, *records]

    def _structures(self, records: Rows) -> Rows:
        scans, labels = [*map(_outcomes, records)], [*self.shop.structures]
        tried = any(len(each.curve) for scan in scans for each in scan)
        weights = learn_weights(scans, labels) if tried else dict.fromkeys(labels, 0.0)
        normal = learn_normal(scans, labels, with_network=any(weights.values()))
        return [
            {"label": label, "name": own.name, "weight": weights[label], **normal[label]}
            for label, own in self.shop.structures.items()
        ]

    def _doubts(self, template: Template, library: Library, known: Sequence[Atlas]) -> dict[str, str]:
        """Why an atlas's labels look wrong, by its key. The library clears a suspect by drawing alike."""
        shop, doubts = self.shop, dict(template.swapped)
        rows = [row for trial in library.facts["trials"] for row in trial["structures"] if row["dice"]]
        usual = {
            v: np.median(own)
            for v in shop.structures
            if (own := [r["dice"] for r in rows if r["label"] == v])
        }
        suspects = [atlas for atlas in template.suspects() if atlas not in known and atlas.name not in doubts]
        for atlas in suspects[:_MOST_SUSPECTS] if usual else ():
            if not (trial := Trial.of(shop, atlas, library)):
                doubts[atlas.name] = "the other atlases cannot be registered to it"
                continue
            gaps = {label: usual[label] - dice for label, dice in trial.dice.items() if label in usual}
            # Among many small structures, one or another is far off in every scan.
            bound = _WRONG + 0.3 * (len(gaps) > 20)
            if wrong := sorted((label for label, gap in gaps.items() if gap > bound), key=lambda v: -gaps[v]):
                doubts[atlas.name] = "the library draws it otherwise: " + "; ".join(
                    f"{shop.structures[v].name or f'label {v}'} has Dice {trial.dice[v]:.2f}, "
                    f"where {usual[v]:.2f} is usual"
                    for v in wrong[:3]
                )
                self.samples.append(
                    Sample(atlas, trial.result.segmentation, {v: trial.dice[v] for v in wrong}, True)
                )
        return {shop.keys[name]: reason for name, reason in doubts.items()}

    def _seconds(self, share: float) -> float | None:
        """For a stage that is this share of the training that is left."""
        if self.training.minutes is None:
            return None
        budget = 60 * self.training.minutes
        left = budget - (time.monotonic() - self.started)
        return share * max(_FOR_NETWORK[0] * left, _FOR_NETWORK[1] * budget)


def _with(library: Library, parts: Mapping[str, Part], **facts: Any) -> Library:
    return replace(library, parts={**library.parts, **parts}, facts={**library.facts, **facts})


def _outcomes(record: Mapping[str, Any]) -> list[Outcome]:
    return [Outcome(*(row[each.name] for each in fields(Outcome))) for row in record["structures"]]
