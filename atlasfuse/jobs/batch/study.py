"""A BIDS study as the targets of a batch: which scans, and which of a session's is which channel."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from atlasfuse.core.structures import Atlas
from atlasfuse.core.volume import Array, Source, Volume
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io import bids
from atlasfuse.io.bids import File
from atlasfuse.io.outputs import read_json
from atlasfuse.io.paths import stem
from atlasfuse.io.volumes import open_image
from atlasfuse.report.findings import some

_CONTRASTS = {
    **dict.fromkeys(("t1", "t1w", "mprage"), "T1w"),
    **dict.fromkeys(("t2", "t2w", "tse"), "T2w"),
    **dict.fromkeys(("pd", "pdw"), "PDw"),
    "flair": "FLAIR",
}
_SAMPLE = 3  # scans of each contrast whose intensities are compared
_CLEAR = 3  # times nearer than the next must the best match of intensities be


@dataclass(frozen=True)
class Filters:
    """Each is an option of `batch`, whose values may also be separated by commas."""

    participant: Sequence[str] = ()
    session: Sequence[str] = ()
    suffix: Sequence[str] = ()


@dataclass(frozen=True)
class Listing:
    """The targets of a batch, by name."""

    targets: dict[str, tuple[Path, ...]]
    registered: bool = False  # are the atlases on the targets already?
    sets: dict[str, Path] = field(default_factory=dict)  # of targets that have their own atlases
    problems: dict[str, str] = field(default_factory=dict)  # where channels are missing or in doubt
    channels: tuple[int, ...] | None = None  # of the atlases, in the order of the targets'


def read_study(root: Path, filters: Filters, atlases: Sequence[Atlas], atlas_set: Path | None) -> Listing:
    """A target for each scan of the first channel, and so for each run."""
    scans = bids.scans_of(root)
    if not scans:
        raise AtlasfuseError(f"{root} holds no scans such as sub-01/anat/sub-01_T1w.nii.gz. Give the study.")
    if "space-" not in "".join(filters.suffix):  # a template's copy of a scan has the template's volumes
        native = {scan.frame[:2] for scan in scans if "space" not in scan.entities}
        scans = [scan for scan in scans if "space" not in scan.entities or scan.frame[:2] not in native]
    # Decided on the whole study, so that a rerun of one participant decides alike.
    selectors = _selectors(root, scans, _words(filters.suffix), atlases, atlas_set)
    for key, option, wanted in (
        ("sub", "participant", filters.participant),
        ("ses", "session", filters.session),
    ):
        if labels := {word.removeprefix(f"{key}-") for word in _words(wanted)}:
            scans = [scan for scan in scans if scan.entities.get(key) in labels]
            if absent := sorted(labels - {scan.entities[key] for scan in scans}):
                raise AtlasfuseError(f"{root} has no scan of {key}-{absent[0]}. Check --{option}.")
    study, without = Listing({}, channels=tuple(selectors)), []
    for session in bids.by_frame(scans).values():
        choices = {each: [scan for scan in session if scan.fits(each)] for each in selectors.values()}
        leading = next(filter(None, choices.values()), [])
        without += [] if leading else [bids.name_of(session[0].of_scan)]
        for first in leading:
            _add(study, first, choices)
    wanted = " or ".join(selectors.values())
    if not study.targets:
        raise AtlasfuseError(f"the chosen sessions of {root} have no {wanted} scan. Check the filters.")
    if without:
        log.warning(
            "%d session(s) have no %s scan and are left out: %s.", len(without), wanted, some(without)
        )
    return study


def _add(study: Listing, first: File, choices: dict[str, list[File]]) -> None:
    name, files = stem(first.path), []
    if name in study.targets:
        study.problems[name] = f"{study.targets[name][0]} and {first.path} have one name. Remove one."
    for selector, scans in choices.items():
        fitting = [first] if first in scans else scans if len(scans) == 1 else first.closest(scans)
        files += [file.path for file in fitting[:1]]
        if not scans:
            study.problems[name] = f"its session has no {selector} scan, which the atlases have. Add one."
        elif len(fitting) != 1:
            study.problems[name] = (
                f"its {selector} could be {' or '.join(file.path.name for file in fitting or scans)}. "
                f"Choose with --suffix, as in acq-NAME_{selector} or run-1_{selector}."
            )
    study.targets[name] = tuple(files)


def _selectors(
    root: Path, scans: Sequence[File], given: Sequence[str], atlases: Sequence[Atlas], atlas_set: Path | None
) -> dict[int, str]:
    """What picks a session's scan for each channel of the atlases that is used."""
    present = bids.usual_first(scan.suffix for scan in scans)
    has = f"{root} has {', '.join(present)}"
    for selector in given:
        if not any(scan.fits(selector) for scan in scans):
            raise AtlasfuseError(f"no scan fits --suffix {selector}: {has}.")
    count = max(1, len(atlases[0].images))
    named = _named_channels(atlases, atlas_set, present)
    if given:
        suffixes, lower = [each.split("_")[-1].lower() for each in given], [each.lower() for each in named]
        if len(set(suffixes)) == len(given) and set(suffixes) <= set(lower):
            return dict(sorted(zip(map(lower.index, suffixes), given, strict=True)))
        if len(given) != count:
            raise UsageError(f"--suffix names {len(given)} channel(s), and the atlases have {count}.")
        return dict(enumerate(given))
    if chosen := {index: suffix for index, suffix in enumerate(named) if suffix in present}:
        if absent := [suffix for suffix in named if suffix not in present]:
            log.warning("The atlases' %s is not used, because %s only.", " and ".join(absent), has)
        return chosen
    if len(present) == count == 1:
        return {0: present[0]}
    if guess := _by_intensities(scans, present, atlases) or ["T1w"] * (count == 1 and "T1w" in present):
        log.warning("Taking the atlases' images for %s; --suffix says otherwise.", ", then ".join(guess))
        return dict(enumerate(guess))
    raise UsageError(
        f"the atlases do not say what their {count} channel(s) are, and {has}. "
        "Give --suffix for each channel, in the atlases' order."
    )


