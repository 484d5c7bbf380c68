"""`--format bids`: where a target's labels go, and the files that make the folder a BIDS derivative."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from atlasfuse import __version__
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io import bids
from atlasfuse.io.bids_labels import is_ours
from atlasfuse.io.outputs import read_json, write_text
from atlasfuse.io.tables import read_table, write_table
from atlasfuse.jobs.batch.results import Outcome

# Those that a _dseg may have, in the order that the standard prescribes.
_ENTITIES = "sub", "ses", "task", "acq", "ce", "rec", "run", "echo", "part", "space", "chunk", "res", "desc"
_NOT_BIDS = "*.atlasfuse.json", "*.csv", "*.html", "work", "slurm"


def labels_path(name: str) -> Path:
    """Within the derivative. Entities that a _dseg may not have go into its description."""
    found = bids.File(Path(name)).entities
    if not found["sub"]:
        raise AtlasfuseError(
            f"BIDS names have the letters A to Z and digits, and {name} has none. Rename it."
        )
    found["desc"] = found.get("desc", "") + "".join(k + v for k, v in found.items() if k not in _ENTITIES)
    own = {key: found[key] for key in _ENTITIES if found.get(key)}
    folders = [f"{key}-{own[key]}" for key in ("sub", "ses") if key in own]
    return Path(*folders, "anat", f"{bids.name_of(own)}_dseg.nii.gz")


def check_derivative(folder: Path, wanted: bool) -> None:
    if not wanted and is_ours(folder):
        raise AtlasfuseError(f"{folder} is a BIDS derivative. Give --format bids, or choose another folder.")
    if wanted and (folder / bids.DESCRIPTION).exists() and not is_ours(folder):
        raise AtlasfuseError(
            f"{folder} is a BIDS data set that atlasfuse did not make. Name a folder of its own for the "
            "labels, such as STUDY/derivatives/atlasfuse."
        )


def describe_derivative(folder: Path, outcomes: Sequence[Outcome], others: Iterable[Path]) -> None:
    """What a user added to the description, .bidsignore or dseg.tsv stays. `others` are the other outputs."""
    description: dict[str, Any] = {
        "Name": "atlasfuse segmentations",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
    }
    description |= {"GeneratedBy": [{"Name": "atlasfuse"}]} | read_json(folder / bids.DESCRIPTION)
    description["GeneratedBy"][0]["Version"] = __version__
    write_text(folder / bids.DESCRIPTION, json.dumps(description, indent=2, ensure_ascii=False) + "\n")

    ignore = folder / ".bidsignore"
    lines = [*(ignore.read_text("utf-8", "replace").splitlines() if ignore.exists() else ()), *_NOT_BIDS]
    for path in others:
        if not (place := os.path.relpath(path, folder)).startswith(".."):
            lines += [Path(place).as_posix()] if place != "." else ["/sub-*_*"]
    write_text(ignore, "".join(f"{line}\n" for line in dict.fromkeys(lines)))

    table = folder / "dseg.tsv"
    earlier = read_table(table, ("index", "name")) if table.exists() and table.stat().st_size else []
    rows: dict[str, dict[str, str]] = {row["index"]: row for row in earlier}
    names = {row["label"]: row["name"] for each in outcomes for row in each.structures if row["label"]}
    for label, name in names.items():
        row = rows.setdefault(str(label), {"index": str(label), "name": ""})
        row["name"] = name or row["name"] or f"Label_{label}"
    columns = dict.fromkeys(["index", "name", *(column for row in earlier for column in row if column)])
    write_table(table, [*columns], [rows[index] for index in sorted(rows, key=lambda i: (len(i), i))])
