"""What a set of atlases holds: each structure's size and place in each patient, without the voxels."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from atlasfuse.core.naming import unify
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Array, Grid, Volume
from atlasfuse.evaluate.runs import structure_runs


@dataclass(frozen=True, eq=False)
class Drawn:
    """One structure of one patient, which has voxels."""

    volume_ml: float
    centre: Array  # RAS mm
    radius: float  # the root mean square distance of its voxels from the centre, in mm
    digest: bytes
    gaps: int  # axial slices without it, between its first and last


@dataclass(frozen=True, eq=False)
class Patient:
    name: str
    grid: Grid
    outline: Segmentation  # one voxel for each structure, which is all that matching names needs
    drawn: Mapping[int, Drawn]
    spelt: Mapping[int, str]  # the names as its own file has them
    image: bytes = b""  # a digest
    subject: str | None = None

    @classmethod
    def of(cls, name: str, labels: Segmentation, image: Volume | None, subject: str | None) -> Patient:
        grid = labels.grid.canonical()
        drawn = {label: _drawn(runs, grid) for label, runs in structure_runs(labels, grid).items()}
        row = np.array([0, *drawn], np.uint32).reshape(-1, 1, 1)
        outline = replace(
            labels, grid=Grid(row.shape, np.eye(4)), layers=(Volume(row, Grid(row.shape, np.eye(4))),)
        )
        spelt = {label: own.name for label, own in labels.structures.items()}
        sample = image.on(image.grid.canonical()).array[::3, ::3, ::3].astype(np.float32) if image else None
        digest = hashlib.sha256(sample.tobytes()).digest() if sample is not None and np.ptp(sample) else b""
        return cls(name, (image or labels).grid, outline, drawn, spelt, digest, subject)

    def relabelled(self, outline: Segmentation) -> Patient:
        """With the labels that `naming.unify` gave its outline."""
        rows = [layer.on(outline.grid).array.ravel() for layer in outline.layers]
        values = dict(zip(self.drawn, np.max(rows, axis=0)[1:].tolist(), strict=True))
        drawn = {values[label]: own for label, own in self.drawn.items()}
        spelt = {values[label]: name for label, name in self.spelt.items() if label in values}
        return replace(self, outline=outline, drawn=drawn, spelt=spelt)

    @property
    def empty(self) -> list[int]:
        return [label for label in self.outline.structures if self.outline.named and label not in self.drawn]


def _drawn(runs: Array, grid: Grid) -> Drawn:
    lengths = runs[:, 3] - runs[:, 2]
    middles = np.column_stack([runs[:, :2], (runs[:, 2] + runs[:, 3] - 1) / 2]) @ grid.affine[:3, :3].T
    centre = np.average(middles, 0, lengths)
    squares = ((middles - centre) ** 2).sum(1) + (lengths * grid.spacing[2]) ** 2 / 12
    return Drawn(
        int(lengths.sum()) * grid.voxel_ml,
        centre + grid.affine[:3, 3],
        float(np.sqrt(np.average(squares, 0, lengths))),
        hashlib.sha256(runs.tobytes()).digest(),
        int(np.maximum(np.diff(runs[:, 0]) - 1, 0).sum()),
    )


@dataclass(frozen=True, eq=False)
class Inventory:
    """Patients whose labels mean the same in all. `left_out` says why fusion would not draw a structure."""

    patients: Sequence[Patient]
    structures: Mapping[int, Structure]
    left_out: Mapping[int, str]

    @classmethod
    def of(
        cls, patients: Sequence[Patient], table: Mapping[int, Structure], aliases: Mapping[str, str]
    ) -> Inventory:
        outlines = unify([patient.outline for patient in patients], table, aliases)
        patients = [patient.relabelled(own) for patient, own in zip(patients, outlines, strict=True)]
        structures = {
            label: patient.outline.structures.get(label, Structure(""))
            for patient in patients
            for label in (*patient.drawn, *patient.empty)
        }
        return cls(patients, dict(sorted(structures.items())), {})

    def title(self, label: int) -> str:
        return self.structures[label].name or f"label {label}"

    @cached_property
    def anatomy(self) -> dict[int, list[Patient]]:
        """The structures that fusion would draw, with the patients who have them."""
        having = defaultdict(list)
        for patient in self.patients:
            for label in (patient.drawn.keys() & self.structures.keys()) - self.left_out.keys():
                having[label].append(patient)
        return dict(sorted(having.items()))

    @cached_property
    def places(self) -> dict[int, dict[Patient, Array]]:
        """Each structure's centre, with the patients moved onto each other by the structures that they share.

        A patient who shares none with the others has no places.
        """
        if not self.anatomy:
            return {}
        own = {p: {k: p.drawn[k].centre for k in p.drawn if k in self.anatomy} for p in self.patients}
        usual = dict(max(own.values(), key=lambda centres: sum(len(self.anatomy[k]) for k in centres)))
        places: dict[int, dict[Patient, Array]] = {}
        for _ in range(3):
            places = defaultdict(dict)
            for patient, centres in own.items():
                shifts = [centre - usual[k] for k, centre in centres.items() if k in usual]
                shift = np.median(shifts, axis=0) if shifts else None
                for label, centre in centres.items() if shifts else ():
                    places[label][patient] = centre - shift
            usual = {label: np.median(list(each.values()), axis=0) for label, each in places.items()}
        return dict(places)

    def usual_place(self, label: int) -> Array:
        return np.median(list(self.places[label].values()), axis=0)

    def usual(self, label: int, measure: str) -> float:
        """The median of a field of `Drawn` over the patients who have the structure."""
        return float(np.median([getattr(p.drawn[label], measure) for p in self.patients if label in p.drawn]))
