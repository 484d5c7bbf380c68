"""From a cohort's outcomes to a Study, in which each structure has one column."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from atlasfuse.core.naming import matching, placeholder_numbers
from atlasfuse.core.selection import EVERYTHING, Selection
from atlasfuse.core.structures import Structure
from atlasfuse.evaluate.cohort import pooled
from atlasfuse.evaluate.columns import rounded
from atlasfuse.evaluate.study import Scan, Study
from atlasfuse.io.bids import entities
from atlasfuse.io.ownership import volumes_of
from atlasfuse.io.segmentations import holds_overlap
from atlasfuse.jobs.batch.results import Outcome
from atlasfuse.runtime.workers import Workers

FACTS = "case", "participant", "session", "status", "review", "message"  # no structure may take these titles
Row = Mapping[str, Any]


def study_of(
    outcomes: Sequence[Outcome],
    workers: Workers,
    table: Mapping[int, Structure] = {},
    aliases: Mapping[str, str] = {},
    selection: Selection = EVERYTHING,
) -> Study:
    """A row for each outcome, in order."""
    files = [_named(rows, table) for rows in workers.map(_rows, outcomes)]
    key = functools.cache(matching([[row["name"] for row in rows] for rows in files], aliases))
    given = [*aliases.values(), *(structure.name for structure in table.values())]
    spellings = {key(name): name for name in given}
    columns: dict[str, Row] = {}
    for row in (row for rows in files for row in rows):
        own = key(row["name"])
        if own not in columns:
            columns[own] = {**row, "name": spellings.get(own, row["name"])}
    titles = _titles(columns, selection)
    # A label map speaks for every value. A name that a file lacks was never drawn, and a result lists all
    # that was sought.
    zeros = {title: 0.0 for own, title in titles.items() if columns[own]["by_value"]}
    scans = [
        _scan(
            outcome,
            [(titles[key(row["name"])], row) for row in rows if key(row["name"]) in titles],
            zeros if outcome.status == "measured" and all(row["by_value"] for row in rows) else {},
        )
        for outcome, rows in zip(outcomes, files, strict=True)
    ]
    return Study(scans, list(titles.values()))


def _titles(columns: Mapping[str, Row], selection: Selection) -> dict[str, str]:
    """Of the columns that are wanted, in order of label."""
    known = pooled({row["label"] or 0: Structure(row["name"])} for row in columns.values())
    if known:
        selection.check(known)
    unwanted = {known[label].name for label in selection.left_out(known)}
    order = sorted(columns.items(), key=lambda column: (column[1]["label"] or 0, column[0]))
    names = {own: row["name"] for own, row in order if row["name"] not in unwanted}
    return {own: name + "_ml" * (name in FACTS) for own, name in names.items()}


def _rows(outcome: Outcome) -> Sequence[Row]:
    """The provenance's, but with the file's own volumes where the two may differ."""
    rows, provenance = outcome.structures, outcome.provenance
    if outcome.status != "done" or not outcome.labels:
        return rows
    # Overlapping structures share out their voxels in one map, and release 0.1.0 kept six decimals.
    flattened = "layers" in provenance.get("details", ()) and not holds_overlap(outcome.labels)
    if not flattened and ("output" in provenance or all(row["volume_ml"] >= 0.1 for row in rows)):
        return rows
    found = volumes_of(outcome.labels, next(iter(outcome.target), None))
    sizes = {own["name"] or own["label"]: own["volume_ml"] for own in found}
    return [{**row, "volume_ml": sizes.get(row["name"], sizes.get(row["label"], 0.0))} for row in rows]


def _named(rows: Sequence[Row], table: Mapping[int, Structure]) -> list[Row]:
    """Each row with a name that no other of its file has."""

    def named(row: Row) -> Row:
        label = row["label"]
        if row["name"] and placeholder_numbers([row["name"]]) != [label]:
            return {"by_value": False, **row}
        return {**row, "by_value": True, "name": table[label].name if label in table else f"label_{label}"}

    rows = [*map(named, rows)]
    uses = Counter(row["name"] for row in rows) | Counter(structure.name for structure in table.values())
    return [{**row, "name": row["name"] + f"_{row['label']}" * (uses[row["name"]] > 1)} for row in rows]


def _scan(outcome: Outcome, rows: Sequence[tuple[str, Row]], zeros: Mapping[str, float]) -> Scan:
    places = [outcome.name, *(path.name for path in filter(None, (outcome.labels, *outcome.target[:1])))]
    found = next(filter(None, map(entities, places)), {})
    participant, session = (
        f"{entity}-{found[entity]}" if entity in found else "" for entity in ("sub", "ses")
    )
    volumes = dict(zeros)
    for title, row in rows:  # an alias may join two structures
        volumes[title] = rounded(volumes.get(title, 0) + row["volume_ml"])
    judged = outcome.status == "done"
    estimates = [row["estimated_dice"] for _, row in rows if row.get("estimated_dice") is not None]
    return Scan(
        outcome.name,
        "misfit" if judged and outcome.provenance.get("fits") is False else outcome.status,
        participant,
        session,
        outcome.message,
        volumes,
        {title: row.get("reasons", ()) for title, row in rows if row.get("review")} if judged else None,
        min(estimates, default=None),
    )
