"""A folder of patients, as a planning system exports it. No header's text may name a patient's results."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.dicom.files import File, find_files
from atlasfuse.io.dicom.pixels import check_compressed
from atlasfuse.io.dicom.series import (
    LABEL_KINDS,
    candidate_scans,
    choose_labels,
    common_folder,
    drawn_on,
    listing,
    name_damaged,
    stack_for,
    sureness,
    without_strays,
)
from atlasfuse.io.dicom.stacks import Stack, assemble, find_stacks, grouped
from atlasfuse.io.paths import stem


@dataclass(frozen=True)
class Contoured:
    scan: Path
    labels: Path
    subject: str | None  # the same for two folders of one person


@dataclass(eq=False)
class _Patient:
    stacks: list[Stack]
    branch: str  # the folder directly in the export that holds the scans, if any
    labels: list[File] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return common_folder([file for stack in self.stacks for file in stack.files])

    @property
    def keys(self) -> list[tuple[str, str]]:
        return [("folder", self.branch), ("PatientID", self.stacks[0].first.patient)]

    def path_to(self, stacks: list[Stack]) -> Path:
        """A path that opens as this scan or, if they are several, as a message that lists them."""
        folder = common_folder([file for stack in stacks for file in stack.files])
        picked = [stack.images for stack in candidate_scans(folder, find_files(folder))]
        if len(stacks) == 1 and picked == [stacks[0].images]:
            return folder
        if len(stacks) == 1 and all(file.path.parent == folder for file in stacks[0].files):
            return stacks[0].first.path
        if len(picked) == 1:
            raise AtlasfuseError(
                f"{folder} holds several scans: {listing(stacks)}. List the one that you mean in a CSV with "
                "an image column, by one of its files or by a folder that holds it alone."
            )
        return folder


def exported_scans(root: Path) -> dict[str, Path]:
    """Each patient's scan. Where there is a choice or damage, opening the path says so."""
    patients, lost = _patients(root)
    scans = {
        name: own.path_to(drawn_on(own.stacks, own.labels) or own.stacks) for name, own in patients.items()
    }
    return dict(sorted((lost | scans).items()))


def exported_contours(root: Path, *, pixels: bool) -> tuple[dict[str, Contoured], dict[str, str]]:
    """The patients who have contours, and why each of the others cannot be used. Empty if none has any."""
    patients, _ = _patients(root)
    if not any(patient.labels for patient in patients.values()):
        return {}, {}
    people = grouped(patients, lambda name: patients[name].stacks[0].first.patient or name)
    # An anonymiser may have given everyone one PatientID.
    subjects = {name: names[0] for names in people if 1 < len(names) <= len(patients) / 2 for name in names}
    found, problems = {}, {}
    for name, patient in patients.items():
        try:
            if not patient.labels:
                raise AtlasfuseError(f"No sound structure set is drawn on {listing(patient.stacks)}.")
            labels = choose_labels(patient.folder, patient.labels)
            stack = stack_for(labels, patient.stacks, patient.folder)
            assemble(patient.folder, stack)
            if pixels:
                check_compressed(stack.files)
            found[name] = Contoured(patient.path_to([stack]), labels.path, subjects.get(name))
        except AtlasfuseError as error:
            problems[name] = str(error)
    return found, problems


def _patients(root: Path) -> tuple[dict[str, _Patient], dict[str, Path]]:
    """Scans of one PatientID under one entry of `root`; and the entries in which all is damaged."""

    def branch(file: File) -> str:
        parts = file.path.relative_to(root).parts
        return parts[0] if len(parts) > 1 else ""

    files = find_files(root)
    stacks = find_stacks(files, branch)
    groups = map(without_strays, grouped(stacks, lambda stack: (branch(stack.first), stack.first.patient)))
    patients = [_Patient(group, branch(group[0].first)) for group in groups]
    # A lone picture is a stray, unless it is all that its folder or its patient has.
    known = {key for each in patients if each.stacks[0].is_volume for key in each.keys}
    patients = [each for each in patients if each.stacks[0].is_volume or known.isdisjoint(each.keys)]
    for file in files:
        if file.kind in LABEL_KINDS and not file.fault:
            fits = [max(sureness(file, stack) for stack in each.stacks) for each in patients]
            surest = max(fits, default=0)
            best = [each for each, fit in zip(patients, fits, strict=True) if fit == surest > 0]
            for each in [each for each in best if each.branch == branch(file)] or best:
                each.labels.append(file)
            if patients and not best:
                log.warning(f"{file.path} is left out: the scan that it is drawn on is not in {root}.")
    if patients:
        name_damaged(files, [stack for each in patients for stack in each.stacks])
    spoilt = {branch(file) for file in files if file.damaged and file.kind in ("scan", "unknown")}
    lost = {stem(root / name): root / name for name in spoilt - {"", *(each.branch for each in patients)}}
    named = sorted(zip(_names(root, patients), patients, strict=True), key=lambda pair: pair[0])
    return dict(named), lost


def _names(root: Path, patients: list[_Patient]) -> list[str]:
    """The first folder or file that is the patient's alone, or else a digest, which gives nothing away."""
    places = [
        each.folder if sum(len(s.files) for s in each.stacks) > 1 else each.stacks[0].first.path
        for each in patients
    ]
    paths = [place.relative_to(root).parts for place in places]
    if len(patients) == 1 and not patients[0].branch:
        return [stem(root)]
    users = Counter(parts[:depth] for parts in paths for depth in range(1, len(parts) + 1))
    own = [next((path[:n] for n in range(1, len(path) + 1) if users[path[:n]] == 1), ()) for path in paths]
    ends = Counter(stem(Path(parts[-1])) for parts in own if parts)
    names = []
    for parts, patient in zip(own, patients, strict=True):
        if parts and ends[stem(Path(parts[-1]))] == 1:
            names.append(stem(Path(parts[-1])))
        else:
            first = min((stack.first.series, stack.first.patient) for stack in patient.stacks)
            digest = hashlib.sha256(repr((patient.branch, first)).encode()).hexdigest()
            names.append("_".join(parts) or f"patient-{digest[:8]}")
    return names
