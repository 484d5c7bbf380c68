"""CSV files, as spreadsheets save them and as spreadsheets should open them."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.outputs import write_text
from atlasfuse.io.paths import check_file

MAX_TABLE = 1 << 24  # bytes
_MISSING = "n/a"  # as BIDS has it
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Row(dict[str, str]):
    """A table's row by column name. `place` names the file and line, for messages."""

    place: str


def read_text(path: Path) -> str:
    check_file(path)
    if path.stat().st_size > MAX_TABLE:
        raise AtlasfuseError(
            f"{path} is not a table: it is over the limit of {MAX_TABLE:,} bytes. Check the path."
        )
    try:
        return path.read_text("utf-8-sig").replace("\0", "")  # fixed-width exports pad with these
    except UnicodeDecodeError:
        raise AtlasfuseError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or, if it is an archive, unpack it."
        ) from None


def column_key(title: str) -> str:
    """A column's title in lower case, without spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-#]", "", title).lower()


def read_table(path: Path, required: Sequence[str], synonyms: Mapping[str, str] = {}) -> list[Row]:
    """The rows under the first line that has the `required` columns, whichever separator it uses.

    Columns are known by `column_key`, then renamed by `synonyms`. Cells are stripped, and '' where missing
    or n/a. Blank rows and repeats of the header are dropped.
    """
    text = read_text(path)

    def titles(cells: list[str]) -> list[str]:
        return [synonyms.get(key, key) for key in map(column_key, cells)]

    found: list[tuple[int, int, int, list[tuple[int, list[str]]]]] = []  # the earliest, then widest header
    for separator in ",;\t|":
        lines = _parse(path, text, separator)
        at = next((i for i, (_, cells) in enumerate(lines) if set(required) <= set(titles(cells))), None)
        if at is not None:
            found.append((lines[at][0], -len(lines[at][1]), len(found), lines[at:]))
    if not found:
        raise AtlasfuseError(
            f"{path} has no header row with the column{'s' * (len(required) > 1)} {' and '.join(required)}. "
            "Add one, with commas, semicolons or tabs between the columns."
        )
    (_, header), *body = min(found)[-1]
    columns = titles(header)
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise AtlasfuseError(f"{path} has two columns for '{column}'. Remove or rename one.")
    rows = []
    for number, cells in body:
        if any(cells[len(columns) :]):
            raise AtlasfuseError(
                f"{path}, line {number} has {len(cells)} cells under a header of {len(columns)}. "
                "Put quotes around a cell that holds the separator."
            )
        if titles(cells) != columns:
            row = Row(zip(columns, cells + [""] * len(columns), strict=False))
            row.place = f"{path}, line {number}"
            rows.append(row)
    return rows


def _parse(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [_value(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise AtlasfuseError(
            f"{path}, line {reader.line_num} is not CSV: {error}. Check its quotes."
        ) from None
    return [(number, cells) for number, cells in lines if any(cells)]


def _value(cell: str) -> str:
    if cell.lower() == _MISSING:
        return ""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def format_table(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any] | Sequence[Any]], tabs: bool = False
) -> str:
    """CSV text. Numbers stay numbers; text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if tabs else ",", lineterminator="\n")
    for row in (columns, *rows):
        cells = [row.get(column) for column in columns] if isinstance(row, Mapping) else row
        cells = [_MISSING if tabs and cell in (None, "") else cell for cell in cells]
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells
        )
    return text.getvalue()


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any] | Sequence[Any]]
) -> None:
    """Write rows, given by column name or in order, atomically. None is an empty cell, or n/a in a .tsv."""
    write_text(path, format_table(columns, rows, tabs=path.suffix.lower() == ".tsv"))
