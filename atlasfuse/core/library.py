"""Library: a set of atlases with all that was learnt from them, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array

Part = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Library:
    """`facts` are JSON values and `parts` named arrays. docs/library.md lists both."""

    name: str  # what messages call it
    atlases: Sequence[Atlas]
    keys: Mapping[str, str]  # a digest of each atlas's content, by its name
    facts: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Part] = field(default_factory=dict)
    checksum: str = ""  # of all its files, once it is stored
