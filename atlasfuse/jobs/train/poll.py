"""The prior of a guided network: every atlas's labels on the template, and those of its mirror image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasfuse.core.library import Part
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array
from atlasfuse.jobs.train.route import template_fits
from atlasfuse.jobs.train.template import Template
from atlasfuse.learn import network
from atlasfuse.learn.network.prior import tallied
from atlasfuse.pipeline.registration import register_all
from atlasfuse.pipeline.template import stored_transform
from atlasfuse.register.mirror import mirrored
from atlasfuse.register.settings import Alignment
from atlasfuse.register.transform import Transform, cells, whole


@dataclass(frozen=True, eq=False)
class Poll:
    template: Template
    plan: network.Plan
    scans: Mapping[Atlas, network.Scan]

    def tally(self, atlases: Sequence[Atlas]) -> Part:
        ballots = [own for atlas in atlases for own in self._ballots.get(atlas, ())]
        nobody = [np.zeros((1, *self._shape), CODE)] * len(self.plan.classes)
        groups = [np.array(each) for each in zip(*ballots, strict=True)]
        return tallied(groups or nobody, np.linalg.inv(cells(self._cell)))

    def prior_for(self, atlas: Atlas, atlases: Sequence[Atlas]) -> network.Prior:
        """As it would be if this atlas were a target: from other people's labels."""
        others = [each for each in atlases if each.subject != atlas.subject]
        return network.Prior(self.tally(others), self.placements[atlas])

    @cached_property
    def placements(self) -> dict[Atlas, Transform]:
        """To the template, from each atlas that fits it."""
        library, shop = self.template.library, self.template.shop
        atlases = [atlas for atlas in self.scans if stored_transform(library, atlas)]
        fits = template_fits(shop, library, atlases)
        return {atlas: fit.transform for atlas, fit in zip(atlases, fits, strict=True) if fit.similarity}

    @cached_property
    def _cell(self) -> Array:
        return np.minimum(self.plan.cell(self.template.scan.spacing.tolist()), self.template.scan.grid.shape)

    @cached_property
    def _shape(self) -> list[int]:
        return np.ceil(self.template.scan.grid.shape / self._cell).astype(int).tolist()

    @cached_property
    def _ballots(self) -> dict[Atlas, list[list[Array]]]:
        """Each group's codes on the cells: of the atlas and of its mirror image, if they fit."""
        shop, atlases = self.template.shop, [*self.placements]
        transforms = {atlas: [stored_transform(self.template.library, atlas)] for atlas in atlases}
        if self.plan.mirror:
            images, alignment = [*map(mirrored, atlases)], Alignment(shop.folder)
            found = register_all(self.template.scan, images, alignment, None, shop.workers)
            for atlas, each in zip(atlases, found, strict=True):
                transforms[atlas].append(each.final.transform if each.final else None)

        def ballots(atlas: Atlas) -> list[list[Array]]:
            return [
                self._ballot(self.scans[atlas], own, bool(n))
                for n, own in enumerate(transforms[atlas])
                if own
            ]

        return dict(zip(atlases, shop.workers.map(ballots, atlases), strict=True))

    def _ballot(self, scan: network.Scan, transform: Transform, mirror: bool) -> list[Array]:
        ballot = []
        for group in range(len(self.plan.classes)):
            codes = scan.code_map(group)
            codes = np.zeros((1, 1, 1), CODE) if codes is None else np.where(codes == ABSTAIN, CODE(0), codes)
            if mirror and self.plan.mirror:
                codes = np.array(self.plan.mirror[group], CODE)[codes[..., ::-1]]
            ballot.append(transform.after(cells(self._cell)).labels(codes, whole(self._shape)))
        return ballot
