"""What a library, and a user's own network, add to the scoring of each case."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.library import Library, Part
from atlasfuse.core.naming import matching
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.volume import Array, Volume, union_box
from atlasfuse.errors import log
from atlasfuse.io.library_scans import open_grid
from atlasfuse.learn.library.panel import Opinion, Panel, opinion_on
from atlasfuse.learn.network import Model, Plan, Prior, predict
from atlasfuse.pipeline.prepare import Prepared
from atlasfuse.quality.calibration import Calibration
from atlasfuse.register.channels import check_channel_order
from atlasfuse.register.transform import Transform, start_of

_OF_USUAL = 0.6  # of the usual agreement with the atlases, over all structures, for the network to count
_SOON_LEARNT = 20_000  # disputed voxels, which take under a second
_INFORMED = 1.5  # times its weight, for a network whose opinion holds the atlases' already


@dataclass(frozen=True, eq=False)
class Advice:
    """A library's, for one case."""

    case: Case
    model: Part | None  # what `auto` learnt
    learnt: Sequence[Mapping[str, float]]  # by code: the network's weight, and what is normal
    # Given the atlases' scores: the network's opinion on each of its groups.
    network: Callable[[LabelScores], Sequence[Opinion]] = lambda _: ()
    informed: bool = False  # does it take those scores into account?

    def column(self, name: str, missing: float = np.nan) -> Array:
        return np.array([own.get(name, missing) for own in self.learnt])

    def combined(self, scores: LabelScores) -> LabelScores:
        """The atlases' scores with the network's. Their agreement goes into the details."""
        if not (opinions := self.network(scores)):
            return scores
        panel = Panel(self.case, scores, opinions)
        agreement, usual, weights = panel.agreement(), self.column("agreement"), self.column("weight", 0)
        seen = np.isfinite(agreement + usual)
        if seen.any() and agreement[seen].mean() < _OF_USUAL * usual[seen].mean():
            log.warning(
                "The library's network is not used: it agrees with the atlases with Dice %.2f, where %.2f is "
                "usual. Check that this scan is of the kind that it was trained on.",
                agreement[seen].mean(),
                usual[seen].mean(),
            )
            return scores
        decided, expected = panel.decided(weights * (_INFORMED if self.informed else 1))
        columns = (each.round(4).tolist() for each in (self.case.values, weights, agreement, expected))
        rows = [
            {"label": label, "weight": weight, "agreement": None if np.isnan(dice) else dice, "expected": own}
            for label, weight, dice, own in zip(*columns, strict=True)
        ]
        parts = {"atlases": scores.code_map, "network": panel.alone}
        return replace(decided, details={**scores.details, "network": rows[1:]}, maps=parts)

    def calibration(self, details: Mapping[str, Any]) -> Calibration | None:
        """None if the result was not made as the held-out ones were."""
        usual = self.column("agreement")
        if "network" not in details and np.isfinite(usual).any():
            return None
        rows: list[Mapping[str, float]] = [{}, *details.get("network", [{}] * (usual.size - 1))]
        agreement, expected = (
            np.array([r.get(name) for r in rows], float) for name in ("agreement", "expected")
        )
        return Calibration(agreement, expected, usual, self.column("offset", 0))


def with_matching_channels(inputs: Inputs) -> Inputs:
    """Refuse channels in the wrong order. With only some of its channels, a library is a plain set."""
    assert inputs.library
    first, given = inputs.library.atlases[0], inputs.library.facts["channels"]
    if len(inputs.atlases[0].images) != len(given):
        log.warning("Not all of the library's channels are given, so only its atlases are used.")
        return replace(inputs, library=None)
    # The stored channels share a grid, and only the grids that they came on tell them apart.
    images = tuple(
        replace(image, grid=open_grid(own)) for image, own in zip(first.images, given, strict=True)
    )
    check_channel_order(inputs.target, images)
    return inputs


