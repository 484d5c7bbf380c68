"""Which scan in a folder is meant, and which contours belong to it."""

import os
from collections.abc import Sequence
from pathlib import Path

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.files import File, find_files, read_file
from atlasfuse.io.dicom.stacks import Series, Stack, assemble, find_stacks, grouped
from atlasfuse.io.labels import NotLabelsError

LABEL_KINDS = ("RTSTRUCT", "SEG")


def common_folder(files: Sequence[File]) -> Path:
    return Path(os.path.commonpath(list({file.path.parent for file in files})))


def name_damaged(files: Sequence[File], stacks: Sequence[Stack]) -> None:
    """Those that spoil a stack are named when it is opened."""
    spoiling = {stack.fault for stack in stacks}
    for file in files:
        if file.damaged and file.fault not in spoiling:
            log.warning(f"{file.fault} It is left out.")


def without_strays(stacks: list[Stack]) -> list[Stack]:
    """Single pictures and screen captures are no candidates where there is a volume."""
    real = [each for each in stacks if each.is_volume]
    return real or [each for each in stacks if each.count] or stacks


def sureness(labels: File, stack: Stack) -> int:
    """How surely the contours are drawn on this stack: 0 if not, and most if they name its images."""
    in_frame = stack.first.frame in labels.on_frames
    if labels.on_frames and stack.first.frame and not in_frame:
        return 0
    in_series = stack.first.series in labels.on_series and (stack.alone or not labels.on_images)
    named = 2 * in_series + 4 * (not labels.on_images.isdisjoint(stack.images))
    return named or (in_frame and not labels.on_series and not labels.on_images)


def drawn_on(stacks: Sequence[Stack], labels: Sequence[File]) -> list[Stack]:
    chosen: dict[Stack, None] = {}
    for file in _preferred(labels):
        fits = [sureness(file, stack) for stack in stacks]
        chosen |= {stack: None for stack, fit in zip(stacks, fits, strict=True) if fit and fit == max(fits)}
    return list(chosen)


def listing(candidates: Sequence[object]) -> str:
    more = f" and {len(candidates) - 12} more" * (len(candidates) > 12)
    return ", ".join(map(str, candidates[:12])) + more


def candidate_scans(folder: Path, files: Sequence[File]) -> list[Stack]:
    stacks = without_strays(find_stacks(files))
    stacks = [each for each in stacks if each.first.path.parent == folder] or stacks
    if len({each.first.patient for each in stacks}) > 1:
        return stacks
    return drawn_on(stacks, [f for f in files if f.kind in LABEL_KINDS and not f.fault]) or stacks


def open_series(path: Path) -> Series:
    """The scan in or below a folder, or the one that a file belongs to among those beside it.

    Of several scans of one patient, it is the one that the folder's structure set is drawn on.
    """
    if path.is_dir():
        files = find_files(path)
        stacks = candidate_scans(path, files)
    else:
        if (chosen := read_file(path)).fault:
            raise AtlasfuseError(chosen.fault)
        if chosen.kind != "scan":
            raise AtlasfuseError(f"{path} is not a slice of a scan. Give the folder of the CT or MR series.")
        files = [chosen, *(file for file in find_files(path.parent, deep=False) if file.path != path)]
        stacks = [each for each in find_stacks(files) if chosen in each.files]
    if not stacks:
        raise AtlasfuseError(
            next((file.fault for file in files if file.damaged), None)
            or f"{path} holds no DICOM slices of a scan. Give an image file, or the folder of a series."
        )
    if len(stacks) > 1:
        raise AtlasfuseError(
            f"{path} holds {len(stacks)} DICOM series. Name one file of the one that you mean: "
            f"{listing(stacks)}."
        )
    series = assemble(path, stacks[0])
    name_damaged([file for file in files if file.kind in ("scan", "unknown") and not file.series], stacks)
    if path.is_dir() and (others := len(without_strays(find_stacks(files))) - 1):
        log.info("%s holds %d other scan(s). The one used is %s.", path, others, stacks[0])
    return series


def _preferred(labels: Sequence[File]) -> list[File]:
    """Without copies, and without our own, rejected and unapproved sets where there are better."""
    kept = [own[0] for own in grouped(labels, lambda file: (file.uid or file.path, file.path.stat().st_size))]
    for wanted in (
        lambda file: file.approval == "APPROVED",
        lambda file: not file.ours,
        lambda file: file.approval != "REJECTED",
    ):
        kept = list(filter(wanted, kept)) or kept
    return kept


def choose_labels(folder: Path, files: Sequence[File]) -> File:
    """The structure set or SEG among a folder's files."""
    labels = [file for file in files if file.kind in LABEL_KINDS]
    kept = _preferred([file for file in labels if not file.fault])
    if not kept:
        if broken := next((file for file in files if file.damaged and file.kind != "other"), None):
            raise AtlasfuseError(broken.fault)
        raise NotLabelsError(f"{folder} is DICOM, but no RTSTRUCT or SEG. Give the structure set.")
    if len(kept) > 1:
        raise AtlasfuseError(
            f"{folder} holds {len(kept)} structure sets: {listing([file.path for file in kept])}. "
            "Name the one that you mean; for a set of atlases, in a CSV with the columns image,labels."
        )
    name_damaged(labels, [])
    if len({file.uid for file in labels if not file.fault}) > 1:
        reason = "approved" if kept[0].approval == "APPROVED" else "neither rejected nor made by atlasfuse"
        log.info("Of the structure sets in %s, only %s is %s, so it is used.", folder, kept[0].path, reason)
    return kept[0]


def stack_for(labels: File, stacks: Sequence[Stack], folder: Path) -> Stack:
    fitting = without_strays(drawn_on(stacks, [labels]))
    if len(fitting) > 1:
        raise AtlasfuseError(
            f"{labels.path} does not say which of {len(fitting)} scans it is drawn on: {listing(fitting)}. "
            "Give one file of that scan as the image (for convert, with --reference)."
        )
    if not fitting:
        raise AtlasfuseError(
            f"{labels.path} needs the scan that it is drawn on, which is not in {folder}. Give it as the "
            "image (for convert, with --reference)."
        )
    return fitting[0]


def series_for(labels: File, folder: Path) -> Series:
    """The scan in or below a folder that these contours are drawn on."""
    stacks = find_stacks(find_files(folder, deep=False))
    if not drawn_on(stacks, [labels]):
        stacks = find_stacks(find_files(folder))
    stack = stack_for(labels, stacks, folder)
    return assemble(common_folder(stack.files), stack)


def check_drawn_on(labels: File, stack: Stack) -> None:
    """Refuse contours that name another scan."""
    if labels.on_frames and stack.first.frame and stack.first.frame not in labels.on_frames:
        cause = "its frame of reference is not the series'"
    elif (labels.on_series or labels.on_images) and not sureness(labels, stack):
        cause = "it is drawn on another series, such as another phase of a 4D CT"
    else:
        return
    raise AtlasfuseError(
        f"{labels.path} belongs to another scan than {stack}: {cause}. Use the series that it was drawn on. "
        "If anonymisation changed the identifiers, or you know that the contours hold for this series too, "
        "convert the series to NIfTI and use that."
    )
