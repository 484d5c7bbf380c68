"""The results in a folder, whichever runs made them, and the summary of them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from atlasfuse.core.naming import structure_key
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.columns import rounded
from atlasfuse.io import bids
from atlasfuse.io.outputs import namesakes, provenance_path, read_json
from atlasfuse.io.ownership import state_of, volumes_of
from atlasfuse.io.paths import stem
from atlasfuse.io.tables import write_table
from atlasfuse.jobs.batch.records import records

COLUMNS = (
    *("case", "status", "fits", "label", "name", "volume_ml", "estimated_dice", "review", "message"),
    "reasons",
)
STATUSES = "failed", "pending", "outdated", "removed", "done", "edited"  # in the summary's order
_PENDING = "batch has not finished it."
_LAPSED = {
    "removed": "its scan is no longer among the targets.",
    "outdated": "its scan has changed since it was labelled. Run batch on it again.",
}


@dataclass(frozen=True)
class Outcome:
    """What became of one scan. Only a valid one, which is done or edited, has labels and structures."""

    name: str
    status: str
    message: str = ""
    target: tuple[Path, ...] = ()  # the scan's channels, which may no longer be there
    labels: Path | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    structures: Sequence[dict[str, Any]] = ()  # as in the provenance; of edited labels, measured anew

    @property
    def valid(self) -> bool:
        return self.labels is not None


def list_results(folder: Path) -> list[Outcome]:
    """Every target that `batch` had for this folder, and what other commands wrote there, by name."""
    written = {stem(path): path for path in _written(folder)}
    outcomes, claimed = [], set()
    for record in records(folder):
        state = record.read()
        labels = folder / state["output"] if "output" in state else written.get(record.name)
        claimed |= {record.name, stem(labels) if labels else record.name}  # also in an earlier --format
        target = tuple(Path(os.path.normpath(folder.resolve() / path)) for path in state.get("target", ()))
        if lapsed := state.get("lapsed"):
            outcomes.append(Outcome(record.name, lapsed, _LAPSED[lapsed], target))
        elif state.get("error") or state.get("pending"):
            status = "failed" if state.get("error") else "pending"
            outcomes.append(Outcome(record.name, status, state.get("error") or _PENDING, target))
        else:
            outcomes.append(_outcome(record.name, labels or folder / record.name, target))
    outcomes += [_outcome(name, path, ()) for name, path in written.items() if name not in claimed]
    return sorted(outcomes, key=lambda outcome: outcome.name)


def _written(folder: Path) -> Iterator[Path]:
    """The labels that have a provenance, directly in the folder or where BIDS puts them."""
    for place in ".", *bids.PLACES:
        for file in sorted(folder.glob(f"{place}/[!.]*.atlasfuse.json")):
            if "structures" in read_json(file):
                name = file.name.removesuffix(".atlasfuse.json").removesuffix(".folder")
                paths = (file.with_name(name), *namesakes(file.with_name(name)))
                yield from [path for path in paths if path.exists() and provenance_path(path) == file][:1]


def _outcome(name: str, labels: Path, target: tuple[Path, ...]) -> Outcome:
    provenance = read_json(provenance_path(labels))
    target = target or tuple(map(Path, provenance.get("inputs", {}).get("target", ())))
    scan = next(iter(target), None)
    state = state_of(labels, scan)
    if state == "lost" or "structures" not in provenance:
        message = f"{labels.name} or its provenance is missing or damaged. Run batch on it again."
        return Outcome(name, "failed", message, target)
    if state == "ours":
        message = " ".join(provenance["warnings"])
        return Outcome(name, "done", message, target, labels, provenance, provenance["structures"])
    try:
        structures = _measured(labels, scan, provenance["structures"])
    except AtlasfuseError as error:
        return Outcome(name, "failed", str(error), target)
    return Outcome(name, "edited", "its labels were edited.", target, labels, provenance, structures)


def _measured(labels: Path, scan: Path | None, before: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Volumes under the labels and names of the provenance. Its estimates and flags no longer hold."""
    rows = {row["label"]: {"label": row["label"], "name": row["name"], "volume_ml": 0.0} for row in before}
    by_name = {structure_key(row["name"]): row["label"] for row in before}
    added = []
    found = volumes_of(labels, scan)
    if not any(row["volume_ml"] for row in found):
        raise AtlasfuseError(f"{labels} was edited, and has no labels left. Give --force to make it again.")
    for row in found:
        row["volume_ml"] = rounded(row["volume_ml"])
        label = by_name.get(structure_key(row["name"])) if row["name"] else row["label"]
        if label in rows:
            rows[label]["volume_ml"] = row["volume_ml"]
        else:
            added.append(row | {"label": label})
    return [row | {"estimated_dice": None, "review": False} for row in (*rows.values(), *added)]


def warn_if_mixed(outcomes: Sequence[Outcome]) -> None:
    """Volumes that were made in different ways differ, which statistics would take for an effect."""

    def way(provenance: dict[str, Any]) -> dict[str, Any]:
        inputs, registration = provenance.get("inputs", {}), provenance.get("registration", {})
        # Atlases that came registered are each target's own, and so are an animal's default lengths.
        atlases = sorted(atlas["name"] for atlas in inputs.get("atlases", ()) if registration)
        options = provenance.get("options", {})
        options = options.get("method") if "unit_mm" in options else options
        return {
            "version": provenance.get("version"),
            "atlases": (atlases, inputs.get("library", {}).get("checksum")),
            "options": (options, registration.get("resolution"), bool(registration.get("mirror"))),
        }

    ways = [(each.name, way(each.provenance)) for each in outcomes if each.status == "done"]
    for name, own in ways:
        if unlike := [key for key in own if own[key] != ways[0][1][key]]:
            what = " and ".join(unlike)
            return log.warning(
                "Not all results were made alike: %s and %s differ in %s.", ways[0][0], name, what
            )


def write_summary(outcomes: Sequence[Outcome], summary: Path) -> None:
    """A row for each structure of each scan: failures first, then misfits, then by estimated Dice."""
    rows: list[dict[str, Any]] = []
    for each in outcomes:
        row = {"case": each.name, "status": each.status, "message": each.message}
        row["fits"] = each.provenance.get("fits", "")
        rows += [
            row | own | {"reasons": "; ".join(own.get("reasons", ()))} for own in each.structures or [{}]
        ]

    def badness(row: dict[str, Any]) -> tuple[Any, ...]:
        estimate = row.get("estimated_dice")
        place = STATUSES.index(row["status"])
        return place, bool(row["fits"]), not row.get("review"), 1 if estimate is None else estimate

    write_table(summary, COLUMNS, sorted(rows, key=badness))
