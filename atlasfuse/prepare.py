"""From sources to cases: checks every header, then reads only the box around the structures."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from isal.isal_zlib import crc32

from atlasfuse.case import Case
from atlasfuse.catalog import Recipe
from atlasfuse.catalog.base import Radius
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.intensity import sample_points, standardise
from atlasfuse.jit import kernel
from atlasfuse.jit.types import bool_1d, u16_1d
from atlasfuse.layers import label_map, overlaps, plan_layers
from atlasfuse.naming import name_key, unify
from atlasfuse.scores import ABSTAIN, CODE
from atlasfuse.structures import Atlas, Segmentation, Structure
from atlasfuse.volume import Array, Grid, Source, Volume, clip_box, grow_box, in_memory, union_box
from atlasfuse.workers import Workers

MARGIN_VOXELS, MARGIN_MM = 8, 12.0  # of image kept around the structures: the larger of the two


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that one fusion reads. Nothing has been read yet but headers."""

    target: Sequence[Source[Volume]]  # one for each channel, or none
    atlases: Sequence[Atlas]
    mask: Source[Volume] | None = None
    exclusions: Sequence[
        tuple[int | str, Source[Volume]]
    ] = ()  # a label's value or name, and its barred zone
    table: Mapping[int, Structure] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def reference(self) -> Source[Volume] | Source[Segmentation]:
        """Whose grid the result takes: the target's, or else that of the largest atlas."""
        if self.target:
            return self.target[0]
        return min((a.labels for a in self.atlases), key=lambda s: (-math.prod(s.grid.shape), s.name))

    def sources(self) -> list[Source[Volume] | Source[Segmentation]]:
        of_atlases = [source for a in self.atlases for source in (*a.images, a.labels, a.coverage)]
        listed = [*self.target, *of_atlases, self.mask, *(zone for _, zone in self.exclusions)]
        return [source for source in listed if source is not None]


@dataclass(frozen=True, eq=False)
class Prepared:
    """One case for each group of structures that is fused separately; usually there is one."""

    grid: Grid  # of the result
    cases: tuple[Case, ...]
    structures: Mapping[int, Structure]
    named: bool
    overlap: tuple[int, int] | None  # two labels that share voxels in some atlas


def prepare(
    inputs: Inputs, recipes: Iterable[Recipe], workers: Workers, wanted: frozenset[str] = frozenset()
) -> Prepared:
    """Load what these recipes need. `wanted` names the by-products that their stages should keep."""
    recipes = list(recipes)
    inputs = _checked(inputs, recipes)
    read = workers.map(lambda atlas: _trimmed(atlas.labels.read()), inputs.atlases, "Reading labels")
    segmentations = unify(read, inputs.table, inputs.aliases)
    labelled = [i for i, s in enumerate(segmentations) if any(layer.array.any() for layer in s.layers)]
    if not labelled:
        raise AtlasfuseError(f"{inputs.atlases[0].labels.name} and all other atlases have no labelled voxel.")
    for i in sorted(set(range(len(segmentations))) - set(labelled)):
        log.warning("Atlas %s is blank: %s has no labels. It is left out.", *_names(inputs.atlases[i]))
    atlases, segmentations = [inputs.atlases[i] for i in labelled], [segmentations[i] for i in labelled]
    cases = []
    for layer in plan_layers(segmentations):
        maps = [label_map(segmentations[i], layer.labels) for i in layer.atlases]
        chosen = replace(inputs, atlases=[atlases[i] for i in layer.atlases])
        grid = _work_box(inputs.reference.grid, maps, recipes)
        cases.append(_load_case(chosen, grid, maps, workers))
    structures = {label: structure for s in segmentations for label, structure in s.structures.items()}
    zones = _exclusion_zones(inputs, structures, {int(value) for case in cases for value in case.values})
    cases = [_constrained(case, inputs, zones, wanted) for case in cases]
    overlap = next((pair for s in segmentations for pair in overlaps(s)), None) if len(cases) > 1 else None
    return Prepared(inputs.reference.grid, tuple(cases), structures, segmentations[0].named, overlap)


