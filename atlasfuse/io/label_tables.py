"""Label names and colours from ITK-SNAP, Slicer, FreeSurfer and CSV tables, and tables of aliases."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from atlasfuse.core.naming import name_key
from atlasfuse.core.structures import Structure
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.labels import MAX_LABEL
from atlasfuse.io.tables import Row, read_table, read_text

_COLOR = r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)"
_LINES = (
    re.compile(rf'(?P<label>\d+)\s+{_COLOR}\s+[\d.]+\s+\d\s+\d\s+"(?P<name>.*)"'),  # ITK-SNAP
    re.compile(
        rf"(?P<label>\d+)\s+(?P<name>\S.*?)\s+{_COLOR}\s+[\d.]+(\s+\d+)?(\s+#.*)?"
    ),  # Slicer, FreeSurfer
    re.compile(rf"(?P<label>\d+)\s+(?P<name>\S+)(\s+{_COLOR})?"),
)
_KINDS = ("", "label", "structure", "roi", "organ", "region", "segment")
_SYNONYMS = {
    **{kind + word: "label" for kind in _KINDS for word in ("value", "index", "idx", "id", "number", "no")},
    **{kind + "name": "name" for kind in _KINDS},
    **dict.fromkeys(("structure", "roi", "organ", "region"), "name"),
    **dict.fromkeys(("colour", "hex", "rgb"), "color"),
    **{title: part[0] for part in ("red", "green", "blue") for title in (part, f"color{part[0]}")},
}

Entry = tuple[str, str, str, Sequence[str]]  # the place for messages, label, name, and the colour's parts


def read_label_table(path: Path) -> dict[int, Structure]:
    """Structures by label value, without the background."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    spaced = path.suffix.lower() not in (".csv", ".tsv") and lines and re.match(r"\d+\s", lines[0][1])
    table: dict[int, Structure] = {}
    for place, label, name, color in _spaced_entries(path, lines) if spaced else _csv_entries(path):
        value = _whole(label)
        if value is None or value > MAX_LABEL:
            raise AtlasfuseError(f"{place}: the label '{label}' is not an integer from 0 to {MAX_LABEL}.")
        structure = Structure(" ".join(name.split()) or f"Label_{value}", _color(place, color))
        if table.setdefault(value, structure) != structure:
            raise AtlasfuseError(f"{place}: label {label} is described a second time. Keep one of the rows.")
    table.pop(0, None)
    if not table:
        raise AtlasfuseError(f"{path} lists no labels. Add a row for each, such as '1,Parotid_L'.")
    return dict(sorted(table.items()))


def _whole(text: str) -> int | None:
    """7, 7.0, 7,00 or R's 1e+05; but not 2.000, which may be two or two thousand."""
    if not re.fullmatch(r"\+?\d{1,10}([.,]0{1,2}|([.,]\d+)?[eE]\+?\d{1,2})?", text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def _spaced_entries(path: Path, lines: list[tuple[int, str]]) -> Iterator[Entry]:
    for number, line in lines:
        match = next(filter(None, (pattern.fullmatch(line) for pattern in _LINES)), None)
        if match is None:
            raise AtlasfuseError(
                f"{path}, line {number} is not a label. Expected 'VALUE NAME R G B A' as in Slicer and "
                "FreeSurfer, a line of an ITK-SNAP label file, or a CSV with the columns label,name."
            )
        yield f"{path}, line {number}", match["label"], match["name"], [match[part] or "" for part in "rgb"]


def _csv_entries(path: Path) -> Iterator[Entry]:
    for row in _label_rows(path):
        color = row.get("color", "")
        if code := re.fullmatch(r"#?([0-9a-fA-F]{6})([0-9a-fA-F]{2})?", color):
            parts = [str(part) for part in bytes.fromhex(code[1])]
        else:
            parts = (
                re.split(r"[\s,;]+", color.strip("()[] ")) if color else [row.get(part, "") for part in "rgb"]
            )
        yield row.place, row["label"], row["name"], parts


def _label_rows(path: Path) -> list[Row]:
    """'label' is the value's column in some tables and the name's in others, and 'id' may be neither."""
    readings = (
        _SYNONYMS,
        {k: v for k, v in _SYNONYMS.items() if v != "label"},
        _SYNONYMS | {"label": "name"},
    )
    errors = []
    for synonyms in readings:
        try:
            return read_table(path, ("label", "name"), synonyms)
        except AtlasfuseError as error:
            errors.append(error)
    raise errors[0]


def _color(place: str, parts: Sequence[str]) -> tuple[int, int, int] | None:
    if not any(parts):
        return None
    shades = [shade for shade in map(_whole, parts) if shade is not None]
    if len(parts) != 3 or len(shades) != 3 or max(shades) > 255:
        raise AtlasfuseError(
            f"{place}: '{' '.join(parts)}' is not a colour. Give #RRGGBB, or three integers from 0 to 255."
        )
    return shades[0], shades[1], shades[2]


def read_aliases(path: Path) -> dict[str, str]:
    """The name that each alias stands for, from a CSV with the columns alias and name."""
    synonyms = {"from": "alias", "synonym": "alias", "to": "name", "structure": "name", "canonical": "name"}
    aliases: dict[str, str] = {}
    meanings: dict[str, str] = {}
    for row in read_table(path, ("alias", "name"), synonyms):
        alias, name = row["alias"], row["name"]
        if not alias or not name:
            raise AtlasfuseError(f"{row.place} needs both an alias and a name. Complete or remove the row.")
        if name_key(earlier := meanings.setdefault(name_key(alias), name)) != name_key(name):
            raise AtlasfuseError(
                f"{row.place}: '{alias}' already stands for '{earlier}'. Keep one of the rows."
            )
        aliases[alias] = name
    return aliases
