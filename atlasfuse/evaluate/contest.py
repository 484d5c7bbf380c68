"""Which methods `crossval` runs: names, lists of them, and the comparisons of the two papers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from atlasfuse.catalog import DEFAULT_METHOD, OPTIONS, Recipe
from atlasfuse.errors import UsageError


class Study(NamedTuple):
    methods: list[str]
    pairs: list[tuple[str, str]]  # that are tested


_SHAPES, _PATCHES = ("sba", "gwsba", "lwsba"), ("nlm", "rf")
STUDIES = {
    "gorthi": Study(
        [*(m + mrf for m in ("mv", "gwv", "lwv", *_SHAPES) for mrf in ("", "+smooth", "+full")), "prior"],
        [*((f"{m}+full", m) for m in _SHAPES), ("gwsba", "sba"), ("lwsba", "gwsba"), ("lwsba", "sba")],
    ),
    "wachinger": Study(
        [m + refinement for m in _PATCHES for refinement in ("", "+spectral", "+gp", "+blur")],
        [(f"{m}+gp", m + other) for m in _PATCHES for other in ("", "+spectral", "+blur")],
    ),
}
LABELS_ONLY = "mv", "mv+smooth", "sba", "staple"
WITH_IMAGES = "mv", "gwv", "lwv", "lwv+smooth", "lwsba", "staple", "jlf", DEFAULT_METHOD


class Contest(NamedTuple):
    recipes: dict[str, Recipe]
    pairs: list[tuple[str, str]]  # those of the studies that were named

    @classmethod
    def parse(
        cls, lists: Iterable[str], preset: str = "default", select: int | None = None, **settings: Any
    ) -> "Contest":
        """From texts such as `mv,lwv+smooth,jlf:patch-radius=1,gorthi`.

        Each of `settings` goes to the methods that have it and do not set it themselves.
        """
        words = dict.fromkeys(word for text in lists for word in re.findall(r"[^,\s]+", text.lower()))
        names = [name for word in words for name in (STUDIES[word].methods if word in STUDIES else [word])]
        if not names:
            raise UsageError("--methods names no method. Give a list such as mv,lwv+smooth,jlf.")
        recipes = {name: _recipe(name, preset, select, settings) for name in names}
        for name in settings:
            if not any(name in recipe.options for recipe in recipes.values()):
                raise UsageError(f"{OPTIONS[name].flag} has no effect on any of {', '.join(recipes)}.")
        return cls(recipes, [pair for word in words if word in STUDIES for pair in STUDIES[word].pairs])


def _recipe(name: str, preset: str, select: int | None, settings: Mapping[str, Any]) -> Recipe:
    stages, *own = name.split(":")
    recipe = Recipe.parse(stages, preset)
    known = {option.name for stage in recipe.stages for option in stage.defaults}
    options = {key: value for key, value in settings.items() if key in known}
    for setting in own:
        key, _, value = setting.partition("=")
        options[key.replace("-", "_")] = value
    if not recipe.method:
        raise UsageError(f"--methods {name}: the name must start with a method, as in lwv+smooth.")
    return replace(recipe, options=options, select=select)
