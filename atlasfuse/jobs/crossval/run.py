"""`crossval`: segments every fold with every method, keeps the results to resume from, and ranks them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from atlasfuse.catalog import Recipe
from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.evaluate.cohort import Cohort
from atlasfuse.evaluate.contest import LABELS_ONLY, WITH_IMAGES, Contest
from atlasfuse.io.outputs import check_outputs, provenance_path, read_json
from atlasfuse.io.ownership import owned, state_of
from atlasfuse.io.segmentations import open_segmentation, write_segmentation
from atlasfuse.jobs.crossval.folds import Fold, Folds, open_folds
from atlasfuse.jobs.evaluate.inputs import Pairing, Trial
from atlasfuse.jobs.evaluate.run import Scoring, measure_cohort, save
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.resume import Digests
from atlasfuse.jobs.save import describe
from atlasfuse.jobs.spread import Cases, spread
from atlasfuse.pipeline.prepare import needs
from atlasfuse.pipeline.run import Job, run
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers

REPORTS = "results.csv", "results.json", "report.html"
_EXTENSIONS = ".nii.gz", ".seg.nrrd"  # for structures that are known by value, and by name
_Segmented = tuple[dict[str, Path], list[str]]  # each method's result, and the problems


def cross_validate(
    atlases: Path,
    methods: Sequence[str],
    settings: Mapping[str, Any],
    register: bool | None,
    scoring: Scoring,
    output: Path,
    workers: Workers,
    force: bool = False,
    mirror: bool = False,
) -> tuple[Cohort, str]:
    """Returns the measurements and the command line of the best method."""
    found = open_folds(atlases)
    imaged = any(fold.inputs.target and fold.inputs.atlases[0].images for fold in found.folds)
    contest = Contest.parse(methods or (WITH_IMAGES if imaged else LABELS_ONLY), **settings)
    for method, recipe in contest.recipes.items():
        if recipe.images != "none" and not any(fold.inputs.target for fold in found.folds):
            raise UsageError(f"{atlases} has no images, which {method} needs. Try {', '.join(LABELS_ONLY)}.")
    if mirror and register is False:
        raise UsageError("--mirror is for registration. Leave out --no-register.")
    register = mirror or register
    if register is None and not found.aligned:
        log.info("The images are not on one grid, so they are registered; --no-register says otherwise.")
    elif register is None and imaged and found.leave_one_out:
        log.info("The images are on one grid, and taken as registered. If they are not, give --register.")
    register = not found.aligned if register is None else register
    alignment = Alignment(output, mirror=mirror) if register else None
    runner = _Runner(contest.recipes, scoring, alignment, output, force)
    reports = [output / name for name in REPORTS]
    ours = force or (output / "segmentations").is_dir() or "command" in read_json(output / "results.json")
    for path in (path for path in reports if path.exists() and not ours):
        raise AtlasfuseError(f"{path} was not written by crossval, and would be lost. Choose another folder.")
    sources = [source for fold in found.folds for source in (fold.truth, *fold.inputs.sources())]
    files = {atlases, *scoring.files, *(file for source in sources for file in source.files)}
    labels = [
        path for fold in found.folds for method in contest.recipes for path in runner.paths(fold, method)
    ]
    check_outputs([*reports, *labels], files)

    pairing = Pairing(list(contest.recipes), problems=list(found.problems))
    segmented = spread(runner.cases(found), partial(runner.reopened, atlases), workers)
    for (results, problems), fold in zip(segmented, found.folds, strict=True):
        pairing.problems += problems
        opened = {
            method: open_segmentation(results[method]) for method in contest.recipes if method in results
        }
        pairing.trials.append(Trial(fold.case, fold.truth, opened, next(iter(fold.inputs.target), None)))
    cohort = measure_cohort(pairing, scoring, workers)
    best, *others = cohort.ranking
    subjects = {**cohort.subjects, **{fold.case: fold.subject for fold in found.folds if fold.subject}}
    cohort = replace(cohort, subjects=subjects, pairs=contest.pairs or [(best, other) for other in others])
    command = _command(contest.recipes[best], atlases, found, alignment, scoring)
    described = {method: recipe.describe() for method, recipe in contest.recipes.items()}
    cohort = save(cohort, pairing.trials, scoring, reports, workers, methods=described, command=command)
    return cohort, command


def _command(
    recipe: Recipe, atlases: Path, found: Folds, alignment: Alignment | None, scoring: Scoring
) -> str:
    inputs = found.folds[0].inputs
    words = ["atlasfuse", "segment" if alignment else "fuse", *["--target", "IMAGE"] * len(inputs.target)]
    words += ["--atlases", str(atlases) if found.leave_one_out else "SET", *recipe.arguments()]
    words += ["--mirror"] if alignment and alignment.mirror else []
    for flag, path in ("--label-table", scoring.label_table), ("--aliases", scoring.aliases):
        words += [flag, str(path)] if path else []
    for flag, entries in ("--structures", scoring.structures), ("--skip", scoring.skip):
        words += [word for entry in entries for word in (flag, str(entry))]
    return shlex.join([*words, "-o", "LABELS"])


@dataclass(frozen=True)
class _Runner:
    recipes: Mapping[str, Recipe]
    scoring: Scoring
    alignment: Alignment | None
    output: Path
    force: bool
    digests: Digests = field(default_factory=Digests)

    def paths(self, fold: Fold, method: str) -> list[Path]:
        """Where a result may lie."""
        folder = self.output / "segmentations" / method.replace(":", ",")
        return [folder / f"{fold.case}{extension}" for extension in _EXTENSIONS]

    def cases(self, found: Folds) -> Cases[_Segmented]:
        def segment(number: int, fold: Fold, workers: Workers) -> _Segmented:
            log.info("%s (%d of %d)", fold.case, number, len(found.folds))
            problems: list[str] = []
            return dict(self._segment(fold, problems, workers)), problems

        return [
            (
                repr([fold.case, *(atlas.name for atlas in fold.inputs.atlases)]),
                partial(segment, number, fold),
            )
            for number, fold in enumerate(found.folds, 1)
        ]

    def reopened(self, atlases: Path) -> Cases[_Segmented]:
        return self.cases(open_folds(atlases))

    def _segment(self, fold: Fold, problems: list[str], workers: Workers) -> Iterator[tuple[str, Path]]:
        """Each method's result, which is computed unless an earlier run left it. Failures join `problems`."""
        keys = {method: self._key(fold, recipe) for method, recipe in self.recipes.items()}
        kept = {method: path for method in keys if (path := self._kept(fold, method, keys[method]))}
        yield from kept.items()
        if len(kept) == len(keys):
            return
        table, aliases = self.scoring.naming
        inputs = replace(fold.inputs, table=table, aliases=aliases, selection=self.scoring.selection)
        listed = Request(label_table=self.scoring.label_table, aliases=self.scoring.aliases).describe(inputs)
        job = Job(inputs, workers, self.alignment)
        with _noted(problems, fold.case):
            fold.truth.grid.check_on(inputs.reference.grid, fold.truth.name, inputs.reference.name)
            for method in sorted(keys.keys() - kept, key=lambda m: (needs(inputs, self.recipes[m]), m)):
                with _noted(problems, f"{fold.case}, {method}"):
                    result = run(job, self.recipes[method], force=True)  # a failure counts in the ranking
                    if result.misfit:
                        log.warning("The other atlases do not fit %s: %s.", fold.case, result.misfit)
                    path = self.paths(fold, method)[result.prepared.named]
                    provenance = describe(result, listed) | {"resume": keys[method]}
                    with owned(path, self.force, provenance) as temporary:
                        write_segmentation(temporary, result.segmentation)
                    yield method, path

    def _key(self, fold: Fold, recipe: Recipe) -> str:
        others = replace(fold.inputs, atlases=[]).sources()
        files = [*(source.files for source in others), [self.scoring.label_table, self.scoring.aliases]]
        atlases = self.digests.of_atlases(fold.inputs.atlases)
        return self.digests.key(recipe, self.alignment, atlases, files, self.scoring.selection)

    def _kept(self, fold: Fold, method: str, key: str) -> Path | None:
        for path in self.paths(fold, method):
            if read_json(provenance_path(path)).get("resume") == key and state_of(path) == "ours":
                return path
        return None


@contextmanager
def _noted(problems: list[str], where: str) -> Iterator[None]:
    """One bad case does not stop the others."""
    try:
        yield
    except AtlasfuseError as error:
        problems.append(f"{where}: {error}")
