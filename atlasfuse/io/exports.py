"""A DICOM export as a set of atlases, of targets or of truths. Any other folder gives nothing here."""

from pathlib import Path

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.cases import Entry, role_folders, role_of
from atlasfuse.io.paths import entries, holds_dicom, is_dicom, stem, volume_files


def _is_export(folder: Path, beside_volumes: bool = False) -> bool:
    plain = beside_volumes or not volume_files(folder)
    return plain and "labels" not in role_folders(folder) and holds_dicom(folder)


def exported_entries(folder: Path, *, as_atlases: bool = False) -> list[Entry]:
    """The patients who have contours. One who cannot be used is named, and costs the others nothing.

    Of atlases the images are needed too, and converted copies beside them are no further cases.
    """
    if not _is_export(folder, as_atlases and role_of(folder) != "labels"):
        return []
    from atlasfuse.io.dicom.export import exported_contours

    found, problems = exported_contours(folder, pixels=as_atlases)
    if problems and not found:
        raise AtlasfuseError("\n".join(problems.values()))
    for name, problem in problems.items():
        log.warning(f"Patient {name} is left out. {problem}")
    return [Entry(name, own.labels, (own.scan,), subject=own.subject) for name, own in found.items()]


def exported_targets(folder: Path) -> dict[str, Path]:
    if not _is_export(folder):
        # A series stays one with a converted copy of it in the same folder.
        return {stem(folder): folder} if any(map(is_dicom, entries(folder))) else {}
    from atlasfuse.io.dicom.export import exported_scans

    return exported_scans(folder)
