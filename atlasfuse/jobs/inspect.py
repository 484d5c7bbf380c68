"""What a set of atlases holds, and what is odd in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from atlasfuse.core.naming import unify
from atlasfuse.core.selection import NOT_ASKED, SKIPPED, Selection
from atlasfuse.core.structures import Atlas
from atlasfuse.errors import AtlasfuseError, UsageError, collected_warnings, log
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.outputs import check_outputs, write_text
from atlasfuse.io.tables import format_table
from atlasfuse.quality.aliases import Alias, draft_aliases
from atlasfuse.quality.inventory import Inventory, Patient
from atlasfuse.quality.oddities import oddities
from atlasfuse.report.inventory import Inspection
from atlasfuse.runtime.workers import Workers


def inspect_files(
    workers: Workers,
    atlases: Path | None,
    atlas: Sequence[tuple[Path, Path]] = (),
    output: Sequence[Path] = (),
    save_aliases: Path | None = None,
    label_table: Path | None = None,
    aliases: Path | None = None,
    structures: Sequence[str] = (),
    skip: Sequence[str] = (),
) -> Inspection:
    """An atlas that cannot be read is named, and the others are still shown."""
    for path in output:
        if path.suffix.lower() not in (".html", ".csv"):
            raise UsageError(f"{path} names no format that inspect writes. Use .html or .csv.")
    table = read_label_table(label_table) if label_table else {}
    meanings = read_aliases(aliases) if aliases else {}

    def measured(each: Atlas) -> Patient | None:
        try:
            labels = each.labels.read()
            # Names that an alias joins are measured as one structure.
            joined = unify([labels], aliases=meanings)[0] if labels.named else labels
            return Patient.of(each.name, joined, each.images[0].read() if each.images else None, each.subject)
        except AtlasfuseError as error:
            _left_out(each.name, error)
            return None

    with collected_warnings() as warnings:
        opened = open_atlases(atlases, atlas, table, _left_out)
        read = [
            file for each in opened for file in sum((own.files for own in each.images), each.labels.files)
        ]
        tables = [path for path in (atlases, label_table, aliases) if path and path.is_file()]
        check_outputs([*output, *filter(None, [save_aliases])], read + tables)
        patients = list(filter(None, workers.map(measured, opened, "Reading atlases")))
        if not patients:
            raise AtlasfuseError("no atlas could be read. Mend the files that are named above.")
        inventory = _chosen(Inventory.of(patients, table, meanings), Selection(structures, skip))
    inspection = Inspection(
        str(atlases or ""), inventory, oddities(inventory), draft_aliases(inventory), warnings
    )
    for path in output:
        write_text(path, inspection.csv() if path.suffix.lower() == ".csv" else inspection.html())
    if save_aliases:
        given = [Alias(alias, name, "given") for alias, name in meanings.items()]
        _save_aliases(save_aliases, format_table(Alias._fields, [*given, *inspection.aliases]))
    return inspection


def _left_out(name: str, error: AtlasfuseError) -> None:
    log.warning(f"Atlas {name} is left out. {error}")


def _chosen(inventory: Inventory, selection: Selection) -> Inventory:
    """What is no anatomy is shown too, and marked."""
    if selection != Selection():
        selection.check(inventory.structures)
    reasons = selection.left_out(inventory.structures)
    kept = {k: own for k, own in inventory.structures.items() if reasons.get(k) not in (SKIPPED, NOT_ASKED)}
    return replace(inventory, structures=kept, left_out=reasons)


def _save_aliases(path: Path, text: str) -> None:
    """The draft is there to be corrected, so an earlier one is never replaced."""
    if not path.exists() or not path.stat().st_size:
        write_text(path, text)
    elif path.read_bytes() != text.encode():
        log.warning(f"{path} differs from the new draft, and is kept as it is. Remove it to start afresh.")
