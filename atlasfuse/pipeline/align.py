"""Registers a set of atlases to one target: tries, judges, retries, selects and keeps the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import present_labels
from atlasfuse.core.naming import name_key
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError, GridError, UsageError, log
from atlasfuse.io.outputs import check_outputs
from atlasfuse.pipeline.transform_cache import cache_folder, remembered
from atlasfuse.register.apply import turn, warped_atlas
from atlasfuse.register.greedy import Greedy
from atlasfuse.register.pair import FAILED, Fit, Pair, best_fit
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.workers import Workers

# Bounds on the similarity after the affine step: a fixed one, and a share of what the better atlases reach.
DOUBTFUL = 0.4, 0.75
FAILING = 0.25, 0.6


@dataclass(eq=False)
class Registration:
    """What became of one atlas."""

    atlas: Atlas
    zone: Zone | None = None
    names: frozenset[str] = frozenset()  # of its structures, if it knows them by name
    digest: str = ""
    affine: Fit = FAILED
    final: Fit | None = None  # None if it is left out
    retried: bool = False
    failure: str | None = None

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.atlas.name,
            "status": "registered" if self.final else "failed" if self.failure else "not selected",
            "retried": self.retried,
            "affine_similarity": self.affine.similarity,
            "similarity": self.final and self.final.similarity,
        }


def align(
    inputs: Inputs, alignment: Alignment, select: int | None, workers: Workers
) -> tuple[Inputs, dict[str, Any]]:
    """The inputs with the atlases on the target's grid, and what became of each, for the provenance file."""
    for source in (inputs.mask, *(zone for _, zone in inputs.exclusions)):
        if source and inputs.target:
            source.grid.check_on(inputs.reference.grid, source.name)
    done = register(inputs.target, inputs.atlases, workers=workers, select=select, **vars(alignment))
    atlases = warped(done, inputs.reference.grid)
    return replace(inputs, atlases=atlases), describe(done, select, alignment.resolution)


def warped(registrations: Sequence[Registration], grid: Grid) -> list[Atlas]:
    return [warped_atlas(each.atlas, each.final.transform, grid) for each in registrations if each.final]


def describe(done: Sequence[Registration], select: int | None, resolution: float | None) -> dict[str, Any]:
    """For the provenance file."""
    return {"select": select, "resolution": resolution, "atlases": [each.describe() for each in done]}


def register(
    target: Sequence[Source[Volume]],
    atlases: Sequence[Atlas],
    *,
    workers: Workers,
    work: Path | None = None,
    select: int | None = None,
    resolution: float | None = None,
) -> list[Registration]:
    """The transform or the fate of every atlas. `select` keeps the most similar after the affine step."""
    _check(target, atlases, select, resolution)
    if work:
        check_outputs([cache_folder(work) / "any.npz"], [])
    scan = Scan.read(target)
    if scan.blank:
        raise AtlasfuseError(f"{target[0].name} is blank, so nothing can be registered to it.")
    everyone = [Registration(atlas) for atlas in atlases]
    with closing(Greedy()) as greedy:
        steps = _Steps(scan, greedy, work, resolution)
        workers.map(steps.align, everyone, "Affine registration")
        bound = _bound(everyone, *DOUBTFUL)
        workers.map(steps.realign, [r for r in _sound(everyone) if r.affine.similarity < bound], "Retrying")
        bound = _bound(everyone, *FAILING)
        for each in _sound(everyone):
            if each.affine.similarity < bound:
                each.failure = (
                    f"its similarity to the target is {each.affine.similarity:.2f} at best, "
                    f"and {bound:.2f} is needed"
                )
        # An atlas that fails now gives its place to the next in rank.
        while waiting := [each for each in _selected(_sound(everyone), select) if not each.final]:
            workers.map(steps.deform, waiting, "Deformable registration")
    if not _sound(everyone):
        best = max(everyone, key=lambda each: each.affine.similarity)
        raise AtlasfuseError(
            f"no atlas could be registered to {target[0].name}; of {best.atlas.name}, {best.failure}. Check "
            "that the atlases show the same part of the body, in the same kind of scan."
        )
    for each in everyone:
        if each.failure:
            log.warning(
                "Atlas %s could not be registered: %s. It is left out.", each.atlas.name, each.failure
            )
        elif (
            each.final
            and (angle := turn(each.final.transform.matrix, scan.grid, each.atlas.images[0].grid)) > 60
        ):
            log.warning(
                "Atlas %s fits only when it is turned by %.0f degrees. If its header or the target's is "
                "wrong, check that left and right are not swapped.",
                each.atlas.name,
                angle,
            )
    return everyone


