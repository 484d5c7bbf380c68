"""A library's folder: a manifest with every file's checksum, the scans, and the arrays that were learnt."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse import __version__
from atlasfuse.core.library import Library
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.library_scans import Record, open_scan, read_part, scan_files
from atlasfuse.io.outputs import (
    CONTENTS,
    atomic_folder,
    check_folder,
    check_outputs,
    file_digest,
    read_json,
    write_text,
)
from atlasfuse.io.paths import extension
from atlasfuse.runtime.workers import Workers

FORMAT = 1
MANIFEST, REPORT = "atlasfuse-library.json", "commissioning.html"
_OUR_FILE = re.compile(r"(scans|learnt)/[\w-]+\.(npz|nii\.gz)")


def is_library(path: Path) -> bool:
    """Also if it has lost its manifest."""
    return (path / MANIFEST).exists() or MANIFEST in read_json(path / CONTENTS).get("files", ())


def open_library(path: Path) -> Library:
    """Checks every file. The scans' voxels are read on demand."""
    manifest = _read_manifest(path)
    for name in manifest["files"]:
        if not (_OUR_FILE.fullmatch(name) and (path / name).is_file()):
            raise _damaged(path, f"{name} is missing")
    digests = Workers.current().map(lambda name: file_digest(path / name), manifest["files"])
    for (name, written), found in zip(manifest["files"].items(), digests, strict=True):
        if found != written:
            raise _damaged(path, f"{name} is not as it was written")
    learnt = [path / name for name in manifest["files"] if name.startswith("learnt/")]
    return Library(
        str(path),
        # With the manifest among its files, whatever was made from an atlas lapses when the library changes.
        [open_scan(path, record, (path / MANIFEST,)) for record in manifest["atlases"]],
        {record["name"]: record["key"] for record in manifest["atlases"]},
        manifest["facts"],
        dict(Workers.current().map(lambda file: (file.stem, read_part(file)), learnt)),
        manifest["checksum"],
    )


def check_library_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse to replace anything but a library that this version knows. It may be its own input."""
    if extension(path):
        raise AtlasfuseError(f"{path} names a volume, but a library is a folder. Name a folder.")
    if is_library(path):
        _check_version(path, read_json(path / MANIFEST))
    elif path.is_dir() and any(path.iterdir()):
        raise AtlasfuseError(f"{path} is not a library, and would be replaced whole. Name a new folder.")
    own = {(path / name).resolve() for name in _own_files(path)}
    check_outputs([], [file for file in inputs if file.resolve() not in own], folders=[path], force=True)
    check_folder(path, _own_files(path))


def write_library(path: Path, library: Library, records: Sequence[Record], scans: Path, report: str) -> None:
    """`scans` is the folder in which `store_scan` made the `records`."""
    with atomic_folder(path, _own_files(path)) as folder:
        for name in "scans", "learnt":
            (folder / name).mkdir()
        for name in {name for record in records for name in scan_files(record)}:
            shutil.copyfile(scans / name, folder / name)
        for name, part in library.parts.items():
            np.savez(folder / "learnt" / f"{name}.npz", **part)  # type: ignore[arg-type]
        files = {
            file.relative_to(folder).as_posix(): file_digest(file) for file in sorted(folder.glob("*/*"))
        }
        manifest = {"format": FORMAT, "version": __version__, "atlases": records, "facts": library.facts}
        manifest = json.loads(json.dumps(manifest | {"files": files}))
        write_text(
            folder / MANIFEST, json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1) + "\n"
        )
        write_text(folder / REPORT, report)


def _read_manifest(path: Path) -> dict[str, Any]:
    damaged = partial(_damaged, path)
    if not (manifest := read_json(path / MANIFEST)):
        raise damaged(f"{MANIFEST} is missing or cannot be read")
    _check_version(path, manifest)
    if manifest.get("checksum") != _checksum(manifest):
        raise damaged(f"{MANIFEST} is not as it was written")
    return manifest


def _check_version(path: Path, manifest: Mapping[str, Any]) -> None:
    if isinstance(found := manifest.get("format"), int) and found > FORMAT:
        raise AtlasfuseError(
            f"the library {path} has format {found}, and atlasfuse {__version__} reads formats up to "
            f"{FORMAT}. Install a newer atlasfuse, or train another library with this one."
        )


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the values, so that a copy which changes the line ends does no harm."""
    values = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _damaged(path: Path, cause: str) -> AtlasfuseError:
    return AtlasfuseError(
        f"the library {path} is damaged: {cause}. Copy the whole folder again, or run 'atlasfuse train'."
    )


def _own_files(path: Path) -> list[str]:
    """By the manifest too, for a copy may have left out the hidden list of contents."""
    if not is_library(path):
        return []
    listed = {*read_json(path / CONTENTS).get("files", ()), *read_json(path / MANIFEST).get("files", ())}
    return [MANIFEST, REPORT, *listed]