def prepare_proposed(
    inputs: Inputs,
    name: str,
    proposed: Sequence[tuple[Array, Volume]],
    recipe: Recipe,
    workers: Workers,
    wanted: frozenset[str] = frozenset(),
) -> Prepared:
    """For scores from elsewhere: each layer's label values, and its winners, which stand in for an atlas."""
    grid, cases = inputs.reference.grid, []
    for values, labels in proposed:
        box = _work_box(grid, [labels], [recipe])
        codes = np.ascontiguousarray(np.searchsorted(values, labels.on(box).array), CODE)
        case = Case(box, values, (name,), codes[None], workers=workers)
        cases.append(_with_images(case, inputs.target, [Atlas(name, in_memory(labels, name))]))
    present = {int(value) for case in cases for value in case.values[1:]}
    structures = {value: inputs.table.get(value, Structure(f"Label_{value}")) for value in sorted(present)}
    zones = _exclusion_zones(inputs, structures, present)
    overlap = next(iter(overlaps(Segmentation(grid, tuple(labels for _, labels in proposed)))), None)
    cases = [_constrained(case, inputs, zones, wanted) for case in cases]
    return Prepared(grid, tuple(cases), structures, False, overlap)


def _names(atlas: Atlas) -> tuple[str, str]:
    return atlas.name, atlas.labels.name


def _checked(inputs: Inputs, recipes: Sequence[Recipe]) -> Inputs:
    """Refuse what headers show to be wrong, and set aside the images that no recipe reads."""
    if not inputs.atlases:
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    reference = inputs.reference
    for source in inputs.sources():
        source.grid.check_on(reference.grid, source.name, "the target" if inputs.target else reference.name)
    imageless = [atlas for atlas in inputs.atlases if not atlas.images]
    for recipe in recipes:
        if recipe.images in ("target", "all") and not inputs.target:
            raise UsageError(f"{recipe.name} compares intensities, so it needs --target.")
        if recipe.images == "all" and imageless:
            raise AtlasfuseError(
                f"{imageless[0].labels.name} has no image, which {recipe.name} needs. "
                "Add the images, or choose a method that uses labels alone, such as mv."
            )
    needs = {stage.images for recipe in recipes for stage in recipe.stages} | {r.images for r in recipes}
    if "all" in needs or ("optional" in needs and inputs.target and not imageless):
        for atlas in inputs.atlases:
            if len(atlas.images) != len(inputs.target):
                raise AtlasfuseError(
                    f"atlas {atlas.name} has {len(atlas.images)} image channel(s) and the target has "
                    f"{len(inputs.target)}. Give --target once for each channel, in the atlases' order."
                )
        return inputs
    if "optional" in needs and len(imageless) < len(inputs.atlases):
        cause = f"{imageless[0].labels.name} has no image" if inputs.target else "there is no --target"
        log.warning("The atlases' images are not used, because %s.", cause)
    unread = [
        replace(atlas, images=(), coverage=atlas.coverage or _extent(atlas)) for atlas in inputs.atlases
    ]
    checked = replace(inputs, atlases=unread, target=inputs.target if "target" in needs else ())
    vars(checked)["reference"] = reference
    return checked


def _extent(atlas: Atlas) -> Source[Volume]:
    """The coverage of an atlas that records none: its image, for labels may be cropped to the structures."""
    grid = (atlas.images[0] if atlas.images else atlas.labels).grid
    return Source(atlas.name, grid, lambda: Volume(np.broadcast_to(True, grid.shape), grid))


def _trimmed(segmentation: Segmentation) -> Segmentation:
    return replace(segmentation, layers=tuple(layer.trimmed() for layer in segmentation.layers))


