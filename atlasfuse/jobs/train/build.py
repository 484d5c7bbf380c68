"""The steps of `train`, in order, from stored atlases to a library and its report."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from atlasfuse.core.library import Library, Part
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import log
from atlasfuse.jobs.train.network import FIRST_SHARE, Course
from atlasfuse.jobs.train.route import plain_dice, quickest_route, template_fits, with_template
from atlasfuse.jobs.train.template import Template
from atlasfuse.jobs.train.trials import Trial, held_out
from atlasfuse.jobs.train.workshop import Training, Workshop
from atlasfuse.learn.library.rule import EVEN, Outcome, learn_normal, learn_weights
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
        if spared:
            log.info("Holding out %s.", ", ".join(sorted(atlas.name for atlas in spared)))
        plain = {atlas: dice for atlas in spared if (dice := plain_dice(shop, atlas))}
        draft, course = self._draft(template, spared, kept, facts), None
        if self.training.network and (plain or (kept and kept.facts["network"])):
            course = Course(shop, self.training, template, sound, kept.facts["network"] if kept else None)
        if course and not kept:
            log.info("Training the network on %d atlases.", len(shop.without(spared)))
            parts = course.stage(shop.without(spared), FIRST_SHARE, self._seconds(FIRST_SHARE), None)
            draft = self._weighted(
                _with(draft, parts, network=course.facts), dict.fromkeys(shop.structures, EVEN)
            )
        draft, records = self._tried(draft, plain, fresh=not kept)
        records = [*(kept.facts["trials"] if kept else ()), *records]
        normal = learn_normal([*map(_outcomes, records)], [*shop.structures])
        structures = [own | dict(normal[own["label"]]) for own in draft.facts["structures"]]
        models = template.auto_models(shop.atlases) if draft.facts["network"] else {}
        library = _with(draft, template.parts | models, structures=structures, trials=records)
        # A network without weight would gain none by training on, for nothing would be left to try it on.
        if course and len(known) < len(shop.atlases) and any(own["weight"] for own in structures):
            log.info("Training the network on all atlases.")
            share = FIRST_SHARE if kept else 1 - FIRST_SHARE
            library = _with(library, course.stage(sound, share, self._seconds(1), draft.parts["network"]))
        before = kept.facts["doubts"] if kept else {}
        return _with(library, {}, doubts=before | self._doubts(template, library, known))

    def _draft(
        self, template: Template, spared: Sequence[Atlas], kept: Library | None, facts: Mapping[str, Any]
    ) -> Library:
        """A library that has not learnt from the spared scans, and whose estimates have no offset."""
        shop, networked = self.shop, self.training.network or (kept and kept.facts["network"])
        models = template.auto_models(shop.without(spared)) if spared and networked else {}
        draft = _with(template.library, models, **facts, hounsfield=template.prepared.cases[0].hounsfield)
        if kept:
            parts = {name: kept.parts[name] for name in ("network", "prior") if name in kept.parts}
            draft = _with(draft, parts, template=kept.facts["template"], network=kept.facts["network"])
            return self._weighted(draft, {own["label"]: own["weight"] for own in kept.facts["structures"]})
        # A scan would be too easy to register to a mean that it is part of.
        draft = _with(draft, {"template": template.mean(shop.without(spared))}, network=None)
        similarity = float(np.median([fit.similarity for fit in template_fits(shop, draft, spared)] or [0]))
        return self._weighted(with_template(draft, route=DIRECT, similarity=similarity), {})

    def _weighted(self, draft: Library, weights: Mapping[int, float]) -> Library:
        structures = self.shop.structures.items()
        rows = [{"label": v, "name": own.name, "weight": weights.get(v, 0.0)} for v, own in structures]
        return _with(draft, {}, structures=rows)

    def _tried(
        self, draft: Library, plain: Mapping[Atlas, Mapping[int, float]], *, fresh: bool
    ) -> tuple[Library, Rows]:
        """The held-out scans' records. For a fresh library they also decide the weights and the route."""

        def tried(library: Library) -> list[Trial]:
            return [trial for atlas in plain if (trial := Trial.of(self.shop, atlas, library))]

        trials: Sequence[Trial] = tried(draft)
        if fresh and draft.facts["network"]:
            weights = learn_weights([trial.outcomes for trial in trials], [*self.shop.structures])
            if not all(weights.values()):
                trials = tried(draft := self._weighted(draft, weights))
        if fresh:
            draft, trials = quickest_route(self.shop, draft, trials)
        self.samples += [Sample(trial.atlas, trial.segmentation, trial.dice) for trial in trials]
        return draft, [trial.record(self.shop, plain[trial.atlas]) for trial in trials]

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
                    Sample(atlas, trial.segmentation, {v: trial.dice[v] for v in wrong}, True)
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
