"""What a path's name says that it holds, and which entries of a folder count."""

import re
import unicodedata
from pathlib import Path

from atlasfuse.errors import AtlasfuseError

VOLUME_EXTENSIONS = (
    *(".nii.gz", ".nii", ".hdr.gz", ".hdr", ".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr", ".mha", ".mhd"),
    *(".mgz", ".mgh.gz", ".mgh", ".gipl.gz", ".gipl"),
)
_PAIRED = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__", "dicomdir")


def extension(path: Path) -> str:
    """The known extension of a volume or DICOM file, in lower case, or ''."""
    return next((end for end in (*VOLUME_EXTENSIONS, ".dcm") if path.name.lower().endswith(end)), "")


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
    return sorted(path for path in folder.iterdir() if not is_clutter(path))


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


def holds_dicom(folder: Path) -> bool:
    """Is there a DICOM file in it or below?"""
    paths = entries(folder)
    deeper = (path for path in paths if path.is_dir() and not folder.resolve().is_relative_to(path.resolve()))
    return any(map(is_dicom, paths)) or any(map(holds_dicom, deeper))


def check_file(path: Path) -> None:
    """Raise AtlasfuseError unless this is a regular file with something in it."""
    if not path.exists():
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise AtlasfuseError(f"{path} {cause}. Check the path.")
    if not path.is_file():
        raise AtlasfuseError(
            f"{path} is a folder, pipe or device, where a file was expected. Check the path."
        )
    if path.stat().st_size == 0:
        raise AtlasfuseError(f"{path} is empty. Copy or export it again.")
