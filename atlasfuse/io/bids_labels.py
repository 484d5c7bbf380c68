"""The labels of a BIDS derivative, paired by their entities with scans (as atlases) or with other labels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote, urlparse

from atlasfuse.core.naming import from_names, numbered
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Source
from atlasfuse.errors import AtlasfuseError, GridError, log
from atlasfuse.io import bids
from atlasfuse.io.bids import File
from atlasfuse.io.cases import Entry, list_cases
from atlasfuse.io.label_tables import read_label_table
from atlasfuse.io.labels import read_mask
from atlasfuse.io.outputs import provenance_path, read_json
from atlasfuse.io.paths import extension, stem
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_header


class Labels:
    """Those of a derivative: for each scan a _dseg, or else a mask for each structure.

    A study stands for its one derivative that has labels and is not ours. Other folders hold a file a case.
    """

    def __init__(self, root: Path) -> None:
        self.is_bids = bids.is_dataset(root)
        self.root = _derivative(root) if self.is_bids else root
        self.groups: dict[Path, list[File]] = {}  # by their first file
        self._tables_in = cache(lambda folder: list(folder.glob("*dseg.tsv")))  # the root lists everybody
        self._names_in = cache(_read_names)
        by_scan = defaultdict(list)
        for file in _label_files(self.root) if self.is_bids else map(File, list_cases(root).values()):
            by_scan[file.scan_name if self.is_bids else file].append(file)
        for files in by_scan.values():
            files = [file for file in files if file.suffix == "dseg"] or files
            self.groups[files[0].path] = files
        self.files = [files[0] for files in self.groups.values()]

    def open(self, first: Path) -> Source[Segmentation]:
        """With the names of its dseg.tsv, or else of its provenance."""
        files = self.groups[first]
        if len(files) > 1 or ("label" in files[0].entities and files[0].suffix != "dseg"):
            return _open_masks(files)
        source, table = open_segmentation(first), self._table_file(files[0])
        names = self._names_in(table) if table else recorded_names(first)
        return with_names(replace(source, files=(*source.files, *filter(None, [table]))), names)

    def _table_file(self, file: File) -> Path | None:
        """By inheritance: the nearest whose entities are all the file's, and of those the fullest."""
        parts = stem(file.path).split("_")
        for folder in file.path.parents if self.is_bids and file.suffix == "dseg" else ():
            fitting = [t for t in self._tables_in(folder) if set(t.stem.split("_")) <= set(parts)]
            if fitting or folder == self.root:
                return max(fitting, key=lambda table: len(table.name), default=None)
        return None


def recorded_names(result: Path) -> dict[int, Structure]:
    """Those in the provenance of a result of ours."""
    with suppress(LookupError, TypeError, ValueError):
        rows = read_json(provenance_path(result))["structures"]
        return {int(row["label"]): Structure(str(row["name"])) for row in rows if row["name"]}
    return {}


def with_names(source: Source[Segmentation], names: Mapping[int, Structure]) -> Source[Segmentation]:
    """Names for a label map that has none of its own."""

    def read() -> Segmentation:
        found = source.read()
        return found if found.structures else replace(found, structures=names)

    return replace(source, read=read)


def _read_names(table: Path) -> Mapping[int, Structure]:
    return {value: own for value, own in read_label_table(table).items() if own.name != f"Label_{value}"}


def bids_atlases(path: Path) -> list[Entry]:
    """The channels are the contrasts that every atlas has on the grid of its labels."""
    labels = Labels(path)
    sources = [bids.by_frame(bids.scans_of(root)) for root in (labels.root, *_sources(labels.root))]
    found = {}
    for file in labels.files:
        near = (_scans_on_grid(file, source.get(file.frame, [])) for source in sources)
        found[file] = next(filter(None, near), {})
    if any(found.values()) and (lone := next((file for file in found if not found[file]), None)):
        raise AtlasfuseError(
            f"{lone.path} has no scan with its entities and on its grid. Add the scan, or remove the labels."
        )
    channels = bids.usual_first(set.intersection(*map(set, found.values())))
    if any(found.values()) and not channels:
        raise AtlasfuseError(f"the labels of {labels.root} share no contrast. List those of one in a CSV.")
    entries = []
    for file, scans in found.items():
        for first, *others in (scans[channel] for channel in channels):
            if others:
                raise AtlasfuseError(
                    f"{file.path} could be the labels of {first.path.name} or of {others[0].path.name}. "
                    "Give it that scan's entities."
                )
        images = tuple(scans[channel][0].path for channel in channels)
        opener = partial(labels.open, file.path)
        entries.append(Entry(file.scan_name, file.path, images, subject=file.entities["sub"], opener=opener))
    return entries


def paired(truths: Mapping[str, File], others: Iterable[File], problems: list[str]) -> dict[str, Path]:
    """The other files, each under the name of its truth, or else under its own."""
    others = list(others)
    near, found = bids.by_frame(others), {}
    for case, truth in truths.items():
        fitting = _drawn_on(truth, near.get(truth.frame, []))
        if len(fitting) > 1:
            fitting = _on_grid(truth, fitting) or fitting
        if len(fitting) == 1:
            found[case] = fitting[0].path
        elif fitting:
            problems.append(
                f"{truth.path} could go with {fitting[0].path} or {fitting[1].path.name}. "
                "Give it the entities of its scan."
            )
    taken = set(found.values())
    return {stem(file.path): file.path for file in others if file.path not in taken} | found


