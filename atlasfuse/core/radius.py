"""Radius: the size of a patch or a search. Imports nothing heavy, because `--help` reads it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from atlasfuse.errors import UsageError

MAX_RADIUS = 10  # voxels


def to_four_digits(length: float) -> float:
    """So that the precision of a file's header changes no result."""
    return float(f"{length:.4g}")


@dataclass(frozen=True)
class Radius:
    """Half the side of a box: `2` voxels, `2x2x1` voxels along the target's stored axes, or `3mm`."""

    text: str
    stated: bool = True  # a default is cut to the limit, and not refused

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d+(x\d+){0,2}|\d*\.?\d+(e[-+]\d+)? ?mm", self.text):
            raise ValueError(f"{self.text!r} is not a radius such as 2, 2x2x1 or 3mm")

    def __str__(self) -> str:
        return self.text

    @classmethod
    def parse(cls, value: object) -> Radius:
        return cls("x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower())

    def as_default(self, unit: float) -> Radius:
        """With its millimetres, which suit a person, multiplied by `unit`."""
        text = f"{float(self.text[:-2]) * unit:g}mm" if self.text.endswith("mm") else self.text
        return Radius(text, stated=False)

    def voxels(self, spacing: Sequence[float], stored_axes: Sequence[int]) -> tuple[int, ...]:
        """Voxels along each axis that has this spacing and this place among the stored axes."""
        if self.text.endswith("mm"):
            # Not quite a half, so that rounding in a header cannot tip 2.5 voxels either way.
            sizes = tuple(int(float(self.text[:-2]) / edge + 0.499) for edge in spacing)
        else:
            given = [int(part) for part in self.text.split("x")]
            sizes = tuple((given * 3 if len(given) == 1 else [*given, 0])[axis] for axis in stored_axes)
        if self.stated and max(sizes) > MAX_RADIUS:
            raise UsageError(f"a radius of {self} is {max(sizes)} voxels here; the limit is {MAX_RADIUS}.")
        return tuple(min(size, MAX_RADIUS) for size in sizes)
