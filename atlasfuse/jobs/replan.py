"""`segment --same-subject`: a patient's structures, carried from an earlier scan to a new one."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse.catalog import DEFAULT_METHOD, Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.naming import described, unify
from atlasfuse.core.selection import EVERYTHING, without
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Source, Volume
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.evaluate.columns import size_text
from atlasfuse.evaluate.runs import structure_runs, voxel_count
from atlasfuse.io.dicom.stacks import SeriesGrid
from atlasfuse.jobs.convert import choose_own, warn_of_points
from atlasfuse.report.findings import some
from atlasfuse.report.tables import Table

_COUCH = re.compile(r"couch|table.?top|^(?:ct.?)?table\b|^rails?\b", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Replan:
    inputs: Inputs
    recipe: Recipe
    earlier: Segmentation

    @classmethod
    def of(cls, inputs: Inputs, recipe: Recipe, *, force: bool) -> "Replan":
        if len(inputs.atlases) != 1 or not inputs.atlases[0].images or not inputs.target:
            raise UsageError(
                "--same-subject takes --target and one atlas: the patient's earlier scan with its "
                f"structures. Found: {some([atlas.name for atlas in inputs.atlases])}."
            )
        [atlas] = inputs.atlases
        _check_patient(inputs.target[0], atlas.images[0], force)
        [whole] = unify([atlas.labels.read()], inputs.table, inputs.aliases)
        earlier = choose_own(whole, inputs.selection)
        couch = {k: own.name for k, own in earlier.structures.items() if earlier.named and _is_couch(own)}
        if couch and not inputs.selection.structures:
            log.info("Not carried over, because it does not move with the patient: %s.", some(couch.values()))
            earlier = without(earlier, couch)
        atlas = replace(atlas, labels=replace(atlas.labels, read=partial(replace, earlier)))
        # One atlas leaves nothing to learn or to weigh.
        recipe = replace(recipe, method="mv") if recipe.method == DEFAULT_METHOD else recipe
        return cls(replace(inputs, atlases=[atlas], selection=EVERYTHING, same_subject=True), recipe, earlier)

    def report(self, result: Segmentation, output: Path) -> dict[str, Any]:
        """Show each structure's change of volume, and return it for the provenance file."""
        now, changes, rows = _volumes(result), [], []
        for name, before in _volumes(self.earlier).items():
            after = now.get(name, 0.0)
            change = round(100 * (after / before - 1), 1) if before else None
            earlier_ml, volume_ml = (float(f"{volume:.6g}") for volume in (before, after))
            changes.append(
                {"name": name, "earlier_ml": earlier_ml, "volume_ml": volume_ml, "change_percent": change}
            )
            rows.append(
                [name, size_text(before), size_text(after), "empty" if change is None else f"{change:+.1f}%"]
            )
        log.info("%s", Table(["structure", "earlier ml", "now ml", "change"], rows, 1))
        if result.landmarks:
            log.info("Points carried over: %s.", some([each.structure.name for each in result.landmarks], 30))
        warn_of_points(output, result)
        points = [
            {"name": each.structure.name, "ras_mm": each.points.round(4).tolist()}
            for each in result.landmarks
        ]
        return {"same_subject": {"volumes": changes, "points": points}}


def _volumes(segmentation: Segmentation) -> dict[str, float]:
    counts = {
        label: voxel_count(runs) for label, runs in structure_runs(segmentation, segmentation.grid).items()
    }
    return {
        own.name: counts.get(k, 0) * segmentation.grid.voxel_ml for k, own in described(segmentation).items()
    }


def _is_couch(structure: Structure) -> bool:
    return structure.kind == "SUPPORT" or bool(_COUCH.search(structure.name.replace("_", " ")))


def _check_patient(target: Source[Volume], earlier: Source[Volume], force: bool) -> None:
    """Only DICOM says whose a scan is."""
    if not (isinstance(target.grid, SeriesGrid) and isinstance(earlier.grid, SeriesGrid)):
        return
    new, old = target.grid.stack, earlier.grid.stack
    if new.first.patient != old.first.patient:
        finding = f"{target.name} has another PatientID than {earlier.name}"
        if not force:
            raise AtlasfuseError(f"{finding}. If they are one patient all the same, give --force.")
        log.warning(f"{finding}.")
    if new.images == old.images:
        log.warning(f"The target is the earlier scan itself: {new}. Name one file of the new scan instead.")
