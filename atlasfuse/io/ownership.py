"""Whose a label file is: only what atlasfuse wrote, and nobody has edited since, is replaced unasked.

A file's digest is in its provenance, or else in a hidden receipt. A folder lists those of its files.
"""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from atlasfuse.core.naming import described
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.runs import structure_runs, voxel_count
from atlasfuse.io.labels import NotLabelsError
from atlasfuse.io.outputs import (
    CONTENTS,
    atomic,
    atomic_folder,
    check_folder,
    ending,
    file_digest,
    namesakes,
    provenance_path,
    read_json,
    strangers,
    write_text,
)
from atlasfuse.io.paths import extension
from atlasfuse.io.segmentations import is_mask_folder, open_segmentation
from atlasfuse.io.volumes import open_image

# "lost" is missing, emptied or cut short, so that nothing is lost by writing it again.
State = Literal["lost", "ours", "edited", "foreign"]
_COPY_SECONDS = 0.25  # by which the times of a small folder's files differ after it was copied
_SAVE_SECONDS = 10  # that lay between a result of release 0.1.0 and its provenance


def state_of(path: Path, scan: Path | None = None) -> State:
    """Of a label file or an output folder. `scan` is the series that an RTSTRUCT is drawn on."""
    if path.is_dir():
        return _folder_state(path)[0]
    if not path.exists() or not path.stat().st_size:
        return "lost"
    record = read_json(provenance_path(path))
    written, receipt = record.get("output", {}), read_json(_receipt(path)).get("sha256", [])
    if file_digest(path) in (written.get("sha256"), *receipt):
        return "ours"
    if record and not written:
        return "ours" if not _packed_by_another(path) and _has_volumes_of(record, path, scan) else "edited"
    if written.get("ending") != ending(path):
        return "edited" if receipt else "foreign"
    return "lost" if path.stat().st_size < written.get("bytes", 0) and _unreadable(path) else "edited"


def check_replaceable(path: Path, force: bool, scan: Path | None = None) -> None:
    """Refuse to write labels, or a folder, over somebody's work."""
    if path.is_dir():
        check_folder(path, _given_up(path, force))
    if force:
        return
    state, file = _folder_state(path) if path.is_dir() else (state_of(path, scan), path)
    if state in ("edited", "foreign"):
        cause = "was edited after atlasfuse wrote it" if state == "edited" else "was not written by atlasfuse"
        raise AtlasfuseError(
            f"{file} {cause}, and would be lost. Choose another output, or give --force to replace it."
        )


def check_not_labels(path: Path, force: bool) -> None:
    """Refuse to write something else, such as a map of uncertainty, over labels."""
    if not force and holds_labels(path):
        raise AtlasfuseError(
            f"{path} holds labels, which would be lost. Choose another output, or give --force to replace it."
        )


def holds_labels(path: Path) -> bool:
    with suppress(AtlasfuseError):
        return path.is_file() and any(layer.array.any() for layer in open_segmentation(path).read().layers)
    return extension(path) == ".dcm"  # it cannot be read without its series


def volumes_of(path: Path, scan: Path | None = None) -> list[dict[str, Any]]:
    """The `label`, `name` and `volume_ml` of each structure. Only named structures have a name."""
    grid = open_image(scan).grid if scan and extension(path) == ".dcm" else None
    labels = open_segmentation(path, reference=grid).read()
    sizes = {label: voxel_count(runs) for label, runs in structure_runs(labels, labels.grid).items()}
    return [
        {
            "label": label,
            "name": structure.name if labels.named else "",
            "volume_ml": sizes.get(label, 0) * labels.grid.voxel_ml,
        }
        for label, structure in described(labels).items()
    ]


@contextmanager
def owned(
    path: Path,
    force: bool,
    provenance: Mapping[str, Any] | None = None,
    scan: Path | None = None,
    *,
    folder: bool = False,
) -> Iterator[Path]:
    """Yield a temporary path for labels or a folder, put that in place, and record that it is ours.

    It is checked once more at the end, for somebody may have saved their corrections in the meantime.
    """
    folder = folder or is_mask_folder(path)
    written: dict[str, Any] = {"ending": ending(path)}
    with atomic_folder(path, _given_up(path, force)) if folder else atomic(path) as temporary:
        with _called(temporary, path):
            yield temporary
        if not folder:
            written |= {"sha256": file_digest(temporary), "bytes": temporary.stat().st_size}
        before = file_digest(path) if path.is_file() else None
        unrecorded = provenance is None and not force and before not in (None, written.get("sha256"))
        if unrecorded and _converted_before(path, temporary, scan):
            shutil.copyfile(path, temporary)  # it stays as it is and whose it is, but Make sees it done
            return
        if folder or before != written["sha256"]:
            check_replaceable(path, force, scan)
        _share_old_record(path, scan)
        if not folder:  # so that whichever of the two a kill leaves is known for ours
            digests = {written["sha256"], before if before and state_of(path, scan) == "ours" else None}
            write_text(_receipt(path), json.dumps({"sha256": sorted(filter(None, digests))}) + "\n")
    record = provenance_path(path)
    if provenance is not None:
        write_text(record, json.dumps({**provenance, "output": written}, indent=2, ensure_ascii=False) + "\n")
        _receipt(path).unlink(missing_ok=True)
    elif read_json(record).get("output", {}).get("ending") == ending(path):
        record.unlink()  # it tells of the labels that were here before


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name[-200:]}.atlasfuse") if path.name else path / ".atlasfuse"


