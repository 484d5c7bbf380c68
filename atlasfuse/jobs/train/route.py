"""Chooses how a target reaches the atlases: the quickest way that costs the held-out scans little Dice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from atlasfuse.core.library import Library
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import log
from atlasfuse.io.store import remembered
from atlasfuse.jobs.train.trials import Trial
from atlasfuse.jobs.train.workshop import Workshop
from atlasfuse.pipeline.template import ROUTES, fit_template, template_pair
from atlasfuse.register.pair import Fit
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment

_LOSS = 0.004  # of mean Dice: what a quicker way may cost, with its standard error added
_SOON_REGISTERED = 1_000_000  # voxels of all atlases: a second's work, which is not worth any Dice


def plain_dice(shop: Workshop, atlas: Atlas) -> dict[int, float]:
    """Of each structure, from `segment` with the other atlases as a plain set. Empty if that fails."""

    def compute() -> Mapping[str, Any]:
        dice = trial.dice if (trial := Trial.of(shop, atlas, None)) else {}
        return {"labels": np.array([*dice], int), "dice": np.array([*dice.values()])}

    key = "plain", shop.keys[atlas.name], shop.keys_of(shop.without([atlas]))
    found = remembered(shop.folder, key, compute)
    return dict(zip(found["labels"].tolist(), found["dice"].tolist(), strict=True))


def with_template(draft: Library, **facts: Any) -> Library:
    return replace(draft, facts={**draft.facts, "template": {**draft.facts["template"], **facts}})


def template_fits(shop: Workshop, library: Library, atlases: Sequence[Atlas]) -> list[Fit]:
    """Of each atlas as a target."""

    def fit(atlas: Atlas) -> Fit:
        pair = template_pair(Scan.of(atlas.images, atlas.coverage), library)
        return fit_template(pair, library, Alignment(shop.folder))

    return shop.workers.map(fit, atlases, "Placing scans on the template")


def quickest_route(
    shop: Workshop, draft: Library, direct: Sequence[Trial]
) -> tuple[Library, Sequence[Trial]]:
    """The library with its route, and the scans of the `direct` trials as it labels them."""
    voxels = len(shop.atlases) * draft.parts["template"]["image"].size
    if voxels < _SOON_REGISTERED or len(direct) < 2:  # one scan cannot show that nothing is lost
        return draft, direct
    for route in ROUTES[:-1]:
        library, trials, losses = with_template(draft, route=route), [], []
        for best in direct:
            if not (trial := Trial.of(shop, best.atlas, library)):
                break
            trials.append(trial)
            losses.append(_mean(best.dice) - _mean(trial.dice))
            if sum(losses) > 2 * _LOSS * len(direct):  # the rest will hardly make it good
                break
        log.debug("Route %s loses %s.", route, np.round(losses, 4))
        if len(losses) == len(direct) and _harmless(losses):
            return library, trials
    return draft, direct


def _harmless(losses: Sequence[float]) -> bool:
    return len(losses) > 1 and bool(np.mean(losses) + np.std(losses, ddof=1) / len(losses) ** 0.5 < _LOSS)


def _mean(dice: Mapping[int, float]) -> float:
    return float(np.mean([*dice.values()] or [0]))
