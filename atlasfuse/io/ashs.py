"""ASHS training manifests. Each line has an ID, a T1 scan, a T2 scan, and left and right labels on the T2."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from atlasfuse.core.layers import label_map, labels_in
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Source, Volume, union_box
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.cases import Entry
from atlasfuse.io.label_tables import read_label_table
from atlasfuse.io.manifests import cell_path, row_names
from atlasfuse.io.paths import extension
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.tables import Row, read_text

_COLUMNS = "name", "t1", "t2", "left", "right"
_SIDES = {"L": 1000, "R": 2000}  # added to the values that both sides share, as FreeSurfer does


def ashs_entries(path: Path, table: Mapping[int, Structure]) -> list[Entry]:
    """The atlases, with the T2 as first channel; none if this is another kind of file."""
    lines = [(number, line.split()) for number, line in enumerate(read_text(path).splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words and not words[0].startswith("#")]
    if not any(len(words) > 2 and all(extension(Path(w)) for w in words[1:]) for _, words in lines[:1]):
        return []
    rows = []
    for number, words in lines:
        rows.append(row := Row(zip(_COLUMNS, words, strict=False)))
        row.place = f"{path}, line {number}"
        if len(words) != len(_COLUMNS):
            raise AtlasfuseError(
                f"{row.place} has {len(words)} fields. An ASHS manifest has five, without spaces in them: "
                "ID, T1, T2, left labels and right labels."
            )
    beside = [file for file in [path.with_name("snaplabels.txt")] if file.exists()]
    table = {**(read_label_table(beside[0]) if beside else {}), **table}
    entries = []
    for row, name in zip(rows, row_names(rows, [path] * len(rows)), strict=True):
        t1, t2, left, right = (cell_path(path, row, column) for column in _COLUMNS[1:])
        entries.append(Entry(name, left, (t2, t1), opener=partial(_both_sides, left, right, table, beside)))
    return entries


def _both_sides(
    left: Path, right: Path, table: Mapping[int, Structure], tables: list[Path]
) -> Source[Segmentation]:
    halves = open_segmentation(left), open_segmentation(right)
    halves[1].grid.check_on(halves[0].grid, str(right), str(left))
    grid = halves[0].grid.crop(union_box(half.grid.box_in(halves[0].grid) for half in halves))

    def read() -> Segmentation:
        both, structures = np.zeros(grid.shape, np.uint16), {}
        for half, (side, offset) in zip(halves, _SIDES.items(), strict=True):
            array = label_map(half.read()).on(grid).array
            inside = array > 0
            if array.max() >= 1000:
                raise AtlasfuseError(f"{half.name} has label {array.max()}. Renumber its labels below 1000.")
            if both[inside].any():
                raise AtlasfuseError(f"{left} and {right} label the same voxels. List one for each side.")
            both[inside] = array[inside].astype(np.uint16) + offset
            for label in labels_in(array):
                own = table.get(label, Structure(f"Label_{label}"))
                structures[label + offset] = replace(own, name=f"{own.name}_{side}")
        return Segmentation(grid, (Volume(both, grid),), structures)

    return Source(str(left), grid, read, (*halves[0].files, *halves[1].files, *tables))
