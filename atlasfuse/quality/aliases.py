"""Drafts the aliases for a set of atlases, from each structure's name, side and place."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from atlasfuse.core.naming import name_key, structure_key
from atlasfuse.core.nomenclature import standard_name, with_side
from atlasfuse.core.sides import Side, split_side
from atlasfuse.quality.inventory import Inventory, Patient
from atlasfuse.quality.oddities import side_of


class Alias(NamedTuple):
    alias: str
    name: str
    reason: str


def draft_aliases(inventory: Inventory) -> list[Alias]:
    """Never one that would merge two structures that a patient has side by side."""
    labels = [label for label in inventory.anatomy if inventory.structures[label].name]
    labels.sort(key=lambda label: -len(inventory.anatomy[label]))
    names: dict[int, tuple[str, str]] = {}
    having: dict[str, set[Patient]] = defaultdict(set)

    def give(label: int, name: str, reason: str) -> None:
        if having[name].isdisjoint(inventory.anatomy[label]):
            names[label] = name, reason
            having[name].update(inventory.anatomy[label])

    standards = {label: _standard(inventory, label) for label in labels}
    # Whatever has the standard name already keeps it.
    for label in sorted(
        labels, key=lambda k: structure_key(inventory.title(k)) != structure_key(standards[k][0])
    ):
        if standards[label][0]:
            give(label, *standards[label])
    for label in (label for label in labels if not standards[label][0]):
        twins = {names[k][0] for k in _in_same_place(inventory, label, list(names))}
        if len(twins) == 1:
            give(label, twins.pop(), "same place and size: check this")
        if label not in names:
            side, rest = split_side(inventory.title(label))
            spellings = {
                patient.spelt[label] for patient in inventory.anatomy[label] if label in patient.spelt
            }
            give(label, with_side(rest, side) if len(spellings) > 1 else inventory.title(label), "spelling")
    drafted = {
        Alias(spelt, name, reason)
        for label, (name, reason) in names.items()
        for patient in inventory.anatomy[label]
        if (spelt := patient.spelt.get(label, name)) != name
    }
    # An alias takes every spelling with its key.
    counts = [Counter(map(name_key, patient.spelt.values())) for patient in inventory.patients]
    shared = {key for own in counts for key, count in own.items() if count > 1}
    return sorted(
        (each for each in drafted if name_key(each.alias) not in shared), key=lambda a: (a.name, a.alias)
    )


def _standard(inventory: Inventory, label: int) -> tuple[str, str]:
    name = inventory.title(label)
    plain, sided = standard_name(name), standard_name(name, _side(inventory, label))
    return sided or "", "TG-263" if sided == plain else "TG-263, with the side that it lies on: check this"


def _side(inventory: Inventory, label: int) -> Side:
    """By its name, or else where it lies in all patients."""
    sides = {side_of(inventory, patient, label) for patient in inventory.anatomy[label]}
    return split_side(inventory.title(label))[0] or (sides.pop() if len(sides) == 1 else "")


def _in_same_place(inventory: Inventory, label: int, others: list[int]) -> Iterator[int]:
    """Those that no patient has beside it, and that lie where it does and are as large."""
    side = split_side(inventory.title(label))[0]
    for other in (other for other in others if {label, other} <= inventory.places.keys()):
        if set(inventory.anatomy[label]) & set(inventory.anatomy[other]):
            continue
        ratios = [
            inventory.usual(label, each) / inventory.usual(other, each) for each in ("volume_ml", "radius")
        ]
        apart = np.linalg.norm(inventory.usual_place(label) - inventory.usual_place(other))
        opposite = {side, split_side(inventory.title(other))[0]} == {"left", "right"}
        if (
            not opposite
            and apart < inventory.usual(other, "radius")
            and (np.abs(np.log(ratios)) < (0.7, 0.35)).all()
        ):
            yield other
