"""Sets of atlases and of targets: folders paired by name, or CSV manifests."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from atlasfuse.core.structures import Atlas
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.paths import entries, extension, is_dicom, stem
from atlasfuse.io.segmentations import labelled_extent, open_segmentation
from atlasfuse.io.tables import Row, read_table
from atlasfuse.io.volumes import open_image

_FOLDERS = {"images": ("images", "imagestr"), "labels": ("labels", "labelstr"), "coverage": ("coverage",)}
_COLUMNS = {
    **dict.fromkeys(("images", "image1"), "image"),
    **dict.fromkeys(("label", "segmentation"), "labels"),
}


@dataclass(frozen=True)
class _Entry:
    name: str
    labels: Path
    images: tuple[Path, ...] = ()
    coverage: Path | None = None
    subject: str | None = None


def open_atlases(path: Path | None, pairs: Sequence[tuple[Path, Path]] = ()) -> list[Atlas]:
    """The atlases of a SET and of (image, labels) pairs, with every header checked."""
    listed = [] if path is None else _folder_entries(path) if path.is_dir() else _manifest_entries(path)
    names = _distinct_names([labels for _, labels in pairs], [entry.name for entry in listed])
    listed += [_Entry(name, labels, (image,)) for name, (image, labels) in zip(names, pairs, strict=True)]
    if not listed:
        raise UsageError("no atlases: give --atlases SET, or --atlas IMAGE LABELS for each.")
    fullest = max(listed, key=lambda entry: len(entry.images))
    for entry in listed:
        if len(entry.images) < len(fullest.images):
            raise AtlasfuseError(
                f"the atlas {entry.labels} has {len(entry.images)} image(s), but {fullest.labels} has "
                f"{len(fullest.images)}. Give every atlas the same channels."
            )
    return [_open(entry) for entry in listed]


def _open(entry: _Entry) -> Atlas:
    images = tuple(map(open_image, entry.images))
    labels = open_segmentation(entry.labels, reference=images[0].grid if images else None)
    extent = (images[0] if images else labels).grid
    coverage = open_image(entry.coverage) if entry.coverage else labelled_extent(labels, extent)
    return Atlas(entry.name, labels, images, coverage, entry.subject)


def list_cases(folder: Path) -> dict[str, Path]:
    """A folder's volumes, DICOM files and subfolders of either, in order of name."""
    cases: dict[str, Path] = {}
    for path in entries(folder):
        if _is_case(path) and cases.setdefault(stem(path), path) != path:
            raise AtlasfuseError(
                f"{cases[stem(path)]} and {path} are two files for the name '{stem(path)}'. Remove one."
            )
    return dict(sorted(cases.items()))


def _is_case(path: Path) -> bool:
    if path.is_dir():
        return any(extension(file) or is_dicom(file) for file in entries(path))
    return bool(extension(path))


def list_targets(path: Path) -> dict[str, tuple[Path, ...]]:
    """Each target's image per channel, from a folder or from a CSV with the columns image, image2, ..."""
    if not path.is_dir():
        rows = read_table(path, ("image",), _COLUMNS | {"target": "image"})
        images = [_row_images(path, row, required=True) for row in rows]
        targets = dict(zip(_row_names(rows, [files[0] for files in images]), images, strict=True))
    elif any(map(is_dicom, entries(path))):
        targets = {stem(path): (path,)}
    else:
        targets = _channels(list_cases(_subfolders(path).get("images", path)))
    if not targets:
        raise AtlasfuseError(
            f"{path} holds no targets. Give a folder of images, or a CSV with an image column."
        )
    return targets


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in entries(folder):
        for role, spellings in _FOLDERS.items():
            if path.name.lower() in spellings and path.is_dir() and found.setdefault(role, path) != path:
                raise AtlasfuseError(f"both {found[role]} and {path} could hold the {role}. Rename one.")
    return found


def _channels(cases: Mapping[str, Path], whole: Iterable[str] | None = None) -> dict[str, tuple[Path, ...]]:
    """Gather nnU-Net's x_0000, x_0001 under x. Names in `whole` are cases however they end."""
    split = {name: match for name in cases if (match := re.fullmatch(r"(.+)_(\d{4})", name))}
    if whole is None:
        # Without labels to go by, x_0000 to x_0040 are patients: channels start at 0 and are few.
        for base in {match[1] for match in split.values()}:
            numbers = [int(match[2]) for match in split.values() if match[1] == base]
            if numbers != list(range(len(numbers))) or len(numbers) > 4:
                split = {}
    for name in whole or ():
        split.pop(name, None)
    grouped: dict[str, tuple[Path, ...]] = {
        name: (path,) for name, path in cases.items() if name not in split
    }
    for name, match in split.items():
        earlier = grouped.get(match[1], ())
        if match[1] in cases:
            raise AtlasfuseError(
                f"{cases[match[1]]} and {cases[name]} are two images for one name. Remove one."
            )
        if int(match[2]) != len(earlier):
            raise AtlasfuseError(
                f"{cases[name]} has no channel {match[1]}_{len(earlier):04} before it. Add that."
            )
        grouped[match[1]] = (*earlier, cases[name])
    return dict(sorted(grouped.items()))


