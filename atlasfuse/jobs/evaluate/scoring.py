"""One result against one truth: the rules that `evaluate`, `crossval` and Python's `compare` share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from atlasfuse.core.layers import present_labels
from atlasfuse.core.naming import unify
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Source
from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.columns import DEFAULT_TOLERANCE
from atlasfuse.evaluate.criteria import Criterion, criterion_for
from atlasfuse.evaluate.metrics import Measurement, check_settings, measure
from atlasfuse.io.criteria import read_criteria
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.paths import is_dicom
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.runtime.workers import Workers

Side = Path | Source[Segmentation]


@dataclass(frozen=True)
class Scoring:
    """How structures are matched and measured."""

    convention: str = "deepmind"
    tolerance: float = DEFAULT_TOLERANCE
    label_table: Path | None = None
    aliases: Path | None = None
    criteria: Path | None = None

    def __post_init__(self) -> None:
        check_settings(self.convention, self.tolerance)

    @cached_property
    def naming(self) -> tuple[Mapping[int, Structure], Mapping[str, str]]:
        table = read_label_table(self.label_table) if self.label_table else {}
        return table, read_aliases(self.aliases) if self.aliases else {}

    @cached_property
    def rules(self) -> list[Criterion]:
        return read_criteria(self.criteria) if self.criteria else []

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.label_table, self.aliases, self.criteria) if path]

    def matched(self, result: Segmentation, truth: Segmentation) -> list[Segmentation]:
        """The two with one label for each structure. A plain mask goes with a sole named structure."""
        table, aliases = self.naming
        if result.named != truth.named:
            named, plain = (result, truth) if result.named else (truth, result)
            labels = present_labels(plain)
            if len(named.structures) == len(labels) == 1 and labels[0] not in table:
                table = {labels[0]: next(iter(named.structures.values()))}
        return unify([result, truth], table, aliases)

    def measure(self, result: Segmentation, truth: Segmentation, workers: Workers) -> list[Measurement]:
        """Each structure of the two, as they were read."""
        pair = self.matched(result, truth)
        names = {label: own.name for side in pair for label, own in side.structures.items()}
        return measure(
            *pair,
            convention=self.convention,
            tolerance=self.tolerance,
            # Names make a label map no less complete, but it cannot hold a structure that has no value.
            covered=() if truth.named else self.naming[0],
            criterion_of=lambda label: criterion_for(label, names.get(label, ""), self.rules),
            workers=workers,
        )

    def compare(self, result: Side, truth: Side, workers: Workers) -> list[Measurement]:
        """Open, read and measure one pair."""
        true = open_truth(truth, [result])
        return self.measure(open_result(result, true).read(), true.read(), workers)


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
    return source


def _opened(side: Side, reference: Grid | None) -> Source[Segmentation]:
    return open_segmentation(side, reference=reference) if isinstance(side, Path) else side


def _lacks_grid(side: Side) -> bool:
    return isinstance(side, Path) and not side.is_dir() and is_dicom(side)
