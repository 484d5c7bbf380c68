"""Which result goes with which truth: files, folders of cases, or folders of masks."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Source, Volume, union_box
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.evaluate.overlap import dice_per_label
from atlasfuse.io.atlas_sets import list_cases, list_targets
from atlasfuse.io.labels import read_mask
from atlasfuse.io.paths import is_dicom, stem
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_header, open_image
from atlasfuse.jobs.evaluate.scoring import open_result, open_truth
from atlasfuse.report.findings import some


@dataclass(frozen=True)
class Trial:
    """One case: its truth, each method's result, and the image for the pictures."""

    case: str
    truth: Source[Segmentation]
    results: Mapping[str, Source[Segmentation]]
    target: Source[Volume] | None = None


@dataclass
class Pairing:
    """The cases whose headers are in order, and what is wrong with the others."""

    methods: list[str]
    trials: list[Trial] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, case: str, truth: Path, results: Mapping[str, Path], target: Path | None) -> None:
        self.files += filter(None, (truth, *results.values(), target))
        image = self._attempt(lambda: open_image(target)) if target else None
        true = self._attempt(lambda: open_truth(truth, results.values(), image.grid if image else None))
        if true is None:
            return
        if image:
            image = self._attempt(partial(_on_grid, image, true))
        opened = {
            method: source
            for method, path in results.items()
            if (source := self._attempt(partial(open_result, path, true)))
        }
        self.trials.append(Trial(case, true, opened, image))

    def _attempt(self, open_: Callable[[], Source]) -> Source | None:
        try:
            source = open_()
        except AtlasfuseError as error:
            self.problems.append(str(error))
            return None
        self.files += source.files
        return source


def pair_files(results: Sequence[Path], truth: Path, target: Path | None, folders: str = "auto") -> Pairing:
    """Open every header. `folders` says whether a folder's files are "cases" or "masks"."""
    if len({path.resolve() for path in results}) < len(results):
        raise UsageError("a result is given twice. Give each once, and the truth last.")
    for path in (*results, truth, target):
        if path and not path.exists():
            raise AtlasfuseError(f"{path} does not exist. Check the path.")
    stems = [stem(path) for path in results]
    named = dict(zip(stems if len(set(stems)) == len(stems) else map(str, results), results, strict=True))
    pairing = Pairing(list(named))
    all_folders = all(path.is_dir() for path in (*results, truth))
    if folders == "cases" and not all_folders:
        raise UsageError("--folders cases needs a folder for each result and for the truth.")
    if not all_folders or folders == "masks" or (folders == "auto" and _holds_one_case(truth)):
        pairing.add(stem(results[0] if len(results) == 1 else truth), truth, named, target)
        return pairing
    truths, listed = list_cases(truth), {method: list_cases(folder) for method, folder in named.items()}
    if not truths:
        raise AtlasfuseError(f"{truth} holds no label files. Give the folder that has one for each case.")
    images = list_targets(target) if target else {}
    for method, cases in listed.items():
        pairing.files += cases.values()
        pairing.problems += [
            f"{path} has no result in {named[method]}. Give both the same name."
            for case, path in truths.items()
            if case not in cases
        ]
    if unlabelled := sorted({case for cases in listed.values() for case in cases} - truths.keys()):
        pairing.notes.append(f"Without a truth, and left out: {some(unlabelled)}.")
    if target and (unseen := [case for case in truths if case not in images]):
        log.warning("%s has no image for %s, whose contours are drawn on black.", target, some(unseen))
    for case, path in truths.items():
        found = {method: cases[case] for method, cases in listed.items() if case in cases}
        pairing.add(case, path, found, images[case][0] if case in images else None)
    return pairing


def _on_grid(source: Source, truth: Source[Segmentation]) -> Source:
    source.grid.check_on(truth.grid, source.name, truth.name)
    return source


def _holds_one_case(folder: Path) -> bool:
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
        if dice_per_label(*(volume.on(box).array for volume in (first, other))).get(1, 0) > 0.3:
            return False
    log.info("Reading %s as the masks of one case; --folders cases says otherwise.", folder)
    return True
