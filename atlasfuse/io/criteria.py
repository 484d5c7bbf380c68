"""The table of each structure's tolerance and pass criteria."""

import re
from pathlib import Path

from atlasfuse.core.naming import structure_key
from atlasfuse.errors import AtlasfuseError
from atlasfuse.evaluate.criteria import LIMITED, Criterion
from atlasfuse.io.tables import Row, column_key, read_table

_UNITS = {name: "" if metric.better > 0 else metric.title.split()[-1] for name, metric in LIMITED.items()} | {
    "tolerance": "mm"
}
_SHORT = {
    "dice": ["dsc"],
    "surface_dice": ["sdsc", "surfacedsc", "nsd"],
    "hausdorff": ["hd"],
    "modified_hausdorff": ["mhd"],
    "assd": ["mda", "msd"],
    "added_path_length": ["apl"],
}
_SYNONYMS = {
    **dict.fromkeys(("name", "structurename", "roi", "roiname", "organ"), "structure"),
    **{
        bound + word + unit: name
        for name, own in _UNITS.items()
        for word in (column_key(name), *_SHORT.get(name, ()))
        for bound in ("", "max" if own else "min")
        for unit in ("", own, f"({own})", f"[{own}]")
    },
}
_CELL = re.compile(
    r"(?P<bound>[<>]=?|[≤≥])?\s*\+?(?P<number>(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?)\s*(?P<unit>mm|%)?"
)
_BLANK = "", "-", "na"


def read_criteria(path: Path) -> list[Criterion]:
    """A row for each structure, with the columns structure, tolerance, and any of the metrics."""
    criteria: dict[str, Criterion] = {}
    for row in _rows(path):
        if not row["structure"]:
            raise AtlasfuseError(f"{row.place} names no structure. Complete or remove the row.")
        for column, cell in row.items():
            if column not in (*_UNITS, "structure", "label", "id") and _CELL.fullmatch(cell.lower()):
                raise AtlasfuseError(
                    f"{row.place}: the column '{column}' holds numbers, but is no criterion. "
                    f"Remove it, or name it one of {', '.join(_UNITS)}."
                )
        limits = {name: _number(row, name) for name in _UNITS if row.get(name, "").lower() not in _BLANK}
        criterion = Criterion(row["structure"], limits.pop("tolerance", None), limits)
        if criteria.setdefault(structure_key(criterion.structure), criterion) != criterion:
            raise AtlasfuseError(f"{row.place}: {criterion.structure} has an earlier row. Keep one of them.")
    if not any(each.limits or each.tolerance is not None for each in criteria.values()):
        raise AtlasfuseError(
            f"{path} sets no tolerance and no limit. Give it a header like 'structure,tolerance,dice,hd95' "
            "and rows such as 'Parotid_L,2,0.8,5'."
        )
    return list(criteria.values())


def _rows(path: Path) -> list[Row]:
    """'label' stands for the structure only where no other column does."""
    try:
        return read_table(path, ("structure",), _SYNONYMS)
    except AtlasfuseError as error:
        try:
            return read_table(path, ("structure",), _SYNONYMS | {"label": "structure"})
        except AtlasfuseError:
            raise error from None


def _number(row: Row, column: str) -> float:
    """A cell such as 0.8, 0,8, 80%, >= 0.8 or 3 mm."""
    unit, match = _UNITS[column], _CELL.fullmatch(row[column].lower())
    found = f"{row.place}: the {column} of {row['structure']} is '{row[column]}'"
    if match and column == "added_path_length" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", match["number"]):
        raise AtlasfuseError(f"{found}, which may have decimals or thousands. Write it as 1200, say.")
    if (
        match
        and match["unit"] in (None, unit or "%")
        and (match["bound"] or "")[:1] in ("<≤" if unit else ">≥")
    ):
        value = float(match["number"].replace(",", ".")) / (100 if match["unit"] and not unit else 1)
        if value <= (1e9 if unit else 1) and (column != "tolerance" or value <= 1000):
            return value
    expected = f"a greatest value in {unit}, such as 3" if unit else "a least value from 0 to 1, such as 0.8"
    raise AtlasfuseError(f"{found}. Give {expected}, or leave the cell empty.")
