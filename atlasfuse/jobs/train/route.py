"""Chooses how a target reaches the atlases: the quickest way that loses nothing on the held-out scans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from atlasfuse.core.library import Library
from atlasfuse.core.structures import Atlas
from atlasfuse.io.store import remembered
from atlasfuse.jobs.train.trials import Trial
from atlasfuse.jobs.train.workshop import Workshop
from atlasfuse.pipeline.template import DIRECT, ROUTES, fit_template
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment

_LOSS = 0.003  # of mean Dice: what a quicker way may cost, with its standard error added


def plain_dice(shop: Workshop, atlas: Atlas) -> dict[int, float]:
    """Of each structure, from `segment` with the other atlases as a plain set. Empty if that fails."""

    def compute() -> Mapping[str, Any]:
        dice = trial.dice if (trial := Trial.of(shop, atlas, None)) else {}
        return {"labels": np.array([*dice], int), "dice": np.array([*dice.values()])}

    key = "plain", shop.keys[atlas.name], shop.keys_of(shop.without([atlas]))
    found = remembered(shop.folder, key, compute)
    return dict(zip(found["labels"].tolist(), found["dice"].tolist(), strict=True))


def choose_route(
    shop: Workshop, draft: Library, plain: Mapping[Atlas, Mapping[int, float]]
) -> tuple[Library, list[Trial]]:
    """The library with its route, and the held-out scans as its atlases label them by that route."""
    if not plain:
        return draft, []
    fits = [fit_template(Scan.of(atlas.images), draft, Alignment(shop.folder)) for atlas in plain]
    usual = {**draft.facts["template"], "similarity": float(np.median([fit.similarity for fit in fits]))}
    for route in ROUTES if len(plain) > 1 else [DIRECT]:  # one scan cannot show that nothing is lost
        library = replace(draft, facts={**draft.facts, "template": {**usual, "route": route}})
        trials, losses = [], []
        for atlas, dice in plain.items():
            if trial := Trial.of(shop, atlas, library):
                trials.append(trial)
            losses.append(_mean(dice) - _mean(trial.dice if trial else {}))
            if route != DIRECT and sum(losses) > 2 * _LOSS * len(plain):  # the rest will hardly make it good
                break
        if len(losses) == len(plain) and _harmless(losses):
            break
    return library, trials


def _harmless(losses: Sequence[float]) -> bool:
    return len(losses) > 1 and bool(np.mean(losses) + np.std(losses, ddof=1) / len(losses) ** 0.5 < _LOSS)


def _mean(dice: Mapping[int, float]) -> float:
    return float(np.mean([*dice.values()] or [0]))
