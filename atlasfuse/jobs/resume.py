"""The resume key, by which `batch` and `crossval` know that a stored result is still the right one."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.core.structures import Atlas
from atlasfuse.io.outputs import file_digest
from atlasfuse.io.store import fingerprint
from atlasfuse.register.settings import Alignment


@dataclass(frozen=True)
class Digests:
    """Digests of files' contents, computed again only for files whose size or times have changed."""

    known: dict[str, list[Any]] = field(default_factory=dict)

    def key(
        self,
        recipe: Recipe,
        alignment: Alignment | None,
        atlases: str,
        files: Iterable[Iterable[Any]],
        *more: object,
    ) -> str:
        """Of all that decides a result. `atlases` is from `of_atlases`; `files` are the other inputs'."""
        aligned = alignment and [
            self._of([value]) if isinstance(value, Path) else value
            for name, value in vars(alignment).items()
            if name != "work"
        ]
        return fingerprint((recipe.describe(), aligned, atlases, [*map(self._of, files)], more))

    def of_atlases(self, atlases: Sequence[Atlas]) -> str:
        return fingerprint(
            [
                (a.name, a.subject, [s and self._of(s.files) for s in (*a.images, a.labels, a.coverage)])
                for a in atlases
            ]
        )

    def of_files(self, files: Iterable[Path | None]) -> str:
        """Of their contents alone, and so the same in every release."""
        return hashlib.sha256(repr([each and each[1] for each in self._of(files)]).encode()).hexdigest()

    def _of(self, files: Iterable[Path | None]) -> list[tuple[str, str] | None]:
        """A name counts too, for a mask's is that of its structure."""
        return [(file.name, self._digest(file)) if file and file.is_file() else None for file in files]

    def _digest(self, file: Path) -> str:
        status, key = file.stat(), str(file.absolute())
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        if self.known.get(key, [])[:-1] != stamp:
            self.known[key] = [*stamp, file_digest(file)]
        return str(self.known[key][-1])
