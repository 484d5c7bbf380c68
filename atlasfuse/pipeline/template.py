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
COMPOSED, ADJUSTED, REFINED, DIRECT = ROUTES = "composed", "adjusted", "refined", "direct"
_ADJUSTED_ACROSS = 100  # voxels across the structures; the fusion's own search does what is finer
_OF_USUAL = 0.85  # of the held-out scans' similarity to the template, for a target to go by it
_OF_OTHERS = 0.7  # of the median atlas's similarity, for a refinement to stand


def transform_part(transform: Transform) -> Part:
    return {**vars(transform), "shifts": transform.shifts.astype(np.float16)}


def stored_transform(library: Library, atlas: Atlas) -> Transform | None:
    """From the template to an atlas."""
    part = library.parts.get(f"transform-{library.keys.get(atlas.name)}")
    return Transform(part["matrix"], part["shifts"].astype(np.float32), part["lattice"]) if part else None


def _frame(library: Library) -> Atlas:
    """The template lies on the grid of this atlas, whose labels say where it matters."""
    return next(
        each for each in library.atlases if library.keys[each.name] == library.facts["template"]["atlas"]
    )


def template_scan(library: Library) -> Scan:
    image = library.parts["template"]["image"]
    return Scan(_frame(library).images[0].grid.canonical(), lambda: image.astype(np.float32))


def template_pair(target: Scan, library: Library) -> Pair:
    scan = template_scan(library)
    zone = Zone.of(_frame(library).labels.read(), scan)
    assert zone
    return Pair(target, scan, zone)


def fit_template(pair: Pair, library: Library, alignment: Alignment) -> Fit:
    target, zone, atlas = pair.target, pair.zone, _frame(library)

    def compute() -> Fit:
        placed, stripped = pair.place().transform, without_erased(Scan.of(atlas.images, atlas.coverage), zone)
        if stripped and not erased_too(target, zone, placed):
            return FAILED  # the outline of stripped atlases would settle on the target's skin
        return pair.deform(pair.settle(placed.matrix).transform, alignment.resolution)

    key = library.keys[atlas.name], alignment.resolution
    return remembered(alignment.work, lambda: (target.digest, pair.atlas.digest, key), compute)


def register_library(
    target: Scan,
    atlases: Sequence[Atlas],
    library: Library | None,
    alignment: Alignment,
    select: int | None,
    workers: Workers,
) -> tuple[list[Registration], Transform | None]:
    """As `register_all`, which takes over wherever the template does not serve.

    Also the transform to the template, if that was sought and the target is like it.
    """
    direct = library is None or select or library.facts["template"]["route"] == DIRECT
    if library is None or (direct and "prior" not in library.parts):
        return register_all(target, atlases, alignment, select, workers), None
    facts, pair = library.facts["template"], template_pair(target, library)
    fit = fit_template(pair, library, alignment)
    if fit.similarity <= _OF_USUAL * facts["similarity"] or min(fit.polarities) < SAME:
        log.info("The target is unlike the library's template, so each atlas is registered to it anew.")
        return register_all(target, atlases, alignment, select, workers), None
    if direct:
        return register_all(target, atlases, alignment, select, workers), fit.transform
    # Other anatomy shows in the similarity before deformation.
    route, before = facts["route"], pair.similarity(Transform(fit.transform.matrix))
    del pair

    def follow(atlas: Atlas) -> Registration:
        each = Registration(atlas, Scan.of(atlas.images, atlas.coverage))
        each.zone, onward = Zone.of(atlas.labels.read(), each.scan), stored_transform(library, atlas)
        if not each.zone or not onward:
            return each
        each.digest, start = library.keys[atlas.name], fit.transform.followed_by(onward)
        each.affine, each.final = Fit(Transform(start.matrix), before), replace(fit, transform=start)
        if route != COMPOSED:
            own = Pair(target, each.scan, each.zone)
            steps = route, each.digest, each.zone.digest, start.matrix.tolist(), fit.similarity
            each.final = remembered(
                alignment.work,
                lambda: (target.digest, steps, alignment.resolution),
                lambda: _closer(own, start, route, alignment.resolution),
            )
            each.release()
        return each

    everyone = workers.map(follow, atlases, "Following the template")
    bound = _OF_OTHERS * np.median([each.final.similarity for each in everyone if each.final] or [0])
    lost = [each.atlas for each in everyone if not each.final or each.final.similarity < bound]
    again = (
        {each.atlas: each for each in register_all(target, lost, alignment, None, workers)} if lost else {}
    )
    return [again.get(each.atlas, each) for each in everyone], fit.transform


def _closer(pair: Pair, start: Transform, route: str, resolution: float | None) -> Fit:
    if route == REFINED:
        return pair.deform(start, resolution)
    return pair.refine(start, resolution or pair.zone.size / _ADJUSTED_ACROSS, levels=2)
