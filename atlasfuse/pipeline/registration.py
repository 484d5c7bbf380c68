"""Registers a set of atlases to one target: tries, compares, retries, selects and keeps the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high

from atlasfuse.core.layers import present_labels
from atlasfuse.core.naming import structure_key
from atlasfuse.core.structures import Atlas
from atlasfuse.pipeline.transform_cache import remembered
from atlasfuse.register.guide import Guide
from atlasfuse.register.pair import FAILED, Fit, Pair
from atlasfuse.register.scan import Scan
from atlasfuse.register.search import dwarfs
from atlasfuse.register.settings import Alignment
from atlasfuse.register.stripped import erased_too, without_erased
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

# Shares of what the better atlases reach.
_ASTRAY = 0.7  # of their agreement with the others
_FAILING = 0.62  # of their similarity
_LEAST_SIMILARITY = 0.25
_CLEARLY_BETTER = 1.15  # a factor between two similarities
_FIRMLY = 1.5  # the weight of the guide for an atlas that strays
_QUORUM = 3  # fewer atlases cannot outvote one that strays
# Of a set's median similarity after the affine step. Sound sets have from about 0.2 up, but a heart finds up
# to 0.3 in a kidney. At large, hearts have from about 0.2 up, and under 0.15 in an abdomen.
_LEAST_AFFINE, _CONVINCING_AFFINE, _LEAST_AT_LARGE = 0.14, 0.33, 0.15


@dataclass(eq=False)
class Registration:
    """What became of one atlas."""

    atlas: Atlas
    scan: Scan
    bare: Scan | None = None  # the scan without what was erased from it, which then stands in for it
    detail: float = 1
    zone: Zone | None = None
    names: frozenset[str] = frozenset()  # of its structures, if it knows them by name
    digest: str = ""
    placed: float = 0  # the similarity after a plain search, if there was one
    affine: Fit = FAILED
    guide: Guide | None = None
    final: Fit | None = None  # None if it is left out
    retried: bool = False
    mirrored: bool = False  # then its grids are in a reflected world
    failure: str | None = None

    def release(self) -> None:
        for scan in filter(None, (self.scan, self.bare)):
            scan.release()


def register_all(
    target: Scan, atlases: Sequence[Atlas], alignment: Alignment, select: int | None, workers: Workers
) -> list[Registration]:
    """The transform or the fate of every atlas. `select` keeps the most similar after the affine step."""
    everyone = [Registration(atlas, Scan.of(atlas.images, atlas.coverage)) for atlas in atlases]
    steps = _Steps(target, alignment)
    workers.map(steps.place, everyone, "Searching")
    ranked = _ranked(everyone)
    # If the target lies quite otherwise than its header says, all atlases may agree on a wrong place.
    if len(ranked) < _QUORUM or steps.place_widely(ranked[0]):
        workers.map(steps.place_widely, [each for each in ranked if not each.retried], "Searching further")
    ranked = _ranked(everyone)
    astray = _compare(target, ranked, workers)
    workers.map(lambda each: steps.settle(each, each in astray), ranked, "Affine registration")
    # An atlas that fails gives its place to the next in rank.
    while waiting := [each for each in _selected(_ranked(everyone), select) if not each.final]:
        workers.map(steps.deform, waiting, "Deformable registration")
        done = [(each, each.final.similarity) for each in everyone if each.final]
        bound = max(_LEAST_SIMILARITY, _FAILING * _yardstick([similarity for _, similarity in done]))
        for each, similarity in done:
            if similarity < bound:
                each.final = None
                each.failure = (
                    f"its similarity to the target is {similarity:.2f} at best, and {bound:.2f} is needed"
                )
    return everyone


def other_anatomy(target: Scan, kept: Sequence[Registration], tried: int) -> str | None:
    """Why the target may show something else, if it may. One atlas alone may just be odd.

    Deformation makes anything somewhat like the target, so the similarity before it is what tells.
    """
    near = median_high(each.affine.similarity for each in kept)
    if tried < 2 or near >= _CONVINCING_AFFINE:
        return None

    def at_large(each: Registration) -> float:
        assert each.zone
        found = Pair(target, each.bare or each.scan, each.zone).similarity_at_large(each.affine.transform)
        each.release()
        return found

    if near < _LEAST_AFFINE:
        where, found, needed = "before deformation", near, _LEAST_AFFINE
    else:
        where, found, needed = "around their structures", median_high(map(at_large, kept)), _LEAST_AT_LARGE
    if found >= needed:
        return None
    return (
        f"their similarity to it {where} is only {found:.2f}, and {needed} is needed. "
        "Check that they show the same part of the body"
    )


@dataclass(frozen=True)
class _Steps:
    target: Scan
    alignment: Alignment

    def place(self, each: Registration) -> None:
        segmentation = each.atlas.labels.read()
        each.zone = Zone.of(segmentation, each.scan)
        if segmentation.named:
            labels = present_labels(segmentation)
            each.names = frozenset(structure_key(segmentation.structures[label].name) for label in labels)
        if each.zone is None:
            each.failure = f"{each.atlas.labels.name} has no labels on the image"
        elif each.scan.blank:
            each.failure = f"{each.atlas.images[0].name} is blank"
        elif dwarfs(each.zone, self.target):
            each.failure = "its structures are many times the size of the whole target; check the voxel sizes"
        else:
            each.digest = each.scan.digest + each.zone.digest
            each.bare = without_erased(each.scan, each.zone)
            each.affine = self._fit(each, "place", Pair.place)
            each.placed = 0 if each.bare else each.affine.similarity
            if each.bare and erased_too(self.target, each.zone, each.affine.transform):
                each.bare, matrix = None, each.affine.transform.matrix
                each.affine = self._fit(each, "place near", lambda pair: pair.place_near(matrix))
            elif each.bare:  # with no outline to go by, its size is hard to find
                each.detail = 1.5
                each.affine = self._fit(each, "place widely", lambda pair: pair.place(widely=True))
        each.release()

    def place_widely(self, each: Registration) -> bool:
        """Whether that found a better place."""
        if each.bare:  # it was placed so at once
            return False
        found = self._fit(each, "place widely", lambda pair: pair.place(widely=True))
        if better := found.similarity > _CLEARLY_BETTER * each.affine.similarity:
            each.affine, each.retried = found, True
        return better

    def settle(self, each: Registration, astray: bool) -> None:
        if astray:
            again = self._fit(each, "follow", lambda pair: replace(pair, guidance=_FIRMLY).place(widely=True))
            each.retried = True
            if again.similarity * _CLEARLY_BETTER**2 >= each.affine.similarity:
                each.affine = again
            else:  # the images speak against the others, so its labels may be what is odd
                each.guide = None
        matrix = each.affine.transform.matrix
        each.affine = self._fit(each, ("settle", matrix.tolist()), lambda pair: pair.settle(matrix))

    def deform(self, each: Registration) -> None:
        start, resolution = each.affine.transform, self.alignment.resolution
        step = "deform", start.matrix.tolist(), resolution
        each.final = self._fit(each, step, lambda pair: pair.deform(start, resolution))

    def _fit(self, each: Registration, step: object, run: Callable[[Pair], Fit]) -> Fit:
        assert each.zone
        pair = Pair(self.target, each.bare or each.scan, each.zone, each.guide, each.detail)
        fit = remembered(
            self.alignment.work,
            lambda: (self.target.digest, each.digest, each.guide and each.guide.digest, not each.bare, step),
            lambda: run(pair),
        )
        each.release()
        return fit


def _compare(target: Scan, ranked: Sequence[Registration], workers: Workers) -> list[Registration]:
    """Give each the guide of all, and return those that agree with it too little."""
    placed = [
        (each.zone.sketch, each.affine.transform, each.affine.similarity) for each in ranked if each.zone
    ]
    if len(placed) < _QUORUM or not any(sketch.keys for sketch, _, _ in placed):  # specks miss a sketch
        return []
    guide, agreements = Guide.of(target, placed, workers)
    for each in ranked:
        each.guide = guide
    bound = _ASTRAY * _yardstick(agreements)
    return [each for each, agreement in zip(ranked, agreements, strict=True) if agreement < bound]


def _ranked(registrations: Sequence[Registration]) -> list[Registration]:
    """Those that have not failed, the most similar first, in an order that their content decides."""
    sound = [each for each in registrations if not each.failure]
    return sorted(sound, key=lambda each: (-each.affine.similarity, each.digest, each.atlas.name))


def _yardstick(values: Sequence[float]) -> float:
    """The upper quartile, which holds even if half of the atlases have failed."""
    return sorted(values, reverse=True)[len(values) // 4]


def _selected(ranked: list[Registration], count: int | None) -> list[Registration]:
    """The most similar atlases, and as many of those that contoured each named structure."""
    chosen = set(ranked[:count])
    for name in frozenset().union(*(each.names for each in ranked)):
        chosen.update([each for each in ranked if name in each.names][:count])
    return [each for each in ranked if each in chosen]
