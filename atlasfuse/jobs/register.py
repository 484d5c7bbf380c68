"""`register` from file names to files: an atlas set on the target's grid, with its transforms."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.volume import Array, Grid, Source, Volume
from atlasfuse.errors import AtlasfuseError, MisfitError, collected_warnings
from atlasfuse.io.formats import nifti
from atlasfuse.io.formats.header import LPS
from atlasfuse.io.formats.streams import compressed
from atlasfuse.io.outputs import check_kind, check_outputs, provenance_path, write_chunks, write_text
from atlasfuse.io.ownership import check_replaceable, owned
from atlasfuse.io.paths import extension
from atlasfuse.io.segmentations import write_segmentation
from atlasfuse.io.tables import write_table
from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import PROVENANCE_FORMAT
from atlasfuse.pipeline.align import register, warped
from atlasfuse.pipeline.labels import read_labels, with_labels
from atlasfuse.pipeline.registration import Registration
from atlasfuse.pipeline.transform_cache import cache_folder
from atlasfuse.register.apply import in_world
from atlasfuse.register.channels import on_shared_grids
from atlasfuse.register.mirror import REFLECTION
from atlasfuse.register.settings import Alignment
from atlasfuse.register.transform import per_axis
from atlasfuse.runtime.workers import Workers

_VECTOR_FIELDS = (40, 5), (50, 3), (68, 1007)  # in a NIfTI header: 5 axes, 3 along the last, and the intent


def register_files(
    paths: Request,
    output: Path,
    workers: Workers,
    alignment: Alignment,
    *,
    select: int | None = None,
    force: bool = False,
) -> None:
    """Register, and replace the folder `output` whole."""
    with collected_warnings() as warnings:
        inputs = on_shared_grids(paths.open(), atlases_too=True)
        if extension(output):
            raise AtlasfuseError(f"{output} names a volume, but an atlas set is a folder. Name a folder.")
        others = [provenance_path(output), *([cache_folder(alignment.work)] if alignment.work else [])]
        check_outputs(others, paths.files(inputs), folders=[output], force=force)
        check_kind(output, "an atlas set")
        check_replaceable(output, force)
        left_out: dict[str, str] = {}
        chosen = inputs
        if inputs.target and inputs.atlases:
            atlases, segmentations, left_out = read_labels(inputs, workers)
            if left_out:
                chosen = replace(inputs, atlases=with_labels(atlases, segmentations))
        kept, notes = register(chosen, alignment, select, workers)
        if notes["misfit"] and not force:
            raise MisfitError(notes["misfit"])
        provenance = {
            "format": PROVENANCE_FORMAT,
            "version": __version__,
            "inputs": paths.describe(inputs),
            "structures_left_out": left_out,
            "registration": notes,
        }
        with owned(output, force, provenance, folder=True) as folder:
            rows = workers.map(lambda each: _write(each, inputs.target, folder), kept, "Saving")
            write_table(folder / "atlases.csv", list(rows[0]), rows)
            provenance["warnings"] = sorted(set(warnings))


def _write(
    registration: Registration, target: Sequence[Source[Volume]], folder: Path
) -> dict[str, str | None]:
    """Write one atlas, and return its row of the manifest."""
    assert registration.final
    transform, name = registration.final.transform, registration.atlas.name
    atlas = warped(registration, target)
    row: dict[str, str | None] = {"name": name}
    for channel, image in enumerate(atlas.images):
        file = f"images/{name}_{channel:04}.nii.gz" if len(atlas.images) > 1 else f"images/{name}.nii.gz"
        write_volume(folder / file, image.read())
        row[f"image{channel + 1}" if channel else "image"] = file
    segmentation = atlas.labels.read()
    labels, coverage = f"labels/{name}", f"coverage/{name}.nii.gz"
    if segmentation.named and not any(structure.color for structure in segmentation.structures.values()):
        (folder / labels).mkdir(parents=True)  # masks, for a .seg.nrrd would give them colours
    else:
        labels += ".seg.nrrd" if segmentation.structures or len(segmentation.layers) > 1 else ".nii.gz"
    write_segmentation(folder / labels, segmentation)
    assert atlas.coverage
    write_volume(folder / coverage, atlas.coverage.read())
    matrix, shifts, lattice = in_world(transform, target[0].grid, registration.scan.grid)
    _write_affine(
        folder / "transforms" / f"{name}_affine.tfm", REFLECTION @ matrix if registration.mirrored else matrix
    )
    _write_warp(folder / "transforms" / f"{name}_warp.nii.gz", shifts, lattice)
    return row | {"labels": labels, "coverage": coverage, "subject": atlas.subject}


def _write_affine(path: Path, matrix: Array) -> None:
    """As ITK's text format has it: in LPS, from the target to the atlas."""
    matrix = LPS @ matrix @ LPS + 0.0
    numbers = " ".join(f"{number:.10g}" for number in (*matrix[:3, :3].ravel(), *matrix[:3, 3]))
    lines = "#Insight Transform File V1.0", "#Transform 0", "Transform: AffineTransform_double_3_3"
    write_text(path, "\n".join([*lines, f"Parameters: {numbers}", "FixedParameters: 0 0 0", ""]))


def _write_warp(path: Path, shifts: Array, grid: Grid) -> None:
    """As ANTs writes a displacement field: a 5D NIfTI of LPS vectors."""
    vectors = shifts * per_axis(np.diag(LPS)[:3])
    first = Volume(vectors[0].T, Grid(grid.shape[::-1], grid.affine[:, [2, 1, 0, 3]]))
    header = bytearray(next(iter(nifti.encode(first))))  # nibabel's import takes as long as a registration
    for offset, value in _VECTOR_FIELDS:
        struct.pack_into("<h", header, offset, value)
    write_chunks(path, compressed([bytes(header), vectors.astype("<f4", copy=False).tobytes()], "gzip"))
