"""What a folder holds: cases, an atlas set's parts, registered cases, or the masks of one case."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Source, union_box
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.labels import read_mask
from atlasfuse.io.paths import entries, extension, holds_dicom, is_dicom, stem
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_header

_ROLES = {
    "images": "images",
    "imagestr": "images",
    "labels": "labels",
    "labelstr": "labels",
    "coverage": "coverage",
}


@dataclass(frozen=True)
class Entry:
    """One atlas as a set lists it. `opener` opens labels that are more than the one file or folder."""

    name: str
    labels: Path
    images: tuple[Path, ...] = ()
    coverage: Path | None = None
    subject: str | None = None
    opener: Callable[[], Source[Segmentation]] | None = None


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
        return any(map(extension, entries(path))) or holds_dicom(path)
    return bool(extension(path))


def role_of(path: Path) -> str | None:
    """What a folder of this name is to an atlas set: "images", "labels" or "coverage"."""
    return _ROLES.get(path.absolute().name.lower())


def role_folders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in entries(folder):
        if (role := role_of(path)) and path.is_dir() and found.setdefault(role, path) != path:
            raise AtlasfuseError(f"both {found[role]} and {path} could hold the {role}. Rename one.")
    return found


def registered_cases(path: Path) -> list[Path]:
    """The subfolders that each hold a target with an atlas set of its own; none if `path` is one set."""
    folders = [entry for entry in entries(path) if entry.is_dir()] if path.is_dir() else []
    if "labels" in map(role_of, folders):
        return []
    held = {folder: [entry.name.lower() for entry in entries(folder)] for folder in folders}
    if not any(_ROLES.get(name) == "labels" for names in held.values() for name in names):
        return []
    return [
        f for f, names in held.items() if any(n in _ROLES or n.startswith(("target", "truth")) for n in names)
    ]


def case_files(folder: Path) -> tuple[list[Path], Path | None]:
    """A registered case's target, a file for each channel, and its truth."""
    files = {name.lower(): file for name, file in list_cases(folder).items()}
    channels = sorted(name for name in files if re.fullmatch(r"target_?\d*", name))
    return [files[name] for name in channels], files.get("truth")


def group_channels(
    cases: Mapping[str, Path], whole: Iterable[str] | None = None, channels: int | None = None
) -> dict[str, tuple[Path, ...]]:
    """Gather nnU-Net's x_0000, x_0001 under x, unless they are patients.

    That is known from `whole`, the names of the cases, or else from how many `channels` a case needs.
    """
    split = {name: match for name in cases if (match := re.fullmatch(r"(.+)_(\d{4})", name))}
    if whole is None:
        numbers: dict[str, list[int]] = {}
        for match in split.values():
            numbers.setdefault(match[1], []).append(int(match[2]))
        most = 4 if channels is None else max(channels, 1)
        if any(own != list(range(len(own))) or len(own) > most for own in numbers.values()):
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


def folder_entries(folder: Path) -> list[Entry]:
    folders = role_folders(folder)
    if "labels" not in folders:
        if role_of(folder) != "labels":
            raise AtlasfuseError(
                f"{folder} has no labels/ folder. An atlas set is a folder with images/ and labels/ paired "
                "by file name, a DICOM export with structure sets, or a CSV with the columns image,labels."
            )
        folders = {"labels": folder}
    labels = list_cases(folders["labels"])
    if not labels:
        raise AtlasfuseError(f"{folders['labels']} holds no label files. Put one there for each atlas.")
    images = group_channels(list_cases(folders["images"]), labels) if "images" in folders else {}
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
    return [Entry(name, path, images.get(name, ()), coverage.get(name)) for name, path in labels.items()]


def holds_one_case(folder: Path) -> bool:
    """Are the files the structures of one scan? They are if they are binary, on one lattice and unalike."""
    files = list_cases(folder)
    series = {re.sub(r"\d+", "0", name) for name in files}
    dicom = all(path.is_file() and is_dicom(path) for path in files.values())
    if dicom and len(files) < 2:
        return True
    try:
        grid = open_segmentation(folder).grid
        if dicom:  # a series with its RTSTRUCT
            return True
        if any(path.is_dir() for path in files.values()):
            return False
        if len(series) == 1 and re.match(r"(?!label_0$|segment_0$).*0", series.pop(), re.IGNORECASE):
            return False  # case01, case02
        first, *others = (read_mask(open_header(files[name]), 1) for name in {min(files), max(files)})
    except AtlasfuseError:
        return False
    for other in others:  # the same structure of two people in a common space
        box = grid.crop(union_box(volume.grid.box_in(grid) for volume in (first, other)))
        a, b = (volume.on(box).array for volume in (first, other))
        if 2 * (a & b).sum() > 0.3 * (a.sum() + b.sum()):  # Dice
            return False
    log.info("Reading %s as the masks of one case; --folders cases says otherwise.", folder)
    return True