@dataclass(frozen=True)
class _Steps:
    """Each step reads its atlas afresh, so that only one for each thread is in memory."""

    target: Scan
    greedy: Greedy
    work: Path | None
    resolution: float | None

    def align(self, each: Registration) -> None:
        scan, segmentation = Scan.read(each.atlas.images, each.atlas.coverage), each.atlas.labels.read()
        each.zone = Zone.of(segmentation.layers, scan)
        if segmentation.named:
            each.names = frozenset(
                name_key(segmentation.structures[v].name) for v in present_labels(segmentation)
            )
        each.digest = scan.digest
        if each.zone is None:
            each.failure = f"{each.atlas.labels.name} has no labels on the image"
        elif scan.blank:
            each.failure = f"{each.atlas.images[0].name} is blank"
        else:
            each.affine = self._fit(each, "align", Pair.align, scan)

    def realign(self, each: Registration) -> None:
        each.affine = best_fit(each.affine, self._fit(each, "realign", Pair.realign))
        each.retried = True

    def deform(self, each: Registration) -> None:
        matrix = each.affine.transform.matrix
        step = "deform", matrix.tolist(), self.resolution
        fit = self._fit(each, step, lambda pair: pair.deform(matrix, self.resolution))
        if fit.similarity:
            each.final = fit
        elif each.retried:
            each.failure = "the deformable step broke down"
        else:
            self.realign(each)

    def _fit(
        self, each: Registration, step: object, run: Callable[[Pair], Fit], scan: Scan | None = None
    ) -> Fit:
        zone, atlas = each.zone, each.atlas
        assert zone

        def compute() -> Fit:
            return run(Pair(self.target, scan or Scan.read(atlas.images, atlas.coverage), zone, self.greedy))

        return remembered(self.work, (self.target.digest, each.digest, zone.digest, step), compute)


def _sound(registrations: Sequence[Registration]) -> list[Registration]:
    return [each for each in registrations if not each.failure]


def _bound(registrations: Sequence[Registration], floor: float, share: float) -> float:
    """The better atlases are the yardstick, so that it holds even if half of them have failed."""
    ranked = sorted((each.affine.similarity for each in _sound(registrations)), reverse=True)
    return max(floor, share * ranked[len(ranked) // 4]) if ranked else floor


def _selected(registrations: list[Registration], count: int | None) -> list[Registration]:
    """The most similar atlases, and as many of those that contoured each named structure."""
    ranked = sorted(registrations, key=lambda each: (-each.affine.similarity, each.digest, each.atlas.name))
    chosen = set(ranked[:count])
    for name in frozenset().union(*(each.names for each in ranked)):
        chosen.update([each for each in ranked if name in each.names][:count])
    return [each for each in registrations if each in chosen]


def _check(
    target: Sequence[Source[Volume]], atlases: Sequence[Atlas], select: int | None, resolution: float | None
) -> None:
    """Refuse what the options and the headers show to be wrong."""
    if not target or not atlases:
        raise UsageError("registration needs --target, and --atlases SET or --atlas IMAGE LABELS.")
    if (select is not None and select < 1) or (resolution is not None and not 0 < resolution < 1000):
        raise UsageError("--select takes a count of at least 1, and --resolution a length in mm above 0.")
    flat = _flat_axes(target[0].grid)
    if len(flat) > 1:
        raise AtlasfuseError(
            f"{target[0].name} is a single row of voxels. Registration needs a 2D or 3D image."
        )
    for source in target[1:]:
        source.grid.check_on(target[0].grid, source.name, target[0].name)
    for atlas in atlases:
        if len(atlas.images) != len(target):
            raise AtlasfuseError(
                f"atlas {atlas.name} has {len(atlas.images)} image(s) and the target has {len(target)}. "
                "Registration needs the same channels for both."
            )
        first = atlas.images[0]
        if _flat_axes(first.grid) != flat:
            raise AtlasfuseError(
                f"{first.name} cannot be registered to {target[0].name}: both must be 3D, or both slices in "
                "the same plane."
            )
        for other in (*atlas.images[1:], atlas.labels, atlas.coverage):
            try:
                if other:
                    other.grid.check_on(first.grid, other.name, first.name)
            except GridError as error:
                raise AtlasfuseError(
                    f"{error.cause} The files of one atlas must share a grid; resample it."
                ) from None


def _flat_axes(grid: Grid) -> list[int]:
    return [axis for axis, size in enumerate(grid.canonical().shape) if size == 1]
