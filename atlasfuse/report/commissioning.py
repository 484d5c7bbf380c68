"""What `train` says of a library: its accuracy on held-out scans, the worst of them, and doubtful atlases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from atlasfuse.core.library import Library
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.evaluate.columns import size_text
from atlasfuse.evaluate.runs import NO_RUNS, structure_runs
from atlasfuse.report.page import Html, bullets, cards, figure, key, note, page, section, table, tag
from atlasfuse.report.pictures import Contour, three_planes

_MOST_PICTURES = 8
_WORSE = 0.003  # of mean Dice below a plain set's, to be said
_DRAWN, _FOUND = "#2ecc71", "#ff5252"
_ROUTES = {
    "composed": "A target is registered to the template alone.",
    "adjusted": "A target is registered to the template, and each atlas is then adjusted a little.",
    "refined": "A target is registered to the template, and each atlas is then deformed anew from there.",
    "direct": "Each atlas is registered to a target anew, for the template was not shown to do as well.",
}
_COLUMNS = "Structure", "Scans", "Dice", "Worst", "HD95 mm", "ASSD mm", "Plain set", "Network", "Its weight"


@dataclass(frozen=True, eq=False)
class Sample:
    """An atlas as the library labels it."""

    atlas: Atlas
    result: Segmentation
    dice: Mapping[int, float]
    doubted: bool = False


@dataclass(frozen=True, eq=False)
class Commissioning:
    library: Library
    samples: Sequence[Sample] = ()

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One for each structure of each held-out scan."""
        return [
            {**row, "atlas": self._names[trial["atlas"]]}
            for trial in self.library.facts["trials"]
            for row in trial["structures"]
        ]

    @property
    def doubts(self) -> dict[str, str]:
        """Why an atlas's labels look wrong, by its name."""
        return dict(sorted((self._names[own], why) for own, why in self.library.facts["doubts"].items()))

    @property
    def dice(self) -> float | None:
        """The mean on the held-out scans."""
        return _mean(self.rows, "dice")

    @property
    def plain_dice(self) -> float | None:
        """The same for `segment` with the atlases as a plain set."""
        return _mean(self.rows, "plain")

    def warnings(self) -> Iterator[str]:
        dice, plain, facts = self.dice, self.plain_dice, self.library.facts
        if dice is not None and plain is not None and dice < plain - _WORSE:
            yield (
                f"On the held-out scans the library reaches Dice {dice:.3f}, and the plain set {plain:.3f}. "
                "Use the plain set, or train for longer or with more atlases."
            )
        if facts["network"] and not any(own["weight"] for own in facts["structures"]):
            yield "The network did only harm on the held-out scans, so it is not used. Train it for longer."
        for name, reason in self.doubts.items():
            yield f"Check the labels of atlas {name}: {reason}."

    def text(self) -> str:
        if not self.rows:
            return f"A library of {len(self.library.atlases)} atlases."
        lines = [_COLUMNS, *self._table()]
        widths = [max(len(line[i]) for line in lines) for i in range(len(_COLUMNS))]
        aligned = [[name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in lines]
        return "\n".join(
            [f"On {len(self.library.facts['trials'])} held-out scan(s):", *map("  ".join, aligned)]
        )

    def html(self) -> str:
        facts, warnings = self.library.facts, list(self.warnings())
        headlines = [
            (len(self.library.atlases), "atlases"),
            (len(facts["trials"]), "held out"),
            (_number(self.dice, 3), "held-out Dice"),
            (_number(self.plain_dice, 3), "with a plain set"),
            (len(self.doubts), "atlases to check"),
        ]
        method = (
            "Each scan was labelled from other people's atlases, by a network that had not seen it. The same "
            "scans chose the route and the weights. The library's network was then trained further, on all "
            "atlases. So few scans give a rough figure: evaluate on more patients before you rely on it."
        )
        return page(
            "Commissioning report",
            f"{_ROUTES[facts['template']['route']]} It has {'a' if facts['network'] else 'no'} network. "
            "The library holds the atlases' scans, and this page shows some of them.",
            cards(headlines),
            section("Warnings", bullets(warnings), alert=True) if warnings else "",
            section("Held-out accuracy", table(_COLUMNS, self._table()), note(method)) if self.rows else "",
            self._pictures("The worst held-out cases", [each for each in self.samples if not each.doubted]),
            self._pictures("Labels that look wrong", [each for each in self.samples if each.doubted]),
            section("Each held-out scan", self._scans()) if self.rows else "",
        )

    @cached_property
    def _names(self) -> dict[str, str]:
        return {own: name for name, own in self.library.keys.items()}

    @cached_property
    def _titles(self) -> dict[int, str]:
        return {
            own["label"]: own["name"] or f"label {own['label']}" for own in self.library.facts["structures"]
        }

    def _table(self) -> list[tuple[str, ...]]:
        def line(title: str, rows: Sequence[Mapping[str, Any]], weight: float | None) -> tuple[str, ...]:
            scored = [row for row in rows if row["dice"] is not None]
            return (
                title,
                str(len({row["atlas"] for row in scored})),
                _number(_mean(rows, "dice"), 3),
                _number(min((row["dice"] for row in scored), default=None), 3),
                *(_length(_mean(rows, name)) for name in ("hd95", "assd")),
                *(_number(_mean(rows, name), 3) for name in ("plain", "network")),
                _number(weight, 2),
            )

        lines = [
            line(
                self._titles[own["label"]],
                [r for r in self.rows if r["label"] == own["label"]],
                own["weight"],
            )
            for own in self.library.facts["structures"]
        ]
        return [*lines, line("Mean", self.rows, None)]

    def _scans(self) -> Html:
        scans = {
            row["atlas"]: [own for own in self.rows if own["atlas"] == row["atlas"]] for row in self.rows
        }
        lines = [
            (
                name,
                _number(_mean(rows, "dice"), 3),
                _length(_mean(rows, "hd95")),
                _number(_mean(rows, "plain"), 3),
            )
            for name, rows in sorted(scans.items())
        ]
        return table(("Atlas", "Dice", "HD95 mm", "Plain set"), lines)

    def _pictures(self, title: str, samples: Sequence[Sample]) -> Html:
        cases = sorted(
            (dice, n, label) for n, each in enumerate(samples) for label, dice in each.dice.items()
        )
        figures = []
        for dice, number, label in cases[:_MOST_PICTURES]:
            atlas, image = samples[number].atlas, samples[number].atlas.images[0].read()
            grid, sides = (
                image.grid.canonical(),
                ((atlas.labels.read(), _DRAWN), (samples[number].result, _FOUND)),
            )
            contours = [Contour(structure_runs(own, grid).get(label, NO_RUNS), color) for own, color in sides]
            caption = tag("b", f"{atlas.name}, {self._titles[label]}"), f": Dice {dice:.2f}"
            figures.append(figure(*caption, planes=three_planes(image, grid, contours)))
        keys = note(key(_DRAWN, "the atlas's labels"), key(_FOUND, "the library's"))
        return section(title, keys, *figures) if figures else Html()


def _mean(rows: Sequence[Mapping[str, Any]], name: str) -> float | None:
    values = [row[name] for row in rows if row[name] is not None]
    return float(np.mean(values)) if values else None


def _length(mm: float | None) -> str:
    return "-" if mm is None else size_text(mm)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