@contextmanager
def _called(temporary: Path, path: Path) -> Iterator[None]:
    """A writer's warnings name the output, and not its temporary file."""

    def rename(message: logging.LogRecord) -> bool:
        message.msg, message.args = message.getMessage().replace(str(temporary), str(path)), ()
        return True

    log.addFilter(rename)
    try:
        yield
    finally:
        log.removeFilter(rename)


def _given_up(folder: Path, force: bool) -> list[str]:
    """--force gives up labels that we did not write, but nothing else in a folder."""
    return [name for name in strangers(folder) if holds_labels(folder / name)] if force else []


def _folder_state(folder: Path) -> tuple[State, Path]:
    """The state, and the file that decides it."""
    contents = read_json(folder / CONTENTS)
    for name in strangers(folder):
        return "edited" if contents else "foreign", folder / name
    whole = bool(contents)
    for name in contents.get("files", ()):
        file = folder / name
        if not file.is_file() or not file.stat().st_size:
            whole = False
        elif extension(file) and not name.startswith(("images/", "coverage/", "transforms/")):
            if "sha256" in contents:
                changed = file_digest(file) != contents["sha256"].get(name)
            else:  # release 0.1.0 kept no digests, and wrote the list last
                later = _age(file, folder / CONTENTS) > _COPY_SECONDS
                changed = (later or _packed_by_another(file)) and holds_labels(file)
            if changed:
                return "edited", file
    return "ours" if whole else "lost", folder


def _age(file: Path, other: Path) -> float:
    return os.path.getmtime(file) - os.path.getmtime(other)


def _packed_by_another(file: Path) -> bool:
    """Release 0.1.0 began every .nii.gz alike, and nibabel and ITK begin theirs otherwise."""
    with file.open("rb") as stream:
        return extension(file) == ".nii.gz" and stream.read(10) != b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


def _unreadable(path: Path) -> bool:
    if extension(path) == ".dcm":
        return False
    try:
        open_segmentation(path).read()
    except AtlasfuseError as error:
        return not isinstance(error, NotLabelsError)
    return False


def _has_volumes_of(record: Mapping[str, Any], path: Path, scan: Path | None) -> bool:
    """Release 0.1.0 kept no digest, but each structure's volume to six decimals."""
    try:
        found = {row["name"] or row["label"]: row["volume_ml"] for row in volumes_of(path, scan)}
        # Structures that were fused apart may have lost voxels to each other in one label map.
        merged = "layers" in record["details"] and abs(_age(path, provenance_path(path))) < _SAVE_SECONDS
        for row in record["structures"]:
            keys = row["name"], row["label"], f"Label_{row['label']}"
            volume = next((found.pop(key) for key in keys if key in found), 0)
            same = math.isclose(volume, row["volume_ml"], rel_tol=5e-7, abs_tol=6e-7)
            if not same and not (merged and volume < row["volume_ml"]):
                return False
    except (AtlasfuseError, LookupError, TypeError):
        return False
    return not any(found.values())


def _converted_before(old: Path, new: Path, scan: Path | None) -> bool:
    """Does `old` hold the same labels already? In release 0.1.0, `convert` left no record of its work."""
    if state_of(old, scan) != "foreign":
        return False
    with suppress(AtlasfuseError):
        grid = open_image(scan).grid if scan else None
        first, second = (open_segmentation(path, reference=grid).read() for path in (old, new))
        first.grid.check_on(second.grid, str(old))
        if extension(old) == ".dcm":
            from pydicom import dcmread

            dataset = dcmread(old, force=True)
            if (dataset.get("Manufacturer"), dataset.get("ApprovalStatus")) != ("atlasfuse", "UNAPPROVED"):
                return False
        drawn = [
            {(described(each)[k], runs.tobytes()) for k, runs in structure_runs(each, second.grid).items()}
            for each in (first, second)
        ]
        return drawn[0] == drawn[1] and len(described(first)) == len(described(second))
    return False


def _share_old_record(path: Path, scan: Path | None) -> None:
    """Release 0.1.0 kept one provenance for x.nii.gz and x.dcm. Leave the other a copy to be known by."""
    shared = provenance_path(path)
    if (record := read_json(shared)) and "output" not in record:
        for other in namesakes(path):
            if other.is_file() and provenance_path(other) == shared and _has_volumes_of(record, other, scan):
                shutil.copy2(shared, other.with_name(f"{other.name}.atlasfuse.json"))
