"""What a path's name says that it holds, and which entries of a folder count."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from atlasfuse.errors import AtlasfuseError

VOLUME_EXTENSIONS = (
    *(".nii.gz", ".nii", ".hdr.gz", ".hdr", ".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr", ".mha", ".mhd"),
    *(".mgz", ".mgh.gz", ".mgh", ".gipl.gz", ".gipl"),
)
_EXTENSION = re.compile(rf"({'|'.join(map(re.escape, (*VOLUME_EXTENSIONS, '.dcm')))})\Z")
_PAIRED = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "dicomdir"}
_CLUTTER |= {"lost+found", "$recycle.bin", "system volume information"}


def extension(path: Path) -> str:
    """The known extension of a volume or DICOM file, in lower case, or ''."""
    return match[0] if (match := _EXTENSION.search(path.name.lower())) else ""


def stem(path: Path) -> str:
    """The name without .nii.gz, .seg.nrrd and so on, with accents composed (macOS stores them apart)."""
    path = header_of(path)
    name = path.absolute().name
    end = ".seg.dcm" if name.lower().endswith(".seg.dcm") else extension(path)
    return unicodedata.normalize("NFC", name[: len(name) - len(end)])


def header_of(path: Path) -> Path:
    """The .hdr of an .img that has one; any other path as it is."""
    return partner(path, "hdr") if path.name.lower().endswith((".img", ".img.gz")) else path


def partner(path: Path, half: str) -> Path:
    """A pair's "hdr" or "img", which may be gzipped or in capitals on its own; `path` if there is none."""
    own = ".gz" * path.name.lower().endswith(".gz")
    ends = (f".{case(half + gz)}" for gz in (own, "", ".gz") for case in (str.lower, str.upper))
    return next(filter(Path.is_file, (path.with_name(_PAIRED.sub(end, path.name)) for end in ends)), path)


def is_clutter(path: Path) -> bool:
    """Is this a hidden file, or something that a file manager or an archive left behind?"""
    return path.name.startswith(".") or path.name.lower() in _CLUTTER


def entries(folder: Path) -> list[Path]:
    """A folder's files and folders in order of name, without clutter."""
    if not folder.is_dir():
        raise AtlasfuseError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. Check the path."
        )
    return sorted((path for path in folder.iterdir() if not is_clutter(path)), key=lambda path: path.name)


def volume_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if extension(path) in VOLUME_EXTENSIONS and not path.is_dir()]


def is_dicom(path: Path) -> bool:
    """Scanners give DICOM files any name, so look at the start of those without a known extension."""
    if not path.is_file() or extension(header_of(path)):
        return extension(path) == ".dcm" and not path.is_dir()
    with path.open("rb") as file:
        start = file.read(512)
    # Without a preamble, a file begins with group 2 or 8, and soon names its class.
    return start[128:132] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and b"1.2.840.10008." in start)


def walk(folder: Path) -> Iterator[list[Path]]:
    """The files of a folder, and then of each below it. A folder that may not be read counts as a file."""
    pending, seen = [folder], set()
    while pending:
        current = pending.pop()
        if (real := os.path.realpath(current)) not in seen:  # links may lead in a circle
            seen.add(real)
            paths = entries(current)
            folders = {path for path in paths if path.is_dir() and os.access(path, os.R_OK | os.X_OK)}
            yield [path for path in paths if path not in folders]
            pending += sorted(folders, reverse=True)


def holds_dicom(folder: Path) -> bool:
    return any(os.access(path, os.R_OK) and is_dicom(path) for paths in walk(folder) for path in paths)


def check_file(path: Path) -> None:
    """Raise AtlasfuseError unless this is a regular file with something in it."""
    if not path.exists():
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise AtlasfuseError(f"{path} {cause}. Check the path.")
    if not os.access(path, os.R_OK):
        raise AtlasfuseError(f"{path} may not be read. Check its permissions.")
    if not path.is_file():
        raise AtlasfuseError(
            f"{path} is a folder, pipe or device, where a file was expected. Check the path."
        )
    if path.stat().st_size == 0:
        raise AtlasfuseError(f"{path} is empty. Copy or export it again.")
