"""One label value for each named structure throughout an output folder, whichever atlases a target has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from atlasfuse.core.naming import matching, unify
from atlasfuse.core.structures import Atlas, Structure
from atlasfuse.io.segmentations import names_structures
from atlasfuse.jobs.batch.records import read_state, write_state


class Numbering:
    """A name keeps the value that it was first given, also in later runs. The label table overrules that."""

    def __init__(self, file: Path, table: Mapping[int, Structure], aliases: Mapping[str, str]) -> None:
        self.file, self.table, self.aliases = file, table, aliases
        self.stored = read_state(file)
        self.sets: dict[str, list[tuple[int, str]]] = {}  # the structures of each atlas set, by its digest
        self.names = {value: structure.name for value, structure in table.items()}
        earlier = self.stored.get("names", [])
        key = matching([self.names.values(), [name for _, name in earlier]], aliases)
        listed = set(map(key, self.names.values()))
        self.names = {value: name for value, name in earlier if key(name) not in listed} | self.names

    def read(self, atlases: Sequence[Atlas], digest: str) -> None:
        """Learn what a set names, from its files if no earlier run did. Threads may do this side by side."""
        if digest in self.stored.get("sets", {}):
            self.sets[digest] = self.stored["sets"][digest]
        elif any(names_structures(Path(atlas.labels.name), scans_first=False) for atlas in atlases):
            each = (atlas.labels.read() for atlas in atlases)
            small = [replace(own, layers=tuple(layer.trimmed() for layer in own.layers)) for own in each]
            named = [own for own in unify(small, self.table, self.aliases) if own.named]
            self.sets[digest] = sorted({(k, s.name) for own in named for k, s in own.structures.items()})
        else:
            self.sets[digest] = []

    def values(self, digest: str) -> dict[int, str]:
        """The value of each structure of a set that was read."""
        own = self.sets[digest]
        key = matching([self.names.values(), [name for _, name in own]], self.aliases)
        known = {key(name): value for value, name in self.names.items()}
        values = {}
        for value, name in own:
            if value not in self.table:
                free = max(*self.names, *(label for label, _ in own)) + 1 if value in self.names else value
                value = known.get(key(name), free)
            self.names.setdefault(value, name)
            values[value] = name
        return values

    def save(self) -> None:
        if any(self.sets.values()):
            write_state(self.file, {"names": sorted(self.names.items()), "sets": self.sets})
