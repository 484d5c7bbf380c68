"""The atlases in a library: voxels, geometry and structures, and nothing else of the files they came from."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.library import Part
from atlasfuse.core.structures import Atlas, Code, Segmentation, Structure
from atlasfuse.core.volume import Grid, Source, Volume
from atlasfuse.io.outputs import atomic
from atlasfuse.io.volumes import open_image, write_volume

Record = dict[str, Any]  # of one atlas, in the manifest


def store_scan(folder: Path, atlas: Atlas, labels: Segmentation) -> Record:
    """Its files are named after their content."""
    volumes = {f"image{c}": image.read() for c, image in enumerate(atlas.images)}
    if atlas.coverage and not (covered := atlas.coverage.read().on(atlas.images[0].grid)).array.all():
        volumes["coverage"] = Volume((covered.array != 0).astype(np.uint8), covered.grid)
    grids = {name: grid_record(volume.grid) for name, volume in volumes.items()}
    layers = [grid_record(layer.grid) for layer in labels.layers]
    digest = hashlib.sha256(json.dumps([grids, layers]).encode())
    for volume in (*volumes.values(), *labels.layers):
        digest.update(np.asfortranarray(volume.array).T.data)
    key = digest.hexdigest()[:16]
    for name, volume in volumes.items():
        write_volume(folder / f"scans/{key}-{name}.nii.gz", Volume(volume.array, _bare(volume.grid)))
    write_part(folder / f"scans/{key}-labels.npz", _layers_part(labels), packed=True)
    return {
        "name": atlas.name,
        "key": key,
        "subject": 0,  # a number that the scans of one person share
        "volumes": grids,
        "grid": grid_record(labels.grid),
        "layers": layers,
        "named": labels.named,
        # Slicer's tags are free text, and may hold DICOM's identifiers.
        "structures": [[label, asdict(replace(own, tags=()))] for label, own in labels.structures.items()],
    }


def scan_files(record: Record) -> list[str]:
    """Within the library; the labels come last."""
    stem = f"scans/{record['key']}"
    return [*(f"{stem}-{name}.nii.gz" for name in record["volumes"]), f"{stem}-labels.npz"]


def open_scan(folder: Path, record: Record, also: Sequence[Path] = ()) -> Atlas:
    """The grids are the record's, which are exact where a NIfTI header rounds."""
    *files, labels = (folder / name for name in scan_files(record))
    volumes = {
        name: Source(str(file), grid := open_grid(own), partial(_read_volume, file, grid), (file,))
        for (name, own), file in zip(record["volumes"].items(), files, strict=True)
    }
    coverage = volumes.pop("coverage", None)
    source = Source(
        str(labels), open_grid(record["grid"]), partial(_read_labels, labels, record), (labels, *also)
    )
    return Atlas(record["name"], source, tuple(volumes.values()), coverage, str(record["subject"]))


def read_part(file: Path) -> Part:
    with np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def write_part(file: Path, part: Part, *, packed: bool = False) -> None:
    with atomic(file) as temporary:
        (np.savez_compressed if packed else np.savez)(temporary, **part)  # type: ignore[arg-type]


def grid_record(grid: Grid) -> Record:
    to_qform = None if grid.to_qform is None else grid.to_qform.tolist()
    return {
        "shape": list(grid.shape),
        "affine": grid.affine.tolist(),
        "doubt": grid.doubt,
        "to_qform": to_qform,
    }


def open_grid(record: Record) -> Grid:
    to_qform = record["to_qform"] and np.array(record["to_qform"])
    return Grid(record["shape"], record["affine"], doubt=record["doubt"], to_qform=to_qform)


def _bare(grid: Grid) -> Grid:
    return Grid(grid.shape, grid.affine)


def _layers_part(labels: Segmentation) -> Part:
    return {str(number): layer.array for number, layer in enumerate(labels.layers)}


def _read_volume(file: Path, grid: Grid) -> Volume:
    return Volume(open_image(file).read().array, grid)


def _read_labels(file: Path, record: Record) -> Segmentation:
    layers = zip(read_part(file).values(), map(open_grid, record["layers"]), strict=True)
    structures = {label: _structure(own) for label, own in record["structures"]}
    return Segmentation(
        open_grid(record["grid"]), tuple(Volume(*own) for own in layers), structures, record["named"]
    )


def _structure(record: Mapping[str, Any]) -> Structure:
    code, category, modifier = (
        own and Code(own["value"], own["scheme"], own["meaning"], tuple(map(tuple, own["details"])))
        for own in (record["code"], record["category"], record["modifier"])
    )
    color = record["color"] and tuple(record["color"])
    return Structure(record["name"], color, record["kind"], code, category, modifier)
