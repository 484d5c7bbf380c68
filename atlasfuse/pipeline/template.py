"""Registers a library's atlases by way of its template: one search, and at most a refinement each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.library import Library, Part
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import log
from atlasfuse.pipeline.registration import Registration, register_all
from atlasfuse.pipeline.transform_cache import remembered
from atlasfuse.register.contrast import SAME
from atlasfuse.register.pair import FAILED, Fit, Pair
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.register.stripped import erased_too, without_erased
from atlasfuse.register.transform import Transform
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

# From the quickest to the surest. `train` takes the first that loses nothing on the held-out scans.
COMPOSED, REFINED, DIRECT = ROUTES = "composed", "refined", "direct"
_OF_USUAL = 0.85  # of the held-out scans' similarity to the template, for a target to go by it
_OF_OTHERS = 0.7  # of the median atlas's similarity, for a refinement to stand


def transform_part(transform: Transform) -> Part:
    return {**vars(transform), "shifts": transform.shifts.astype(np.float16)}


def stored_transform(library: Library, atlas: Atlas) -> Transform | None:
    """From the template to an atlas."""
    part = library.parts.get(f"transform-{library.keys.get(atlas.name)}")
    return Transform(part["matrix"], part["shifts"].astype(np.float32), part["lattice"]) if part else None


def fit_template(target: Scan, library: Library, alignment: Alignment) -> Fit:
    """The template lies on the grid of one atlas, whose labels say where it matters."""
    key = library.facts["template"]["atlas"]
    atlas = next(each for each in library.atlases if library.keys[each.name] == key)
    scan = Scan(
        atlas.images[0].grid.canonical(), lambda: library.parts["template"]["image"].astype(np.float32)
    )

    def compute() -> Fit:
        zone = Zone.of(atlas.labels.read(), scan)
        assert zone
        pair = Pair(target, scan, zone)
        placed = pair.place().transform
        if without_erased(Scan.of(atlas.images, atlas.coverage), zone) and not erased_too(
            target, zone, placed
        ):
            return FAILED  # the outline of stripped atlases would settle on the target's skin
        return pair.deform(pair.settle(placed.matrix).transform, alignment.resolution)

    return remembered(
        alignment.work, lambda: (target.digest, scan.digest, key, alignment.resolution), compute
    )


def register_library(
    target: Scan,
    atlases: Sequence[Atlas],
    library: Library | None,
    alignment: Alignment,
    select: int | None,
    workers: Workers,
) -> list[Registration]:
    """As `register_all`, which takes over wherever the template does not serve."""
    if library is None or select or library.facts["template"]["route"] == DIRECT:
        return register_all(target, atlases, alignment, select, workers)
    facts, fit = library.facts["template"], fit_template(target, library, alignment)
    if fit.similarity <= _OF_USUAL * facts["similarity"] or min(fit.polarities) < SAME:
        log.info("The target is unlike the library's template, so each atlas is registered to it anew.")
        return register_all(target, atlases, alignment, select, workers)

    def follow(atlas: Atlas) -> Registration:
        each = Registration(atlas, Scan.of(atlas.images, atlas.coverage))
        each.zone, onward = Zone.of(atlas.labels.read(), each.scan), stored_transform(library, atlas)
        if not each.zone or not onward:
            return each
        each.digest = library.keys[atlas.name]
        each.final = each.affine = replace(fit, transform=(start := fit.transform.followed_by(onward)))
        if facts["route"] == REFINED:
            pair = Pair(target, each.scan, each.zone)
            steps = each.digest, each.zone.digest, start.matrix.tolist(), fit.similarity, alignment.resolution
            each.final = remembered(
                alignment.work,
                lambda: (target.digest, steps),
                lambda: pair.deform(start, alignment.resolution),
            )
            each.scan.release()
        return each

    everyone = workers.map(follow, atlases, "Following the template")
    bound = _OF_OTHERS * np.median([each.final.similarity for each in everyone if each.final] or [0])
    lost = [each.atlas for each in everyone if not each.final or each.final.similarity < bound]
    again = (
        {each.atlas: each for each in register_all(target, lost, alignment, None, workers)} if lost else {}
    )
    return [again.get(each.atlas, each) for each in everyone]
