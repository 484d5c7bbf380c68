"""Sets of atlases and of targets. To add a kind of set, add a line to `_listed` or `list_targets`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from atlasfuse.core.library import Library
from atlasfuse.core.structures import Atlas, Structure
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.io import bids
from atlasfuse.io.ashs import ashs_entries
from atlasfuse.io.bids_labels import bids_atlases
from atlasfuse.io.cases import Entry, folder_entries, group_channels, list_cases, role_folders
from atlasfuse.io.exports import exported_entries, exported_targets
from atlasfuse.io.library import is_library, open_library
from atlasfuse.io.manifests import csv_entries, csv_targets, distinct_names
from atlasfuse.io.paths import extension
from atlasfuse.io.segmentations import labelled_extent, open_segmentation
from atlasfuse.io.volumes import open_image


def open_atlases(
    path: Path | Library | None,
    pairs: Sequence[tuple[Path, Path]] = (),
    table: Mapping[int, Structure] = {},
    failed: Callable[[str, AtlasfuseError], None] | None = None,
) -> list[Atlas]:
    """The atlases of a SET or a library, and of (image, labels) pairs, with every header checked.

    `table` names the labels of a set that renumbers them. `failed` hears of each atlas that cannot be
    opened, which is then left out.
    """
    path = open_library(path) if isinstance(path, Path) and is_library(path) else path
    atlases = [*path.atlases] if isinstance(path, Library) else []
    listed = _listed(path, table) if isinstance(path, Path) else []
    names = distinct_names(
        [labels for _, labels in pairs], [e.name for e in listed] + [a.name for a in atlases]
    )
    listed += [Entry(name, labels, (image,)) for name, (image, labels) in zip(names, pairs, strict=True)]
    if not listed and not atlases:
        raise UsageError("no atlases: give --atlases SET, or --atlas IMAGE LABELS for each.")
    for entry in listed:
        fullest = max(listed, key=lambda entry: len(entry.images))
        if len(entry.images) < len(fullest.images):
            raise AtlasfuseError(
                f"the atlas {entry.labels} has {len(entry.images)} image(s), but {fullest.labels} has "
                f"{len(fullest.images)}. Give every atlas the same channels."
            )
    for entry in listed:
        try:
            atlases.append(_open(entry))
        except AtlasfuseError as error:
            if not failed:
                raise
            failed(entry.name, error)
    return atlases


def _listed(path: Path, table: Mapping[int, Structure]) -> list[Entry]:
    if bids.is_dataset(path):
        return bids_atlases(path)
    if path.is_dir():
        return exported_entries(path, as_atlases=True) or folder_entries(path)
    if extension(path):
        raise AtlasfuseError(
            f"{path} is one file, not an atlas set. Give a folder, a CSV, or --atlas IMAGE LABELS."
        )
    return ashs_entries(path, table) or csv_entries(path)


def _open(entry: Entry) -> Atlas:
    images = tuple(map(open_image, entry.images))
    reference = images[0].grid if images else None
    labels = entry.opener() if entry.opener else open_segmentation(entry.labels, reference=reference)
    extent = (images[0] if images else labels).grid
    coverage = open_image(entry.coverage) if entry.coverage else labelled_extent(labels, extent)
    return Atlas(entry.name, labels, images, coverage, entry.subject)


def list_targets(
    path: Path, *, names: Iterable[str] | None = None, channels: int | None = None
) -> dict[str, tuple[Path, ...]]:
    """Each target's image per channel, from a folder or from a CSV with the columns image, image2, ...

    The cases' `names` or the atlases' number of `channels` tell whether x_0000 and x_0001 are two targets.
    """
    if not path.is_dir():
        targets = csv_targets(path)
    else:
        folder = role_folders(path).get("images", path)
        cases = exported_targets(folder) or list_cases(folder)
        targets = {name: (file,) for name, file in cases.items()}
        if names is None or not targets.keys() & set(names):
            targets = group_channels(cases, channels=channels)
    if not targets:
        raise AtlasfuseError(
            f"{path} holds no targets. Give a folder of images, or a CSV with an image column."
        )
    return targets
