"""Builds the template, and learns what can be learnt from the atlases as they lie on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.library import Library, Part
from atlasfuse.core.selection import EVERYTHING
from atlasfuse.core.structures import Atlas
from atlasfuse.fusion.voting import vote
from atlasfuse.io.store import remembered
from atlasfuse.jobs.train.workshop import Workshop, silence
from atlasfuse.learn.auto.training import fit
from atlasfuse.pipeline.align import register
from atlasfuse.pipeline.prepare import Prepared, prepare
from atlasfuse.pipeline.template import stored_transform, template_scan, transform_part
from atlasfuse.quality.agreement import Agreement, median_where
from atlasfuse.quality.extent import native_facts
from atlasfuse.quality.survey import Survey, screen
from atlasfuse.register.apply import warped_atlas
from atlasfuse.register.contrast import SAME
from atlasfuse.register.pair import Pair
from atlasfuse.register.scan import Scan
from atlasfuse.register.settings import Alignment
from atlasfuse.register.transform import whole
from atlasfuse.register.zone import Zone

_CANDIDATES = 3  # atlases that are tried as the template's frame, if the others do not fit the first
_FITTING = 0.75  # the share of them that must
_ODD = 0.7  # of the median atlas's Dice with the majority


@dataclass(frozen=True, eq=False)
class Template:
    shop: Workshop
    frame: Atlas  # on whose grid it lies
    parts: dict[str, Part]  # its image, and its transform to each atlas that could be registered
    # The transforms to the atlases from the frame's own scan. Through these they lie as they would on a
    # target, and `auto` learns better from them than from how they lie on a blurred mean.
    from_frame: dict[str, Part]

    @classmethod
    def build(cls, shop: Workshop) -> Template:
        """The mean of the atlases, registered to the most typical of them and then to their first mean."""
        tried = []
        for frame in _typical_first(shop)[:_CANDIDATES]:
            transforms = _transforms(shop, frame, shop.atlases)
            tried.append(cls(shop, frame, transforms, transforms))
            if len(tried[-1].parts) >= _FITTING * len(set(shop.keys.values())):
                break
        best = max(tried, key=lambda each: len(each.parts))
        return best._averaged()._polished(shop.atlases)._averaged()

    @classmethod
    def extend(cls, shop: Workshop, earlier: Library) -> Template:
        """The mean is kept, and only the atlases that were added are registered to it."""
        frame = next(a for a in shop.atlases if shop.keys[a.name] == earlier.facts["template"]["atlas"])
        added = [atlas for atlas in shop.atlases if shop.keys[atlas.name] not in earlier.keys.values()]
        kept = {
            name: part for name, part in earlier.parts.items() if name.startswith(("template", "transform"))
        }
        transforms = _transforms(shop, frame, shop.atlases)
        return cls(shop, frame, transforms | kept, transforms)._polished(added)

    def _averaged(self) -> Template:
        return replace(self, parts={**self.parts, "template": self.mean(self.shop.atlases)})

    def _polished(self, atlases: Sequence[Atlas]) -> Template:
        """A target is registered to the mean, so its way to an atlas is truer if that atlas was too."""

        def polish(atlas: Atlas) -> dict[str, Part]:
            scan, start = Scan.of(atlas.images, atlas.coverage), stored_transform(self.library, atlas)
            if not start or not (zone := Zone.of(atlas.labels.read(), scan)):
                return {}
            name, pair = f"transform-{self.shop.keys[atlas.name]}", Pair(self.scan, scan, zone)
            key = "polished", name, self.scan.digest
            return {
                name: remembered(self.shop.folder, key, lambda: transform_part(pair.deform(start).transform))
            }

        found = self.shop.workers.map(polish, atlases, "Registering to the mean")
        return replace(
            self, parts={**self.parts, **{name: own for each in found for name, own in each.items()}}
        )

    @cached_property
    def scan(self) -> Scan:
        return template_scan(self.library)

    @cached_property
    def library(self) -> Library:
        facts = {"template": {"atlas": self.shop.keys[self.frame.name]}}
        return Library("the library", self.shop.atlases, self.shop.keys, facts, self.parts)

    @cached_property
    def prepared(self) -> Prepared:
        """All atlases on the frame."""
        grid, library = self.frame.images[0].grid, replace(self.library, parts=self.from_frame)
        transforms = {atlas: stored_transform(library, atlas) for atlas in self.shop.atlases}
        warped = [warped_atlas(atlas, own, grid) for atlas, own in transforms.items() if own]
        return prepare(Inputs(self.frame.images, warped, selection=EVERYTHING), Recipe(), self.shop.workers)

    @cached_property
    def screened(self) -> dict[str, str]:
        """The atlases that would teach bad lessons, and why."""
        return screen([Survey.of(case) for case in self.prepared.cases])

    @cached_property
    def swapped(self) -> dict[str, str]:
        """Those with two labels exchanged, which no poor registration can explain."""
        surveys = [Survey.of(case) for case in self.prepared.cases]
        return {s.case.names[i]: reason for s in surveys for i, reason in s.swapped_atlases().items()}

    def suspects(self) -> list[Atlas]:
        """The atlases that stand out here, the worst first. They may be wrong, or only unusual."""
        shares = {a.name: 0.0 for a in self.shop.atlases if not stored_transform(self.library, a)}
        for case in self.prepared.cases:
            agreement = Agreement.of(case, vote(case, weighting="equal").code_map())
            usual = median_where(agreement.dice, agreement.voters)
            ratios = np.where(agreement.voters & (usual > 0.6), agreement.dice / usual.clip(0.6), 1)[:, 1:]
            for name, ratio in zip(case.names, ratios.min(1, initial=1).tolist(), strict=True):
                shares[name] = min(shares.get(name, 1), ratio * (name not in self.screened))
        return sorted(
            (a for a in self.shop.atlases if shares.get(a.name, 1) < _ODD), key=lambda a: shares[a.name]
        )

    def auto_models(self, atlases: Sequence[Atlas]) -> dict[str, Part]:
        """What `auto` learns from these atlases, for each group of structures."""
        names, parts = {atlas.name for atlas in atlases} - self.screened.keys(), dict[str, Part]()
        for number, case in enumerate(self.prepared.cases):
            if kept := [i for i, name in enumerate(case.names) if name in names]:
                own = case.with_atlases(kept).without_target()
                key = "auto", self.shop.keys[self.frame.name], [self.shop.keys[n] for n in own.names], number
                model = remembered(self.shop.folder, key, lambda own=own: fit(own))  # type: ignore[misc]
                parts[f"auto-{number}"] = {**model, "values": case.values}
        return parts

    def mean(self, atlases: Sequence[Atlas]) -> Part:
        """Of these atlases' images."""
        shape = self.frame.images[0].grid.canonical().shape
        total, count = np.zeros((2, len(self.frame.images), *shape), np.float32)
        for atlas in atlases:
            if transform := stored_transform(self.library, atlas):
                image = transform.image(Scan.of(atlas.images, atlas.coverage).channels, whole(shape))
                count += np.isfinite(image)
                total += np.nan_to_num(image, copy=False)
        return {"image": (total / np.where(count, count, np.float32("nan"))).astype(np.float16)}


def _transforms(shop: Workshop, frame: Atlas, atlases: Sequence[Atlas]) -> dict[str, Part]:
    """An atlas of another contrast gets none, for it would spoil the mean."""
    with silence():
        kept, _ = register(Inputs(frame.images, atlases), Alignment(shop.folder), None, shop.workers)
    return {
        f"transform-{shop.keys[each.atlas.name]}": transform_part(each.final.transform)
        for each in kept
        if each.final and min(each.final.polarities) >= SAME
    }


def _typical_first(shop: Workshop) -> list[Atlas]:
    """By how far the structures' volumes lie from their medians. A missing one counts as a factor of e."""
    facts = [
        native_facts([each], [atlas.images[0].grid], shop.workers)
        for atlas, each in shop.segmentations.items()
    ]
    logs = np.log([[own[v].volumes[0] if v in own else np.nan for v in shop.structures] for own in facts])
    gaps = np.nan_to_num(np.abs(logs - np.nanmedian(logs, 0)), nan=1) * np.isfinite(logs).mean(0)
    return [shop.atlases[i] for i in np.argsort(gaps.mean(1), kind="stable")]