def _named_channels(atlases: Sequence[Atlas], atlas_set: Path | None, present: Sequence[str]) -> list[str]:
    """The suffix of each channel, by nnU-Net's dataset.json or the files' names. Empty unless all have."""
    known = _CONTRASTS | {suffix.lower(): suffix for suffix in present}
    described = read_json(atlas_set / "dataset.json") if atlas_set else {}
    titles = described.get("channel_names") or described.get("modality")
    suffixes = []
    for index, images in enumerate(zip(*(atlas.images for atlas in atlases), strict=True)):
        names = [stem(Path(image.name)) for image in images]
        names = [str(titles.get(str(index)))] if isinstance(titles, dict) else names
        words = set.intersection(*({*re.split(r"[^a-z0-9]+", name.lower())} for name in names))
        suffixes.append({known[word] for word in words & known.keys()})
    clear = all(len(own) == 1 for own in suffixes) and len(set().union(*suffixes)) == len(suffixes)
    return [own.pop() for own in suffixes] if clear else []


def _by_intensities(scans: Sequence[File], present: Sequence[str], atlases: Sequence[Atlas]) -> list[str]:
    """The suffixes whose histograms are those of the atlases' channels, if that is clear."""
    channels = [_histogram(images) for images in zip(*(a.images for a in atlases[:_SAMPLE]), strict=True)]
    if not channels or len(channels) > len(present):
        return []
    histograms = {}
    for suffix in present:
        with suppress(AtlasfuseError):
            paths = [scan.path for scan in scans if scan.suffix == suffix]
            histograms[suffix] = _histogram(map(open_image, paths[:_SAMPLE]))
    costs = sorted(
        (sum(np.abs(histograms[s] - own).sum() for s, own in zip(order, channels, strict=True)), order)
        for order in itertools.permutations(histograms, len(channels))
    )
    return list(costs[0][1]) if len(costs) > 1 and _CLEAR * costs[0][0] < costs[1][0] else []


def _histogram(images: Iterable[Source[Volume]]) -> Array:
    """Quantiles on a scale from the darkest to the brightest, whatever the scanner's units."""
    quantiles = np.array([np.nanquantile(each.read().array, np.linspace(0.02, 0.98, 25)) for each in images])
    quantiles -= quantiles[:, :1]
    return (quantiles / np.maximum(quantiles[:, -1:], 1e-30)).mean(0)


def _words(options: Iterable[str]) -> list[str]:
    return [word for option in options for word in re.split(r"[,\s]+", option) if word]