def _folder_entries(folder: Path) -> list[_Entry]:
    folders = _subfolders(folder)
    if "labels" not in folders:
        if stem(folder).lower() not in _FOLDERS["labels"]:
            raise AtlasfuseError(
                f"{folder} has no labels/ folder. An atlas set is a folder with images/ and labels/ paired "
                "by file name, or a CSV with the columns image,labels."
            )
        folders = {"labels": folder}
    labels = list_cases(folders["labels"])
    if not labels:
        raise AtlasfuseError(f"{folders['labels']} holds no label files. Put one there for each atlas.")
    images = _channels(list_cases(folders["images"]), labels) if "images" in folders else {}
    coverage = list_cases(folders["coverage"]) if "coverage" in folders else {}
    unpaired = [
        f"{labels[name]} has no image in {folders['images']}"
        for name in labels
        if images and name not in images
    ]
    unpaired += [
        f"{files[0]} has no labels in {folders['labels']}"
        for name, files in images.items()
        if name not in labels
    ]
    if unpaired:
        more = f" (and {len(unpaired) - 1} more are unpaired)" * (len(unpaired) > 1)
        raise AtlasfuseError(f"{unpaired[0]}{more}. Give both the same name, or list the pairs in a CSV.")
    return [_Entry(name, path, images.get(name, ()), coverage.get(name)) for name, path in labels.items()]


def _manifest_entries(path: Path) -> list[_Entry]:
    if extension(path):
        raise AtlasfuseError(
            f"{path} is one volume, not an atlas set. Give a folder, a CSV, or --atlas IMAGE LABELS."
        )
    rows = read_table(path, ("labels",), _COLUMNS)
    if not rows:
        raise AtlasfuseError(f"{path} lists no atlases. Add a row for each.")
    for column, cell in rows[0].items():
        if extension(Path(cell)) and not re.fullmatch(r"image\d*|labels|coverage|name|subject", column):
            log.warning(
                f"{path}: the column '{column}' is not read. Images go under image, image2 and so on."
            )
    labels = [_cell_path(path, row, "labels") for row in rows]
    listed: dict[tuple[Path, ...], _Entry] = {}
    for row, name, file in zip(rows, _row_names(rows, labels), labels, strict=True):
        coverage = _cell_path(path, row, "coverage") if row.get("coverage") else None
        entry = _Entry(name, file, _row_images(path, row), coverage, row.get("subject") or None)
        if listed.setdefault((file, *entry.images), entry) is not entry:
            raise AtlasfuseError(
                f"{row.place} lists {file} a second time, so it would vote twice. Remove the row."
            )
    return list(listed.values())


def _row_images(manifest: Path, row: Row, *, required: bool = False) -> tuple[Path, ...]:
    columns = sorted(
        (key for key in row if re.fullmatch(r"image\d*", key)), key=lambda key: int(key[5:] or 1)
    )
    while len(columns) > required and not row[columns[-1]]:
        columns.pop()
    return tuple(_cell_path(manifest, row, column) for column in columns)


def _cell_path(manifest: Path, row: Row, column: str) -> Path:
    """A cell's path, relative to the manifest, as typed or with Windows' or macOS's spelling undone."""
    if not row[column]:
        raise AtlasfuseError(f"{row.place} has nothing under '{column}'. Complete or remove the row.")
    text = os.path.expanduser(row[column])
    spellings = [text, *(unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [manifest.parent / spelling for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def _row_names(rows: list[Row], files: list[Path]) -> list[str]:
    given: dict[str, Row] = {}
    for row in rows:
        name = row.get("name")
        if name and (given.setdefault(name, row) is not row or re.search(r"^\.|[/\\\x00-\x1f]", name)):
            raise AtlasfuseError(
                f"{row.place}: the name '{name}' is used twice or cannot name a file. Change it."
            )
    derived = iter(
        _distinct_names([f for row, f in zip(rows, files, strict=True) if not row.get("name")], given)
    )
    return [row.get("name") or next(derived) for row in rows]


def _distinct_names(files: Sequence[Path], taken: Iterable[str]) -> list[str]:
    """Each file's stem or, where stems repeat as in p1/ct.nii and p2/ct.nii, the parts that differ."""
    names = [stem(file) for file in files]
    if len(set(names)) < len(names):
        parts = [[stem(file), *reversed(Path(os.path.abspath(file)).parent.parts[1:])] for file in files]
        telling = [
            i for i in range(max(map(len, parts))) if len({tuple(own[i : i + 1]) for own in parts}) > 1
        ]
        for depth in range(1, len(telling) + 1):
            names = ["_".join(own[i] for i in reversed(telling[:depth]) if i < len(own)) for own in parts]
            if len(set(names)) == len(names):
                break
    used = set(taken)
    for index, name in enumerate(names):
        copy = 1
        while names[index] in used:
            copy += 1
            names[index] = f"{name}_{copy}"
        used.add(names[index])
    return names
