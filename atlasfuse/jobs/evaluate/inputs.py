"""Which result goes with which truth: files, folders of cases, or folders of masks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.volume import Source, Volume
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.io.atlas_sets import list_targets
from atlasfuse.io.bids import is_dataset
from atlasfuse.io.bids_labels import pair_datasets
from atlasfuse.io.cases import holds_one_case, list_cases, role_folders
from atlasfuse.io.exports import exported_entries
from atlasfuse.io.outputs import provenance_path
from atlasfuse.io.paths import stem
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.batch.records import records
from atlasfuse.jobs.batch.results import list_results
from atlasfuse.jobs.evaluate.scoring import Side, open_result, open_truth
from atlasfuse.quality.headers import check_sides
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
    warnings: list[str] = field(default_factory=list)
    opener: Callable[[Path], Side] = Path  # for labels that are more than their file

    def add(self, case: str, truth: Path, results: Mapping[str, Path], target: Path | None) -> None:
        self.files += filter(None, (truth, *results.values(), target))
        ours = [provenance_path(path).exists() for path in (truth, *results.values())]
        if results and ours[0] and not any(ours[1:]):
            log.warning("The truth is a result of atlasfuse, and the result is not. Is the truth given last?")
        image = self._attempt(lambda: open_image(target)) if target else None
        grid = image.grid if image else None
        true = self._attempt(lambda: open_truth(self.opener(truth), results.values(), grid))
        if true is None:
            return
        if image:
            image = self._attempt(partial(_on_grid, image, true))
        tried = {m: self._attempt(partial(self._result, path, true)) for m, path in results.items()}
        opened = {method: source for method, source in tried.items() if source}
        check_sides([true, *opened.values()])
        self.trials.append(Trial(case, true, opened, image))

    def _result(self, path: Path, truth: Source[Segmentation]) -> Source[Segmentation]:
        return open_result(self.opener(path), truth)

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
    is_study = any(map(is_dataset, (*results, truth)))
    among_cases = not all_folders and truth.is_dir() and folders == "auto" and stems[0] in list_cases(truth)
    if (is_study and not all_folders) or (among_cases and not holds_one_case(truth)):
        raise UsageError("a file cannot be compared with a folder of cases. Give two files, or two folders.")
    if is_study:
        study = target if target and is_dataset(target) else None
        pairs = pair_datasets(truth, named, study, pairing.problems)
        images = list_targets(target, names=pairs.truths) if target and not study else pairs.scans
        pairing.opener = pairs.opener
        return _add_cases(pairing, pairs.truths, pairs.results, named, images, target)
    truth = role_folders(truth).get("labels", truth) if all_folders else truth  # of a set
    exported = {entry.name: entry for entry in exported_entries(truth)} if all_folders else {}
    one_case = folders == "masks" or not all_folders
    if folders == "auto" and all_folders:
        one_patient = len(exported) == 1 and not exported.keys() & list_cases(results[0]).keys()
        one_case = one_patient if exported else holds_one_case(truth)
    if one_case:
        pairing.add(stem(results[0] if len(results) == 1 else truth), truth, named, target)
        return pairing
    truths = {name: entry.labels for name, entry in exported.items()} or list_cases(truth)
    listed = {method: list_cases(folder) for method, folder in named.items()}
    if not truths:
        raise AtlasfuseError(f"{truth} holds no label files. Give the folder that has one for each case.")
    scans = {name: entry.images for name, entry in exported.items()}
    images = list_targets(target, names=truths) if target else scans
    return _add_cases(pairing, truths, listed, named, images, target)


def _add_cases(
    pairing: Pairing,
    truths: Mapping[str, Path],
    listed: Mapping[str, Mapping[str, Path]],
    named: Mapping[str, Path],
    images: Mapping[str, Sequence[Path]],
    target: Path | None,
) -> Pairing:
    valid, unlabelled = {}, set()
    for method, cases in listed.items():
        pairing.files += cases.values()
        made, lapsed = _batch_results(named[method])
        valid[method] = {case: path for case, path in cases.items() if stem(path) not in lapsed}
        for case in (case for case in truths if case not in valid[method]):
            cause = lapsed.get(stem(cases[case]) if case in cases else case)
            remedy = f": {cause}" if cause else ". Give both the same name."
            pairing.problems.append(f"{truths[case]} has no result in {named[method]}{remedy}")
        unlabelled |= {case for case, path in cases.items() if made is None or path in made} - truths.keys()
    if unlabelled:
        pairing.notes.append(f"Without a truth, and left out: {some(sorted(unlabelled))}.")
    if target and (unseen := [case for case in truths if case not in images]):
        log.warning("%s has no image for %s, whose contours are drawn on black.", target, some(unseen))
    for case, path in truths.items():
        found = {method: cases[case] for method, cases in valid.items() if case in cases}
        pairing.add(case, path, found, images[case][0] if case in images else None)
    return pairing


def _batch_results(folder: Path) -> tuple[set[Path] | None, dict[str, str]]:
    """A batch's valid labels, or None for another folder; and by name, why others must not be scored."""
    if not (states := {record.name: record.read() for record in records(folder)}):
        return None, {}
    outcomes = list_results(folder)
    lapsed = {
        name: each.message
        for each in outcomes
        if any(map(states.get(each.name, {}).get, ("lapsed", "error", "pending")))
        for name in (each.name, stem(Path(states[each.name].get("output", each.name))))
    }
    return {each.labels for each in outcomes if each.labels}, lapsed


def _on_grid(source: Source, truth: Source[Segmentation]) -> Source:
    source.grid.check_on(truth.grid, source.name, truth.name)
    return source
