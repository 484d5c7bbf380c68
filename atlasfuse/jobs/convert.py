"""One image or segmentation from one format to another."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasfuse.core.layers import label_map, overlaps, present_labels
from atlasfuse.core.naming import described, unify
from atlasfuse.core.selection import Selection, without
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.label_tables import read_aliases, read_label_table
from atlasfuse.io.outputs import check_kind, check_outputs, provenance_path
from atlasfuse.io.ownership import holds_labels, owned, state_of
from atlasfuse.io.paths import extension, holds_dicom, is_dicom
from atlasfuse.io.segmentations import (
    check_overlap,
    check_segmentation_output,
    holds_overlap,
    is_mask_folder,
    is_rtstruct_output,
    names_structures,
    open_segmentation,
    write_segmentation,
)
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.quality.headers import check_sides


def convert_file(
    source: Path,
    output: Path,
    *,
    reference: Path | None = None,
    label_table: Path | None = None,
    aliases: Path | None = None,
    structures: Sequence[str] = (),
    skip: Sequence[str] = (),
    add_to: Path | None = None,
    flatten: bool = False,
    force: bool = False,
) -> None:
    """Between plain volumes the values are copied, be they intensities or labels.

    The structures are the patient's own, so target volumes and the couch are kept unless they are skipped.
    """
    if (
        not reference
        and extension(output) == ".dcm"
        and (holds_dicom(source) if source.is_dir() else is_dicom(source))
    ):
        reference = source if source.is_dir() else source.parent  # where its series would be sought
    if is_mask_folder(output) and not add_to:
        check_kind(output, "masks")
    else:
        check_segmentation_output(output, reference=reference, add_to=add_to)
    onto = open_image(reference) if reference else None
    tables = [path for path in (label_table, aliases) if path]
    labelled = tables or structures or skip or flatten
    labelled = labelled or holds_overlap(output) or names_structures(source, scans_first=not onto)
    opened = (
        open_segmentation(source, reference=onto.grid if onto else None)
        if labelled
        else open_image(source, exact=True)
    )
    check_outputs([output], [*opened.files, *(onto.files if onto else ()), *tables])
    grid = (onto or opened).grid
    opened.grid.check_on(grid, opened.name, str(reference), may_be_displaced=True)
    table = read_label_table(label_table) if label_table else {}
    meanings = read_aliases(aliases) if aliases else {}
    content = opened.read()
    headers = list({each.grid: each for each in (opened, onto or opened)}.values())  # an RTSTRUCT has no grid
    if isinstance(content, Volume):
        check_sides(headers)
        _write_plain(source, output, _padded(content, grid), force)
        return
    layers = tuple(layer.trimmed() for layer in content.layers)
    [segmentation] = unify([replace(content, layers=layers)], table, meanings)
    # Only on another image's grid do the sides come to be fixed.
    check_sides(headers, [segmentation] if onto else [])
    if structures or skip:
        segmentation = choose_own(segmentation, Selection(structures, skip))
    if flatten:
        segmentation = replace(segmentation, layers=(label_map(segmentation),))
    elif not holds_overlap(output) and (clashes := overlaps(segmentation)):
        check_overlap(output, clashes[0], segmentation.structures)
    with owned(output, force, scan=reference) as temporary:
        write_segmentation(temporary, _moved(segmentation, grid, source), reference=reference, add_to=add_to)
    warn_of_points(output, segmentation)
    if segmentation.named and (empty := segmentation.structures.keys() - present_labels(segmentation)):
        log.warning(
            f"Empty in {source}: {', '.join(segmentation.structures[k].name for k in sorted(empty))}."
        )
    if segmentation.named and not holds_overlap(output):
        for label, structure in described(segmentation).items():
            log.info("Label %d is %s.", label, structure.name)


def warn_of_points(output: Path, segmentation: Segmentation) -> None:
    if segmentation.landmarks and not is_rtstruct_output(output):
        names = ", ".join(landmark.structure.name for landmark in segmentation.landmarks)
        log.warning(f"{output} cannot hold points, so it lacks {names}. An RTSTRUCT (.dcm) can.")


def _write_plain(source: Path, output: Path, volume: Volume, force: bool) -> None:
    """One image may replace another. Only labels, which are never negative, need a record of their owner."""
    free = not output.exists() or not (
        holds_labels(output) or (not is_dicom(source) and holds_labels(source))
    )
    if free and volume.array[..., 0].min() < 0 and not provenance_path(output).exists():
        write_volume(output, volume)
        return
    with owned(output, force or (free and state_of(output) != "ours")) as temporary:
        write_volume(temporary, volume)


def choose_own(segmentation: Segmentation, selection: Selection) -> Segmentation:
    """Among a patient's own structures and points, of which all are wanted by default."""
    selection = replace(selection, structures=selection.structures or ["all"])
    points = dict(enumerate(segmentation.landmarks, -len(segmentation.landmarks)))
    known = described(segmentation) | {label: landmark.structure for label, landmark in points.items()}
    selection.check(known)
    dropped = selection.left_out(known)
    kept = tuple(landmark for label, landmark in points.items() if label not in dropped)
    return replace(without(segmentation, dropped), landmarks=kept)


def _padded(volume: Volume, grid: Grid) -> Volume:
    """The lowest value is air in CT and background in labels."""
    return volume.on(grid, 0 if volume.covers(grid) else np.fmin.reduce(volume.array, None).item())


def _moved(segmentation: Segmentation, grid: Grid, source: Path) -> Segmentation:
    for layer in segmentation.layers:
        overlap = layer.overlap(grid)
        if lost := np.count_nonzero(layer.array) - (np.count_nonzero(overlap[1]) if overlap else 0):
            raise AtlasfuseError(
                f"{source} has {lost:,} labelled voxels outside the reference, which would be lost. "
                "Give a reference that covers them."
            )
    return replace(segmentation, grid=grid)
