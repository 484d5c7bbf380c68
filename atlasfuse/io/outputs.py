"""Outputs: checked before any work, and put in place whole or not at all."""

import ctypes
import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.paths import VOLUME_EXTENSIONS, extension
from atlasfuse.runtime.workers import Workers

CONTENTS = ".atlasfuse-contents.json"  # what we put in a folder, and so may delete when we replace it
_LITTER = (".ds_store", "._", "thumbs.db", "desktop.ini", ".partial-")
_KINDS = {
    "a library": "^atlasfuse-library",
    "an atlas set": "^labels/",
    "probabilities": r"(^|/)label_0\.",
    "masks": ".",
}
_TEXT_EXTENSIONS = (".csv", ".json", ".html")


def provenance_path(path: Path) -> Path:
    """x.atlasfuse.json, beside x.nii.gz or the folder x; x.nrrd.atlasfuse.json if x.nii.gz has that one."""
    path = Path(os.path.abspath(path)) if path.name in ("", "..") else path
    name = path.name.removesuffix(ending(path))
    usual = path.with_name(f"{name}.atlasfuse.json")
    own = path.with_name(f"{path.name}{'' if ending(path) else '.folder'}.atlasfuse.json")
    if os.path.exists(own):
        return own
    record = read_json(usual)
    if "output" in record:
        owner = path.with_name(name + record["output"]["ending"])
        return own if owner != path and owner.exists() else usual
    return own if record and not path.exists() and namesakes(path) else usual  # 0.1.0 did not say whose


def ending(path: Path) -> str:
    """The extension as it is spelt."""
    return path.name[len(path.name) - len(extension(path)) :]


def namesakes(path: Path) -> list[Path]:
    """What lies beside x.nii.gz under the same name: x.nrrd, x.dcm, the folder x."""
    name = path.name.removesuffix(ending(path))
    others = (path.parent / (name + end) for end in (*VOLUME_EXTENSIONS, ".dcm", ""))
    return [other for other in others if other != path and (other.is_file() or (other / CONTENTS).exists())]


def read_json(path: Path) -> dict[str, Any]:
    """A record of ours. Empty if it is missing or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path], *, folders: Iterable[Path] = (), force: bool = False
) -> None:
    """Refuse outputs that cannot be written, that clash, or that would replace or join an input.

    `inputs` are files, or folders that are read whole (masks, DICOM). `folders` are further outputs, which
    `atomic_folder` will replace whole. With `force`, what they hold is for `ownership` to judge.
    """
    folders = list(folders)
    paths = [*(path for path in outputs if path not in folders), *folders]
    sources = {_identity(path): path for path in inputs if path.exists()}
    seen: dict[Path, Path] = {}
    for path in paths:
        real = _real(path)
        _check_writable(path)
        if real in seen:
            raise AtlasfuseError(f"{path} is given for two outputs. Give each its own name.")
        seen[real] = path
        if real.exists() and _identity(real) in sources:
            raise AtlasfuseError(
                f"the output {path} is the input {sources[_identity(real)]}. Choose another name."
            )
        if (
            extension(path) in VOLUME_EXTENSIONS
            and real.parent.exists()
            and _identity(real.parent) in sources
        ):
            raise AtlasfuseError(
                f"the output {path} lies in the input folder {sources[_identity(real.parent)]}, "
                "and would become part of it. Write it elsewhere."
            )
    whole = {_real(path): path for path in paths if path in folders or (path / CONTENTS).exists()}
    written = set(paths)
    for other in (*sources.values(), *paths) if whole else ():
        for path in (whole[up] for up in _real(other).parents if up in whole):
            if path in folders or other not in written:
                raise AtlasfuseError(
                    f"the output folder {path} is replaced whole, and {other} lies in it. Part them."
                )
    for folder in folders:
        check_folder(folder, strangers(folder) if force else ())


def check_outside(outputs: Iterable[Path], folders: Iterable[Path]) -> None:
    """Refuse volumes and folders of masks in a folder whose every entry is read as an input."""
    read = {_real(folder): folder for folder in folders}
    for path in outputs:
        if inside := next((read[up] for up in _real(path.parent / "x").parents if up in read), None):
            raise AtlasfuseError(
                f"the output {path} lies in {inside}, and would be taken for an input by the next run. "
                "Write it elsewhere."
            )


def check_kind(folder: Path, kind: str) -> None:
    """Refuse to replace a folder of ours by one of another kind, such as an atlas set by probabilities."""
    names = "\n".join(read_json(folder / CONTENTS).get("files", ()))
    held = next((held for held, sign in _KINDS.items() if re.search(sign, names, re.MULTILINE)), kind)
    if held != kind:
        raise AtlasfuseError(f"{folder} holds {held}, which {kind} would replace. Name another folder.")


def strangers(folder: Path) -> list[str]:
    """The files in a folder that we did not put there."""
    ours = {CONTENTS, *read_json(folder / CONTENTS).get("files", ())}
    found = (name for name in _contents(folder) if name not in ours)
    return [name for name in found if not Path(name).name.lower().startswith(_LITTER)]


def check_folder(path: Path, given_up: Collection[str] = ()) -> None:
    """Refuse to replace a folder that holds anything but what we wrote, and the files that are given up."""
    if not path.exists():
        return
    if not path.is_dir():
        raise AtlasfuseError(f"the output {path} should be a folder, but is a file. Choose another name.")
    if Path.cwd().is_relative_to(_real(path)):
        raise AtlasfuseError(
            f"the output folder {path} is replaced whole, but you are in it. Name a new one."
        )
    for name in strangers(path):
        if name not in given_up:
            force = "; --force replaces labels" * bool(extension(Path(name)))
            raise AtlasfuseError(
                f"the output folder {path} would be replaced whole, but it holds {name}, which atlasfuse "
                f"did not write. Name a new or empty folder, or move that file{force}."
            )


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, and move it to `path` if the block succeeds."""
    with _beside(path) as (temporary, real):
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())  # network file systems report a full disk no sooner
        if real.exists():
            shutil.copymode(real, temporary)  # a file that was made private stays so
        temporary.replace(real)


