"""The folds of a cross-validation: each atlas left out in turn, or each of a folder of registered cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from atlasfuse.core.inputs import Inputs
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Grid, Source
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.cases import case_files, registered_cases
from atlasfuse.io.library import REPORT, is_library
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image


@dataclass(frozen=True)
class Fold:
    """`inputs` is all that a method may see."""

    case: str
    inputs: Inputs
    truth: Source[Segmentation]
    subject: str | None = None


@dataclass(frozen=True)
class Folds:
    folds: list[Fold]
    problems: list[str]
    aligned: bool  # can the atlases be fused as they are?
    leave_one_out: bool


def open_folds(path: Path) -> Folds:
    """Check every header."""
    if is_library(path):
        log.warning(
            "%s has learnt from its own atlases, so only they are compared here, as a plain set. Its "
            "accuracy on held-out scans is in %s.",
            path,
            path / REPORT,
        )
    if not (cases := registered_cases(path)):
        return _leave_one_out(path, open_atlases(path))
    folds, problems = [], []
    for folder in cases:
        try:
            folds.append(_registered_case(folder))
        except AtlasfuseError as error:
            problems.append(f"{folder.name}: {error}")
    if not folds:
        raise AtlasfuseError(problems[0])
    return Folds(folds, problems, aligned=True, leave_one_out=False)


def _leave_one_out(path: Path, atlases: Sequence[Atlas]) -> Folds:
    subjects = [atlas.subject.casefold() if atlas.subject else None for atlas in atlases]
    folds = []
    for left_out, subject in zip(atlases, subjects, strict=True):
        others = [
            atlas
            for atlas, own in zip(atlases, subjects, strict=True)
            if atlas is not left_out and (subject is None or own != subject)
        ]
        if not others:
            raise AtlasfuseError(f"{path} has only one subject, and leaving it out leaves none. Add atlases.")
        # A scan has no labels where it has no data, so a method should give none there either.
        folds.append(
            Fold(left_out.name, Inputs(left_out.images, others, left_out.coverage), left_out.labels, subject)
        )
    grids = [atlas.images[0].grid for atlas in atlases if atlas.images]
    return Folds(folds, [], all(_same_voxels(grid, grids[0]) for grid in grids), leave_one_out=True)


def _same_voxels(grid: Grid, other: Grid) -> bool:
    """One lattice is not enough: unregistered crops often share a spacing and an origin."""
    try:
        return grid.box_in(other) == other.box_in(other)
    except AtlasfuseError:
        return False


def _registered_case(folder: Path) -> Fold:
    channels, labels = case_files(folder)
    if labels is None:
        raise AtlasfuseError(f"{folder} has no truth. Add its labels, as truth.nii.gz or in another format.")
    target = list(map(open_image, channels))
    truth = open_segmentation(labels, reference=target[0].grid if target else None)
    return Fold(folder.name, Inputs(target, open_atlases(folder)), truth)
