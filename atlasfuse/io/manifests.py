"""CSV files that list atlases or targets."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.cases import Entry
from atlasfuse.io.paths import extension, stem
from atlasfuse.io.tables import Row, read_table

_COLUMNS = {
    **dict.fromkeys(("images", "image1"), "image"),
    **dict.fromkeys(("label", "segmentation"), "labels"),
}


def csv_targets(path: Path) -> dict[str, tuple[Path, ...]]:
    rows = read_table(path, ("image",), _COLUMNS | {"target": "image"})
    images = [_row_images(path, row, required=True) for row in rows]
    return dict(zip(row_names(rows, [files[0] for files in images]), images, strict=True))


def csv_entries(path: Path) -> list[Entry]:
    rows = read_table(path, ("labels",), _COLUMNS)
    if not rows:
        raise AtlasfuseError(f"{path} lists no atlases. Add a row for each.")
    for column, cell in rows[0].items():
        if extension(Path(cell)) and not re.fullmatch(r"image\d*|labels|coverage|name|subject", column):
            log.warning(
                f"{path}: the column '{column}' is not read. Images go under image, image2 and so on."
            )
    labels = [cell_path(path, row, "labels") for row in rows]
    listed: dict[tuple[Path, ...], Entry] = {}
    for row, name, file in zip(rows, row_names(rows, labels), labels, strict=True):
        coverage = cell_path(path, row, "coverage") if row.get("coverage") else None
        entry = Entry(name, file, _row_images(path, row), coverage, row.get("subject") or None)
        if listed.setdefault((file, *entry.images), entry) is not entry:
            raise AtlasfuseError(
                f"{row.place} lists {file} a second time, so it would vote twice. Remove the row."
            )
    return list(listed.values())


def _row_images(manifest: Path, row: Row, *, required: bool = False) -> tuple[Path, ...]:
    columns = sorted(
        (key for key in row if re.fullmatch(r"image\d*", key)), key=lambda key: int(key[5:] or 1)
    )
    while len(columns) > required and not row[columns[-1]]:
        columns.pop()
    return tuple(cell_path(manifest, row, column) for column in columns)


def cell_path(manifest: Path, row: Row, column: str) -> Path:
    """A cell's path, relative to the manifest, as typed or with Windows' or macOS's spelling undone."""
    if not row[column]:
        raise AtlasfuseError(f"{row.place} has nothing under '{column}'. Complete or remove the row.")
    text = os.path.expanduser(row[column])
    spellings = [text, *(unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [manifest.parent / spelling for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def row_names(rows: list[Row], files: list[Path]) -> list[str]:
    given: dict[str, Row] = {}
    for row in rows:
        name = row.get("name")
        if name and (given.setdefault(name, row) is not row or re.search(r"^\.|[/\\\x00-\x1f]", name)):
            raise AtlasfuseError(
                f"{row.place}: the name '{name}' is used twice or cannot name a file. Change it."
            )
    derived = iter(
        distinct_names([f for row, f in zip(rows, files, strict=True) if not row.get("name")], given)
    )
    return [row.get("name") or next(derived) for row in rows]


def distinct_names(files: Sequence[Path], taken: Iterable[str]) -> list[str]:
    """Each file's stem or, where stems repeat as in p1/ct.nii and p2/ct.nii, the parts that differ."""
    names = [stem(file) for file in files]
    if len(set(names)) < len(names):
        parts = [[stem(file), *reversed(Path(os.path.abspath(file)).parent.parts[1:])] for file in files]
        telling = [
            i for i in range(max(map(len, parts))) if len({tuple(own[i : i + 1]) for own in parts}) > 1
        ]
        for depth in range(1, len(telling) + 1):
            names = ["_".join(own[i] for i in reversed(telling[:depth]) if i < len(own)) for own in parts]
            if len(set(names)) == len(names):
                break
    used = set(taken)
    for index, name in enumerate(names):
        copy = 1
        while names[index] in used:
            copy += 1
            names[index] = f"{name}_{copy}"
        used.add(names[index])
    return names