@contextmanager
def atomic_folder(path: Path, given_up: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty temporary folder, which takes the place of `path` if the block succeeds."""
    check_folder(path, given_up)
    with _beside(path) as (temporary, real):
        temporary.mkdir()
        if real.exists():
            shutil.copymode(real, temporary)
        yield temporary
        if not (temporary / CONTENTS).exists():
            digests = dict(
                Workers.current().map(
                    lambda name: (name, file_digest(temporary / name)), _contents(temporary)
                )
            )
            contents = {"format_version": 1, "files": list(digests), "sha256": digests}
            write_text(temporary / CONTENTS, json.dumps(contents) + "\n")
        check_folder(path, given_up)
        if real.exists():
            _exchange(temporary, real)
        else:
            temporary.rename(real)


def write_chunks(path: Path, chunks: Iterable[bytes]) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)


def write_text(path: Path, text: str) -> None:
    write_chunks(path, [text.encode(errors="backslashreplace")])


@contextmanager
def _beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A hidden name next to the output, cleared afterwards, and the output with its links followed."""
    _check_writable(path)
    real = _real(path)
    temporary = real.with_name(f".partial-{os.urandom(6).hex()}-{path.name[-50:]}")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        yield temporary, real
    except OSError as error:
        if (
            error.filename
            and not Path(error.filename).is_relative_to(temporary)
            and Path(error.filename) != real.parent
        ):
            raise  # about some other file that the block uses
        cause = error.strerror or error
        raise AtlasfuseError(
            f"{path} could not be written: {cause}. Make room, or write elsewhere."
        ) from None
    except AtlasfuseError as error:
        error.args = (str(error).replace(str(temporary), str(path)),)
        raise
    finally:
        try:
            _remove(temporary)
        finally:
            _remove(temporary)  # Ctrl-C may have cut the first try short


def _remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step where Linux and the file system can, otherwise in three renames."""
    here, rename_exchange = -100, 2
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if swap and swap(here, os.fsencode(new), here, os.fsencode(old), rename_exchange) == 0:
        return
    aside = new.with_name(new.name.replace("partial", "previous", 1))
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists():
            aside.rename(new if old.exists() else old)


def _check_writable(path: Path) -> None:
    real = _real(path)
    folder = next(parent for parent in real.parents or [real] if os.path.exists(parent))
    if not folder.is_dir():
        cause = f"{folder} is not a folder"
    elif not os.access(folder, os.W_OK | os.X_OK) and not os.path.isdir(real):
        cause = f"you may not write in {folder}"
    elif len(os.fsencode(real.name)) > 255:
        cause = "its name is too long"
    elif not path.exists():
        return
    elif not os.access(path, os.W_OK):
        cause = "it is read-only"
    elif path.is_dir() and (extension(path) or path.suffix.lower() in _TEXT_EXTENSIONS):
        cause = "it is a folder"
    elif not path.is_dir() and not path.is_file():
        cause = "it is a pipe or device"
    else:
        return
    raise AtlasfuseError(f"{path} cannot be written: {cause}. Choose another output.")


def _contents(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
