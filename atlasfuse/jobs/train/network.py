"""Trains the library's network in stages, each of which survives a kill."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.core.layers import label_map, plan_groups, relabel
from atlasfuse.core.library import Part
from atlasfuse.core.scores import ABSTAIN, CODE
from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Volume
from atlasfuse.errors import log
from atlasfuse.io.library_scans import read_part, write_part
from atlasfuse.io.store import fingerprint, remembered
from atlasfuse.jobs.train.poll import Poll
from atlasfuse.jobs.train.template import Template
from atlasfuse.jobs.train.workshop import Training, Workshop
from atlasfuse.learn import network
from atlasfuse.runtime.workers import Workers

FIRST_SHARE = 0.4  # of the steps, for the network that goes on trial


class _Lines:
    """Progress where there is no bar, as in a cluster's log: a line for each fifth of the way."""

    def __init__(self) -> None:
        self.first: tuple[int, float] | None = None
        self.fifths = 0

    def __call__(self, _: str, done: int, total: int) -> None:
        start, then = self.first = self.first or (done, time.monotonic())
        if start < done < total and 5 * done // total > self.fifths:
            self.fifths, left = 5 * done // total, (time.monotonic() - then) * (total - done) / (done - start)
            log.info("%d%% of this stage is done, and %.1f minutes are left.", 100 * done // total, left / 60)


def label_groups(shop: Workshop) -> list[list[int]]:
    """The fewest groups of labels that overlap in no atlas."""
    groups = plan_groups([replace(each, named=False) for each in shop.segmentations.values()])
    return [list(group.labels or shop.structures) for group in groups]


@dataclass(frozen=True, eq=False)
class Course:
    shop: Workshop
    training: Training
    template: Template
    pupils: Sequence[Atlas]  # all that the network may learn from
    earlier: Mapping[str, Any] | None = None  # the facts of a network that is continued

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        if self.earlier:
            return self.earlier
        plan = network.plan([*self._scans.values()], [len(group) + 1 for group in self._groups])
        return {"groups": self._groups, "plan": plan.to_json()}

    def stage(
        self, atlases: Sequence[Atlas], share: float, seconds: float | None, start: Part | None
    ) -> dict[str, Part]:
        """The library's parts after this share of the plan's steps, or after so many seconds."""
        plan, atlases = self._plan, [a for a in atlases if a in self.pupils]
        atlases = [atlas for atlas in atlases if not plan.guided or atlas in self._poll.placements]
        before = start and [float(np.sum(array, dtype=float)) for _, array in sorted(start.items())]
        key = (
            "network",
            self.facts,
            self.shop.keys_of(atlases),
            self.shop.undrawn,
            share,
            self.training,
            before,
        )
        checkpoint = self.shop.folder / f"checkpoint-{fingerprint(key)[:32]}.npz"

        def compute() -> Part:
            return network.train(
                [self._scans[atlas] for atlas in atlases],
                plan,
                priors=[self._poll.prior_for(atlas, atlases) for atlas in atlases if plan.guided],
                steps=max(1, round(share * plan.steps)),
                seconds=seconds,
                seed=2 * self.training.seed + bool(start),
                start=network.Model(plan, start) if start else None,
                resume=read_part(checkpoint) if checkpoint.exists() else None,
                checkpoint=lambda arrays: write_part(checkpoint, arrays),
                workers=Workers(self.shop.workers.threads, self.shop.workers.progress or _Lines()),
            ).weights

        prior = {"prior": self._poll.tally(atlases)} if plan.guided else {}
        return {"network": remembered(self.shop.folder, key, compute), **prior}

    @cached_property
    def _plan(self) -> network.Plan:
        return network.Plan.from_json(self.facts["plan"])

    @cached_property
    def _poll(self) -> Poll:
        return Poll(self.template, self._plan, self._scans)

    @cached_property
    def _groups(self) -> list[list[int]]:
        return label_groups(self.shop)

    @cached_property
    def _scans(self) -> dict[Atlas, network.Scan]:
        return dict(zip(self.pupils, self.shop.workers.map(self._scan, self.pupils), strict=True))

    def _scan(self, atlas: Atlas) -> network.Scan:
        segmentation, present = self.shop.segmentations[atlas], self.shop.present[atlas]
        maps: list[Volume | None] = []
        undrawn = []
        for number, group in enumerate(self._groups):
            codes = {label: code for code, label in enumerate(group, 1)}
            lacking = [
                (number, code)
                for label, code in codes.items()
                if label not in present
                and (segmentation.named or atlas.name in self.shop.undrawn.get(label, ()))
            ]
            if len(lacking) == len(group):
                maps.append(None)
                continue
            undrawn += lacking
            own = relabel(label_map(segmentation, group), codes)
            if atlas.coverage:
                covered = atlas.coverage.read()
                own = Volume(np.where(covered.array, own.on(covered.grid).array, CODE(ABSTAIN)), covered.grid)
            maps.append(Volume(own.array.astype(CODE), own.grid))
        return network.Scan([image.read() for image in atlas.images], maps, undrawn)
