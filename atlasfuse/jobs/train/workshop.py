"""What all steps of `train` share: the settings, the stored atlases, and a folder to resume from."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import present_labels
from atlasfuse.core.selection import EVERYTHING
from atlasfuse.core.structures import Atlas, Segmentation, Structure
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.library_scans import Record, open_scan, store_scan
from atlasfuse.pipeline.labels import read_labels
from atlasfuse.pipeline.mirrors import with_mirrors
from atlasfuse.register.channels import on_shared_grids
from atlasfuse.runtime.workers import Workers


@dataclass(frozen=True)
class Training:
    """Each field is an option of `train`, and a keyword of `atlasfuse.train`."""

    minutes: float | None = None  # the time budget
    seed: int = 0
    mirror: bool = False
    network: bool = True

    def __post_init__(self) -> None:
        if self.minutes is not None and not 0 < self.minutes < 1e6:
            raise UsageError(f"--minutes: {self.minutes} is not a number above 0.")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**31:
            raise UsageError(f"--seed: {self.seed} is not a whole number from 0 to {2**31 - 1}.")


@dataclass(frozen=True, eq=False)
class Workshop:
    folder: Path
    records: Sequence[Record]  # in an order that their content decides
    workers: Workers
    # For a label, the label maps that never drew it. That shows once they lie on the template.
    undrawn: dict[int, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs, mirror: bool, folder: Path, workers: Workers) -> Workshop:
        """All later steps read the stored scans, and so see what a target will see."""
        _check(inputs.atlases)
        atlases, segmentations, _ = read_labels(_as_own_target(inputs), workers)
        if mirror:
            chosen = [_holding(atlas, each) for atlas, each in zip(atlases, segmentations, strict=True)]
            atlases = with_mirrors(replace(_as_own_target(inputs), atlases=chosen), workers)[0]
            segmentations = [atlas.labels.read() for atlas in atlases]
        atlases = [*on_shared_grids(Inputs([], atlases), atlases_too=True).atlases]
        pairs = zip(atlases, segmentations, strict=True)
        records = workers.map(lambda pair: store_scan(folder, *pair), pairs, "Copying the scans")
        ranked = sorted(zip(records, atlases, strict=True), key=lambda pair: (pair[0]["key"], pair[1].name))
        people: dict[str, int] = {}
        for record, atlas in ranked:  # copies of a scan are one person, whatever they are called
            names = [record["key"], *([f"subject {atlas.subject.casefold()}"] if atlas.subject else [])]
            number = next((people[name] for name in names if name in people), len(people))
            record["subject"], people = number, people | dict.fromkeys(names, number)
        return cls(folder, [record for record, _ in ranked], workers)

    @cached_property
    def atlases(self) -> list[Atlas]:
        return [open_scan(self.folder, record) for record in self.records]

    @cached_property
    def keys(self) -> dict[str, str]:
        return {record["name"]: record["key"] for record in self.records}

    @cached_property
    def segmentations(self) -> Mapping[Atlas, Segmentation]:
        return {atlas: atlas.labels.read() for atlas in self.atlases}

    @cached_property
    def present(self) -> Mapping[Atlas, set[int]]:
        return {atlas: set(present_labels(each)) for atlas, each in self.segmentations.items()}

    @cached_property
    def structures(self) -> dict[int, Structure]:
        known = {label: own for each in self.segmentations.values() for label, own in each.structures.items()}
        return {v: known.get(v, Structure("")) for v in sorted(set().union(*self.present.values()))}

    def keys_of(self, atlases: Sequence[Atlas]) -> list[str]:
        return [self.keys[atlas.name] for atlas in atlases]

    def without(self, left_out: Sequence[Atlas]) -> list[Atlas]:
        """The atlases of other people."""
        subjects = {atlas.subject for atlas in left_out}
        return [atlas for atlas in self.atlases if atlas.subject not in subjects]

    def leaving_out(self, atlas: Atlas) -> Inputs:
        """With this atlas as the target, and none of its labels."""
        return Inputs(atlas.images, self.without([atlas]), atlas.coverage, selection=EVERYTHING)


@contextmanager
def silence() -> Iterator[None]:
    """What the flow says of a trial would be taken for a remark on the library."""

    def nothing(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(nothing)
    try:
        yield
    finally:
        log.removeFilter(nothing)


def _as_own_target(inputs: Inputs) -> Inputs:
    return replace(inputs, target=inputs.atlases[0].images)


def _holding(atlas: Atlas, segmentation: Segmentation) -> Atlas:
    return replace(atlas, labels=replace(atlas.labels, read=lambda: segmentation))


def _check(atlases: Sequence[Atlas]) -> None:
    if not atlases:
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    for atlas in atlases:
        if not atlas.images:
            raise AtlasfuseError(f"{atlas.labels.name} has no image, which a library needs. Add the images.")
        if len(atlas.images) != len(atlases[0].images):
            raise AtlasfuseError(
                f"atlas {atlas.name} has {len(atlas.images)} image(s), but {atlases[0].name} has "
                f"{len(atlases[0].images)}. Give every atlas the same channels."
            )
        atlas.labels.grid.check_on(atlas.images[0].grid, atlas.labels.name, atlas.images[0].name)
