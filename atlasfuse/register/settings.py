"""Alignment: what a user may choose about registration."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atlasfuse.core.volume import Volume


@dataclass(frozen=True)
class Alignment:
    """Each field is an option of the commands that register, and a keyword of `atlasfuse.fuse`."""

    work: Path | None = None  # a folder that keeps the registrations
    resolution: float | None = None  # the voxel edge of the deformable step, in mm
    mirror: bool = False  # each atlas also serves mirrored
    target_mask: Path | Volume | None = None  # the part of the target to register on

    def __post_init__(self) -> None:
        for name in "work", "target_mask":  # Python's users may give text
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, Path(value))
