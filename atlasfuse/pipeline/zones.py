"""Where a case's labels may be: the mask, the exclusion zones, and the slices that hold an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.naming import name_key, structure_key
from atlasfuse.core.structures import Structure
from atlasfuse.core.volume import Array, Source, Volume
from atlasfuse.errors import AtlasfuseError, UsageError


def exclusion_zones(
    inputs: Inputs, structures: Mapping[int, Structure], values: set[int]
) -> list[tuple[int, Source[Volume]]]:
    by_name = {
        key(own.name): label for key in (structure_key, name_key, str) for label, own in structures.items()
    }
    zones = []
    for label, zone in inputs.exclusions:
        named = (by_name.get(key(str(label))) for key in (str, name_key, structure_key))
        value = int(label) if str(label).isdecimal() else next(filter(None, named), None)
        if value == 0:
            raise UsageError(
                "--exclude cannot bar the background, which is what a barred label gives way to."
            )
        if value is None or value not in values:
            raise AtlasfuseError(
                f"--exclude names label {label} for {zone.name}, but no atlas has that label."
            )
        zones.append((value, zone))
    return zones


def constrained(case: Case, inputs: Inputs, zones: Sequence[tuple[int, Source[Volume]]]) -> Case:
    def inside(source: Source[Volume]) -> Array:
        return np.ascontiguousarray(np.abs(source.read().on(case.grid).array) > 0)

    mask = inside(inputs.mask) if inputs.mask else None
    if inputs.mask and mask is not None and not mask.any():
        raise AtlasfuseError(f"{inputs.mask.name} is empty where the atlases have their structures.")
    excluded: dict[int, Array] = {}
    for value, zone in zones:
        for code in np.flatnonzero(case.values == value).tolist():
            excluded[code] = excluded.get(code, False) | inside(zone)
    if case.blank is not None:
        z, y, x = (~planes[:size] for planes, size in zip(case.blank, case.shape, strict=True))
        mask = z[:, None, None] & y[:, None] & x & (True if mask is None else mask)
    whole = inputs.reference.grid
    return replace(case, mask=mask, excluded=excluded, stored_axes=whole.anatomical_axes, scan=whole)