def _work_box(target: Grid, maps: Sequence[Volume], recipes: Sequence[Recipe]) -> Grid:
    whole = target.canonical()
    boxes = [box for labels in maps if (box := clip_box(labels.grid.box_in(whole), whole.shape))]
    margin = np.maximum(MARGIN_VOXELS, np.ceil(MARGIN_MM / np.array(whole.spacing) - 0.01)).astype(int)
    spacing = [edge if size > 1 else np.inf for edge, size in zip(whole.spacing, whole.shape, strict=True)]
    for recipe in recipes:
        for stage in recipe.stages:
            radii = [value for value in recipe.settings(stage).values() if isinstance(value, Radius)]
            reach = sum(np.array(radius.voxels(spacing, target.anatomical_axes)) for radius in radii)
            margin = np.maximum(margin, reach)
    return whole.crop(grow_box(union_box(boxes or [(slice(0, 1),) * 3]), margin.tolist(), whole.shape))


def _load_case(inputs: Inputs, grid: Grid, maps: list[Volume], workers: Workers) -> Case:
    """Stack the atlases in an order that their content decides."""
    keys = workers.map(_outline_digest, maps)
    order = sorted(range(len(maps)), key=keys.__getitem__)
    atlases, keys = [inputs.atlases[i] for i in order], sorted(keys)
    values, labels = _stack_labels([maps[i] for i in order], grid, workers)
    case = Case(grid, values, tuple(atlas.name for atlas in atlases), labels, workers=workers)
    if inputs.target:
        case = _with_images(case, inputs.target, atlases)
    workers.map(lambda i: _abstain_outside(atlases[i], grid, labels[i]), range(len(atlases)))
    return _without_blanks(case, atlases, keys)


def _outline_digest(labels: Volume) -> int:
    """Depends on where labels change, and not on their values or on how they were stored."""
    array = labels.on(labels.grid.canonical()).array
    return crc32(np.packbits(np.ascontiguousarray(array[1:] != array[:-1])), crc32(str(array.shape).encode()))


def _stack_labels(maps: list[Volume], grid: Grid, workers: Workers) -> tuple[Array, Array]:
    """The label values, and (N, Z, Y, X) codes."""
    large = None
    if any(labels.array.itemsize > 1 and labels.array.max() >= ABSTAIN for labels in maps):
        large = np.unique(np.concatenate([[0], *workers.map(lambda m: np.unique(m.array).astype(int), maps)]))
        if large.size > ABSTAIN:
            raise AtlasfuseError(f"the atlases have {large.size} labels; the limit is {ABSTAIN}.")
    stack = np.zeros((len(maps), *grid.shape), CODE)
    seen = np.zeros((len(maps), ABSTAIN), bool)

    def place(i: int) -> None:
        if overlap := maps[i].overlap(grid):
            stack[i][overlap[0]] = overlap[1] if large is None else np.searchsorted(large, overlap[1])
        _mark_present(stack[i].ravel(), seen[i])

    workers.map(place, range(len(maps)))
    seen[:, 0] = True
    present = np.flatnonzero(seen.any(0))
    if present[-1] >= present.size:
        codes = (np.cumsum(seen.any(0)) - 1).astype(CODE)
        workers.map(lambda labels: _recode(labels.ravel(), codes), stack)
    return present if large is None else large[present], stack


def _with_images(case: Case, channels: Sequence[Source[Volume]], atlases: Sequence[Atlas]) -> Case:
    foreground = np.zeros(case.shape, bool)
    case.workers.spans(lambda a, b: case.labels[:, a:b].any(0, out=foreground[a:b]), case.shape[0], 4)
    points = sample_points(foreground)
    target = np.empty((len(channels), *case.shape), np.int16)
    scales = [standardise(s.read(), case.grid, points, target[c])[0] for c, s in enumerate(channels)]
    case = replace(case, target=target, hounsfield=scales[0].hounsfield)
    if target.min() == target.max():
        raise AtlasfuseError(f"{channels[0].name} is blank where the atlases have their structures.")
    if not atlases[0].images:
        return case
    images = np.empty((len(atlases), *target.shape), np.int16)

    def load(i: int) -> None:
        for c, source in enumerate(atlases[i].images):
            missing = standardise(source.read(), case.grid, points, images[i, c], scales[c])[1]
            if missing is not None:
                # Where the target is empty too, as around a masked brain, background is a real vote.
                case.labels[i][missing & (case.labels[i] == 0) & (target[c] > target[c].min())] = ABSTAIN

    case.workers.map(load, range(len(atlases)), "Reading images")
    return replace(case, images=images)


