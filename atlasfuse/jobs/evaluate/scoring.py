"""One result against one truth: the rules that `evaluate`, `crossval` and Python's `compare` share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from atlasfuse.core.layers import present_labels
from atlasfuse.core.naming import described, placeholder_numbers, structure_key, unify
from atlasfuse.core.selection import Selection, not_anatomy
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Source
from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.cohort import pooled
from atlasfuse.evaluate.criteria import Criterion, criterion_for
from atlasfuse.evaluate.metrics import Measurement, check_settings, measure
from atlasfuse.io.bids_labels import recorded_names, with_names
from atlasfuse.io.criteria import read_criteria
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.paths import is_dicom
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.jobs.evaluate.origins import own_part
from atlasfuse.runtime.workers import Workers

Side = Path | Source[Segmentation]


class Scored(NamedTuple):
    """One result against one truth."""

    rows: list[Measurement]
    named: bool  # were the structures matched by name?
    structures: dict[int, Structure]  # all that the two hold, measured or not
    left_out: dict[int, str]  # and why


@dataclass(frozen=True)
class Scoring:
    """How structures are matched and measured."""

    convention: str = "deepmind"
    tolerance: float | None = None  # mm; by default it follows the anatomy's size
    label_table: Path | None = None
    aliases: Path | None = None
    criteria: Path | None = None
    structures: Sequence[str | int] = ()
    skip: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        check_settings(self.convention, self.tolerance)

    def __getstate__(self) -> dict[str, Any]:
        """With the tables that were read, for another process."""
        return {name: value for name, value in vars(self).items() if name != "_rule_for"}

    @cached_property
    def naming(self) -> tuple[Mapping[int, Structure], Mapping[str, str]]:
        table = read_label_table(self.label_table) if self.label_table else {}
        return table, read_aliases(self.aliases) if self.aliases else {}

    @cached_property
    def rules(self) -> list[Criterion]:
        return read_criteria(self.criteria) if self.criteria else []

    @cached_property
    def _rule_for(self) -> Callable[[int, str], Criterion | None]:
        return cache(partial(criterion_for, criteria=self.rules))

    @property
    def selection(self) -> Selection:
        return Selection(tuple(self.structures), tuple(self.skip))

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.label_table, self.aliases, self.criteria) if path]

    def matched(self, result: Segmentation, truth: Segmentation) -> list[Segmentation]:
        """The two with one label for each structure. A plain mask goes with a sole named structure."""
        table, aliases = self.naming
        if not (result.named or truth.named):
            result, truth = (_by_name_if_renumbered(s, table or truth.structures) for s in (result, truth))
        if result.named != truth.named:
            named, plain = (result, truth) if result.named else (truth, result)
            labels = present_labels(plain)
            if len(named.structures) == len(labels) == 1 and labels[0] not in table:
                table = {labels[0]: next(iter(named.structures.values()))}
            elif not table and not placeholder_numbers([own.name for own in plain.structures.values()]):
                table = plain.structures
        return unify([result, truth], table, aliases)

    def measure(self, result: Segmentation, truth: Segmentation, workers: Workers) -> Scored:
        """Of the two as they were read."""
        pair = self.matched(result, truth)
        listed = {label: own for side in pair for label, own in side.structures.items()}
        scored = Scored([], pair[0].named, {}, {})
        selection = self._selection_for(pair[0], listed)

        def wanted(label: int) -> bool:
            scored.structures[label] = listed.get(label, Structure(""))
            scored.left_out.update(selection.left_out({label: scored.structures[label]}))
            return label not in scored.left_out

        rows = measure(
            *pair,
            convention=self.convention,
            tolerance=self.tolerance,
            # Names make a label map no less complete, but it cannot hold a structure that has no value.
            covered=() if truth.named else self.naming[0] or truth.structures,
            wanted=wanted,
            criterion_of=lambda label: self._rule_for(label, scored.structures[label].name),
            workers=workers,
        )
        return scored._replace(rows=rows)

    def _selection_for(self, result: Segmentation, listed: Mapping[int, Structure]) -> Selection:
        """Whoever has segmented nothing but a tumour means to have it measured."""
        unusual = {label for label, structure in listed.items() if not_anatomy(structure)}
        if unusual and not self.structures:
            own = set(result.structures if result.named else present_labels(result))
            if own and own <= unusual:
                return Selection(["all"], [*self.skip, *(listed[label].name for label in unusual - own)])
        return self.selection

    def check_choice(self, scored: Iterable[Scored]) -> None:
        """Refuse a name in --structures that no pair has. Any one of them may lack it."""
        if self.structures or self.skip:
            self.selection.check(pooled(each.structures for each in scored))

    def compare(self, result: Side, truth: Side, workers: Workers) -> list[Measurement]:
        """Open, read and measure one pair."""
        true = open_truth(truth, [result])
        scored = self.measure(open_result(result, true).read(), true.read(), workers)
        self.check_choice([scored])
        return scored.rows


def open_truth(truth: Side, results: Iterable[Side], image: Grid | None = None) -> Source[Segmentation]:
    """An RTSTRUCT has no grid: it takes the image's, that of the series beside it, or else a result's."""
    try:
        return _opened(truth, image)
    except AtlasfuseError:
        volumes = [result for result in results if not _lacks_grid(result)]
        if image or not volumes or not _lacks_grid(truth):
            raise
        return _opened(truth, _opened(volumes[0], None).grid)


def open_result(result: Side, truth: Source[Segmentation]) -> Source[Segmentation]:
    source = _opened(result, truth.grid)
    source.grid.check_on(truth.grid, source.name, truth.name)
    if not isinstance(result, Path):
        return source
    return Source(source.name, source.grid, lambda: own_part(source.read(), result), source.files)


def _opened(side: Side, reference: Grid | None) -> Source[Segmentation]:
    if not isinstance(side, Path):
        return side
    return with_names(open_segmentation(side, reference=reference), recorded_names(side))


def _by_name_if_renumbered(side: Segmentation, table: Mapping[int, Structure]) -> Segmentation:
    """A label map is matched by value, unless it gives one of the table's names another value."""
    values = {(structure_key(own.name), label) for label, own in table.items()}
    theirs = {(structure_key(own.name), label) for label, own in side.structures.items()}
    if side.named or not dict(theirs - values).keys() & dict(values - theirs).keys():
        return side
    return replace(side, structures=described(side), named=True)


def _lacks_grid(side: Side) -> bool:
    return isinstance(side, Path) and not side.is_dir() and is_dicom(side)
