"""What `volumes` is given: results as their folders record them, and other labels as they measure."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from atlasfuse.core.naming import described
from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Source
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.runs import structure_runs, voxel_count
from atlasfuse.io.bids import is_dataset
from atlasfuse.io.bids_labels import Labels
from atlasfuse.io.cases import folder_entries, holds_one_case, list_cases, role_folders
from atlasfuse.io.exports import exported_entries
from atlasfuse.io.manifests import distinct_names
from atlasfuse.io.outputs import provenance_path
from atlasfuse.io.paths import holds_dicom, stem, volume_files
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.batch.results import Outcome, list_results
from atlasfuse.report.findings import some
from atlasfuse.runtime.workers import Workers

UNREADABLE = "unreadable"


class _Other(NamedTuple):
    """Labels that no provenance file speaks for."""

    name: str
    labels: Path
    images: tuple[Path, ...] = ()
    opener: Callable[[], Source[Segmentation]] | None = None


def list_outcomes(paths: Sequence[Path], folders: str, workers: Workers) -> list[Outcome]:
    """In the order given. Cases of one name, as in p1/labels.nii and p2/labels.nii, get longer names."""
    results = functools.cache(lambda folder: {each.name: each for each in list_results(folder)})
    found = [pair for path in dict.fromkeys(paths) for pair in _listed(path, folders, results)]
    outcomes = workers.map(lambda pair: _outcome(pair[1]), found, "Measuring")
    uses = Counter(each.name for each in outcomes)
    repeated = [index for index, each in enumerate(outcomes) if uses[each.name] > 1]
    taken = [name for name, count in uses.items() if count == 1]
    for index, name in zip(repeated, distinct_names([found[i][0] for i in repeated], taken), strict=True):
        outcomes[index] = replace(outcomes[index], name=name)
    return outcomes


def _listed(
    path: Path, folders: str, results: Callable[[Path], Mapping[str, Outcome]]
) -> Iterator[tuple[Path, Outcome | _Other]]:
    """Each case, with a path that tells it from others of its name."""
    if not path.exists():
        raise AtlasfuseError(f"{path} does not exist. Check the path.")
    cases: Sequence[Outcome | _Other] = []
    if path.is_dir() and folders != "masks":
        cases = [*results(path).values()]
        if not cases and not provenance_path(path).exists():
            cases = _others(path, folders)
        elif cases and (others := _strangers(path, results(path))):
            log.warning("In %s, these are no results and are left out: %s.", path, some(others))
    yield from ((path / case.name, case) for case in cases)
    if not cases:
        own = results(path.parent).get(stem(path)) if provenance_path(path).exists() else None
        yield path, own if own and own.labels in (path, None) else _Other(stem(path), path)


def _strangers(folder: Path, results: Mapping[str, Outcome]) -> list[str]:
    """Such as labels that were drawn for further scans. Maps are named after their results."""
    files = (file for file in volume_files(folder) if stem(file) not in results)
    return [file.name for file in files if not stem(file).endswith(("_uncertainty", "_contours"))]


def _others(folder: Path, folders: str) -> list[_Other]:
    """The cases of a BIDS derivative, an export, an atlas set or a plain folder. None if it is one case."""
    if is_dataset(folder):
        labels = Labels(folder)
        return [_Other(f.scan_name, f.path, (), functools.partial(labels.open, f.path)) for f in labels.files]
    if entries := folder_entries(folder) if "labels" in role_folders(folder) else exported_entries(folder):
        return [_Other(entry.name, entry.labels, entry.images, entry.opener) for entry in entries]
    if not (cases := list_cases(folder)) and not holds_dicom(folder):
        raise AtlasfuseError(f"{folder} holds no labels. Give the output folder of batch, or label files.")
    return [] if folders == "auto" and holds_one_case(folder) else [_Other(*case) for case in cases.items()]


def _outcome(case: Outcome | _Other) -> Outcome:
    if isinstance(case, Outcome):
        return case
    try:
        grid = open_image(case.images[0]).grid if case.images else None
        labels = (case.opener() if case.opener else open_segmentation(case.labels, reference=grid)).read()
    except AtlasfuseError as error:
        return Outcome(case.name, UNREADABLE, str(error))
    names = described(labels)
    rows = [  # a name without a voxel was never contoured, and gets none
        {
            "label": label,
            "name": names[label].name,
            "volume_ml": voxel_count(runs) * labels.grid.voxel_ml,
            "by_value": not labels.named,
        }
        for label, runs in structure_runs(labels, labels.grid).items()
    ]
    return Outcome(case.name, "measured", "", case.images, case.labels, structures=rows)
