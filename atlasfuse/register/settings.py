"""Alignment: what a user may choose about registration."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Alignment:
    """Each field is an option of the commands that register, and a keyword of `atlasfuse.fuse`."""

    work: Path | None = None  # a folder that keeps the registrations
    resolution: float | None = None  # the voxel edge of the deformable step, in mm

    def __post_init__(self) -> None:
        object.__setattr__(self, "work", self.work and Path(self.work))  # Python's users may give text
