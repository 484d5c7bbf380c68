"""The report of one fusion or refinement, where there is no truth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Volume
from atlasfuse.evaluate.columns import size_text
from atlasfuse.evaluate.runs import structure_runs
from atlasfuse.io.formats.slicer import default_color
from atlasfuse.report.page import Html, bullets, cards, figure, folded, key, note, page, section, table, tag
from atlasfuse.report.pictures import MOST_PICTURES, Contour, three_planes


def fusion_report(target: Volume | None, result: Segmentation, provenance: Mapping[str, Any]) -> str:
    """The HTML page. Without a target, the contours are drawn on black."""
    grid = result.grid.canonical()
    runs = structure_runs(result, grid)
    listed: Sequence[Mapping[str, Any]] = provenance.get("structures", ())
    contours = {label: Contour(runs[label], _color(result, label)) for label in runs}
    keys = [key(_color(result, s["label"]), s["name"] or f"label {s['label']}") for s in listed]
    pictured = [(s, name) for s, name in zip(listed, keys, strict=True) if s["label"] in runs][:MOST_PICTURES]
    figures = [
        figure(tag("b", name), _caption(s), planes=three_planes(target, grid, [contours[s["label"]]]))
        for s, name in pictured
    ]
    warnings, misfit = provenance.get("warnings"), provenance.get("misfit")
    verdict = tag("p", f"Do not use this result: {misfit}.")
    options = provenance.get("options", {})
    stages = [options.get(stage) for stage in ("method", "mrf", "refine")]
    recipe = "+".join(stage for stage in stages if stage not in (None, "none"))
    scan = next(iter(provenance.get("inputs", {}).get("target", ())), "")
    return page(
        "Segmentation report",
        f"Scan {scan}. " * bool(scan) + f"Method {recipe}. " * bool(recipe) + "No truth was used.",
        section("The atlases do not fit this target", verdict, alert=True) if misfit else "",
        cards(_headlines(listed, len(warnings or ()))),
        section("Warnings", bullets(warnings), alert=True) if warnings else "",
        section("Overview", three_planes(target, grid, list(contours.values()))),
        section("Structures, worst first", _structures(listed, keys)),
        section("Each structure", note(f"{len(figures)} of {len(listed)}, worst first."), *figures),
        section(
            "Provenance", *(_facts(name, provenance.get(name)) for name in ("options", "inputs", "details"))
        ),
    )


def _color(result: Segmentation, label: int) -> str:
    """The structure's own colour, or else the one that it gets in a .seg.nrrd."""
    own = result.structures[label].color if label in result.structures else None
    return "#{:02x}{:02x}{:02x}".format(*own or default_color(label))


def _headlines(listed: Sequence[Mapping[str, Any]], warnings: int) -> Iterator[tuple[object, str]]:
    yield len(listed), "structures"
    if estimates := [s["estimated_dice"] for s in listed if s["estimated_dice"] is not None]:
        yield f"{sum(estimates) / len(estimates):.2f}", "mean estimated Dice"
    yield sum(s["review"] for s in listed), "to review"
    yield warnings, "warnings"


def _estimate(structure: Mapping[str, Any]) -> str:
    return "-" if structure["estimated_dice"] is None else f"{structure['estimated_dice']:.2f}"


def _caption(structure: Mapping[str, Any]) -> str:
    estimate = "" if structure["estimated_dice"] is None else f", estimated Dice {_estimate(structure)}"
    return f"{size_text(structure['volume_ml'])} ml{estimate}{', to review' * structure['review']}"


def _structures(listed: Sequence[Mapping[str, Any]], keys: Sequence[Html]) -> Html:
    rows = [
        (name, s["label"], size_text(s["volume_ml"]), _estimate(s), "; ".join(s["reasons"]))
        for s, name in zip(listed, keys, strict=True)
    ]
    header = "Structure", "Label", "Volume ml", "Estimated Dice", "Review, because"
    return table(header, rows, len(header), flagged=[s["review"] for s in listed])


def _facts(title: str, facts: Any) -> Html:
    return folded(title.capitalize(), table(("Name", "Value"), _flattened(facts), 2)) if facts else Html()


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Nested JSON values as pairs of a dotted name and a text."""
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping | list | tuple) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, Mapping):
        for part, item in value.items():
            yield from _flattened(item, f"{name}.{part}" if name else str(part))
    elif value is not None:
        yield name, ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