@dataclass(frozen=True)
class Pairs:
    """By case: the truths, each method's results and the scans; and what opens any of those labels."""

    truths: dict[str, Path]
    results: dict[str, dict[str, Path]]
    scans: dict[str, tuple[Path, ...]]
    opener: Callable[[Path], Path | Source[Segmentation]]


def pair_datasets(truth: Path, results: Mapping[str, Path], study: Path | None, problems: list[str]) -> Pairs:
    """Any of the folders may also be a plain one. `study` has the scans, if the truth's source does not."""
    true, sides = Labels(truth), {method: Labels(folder) for method, folder in results.items()}
    truths = {file.scan_name if true.is_bids else stem(file.path): file for file in true.files}
    listed = {method: paired(truths, side.files, problems) for method, side in sides.items()}
    scans: dict[str, tuple[Path, ...]] = {}
    sources = [study] if study else _sources(true.root)
    near = bids.by_frame(scan for source in sources for scan in bids.scans_of(source) if scan.path.exists())
    for case, file in truths.items():
        if found := _scans_on_grid(file, near.get(file.frame, [])):
            scans[case] = (found[bids.usual_first(found)[0]][0].path,)
    everyone = [true, *sides.values()]

    def opener(path: Path) -> Path | Source[Segmentation]:
        side = next(side for side in everyone if path in side.groups)
        return side.open(path) if extension(path) not in ("", ".dcm") else path

    return Pairs({case: file.path for case, file in truths.items()}, listed, scans, opener)


def _label_files(root: Path) -> list[File]:
    return [file for file in bids.anatomical_files(root) if file.suffix in bids.LABEL_SUFFIXES]


def is_ours(root: Path) -> bool:
    with suppress(LookupError, TypeError):
        return bool(read_json(root / bids.DESCRIPTION)["GeneratedBy"][0]["Name"] == "atlasfuse")
    return False


def _derivative(root: Path) -> Path:
    if _label_files(root):
        return root
    found = [each for each in sorted(root.glob("derivatives/*")) if _label_files(each)]
    if len(others := [each for each in found if not is_ours(each)]) == 1:
        log.info("Taking the labels of %s.", others[0])
        return others[0]
    remedy = f"Name {' or '.join(map(str, found))}" if found else "Name the derivative that has them"
    raise AtlasfuseError(f"{root} holds no labels such as sub-01/anat/sub-01_dseg.nii.gz. {remedy}.")


def _sources(root: Path) -> list[Path]:
    """The data sets that a derivative may come from: those that it links to, and the one that it lies in."""
    description, links = read_json(root / bids.DESCRIPTION), []
    with suppress(AttributeError, TypeError):
        links += description.get("DatasetLinks", {}).values()
        links += [source.get("URL") for source in description.get("SourceDatasets", ())]
    places = [urlparse(link) for link in links if isinstance(link, str)]
    linked = [root / unquote(place.path) for place in places if place.scheme in ("", "file")]
    above = [up.parent for path in (root, root.resolve()) for up in path.parents if up.name == "derivatives"]
    return [
        path for path in (*linked, *above[:1], root / "sourcedata/raw", root / "sourcedata") if path.is_dir()
    ]


def _drawn_on(labels: File, files: Sequence[File]) -> list[File]:
    """sub-01_T2w_dseg goes with the T2w, or with its result, if there is one."""
    hinted = [file for file in files if set(labels.words[:-1]) & set(file.words)]
    return labels.closest(hinted or files)


def _scans_on_grid(labels: File, scans: Sequence[File]) -> dict[str, list[File]]:
    """By suffix."""
    on_grid = _on_grid(labels, scans)
    found = {
        s: labels.closest(scan for scan in on_grid if scan.suffix == s) for s in {f.suffix for f in scans}
    }
    return {suffix: files for suffix, files in found.items() if files}


def _on_grid(labels: File, files: Sequence[File]) -> list[File]:
    def fits(file: File) -> bool:
        try:
            open_header(labels.path).grid.check_on(open_header(file.path).grid, str(labels.path))
        except AtlasfuseError as error:
            return not isinstance(error, GridError)  # a damaged file is reported when it is opened
        return True

    return list(filter(fits, files))


def _open_masks(files: Sequence[File]) -> Source[Segmentation]:
    """sub-01_hemi-L_label-Hippocampus_mask is Hippocampus_L."""
    names = ["_".join(filter(None, map(file.entities.get, ("label", "hemi")))) for file in files]
    if len(files) > 1 and (files[0].suffix == "dseg" or len(set(names)) < len(names)):
        raise AtlasfuseError(
            f"{files[0].path} and {files[1].path.name} are two sets of labels for one scan. Keep one in the "
            "derivative, or name the files themselves."
        )
    kept = {name: open_header(file.path) for name, file in zip(names, files, strict=True) if name}
    headers, values = list(kept.values()), numbered(list(kept))
    grid = headers[0].grid
    for header in headers:
        header.grid.check_on(grid, str(header.path), str(headers[0].path))

    def read() -> Segmentation:
        structures = dict(zip(values, map(Structure, kept), strict=True))
        return from_names(grid, map(read_mask, headers, values), structures)

    return Source(str(headers[0].path), grid, read, tuple(header.path for header in headers))
