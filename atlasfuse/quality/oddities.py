"""What is odd in a set of atlases: swapped sides, outliers, and entries that are empty or there twice."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from atlasfuse.core.naming import name_key
from atlasfuse.core.nomenclature import standard_name
from atlasfuse.core.sides import Side, split_side
from atlasfuse.quality.inventory import Inventory, Patient

_FEWEST = 4  # patients who have a structure, before one of them can be an outlier


class Oddity(NamedTuple):
    """Those with the same `what` and `labels` are told in one sentence."""

    patient: Patient
    labels: tuple[int, ...]
    what: str
    detail: str = ""


def oddities(inventory: Inventory) -> list[Oddity]:
    swapped = list(_swapped_sides(inventory))
    known = {(each.patient, label) for each in swapped for label in each.labels}
    misplaced = [each for each in _misplaced(inventory) if (each.patient, each.labels[0]) not in known]
    return [*_twice(inventory), *swapped, *misplaced, *_sizes(inventory), *_entries(inventory)]


def _twice(inventory: Inventory) -> Iterator[Oddity]:
    first: dict[object, Patient] = {}
    for patient in inventory.patients:
        keys = {
            "The same scan twice": patient.image,
            "The same labels twice": frozenset(own.digest for own in patient.drawn.values()),
            "The same person twice": patient.subject,
        }
        earlier = {what: first.setdefault((what, key), patient) for what, key in keys.items() if key}
        if what := next((what for what, other in earlier.items() if other is not patient), None):
            yield Oddity(patient, (), what, f"as {earlier[what].name}")


def _pairs(inventory: Inventory) -> list[tuple[int, int]]:
    """The labels of each left structure and its right twin."""
    sides: dict[str, dict[Side, int]] = defaultdict(dict)
    for label in inventory.anatomy:
        side, rest = split_side(inventory.structures[label].name)
        sides[name_key(rest)][side] = label
    return [(own["left"], own["right"]) for own in sides.values() if {"left", "right"} <= own.keys()]


def side_of(inventory: Inventory, patient: Patient, label: int) -> Side:
    """Where a structure lies, if that is clear of the middle that the patient's other structures show."""
    drawn = patient.drawn
    middles = [
        (drawn[a].centre[0] + drawn[b].centre[0]) / 2 for a, b in _pairs(inventory) if {a, b} <= drawn.keys()
    ]
    middles += [
        own.centre[0]
        for other, own in drawn.items()
        if other != label and other in inventory.anatomy and _central(inventory.structures[other].name)
    ]
    offset = (drawn[label].centre[0] - np.median(middles)) / drawn[label].radius if middles else 0
    return "right" if offset > 1 else "left" if offset < -1 else ""


def _central(name: str) -> bool:
    central = (
        "Body Brain Brainstem SpinalCord SpinalCanal Bone_Mandible Larynx Trachea Bladder Rectum Prostate"
    )
    return standard_name(name) in central.split()


def _swapped_sides(inventory: Inventory) -> Iterator[Oddity]:
    pairs = _pairs(inventory)
    for patient in inventory.patients:
        whole = [pair for pair in pairs if set(pair) <= patient.drawn.keys()]
        for left, right in whole:
            apart = patient.drawn[left].centre - patient.drawn[right].centre
            if apart[0] > 0.8 * np.linalg.norm(apart):  # x grows to the patient's right
                yield Oddity(patient, (left, right), "Left and right are swapped, or the header is mirrored")
        for label in sorted((patient.drawn.keys() & inventory.anatomy.keys()) - set(itertools.chain(*whole))):
            named = split_side(inventory.structures[label].name)[0]
            if named and side_of(inventory, patient, label) not in ("", named):
                yield Oddity(patient, (label,), "On the other side than its name says")


def _misplaced(inventory: Inventory) -> Iterator[Oddity]:
    """Far from where the other patients have it. Two that each lie in the other's place are swapped."""
    usual = {k: inventory.usual_place(k) for k, own in inventory.places.items() if len(own) >= _FEWEST}
    strays: dict[Patient, dict[int, float]] = defaultdict(dict)
    for label, place in usual.items():
        distances = {p: float(np.linalg.norm(own - place)) for p, own in inventory.places[label].items()}
        limit = max(5 * float(np.median(list(distances.values()))), 1.5 * inventory.usual(label, "radius"))
        for patient, distance in distances.items():
            if distance > limit:
                strays[patient][label] = distance
    for patient, own in strays.items():
        nearest = {
            label: min(own, key=lambda k: float(np.linalg.norm(inventory.places[label][patient] - usual[k])))
            for label in own
        }
        for label, other in nearest.items():
            if other == label or nearest[other] != label:
                yield Oddity(patient, (label,), "Far from its usual place", f"{own[label]:.3g} mm")
            elif label < other:
                yield Oddity(patient, (label, other), "Each lies in the other's usual place")


def _sizes(inventory: Inventory) -> Iterator[Oddity]:
    for label, patients in inventory.anatomy.items():
        if len(patients) < _FEWEST:
            continue
        median = inventory.usual(label, "volume_ml")
        ratios = np.log([patient.drawn[label].volume_ml / median for patient in patients])
        limit = max(6 * float(np.median(np.abs(ratios))), np.log(2))  # four standard deviations, or twofold
        mostly_whole = sum(patient.drawn[label].gaps > 0 for patient in patients) <= len(patients) / 4
        for patient, ratio in zip(patients, ratios, strict=True):
            if abs(ratio) > limit:
                yield Oddity(patient, (label,), "Unusual volume", f"{np.exp(ratio):.2g} times the median")
            if mostly_whole and patient.outline.named and (gaps := patient.drawn[label].gaps):
                yield Oddity(patient, (label,), "Not drawn on some slices between its ends", f"{gaps}")


def _entries(inventory: Inventory) -> Iterator[Oddity]:
    for patient in inventory.patients:
        if not patient.drawn:
            yield Oddity(patient, (), "No labels at all")
        if patient.grid.doubt:
            yield Oddity(patient, (), "The header does not tell left from right")
        yield from (Oddity(patient, (k,), "Empty") for k in patient.empty if k in inventory.structures)
        first: dict[bytes, int] = {}
        for label, drawn in sorted(patient.drawn.items()):
            if label in inventory.structures and first.setdefault(drawn.digest, label) != label:
                yield Oddity(patient, (first[drawn.digest], label), "The same voxels under two names")