def _abstain_outside(atlas: Atlas, grid: Grid, labels: Array) -> None:
    covered = (atlas.coverage or _extent(atlas)).read().on(grid).array
    if any(covered.strides) and not covered.all():
        labels[covered == 0] = ABSTAIN


def _without_blanks(case: Case, atlases: Sequence[Atlas], keys: Sequence[int]) -> Case:
    """Drop atlases with a blank image, and settle the order of those whose outlines are the same."""
    order, images = list(range(len(atlases))), case.images
    if images is not None:
        blank = case.workers.map(lambda image: all(c.min() == c.max() for c in image), images)
        if all(blank):
            raise AtlasfuseError(f"{atlases[0].images[0].name} and all other atlas images are blank.")
        for atlas in (atlas for atlas, is_blank in zip(atlases, blank, strict=True) if is_blank):
            log.warning(
                "Atlas %s is blank: %s has one value. It is left out.", atlas.name, atlas.images[0].name
            )
        order = [i for i in order if not blank[i]]
    if len(set(keys)) < len(keys):
        order.sort(key=lambda i: (keys[i], 0 if images is None else crc32(images[i]), crc32(case.labels[i])))
    if order == list(range(len(atlases))):
        return case
    names = tuple(case.names[i] for i in order)
    images = None if images is None else _reordered(images, order)
    return replace(case, names=names, labels=_reordered(case.labels, order), images=images)


def _reordered(stack: Array, order: Sequence[int]) -> Array:
    """`stack[order]` in place, because a second stack may not fit in memory."""
    held = list(range(len(stack)))
    for place, wanted in enumerate(order):
        if (now := held.index(wanted)) != place:
            stack[[place, now]] = stack[[now, place]]
            held[place], held[now] = held[now], held[place]
    return stack[: len(order)]


def _exclusion_zones(
    inputs: Inputs, structures: Mapping[int, Structure], values: set[int]
) -> list[tuple[int, Source[Volume]]]:
    by_name = {name_key(structure.name): label for label, structure in structures.items()}
    zones = []
    for label, zone in inputs.exclusions:
        value = int(label) if str(label).isdecimal() else by_name.get(name_key(str(label)))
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


def _constrained(
    case: Case, inputs: Inputs, zones: Sequence[tuple[int, Source[Volume]]], wanted: frozenset[str]
) -> Case:
    def inside(source: Source[Volume]) -> Array:
        return np.ascontiguousarray(np.abs(source.read().on(case.grid).array) > 0)

    mask = inputs.mask and inside(inputs.mask)
    if inputs.mask and not np.any(mask):
        raise AtlasfuseError(f"{inputs.mask.name} is empty where the atlases have their structures.")
    excluded: dict[int, Array] = {}
    for value, zone in zones:
        for code in np.flatnonzero(case.values == value).tolist():
            excluded[code] = excluded.get(code, False) | inside(zone)
    whole = inputs.reference.grid
    case = replace(
        case, stored_axes=whole.anatomical_axes, voxels_outside=math.prod(whole.shape) - case.labels[0].size
    )
    return replace(case, mask=mask, excluded=excluded, wanted=wanted)


@kernel
def _mark_present(values: u16_1d, seen: bool_1d) -> None:
    for value in values:
        seen[value] = True


@kernel
def _recode(values: u16_1d, codes: u16_1d) -> None:
    for v in range(values.size):
        values[v] = codes[values[v]]
