"""From sources to cases: checks every header, then reads only the box around the structures."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from atlasfuse.catalog import Recipe
from atlasfuse.catalog.patches import MARGIN
from atlasfuse.core.case import Case
from atlasfuse.core.entries import joined, ranges
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.layers import label_map, overlaps, plan_groups
from atlasfuse.core.library import Part
from atlasfuse.core.paged import LARGE
from atlasfuse.core.radius import Radius
from atlasfuse.core.region import Region
from atlasfuse.core.scores import CODE, LabelScores
from atlasfuse.core.structures import Landmark, Segmentation, Structure
from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Array, Grid, Volume, clip_box, grow_box, union_box
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.pipeline.labels import read_labels
from atlasfuse.pipeline.load import Loading, extent, load_images, load_labels, load_views, rows_to_hold
from atlasfuse.pipeline.memory import check_memory, needed_memory
from atlasfuse.pipeline.zones import constrained, exclusion_zones
from atlasfuse.quality.extent import Native
from atlasfuse.quality.headers import check_sides
from atlasfuse.quality.undrawn import never_drawn
from atlasfuse.runtime.workers import Workers

MARGIN_VOXELS, MARGIN_MM = 8, 12.0  # of image kept around the structures: the larger of the two


@dataclass(frozen=True, eq=False)
class Prepared:
    """One case for each group of structures that is fused separately; usually there is one."""

    grid: Grid  # of the result
    cases: tuple[Case, ...]
    structures: Mapping[int, Structure]
    named: bool
    overlap: tuple[int, int] | None  # two labels that share voxels in some atlas
    views: Sequence[Case]  # given a target, what judges each case: itself, or a few atlases with images
    given: Sequence[LabelScores] = ()  # each case's scores, where they come from elsewhere
    notes: Mapping[str, Any] = field(default_factory=dict)  # for the provenance file
    landmarks: tuple[Landmark, ...] = field(default=(), kw_only=True)
    native: Mapping[int, Native] = field(default_factory=dict)
    same_subject: bool = False
    placement: Part | None = None  # as in `Inputs`


def needs(inputs: Inputs, recipe: Recipe) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """All of a recipe that decides what is loaded: whose images, and two margins in voxels.

    The first is the box's. Within the second, if there is one, it reads the images of a large stack.
    """
    wanted = {recipe.images, *(stage.images for stage in recipe.stages)}
    if inputs.target and any(recipe.settings(stage).get("edge_sensitivity") for stage in recipe.stages):
        wanted.add("target")  # the MRF can do without one
    images = "all" if "all" in wanted else "+".join(sorted(wanted - {"none"}))
    if not inputs.target and not inputs.atlases:
        return images, (), ()
    grid = inputs.reference.grid
    whole = grid.canonical()
    mm = max(
        [MARGIN_MM * unit_of(grid), *(recipe.settings(stage).get(MARGIN.name, 0) for stage in recipe.stages)]
    )
    reach = np.full(3, MARGIN_VOXELS)
    spacing = [edge if size > 1 else np.inf for edge, size in zip(whole.spacing, whole.shape, strict=True)]
    for stage in recipe.stages:
        radii = [value for value in recipe.settings(stage).values() if isinstance(value, Radius)]
        reach = np.maximum(reach, sum(np.array(r.voxels(spacing, grid.anatomical_axes)) for r in radii))
    margin = np.maximum(reach, np.ceil(mm / np.array(whole.spacing) - 0.01)).astype(int)
    small = len(inputs.atlases) * math.prod(whole.shape) < LARGE
    everywhere = small or any(MARGIN.name in recipe.settings(stage) for stage in recipe.stages)
    return images, tuple(margin.tolist()), () if everywhere else tuple(reach.tolist())


def prepare(inputs: Inputs, recipe: Recipe, workers: Workers) -> Prepared:
    """Load what this recipe needs. Without a method, it starts from probabilities or from the one atlas."""
    if inputs.probabilities:
        return _prepare_probabilities(inputs, recipe, workers)
    offered, inputs = inputs, _checked(inputs, recipe)
    prepared = _loaded(inputs, {}, recipe, workers)
    undrawn = {
        label: sorted(case.names[i] for i in lacking)
        for case in ([] if prepared.named else prepared.cases)
        for label, lacking in never_drawn(case).items()
    }
    if undrawn:
        _report_undrawn(undrawn, prepared.structures)
        del prepared
        prepared = _loaded(inputs, undrawn, recipe, workers)
    cases, views = _constrained_with_views(prepared.cases, offered, prepared.structures, recipe, workers)
    given = [] if recipe.method else [case.region.scored(np.empty(0, np.float32)) for case in cases]
    return replace(prepared, cases=tuple(cases), views=views, given=given)


def _constrained_with_views(
    loaded: Sequence[Case],
    inputs: Inputs,
    structures: Mapping[int, Structure],
    recipe: Recipe,
    workers: Workers,
) -> tuple[list[Case], list[Case]]:
    """The cases within their masks and zones and, given a target, what judges each."""
    views = loaded
    if inputs.target and loaded[0].images is None and (recipe.method or loaded[0].target is None):
        views = load_views(loaded, inputs, workers)
    zones = exclusion_zones(inputs, structures, {int(value) for case in loaded for value in case.values})
    cases = []
    for old, view in zip(loaded, views, strict=True):
        cases.append(case := constrained(replace(old, blank=view.blank), inputs, zones))
        if "region" in vars(old):  # found already, which takes a pass over every atlas
            vars(case)["region"] = _within(old.region, case.mask, workers)
    pairs = zip(cases, views if inputs.target else [], strict=False)
    return cases, [case if case.images is not None else replace(view, mask=case.mask) for case, view in pairs]


def _within(region: Region, mask: Array | None, workers: Workers) -> Region:
    if mask is None:
        return region

    rows = np.flatnonzero(mask.ravel()[region.voxels])
    votes = np.empty((rows.size, region.votes.shape[1]), CODE)

    def part(a: int, b: int) -> tuple[Array, ...]:
        region.votes.take(rows[a:b], 0, votes[a:b], "clip")
        counts = region.starts[rows[a:b] + 1] - (firsts := region.starts[rows[a:b]])
        return np.append(0, np.cumsum(counts)), region.voxels[rows[a:b]], region.codes[ranges(firsts, counts)]

    starts, voxels, codes = joined(workers.spans(part, rows.size) or [part(0, 0)])
    return Region(region.base * mask, voxels, votes, starts, codes)


def _report_undrawn(undrawn: Mapping[int, Sequence[str]], structures: Mapping[int, Structure]) -> None:
    for lacking in sorted({tuple(names) for names in undrawn.values()}):
        labels = [label for label, names in undrawn.items() if tuple(names) == lacking]
        log.warning(
            "Atlas(es) %s abstain for what was never drawn in them: %s.",
            ", ".join(lacking),
            ", ".join(
                structures[label].name if label in structures else f"label {label}" for label in labels
            ),
        )


def _prepare_probabilities(inputs: Inputs, recipe: Recipe, workers: Workers) -> Prepared:
    """The most probable labels stand in for an atlas."""
    from atlasfuse.refine.probabilities import read_proposal

    grid, loadings, name = inputs.reference.grid, [], inputs.probabilities[0].name
    proposed = [
        read_proposal(name, p.channels, grid, p.labels, list(inputs.table)) for p in inputs.probabilities
    ]
    for each in proposed:
        box = _work_box(inputs, [each.winners], recipe)
        codes = np.ascontiguousarray(np.searchsorted(each.values, each.winners.on(box).array), CODE)
        loadings.append(Loading(Case(box, each.values, (name,), codes[None], workers=workers), []))
    load_images(loadings, inputs.target, workers)
    cases = [loading.case for loading in loadings]
    present = {int(value) for case in cases for value in case.values[1:]}
    structures = {value: inputs.table.get(value, Structure(f"Label_{value}")) for value in sorted(present)}
    zones = exclusion_zones(inputs, structures, present)
    winners = Segmentation(grid, tuple(each.winners for each in proposed), structures)
    check_sides(inputs.sources(), [winners])
    overlap = next(iter(overlaps(winners)), None)
    cases = [constrained(case, inputs, zones) for case in cases]
    given = [each.scores(case.grid) for each, case in zip(proposed, cases, strict=True)]
    return Prepared(grid, tuple(cases), structures, False, overlap, cases, given)


def _loaded(
    inputs: Inputs, undrawn: Mapping[int, Sequence[str]], recipe: Recipe, workers: Workers
) -> Prepared:
    """A case for each group, as yet without masks or views. The `undrawn` atlases abstain for each label."""
    atlases, segmentations, left_out = read_labels(inputs, workers)
    inputs, names = replace(inputs, atlases=atlases), [atlas.name for atlas in atlases]
    abstaining = {label: [*map(names.index, lacking)] for label, lacking in undrawn.items()}
    loadings = _stacked(inputs, segmentations, abstaining, recipe, workers)
    prepared = Prepared(
        inputs.reference.grid,
        (),
        {label: structure for s in segmentations for label, structure in s.structures.items()},
        segmentations[0].named,
        next((pair for s in segmentations for pair in overlaps(s)), None) if len(loadings) > 1 else None,
        (),
        notes={"structures_left_out": left_out, **({"never_drawn": undrawn} if undrawn else {})},
        landmarks=segmentations[0].landmarks,
    )
    del segmentations  # before the images take their memory
    if atlases[0].images or "target" in needs(inputs, recipe)[0]:
        load_images(loadings, inputs.target, workers)
    return replace(prepared, cases=tuple(loading.finished() for loading in loadings))


def _stacked(
    inputs: Inputs,
    segmentations: Sequence[Segmentation],
    undrawn: Mapping[int, Sequence[int]],
    recipe: Recipe,
    workers: Workers,
) -> list[Loading]:
    """Memory is checked before each of the two large allocations."""
    groups, whole = plan_groups(segmentations, undrawn), inputs.reference.grid
    maps = [[label_map(segmentations[i], group.labels) for i in group.atlases] for group in groups]
    grids = [_work_box(inputs, of_group, recipe) for of_group in maps]
    reach = needs(inputs, recipe)[2]
    held = [rows_to_hold(of_group, grid, reach, workers) for of_group, grid in zip(maps, grids, strict=True)]
    boxes = [(len(group.atlases), *grid.shape) for group, grid in zip(groups, grids, strict=True)]
    channels = len(inputs.atlases[0].images)
    reading = min(workers.threads, len(inputs.atlases)) * math.prod(whole.shape) * bool(channels)
    check_memory(needed_memory(recipe, boxes, [0] * len(boxes), channels, reading, held))
    loadings = [
        load_labels([inputs.atlases[i] for i in group.atlases], of_group, grid, workers, rows)
        for group, of_group, grid, rows in zip(groups, maps, grids, held, strict=True)
    ]
    disputed = [loading.disputed_voxels() for loading in loadings]
    check_memory(needed_memory(recipe, boxes, disputed, channels, reading, held))
    return loadings


def _checked(inputs: Inputs, recipe: Recipe) -> Inputs:
    """Refuse what headers show to be wrong, and set aside the images that the recipe does not read."""
    if not inputs.atlases:
        raise UsageError("there are no atlases. Give --atlases SET, or --atlas IMAGE LABELS for each.")
    reference = inputs.reference
    for source in inputs.sources():
        source.grid.check_on(reference.grid, source.name, "the target" if inputs.target else reference.name)
    sizes = {atlas.images[0].grid.canonical().shape for atlas in inputs.atlases if atlas.images}
    if len(sizes) > max(2, len(inputs.atlases) / 2):
        log.warning(
            "The atlases differ in size. If they are not registered to the target, use 'atlasfuse segment'."
        )
    imageless = [atlas for atlas in inputs.atlases if not atlas.images]
    if recipe.images in ("target", "all") and not inputs.target:
        raise UsageError(f"{recipe.name} compares intensities, so it needs --target.")
    if recipe.images == "all" and imageless:
        raise AtlasfuseError(
            f"{imageless[0].labels.name} has no image, which {recipe.name} needs. "
            "Add the images, or choose a method that uses labels alone, such as mv."
        )
    images = needs(inputs, recipe)[0]
    if "all" in images or ("optional" in images and inputs.target and not imageless):
        for atlas in inputs.atlases:
            if len(atlas.images) != len(inputs.target):
                raise AtlasfuseError(
                    f"atlas {atlas.name} has {len(atlas.images)} image channel(s) and the target has "
                    f"{len(inputs.target)}. Give --target once for each channel, in the atlases' order."
                )
        return inputs
    if "optional" in images and len(imageless) < len(inputs.atlases):
        cause = f"{imageless[0].labels.name} has no image" if inputs.target else "there is no --target"
        log.warning("The atlases' images are not used, because %s.", cause)
    unread = [replace(atlas, images=(), coverage=atlas.coverage or extent(atlas)) for atlas in inputs.atlases]
    return replace(inputs, atlases=unread)


def _work_box(inputs: Inputs, maps: Sequence[Volume], recipe: Recipe) -> Grid:
    whole, margin = inputs.reference.grid.canonical(), needs(inputs, recipe)[1]
    boxes = [box for labels in maps if (box := clip_box(labels.grid.box_in(whole), whole.shape))]
    return whole.crop(grow_box(union_box(boxes or [(slice(0, 1),) * 3]), margin, whole.shape))
