"""How a method or later stage declares itself. Imports nothing heavy, because `--help` reads it."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from atlasfuse.core.radius import Radius, to_four_digits
from atlasfuse.errors import UsageError


@dataclass(frozen=True)
class Option:
    """A setting: `patch_radius` in Python, `--patch-radius` in the shell."""

    name: str
    kind: Any  # int, float, bool, str, Radius, or a tuple of the allowed words
    help: str
    low: float = 0
    high: float = math.inf
    length: bool = False  # in mm, so that its defaults follow the size of the anatomy

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, value: Any) -> Any:
        """The value as the stage takes it, from text or a Python value."""
        try:
            if isinstance(self.kind, tuple):
                if str(value).lower() not in self.kind:
                    raise ValueError(f"{value!r} is not one of {', '.join(self.kind)}")
                return str(value).lower()
            if self.kind is bool:
                if str(value).lower() not in ("true", "false", "1", "0"):
                    raise ValueError(f"{value!r} is neither true nor false")
                return str(value).lower() in ("true", "1")
            parsed: Any = Radius.parse(value) if self.kind is Radius else self.kind(value)
            if self.kind is int and parsed != float(value):
                raise ValueError(f"{value} is not a whole number")
            if self.kind in (int, float) and not (math.isfinite(parsed) and self.low <= parsed <= self.high):
                upper = f" and at most {self.high:g}" if math.isfinite(self.high) else ""
                raise ValueError(f"{value} is not a number of at least {self.low:g}{upper}")
        except (ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"{self.flag}: {error}.") from None
        return parsed

    def default(self, value: Any, unit: float) -> Any:
        """A value of the table, which suits a person, for a scan with this `core.unit.unit_of`."""
        if value is None:
            return None
        parsed = self.parse(value)
        if self.kind is Radius:
            return parsed.as_default(unit)
        return to_four_digits(parsed * unit) if self.length else parsed


@dataclass(frozen=True)
class Stage:
    """One entry of the method table.

    A method is `function(case, **settings) -> LabelScores`; a later stage is
    `function(scores, case, **settings) -> LabelScores`. A method that learns is
    `function(model, case, **settings)`, and `fit(atlases)` makes its model.
    """

    name: str
    summary: str
    function: str  # "module:name", imported when it runs
    images: Literal["none", "optional", "target", "all"]  # whose intensities it reads
    defaults: Mapping[Option, Any] = field(default_factory=dict)
    paper: Mapping[Option, Any] = field(default_factory=dict)  # what `--preset paper` changes
    fixed: Mapping[str, Any] = field(default_factory=dict)  # arguments that are not for users to set
    bytes_per_voxel: int = 60  # of memory, for each disputed voxel
    most_fixed_bytes: float = 0  # and the bound on what does not grow with them
    fit: str | None = None  # "module:name"


def load(function: str) -> Callable[..., Any]:
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)


PATCH_RADIUS = Option("patch_radius", Radius, "Half-width of the compared patches: 2, 2x2x1 or 3mm.")
SEARCH_RADIUS = Option("search_radius", Radius, "How far from a voxel its matches are sought.")
