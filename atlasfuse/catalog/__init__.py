"""The method table, which the command line, the Python API, `crossval` and the benchmarks all read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from atlasfuse.catalog import fusion, patches
from atlasfuse.catalog.base import Option, Stage
from atlasfuse.errors import UsageError

METHODS = {stage.name: stage for stage in (*fusion.METHODS, *patches.METHODS)}
MRF_MODES = {stage.name: stage for stage in fusion.MRF_MODES}
REFINEMENTS = {stage.name: stage for stage in patches.REFINEMENTS}
STAGES = METHODS | MRF_MODES | REFINEMENTS
OPTIONS: dict[str, Option] = {option.name: option for stage in STAGES.values() for option in stage.defaults}
DEFAULT_METHOD = "auto"


@dataclass(frozen=True)
class Recipe:
    """A method, the stages after it, and the options that differ from their defaults.

    `method` is None where the scores come from elsewhere.
    """

    method: str | None = DEFAULT_METHOD
    mrf: str = "none"
    refine: str = "none"
    preset: str = "default"
    options: Mapping[str, Any] = field(default_factory=dict)
    select: int | None = None  # keep only this many atlases, the most similar
    unit: float = 1.0  # the factor on default lengths; `pipeline.run.run` takes it from the scan

    def __post_init__(self) -> None:
        for what, name, allowed in (
            ("method", self.method or DEFAULT_METHOD, [*METHODS]),
            ("MRF mode", self.mrf, ["none", *MRF_MODES]),
            ("refinement", self.refine, ["none", *REFINEMENTS]),
            ("preset", self.preset, ["default", "paper"]),
        ):
            if name not in allowed:
                raise UsageError(f"there is no {what} {name!r}. Choose from {', '.join(allowed)}.")
        if self.select is not None and self.select < 1:
            raise UsageError(f"--select: {self.select} is not a number of at least 1.")
        given = {
            name: value for name, value in self.options.items() if value is not None or name not in OPTIONS
        }
        for name in given:
            if name not in OPTIONS:
                raise UsageError(f"there is no option {name!r}. Choose from {', '.join(OPTIONS)}.")
            if not any(OPTIONS[name] in stage.defaults for stage in self.stages):
                users = ", ".join(stage.name for stage in STAGES.values() if OPTIONS[name] in stage.defaults)
                raise UsageError(f"{OPTIONS[name].flag} has no effect on {self.name}; it is for {users}.")
        parsed = {name: OPTIONS[name].parse(value) for name, value in given.items()}
        object.__setattr__(self, "options", parsed)

    @classmethod
    def parse(cls, name: str, preset: str = "default") -> Recipe:
        """The recipe that a name such as `lwv`, `lwv+smooth` or `nlm+gp` stands for."""
        method, *later = name.lower().split("+")
        mrf = later.pop(0) if later and later[0] in MRF_MODES else "none"
        return cls(method, mrf, "+".join(later) or "none", preset)

    @property
    def stages(self) -> list[Stage]:
        return [STAGES[name] for name in (self.method, self.mrf, self.refine) if name and name != "none"]

    @property
    def name(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    @property
    def images(self) -> str:
        """Whose intensities must be there: those of "all", of the "target", or "none"."""
        needs = {"all" if self.select else "none", *(stage.images for stage in self.stages)}
        needs.add("target" if self.options.get(fusion.EDGE_SENSITIVITY.name) else "none")
        return next(need for need in ("all", "target", "none") if need in needs)

    def settings(self, stage: Stage) -> dict[str, Any]:
        """Every option of one stage, with the value in force."""
        values = {**stage.defaults, **(stage.paper if self.preset == "paper" else {})}
        return {
            option.name: self.options.get(option.name, option.default(value, self.unit))
            for option, value in values.items()
        }

    def describe(self) -> dict[str, Any]:
        """All that decides the result, as JSON values."""
        settings = {name: value for stage in self.stages for name, value in self.settings(stage).items()}
        plain = {k: v if isinstance(v, int | float | None) else str(v) for k, v in settings.items()}
        chosen = {name: getattr(self, name) for name in ("method", "mrf", "refine", "preset", "select")}
        return chosen | plain | ({} if self.unit == 1 else {"unit_mm": self.unit})

    def arguments(self) -> list[str]:
        """The options of `atlasfuse fuse` that ask for this recipe."""
        words = ["--method", str(self.method)]
        for name in ("mrf", "refine", "preset", "select"):
            if getattr(self, name) not in ("none", "default", None):
                words += [f"--{name}", str(getattr(self, name))]
        for name, value in self.options.items():
            flag = OPTIONS[name].flag
            words += (
                [flag if value else f"--no-{flag[2:]}"] if isinstance(value, bool) else [flag, str(value)]
            )
        return words
