"""BIDS: the entities in a file's name, a data set's anatomical files, and which of them go together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from atlasfuse.io.paths import extension, stem

DESCRIPTION = "dataset_description.json"
PLACES = "sub-*/anat", "sub-*/ses-*/anat"
LABEL_SUFFIXES = "dseg", "mask", "seg"
_NOT_SCANS = *LABEL_SUFFIXES, "probseg", "defacemask", "xfm", ""
_OF_LABELS = "desc", "seg", "atlas", "label", "hemi"  # entities that do not tell which scan is meant
_FRAME = "sub", "ses", "space"  # entities that two files must both have, or both lack


def entities(name: str) -> dict[str, str]:
    """sub-01_ses-a_T1w gives {"sub": "01", "ses": "a"}. A name that is not BIDS gives nothing."""
    pairs = (part.split("-", 1) for part in name.partition(".")[0].split("_") if "-" in part)
    return dict(pairs) if name.startswith("sub-") else {}


def name_of(own: Mapping[str, str]) -> str:
    return "_".join(f"{key}-{value}" for key, value in own.items())


@dataclass(frozen=True)
class File:
    """A file by its name. One from outside BIDS is a participant: case_01 is sub-case01."""

    path: Path

    @cached_property
    def entities(self) -> dict[str, str]:
        return entities(stem(self.path)) or {"sub": re.sub(r"[^A-Za-z0-9]", "", stem(self.path))}

    @cached_property
    def words(self) -> list[str]:
        """The suffix; before it, where labels are called sub-01_T1w_dseg, that of their scan."""
        return [part for part in stem(self.path).split("_") if "-" not in part]

    @property
    def suffix(self) -> str:
        return "" if "-" in stem(self.path).split("_")[-1] else self.words[-1]

    @property
    def frame(self) -> tuple[str | None, ...]:
        return tuple(map(self.entities.get, _FRAME))

    @property
    def of_scan(self) -> dict[str, str]:
        return {key: value for key, value in self.entities.items() if key not in _OF_LABELS}

    @property
    def scan_name(self) -> str:
        """What labels' name says of their scan."""
        return "_".join([name_of(self.of_scan), *self.words[:-1]])

    def fits(self, selector: str) -> bool:
        """Does it have the suffix and entities of a selector such as T2w or acq-tse_T2w?"""
        parts = set(selector.lower().split("_"))
        own_suffix = self.suffix.lower() in parts or all("-" in part for part in parts)  # T1w_brain is no T1w
        return own_suffix and parts <= set(stem(self.path).lower().split("_"))

    def closest(self, others: Iterable["File"]) -> list["File"]:
        """Those of the same session that contradict none of its entities and share the most."""
        own = self.of_scan
        scores = {
            other: len(own.keys() & other.of_scan.keys())
            for other in others
            if other.frame == self.frame and all(own.get(k, v) == v for k, v in other.of_scan.items())
        }
        best = [other for other, score in scores.items() if score == max(scores.values())]
        return [other for other in best if other.of_scan == own] or best


def is_dataset(path: Path) -> bool:
    return path.is_dir() and any(_folders(path))


def anatomical_files(root: Path) -> list[File]:
    """Links that lead nowhere count too: they are files that DataLad has not fetched."""
    paths = (path for folder in _folders(root) for path in folder.glob("sub-*"))
    return [File(path) for path in sorted(paths) if extension(path) in (".nii", ".nii.gz")]


def scans_of(root: Path) -> list[File]:
    files = anatomical_files(root)
    return [f for f in files if f.suffix not in _NOT_SCANS and f.entities.get("part", "mag") == "mag"]


def by_frame(files: Iterable[File]) -> dict[tuple[str | None, ...], list[File]]:
    """The files of each session, in each space."""
    grouped = defaultdict(list)
    for file in files:
        grouped[file.frame].append(file)
    return grouped


def usual_first(suffixes: Iterable[str]) -> list[str]:
    return sorted(set(suffixes), key=lambda suffix: (suffix != "T1w", suffix != "T2w", suffix))


def _folders(root: Path) -> Iterator[Path]:
    """A participant's folder serves as a data set of one."""
    own = ("anat", "ses-*/anat") if root.absolute().name.startswith("sub-") else ()
    return (folder for place in (*PLACES, *own) for folder in root.glob(place))