def advise(library: Library, inputs: Inputs, prepared: Prepared) -> list[Advice]:
    """For each of the prepared cases."""
    labels = _present_labels(library, inputs, prepared)
    learnt = {labels[own["label"]]: own for own in library.facts["structures"] if own["label"] in labels}
    advice = [
        Advice(case, None, [learnt.get(v, {}) for v in case.values.tolist()]) for case in prepared.cases
    ]
    if prepared.cases[0].hounsfield != library.facts["hounsfield"] or _other_contrast(prepared):
        log.warning("The target has another contrast than the library, so only its atlases are used.")
        return [Advice(case, None, [{}] * case.values.size) for case in prepared.cases]
    if not any(own.get("weight") for own in learnt.values()):
        return advice
    if "prior" in library.parts and not prepared.placement:
        log.warning("The library's network is not used, for the target is unlike the library's template.")
        return advice
    # `auto` does better when it learns on the target itself. Beside a network, that pays only if it is quick.
    advice = [
        replace(each, model=_auto_model(library, labels, each.case))
        if each.case.region.voxels.size > _SOON_LEARNT
        else each
        for each in advice
    ]
    network = _Network(library, labels, [source.read() for source in inputs.target], prepared)
    if "prior" in library.parts and len(advice) == len(network.values) == 1:
        return [replace(advice[0], network=network.informed, informed=True)]
    return [replace(each, network=partial(network.unaided, each.case)) for each in advice]


class _Network:
    """A library's, on one target. `labels` takes the library's values to those of the cases."""

    def __init__(
        self, library: Library, labels: Mapping[int, int], channels: Sequence[Volume], prepared: Prepared
    ) -> None:
        facts, whole = library.facts["network"], channels[0].grid.canonical()
        self.channels, self.case = channels, prepared.cases[0]
        self.box = union_box(case.grid.box_in(whole) for case in prepared.cases)
        self.grid = whole.crop(self.box)
        self.model = Model(Plan.from_json(facts["plan"]), library.parts["network"])
        self.values = [[0, *(labels.get(label, 0) for label in group)] for group in facts["groups"]]
        placement = prepared.placement if self.model.plan.guided else None
        self.prior = Prior(library.parts["prior"], Transform(**placement)) if placement else None

    def unaided(self, case: Case, _: LabelScores) -> list[Opinion]:
        return self._opinions(case, self._alone)

    def informed(self, scores: LabelScores) -> list[Opinion]:
        """For the only case: atlases that were registered to the target know more than the template does."""
        assert self.prior
        case, values = self.case, self.values[0]
        codes = np.array([values.index(v) if v in values else 0 for v in case.values.tolist()], CODE)
        cell = np.rint(self.model.plan.cell(case.spacing)).astype(int)
        return self._opinions(case, self._predict(self.prior.joined(scores, codes, start_of(self.box), cell)))

    @cached_property
    def _alone(self) -> list[LabelScores]:
        return self._predict(self.prior)

    def _predict(self, prior: Prior | None) -> list[LabelScores]:
        return predict(self.model, self.channels, self.case.workers, self.box, prior)

    def _opinions(self, case: Case, groups: Sequence[LabelScores]) -> list[Opinion]:
        pairs = zip(groups, self.values, strict=True)
        return [*filter(None, (opinion_on(case, scores, self.grid, values) for scores, values in pairs))]


def _present_labels(library: Library, inputs: Inputs, prepared: Prepared) -> dict[int, int]:
    """The value that each of the library's labels has now: a label table may renumber named structures."""
    structures = library.facts["structures"]
    if not prepared.named:
        return {own["label"]: own["label"] for own in structures}
    names = {label: own.name for label, own in prepared.structures.items()}
    key = matching([[own["name"] for own in structures], names.values()], inputs.aliases)
    now = {key(name): label for label, name in names.items()}
    return {own["label"]: now[name] for own in structures if (name := key(own["name"])) in now}


def _auto_model(library: Library, labels: Mapping[int, int], case: Case) -> Part | None:
    """That of the group with most of the case's structures. None if there is none, so that `auto` learns."""
    models = [dict(part) for name, part in sorted(library.parts.items()) if name.startswith("auto-")]
    known = [[0, *(labels.get(label, -1) for label in model.pop("values")[1:].tolist())] for model in models]
    shared = [np.isin(case.values[1:], values).sum() for values in known]
    if not any(shared):
        return None
    model, values = models[np.argmax(shared)], known[np.argmax(shared)]
    codes = [values.index(value) if value in values else 1 for value in case.values.tolist()]
    return model and model | {"identities": model["identities"][codes]}


def _other_contrast(prepared: Prepared) -> bool:
    """Registration finds that out, and gives such atlases the target's contrast."""
    found = [
        any(a["other_contrast"]) for a in prepared.notes["registration"]["atlases"] if a["other_contrast"]
    ]
    return 2 * sum(found) > len(found)
