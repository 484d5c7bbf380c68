"""The synthetic sample case: writing one, and running the whole job on the one that is bundled."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from atlasfuse.catalog import Recipe
from atlasfuse.errors import log
from atlasfuse.io.outputs import check_kind, check_outputs
from atlasfuse.io.ownership import check_replaceable, owned
from atlasfuse.io.tables import write_table
from atlasfuse.io.volumes import write_volume
from atlasfuse.jobs.evaluate.run import Scoring, evaluate_files
from atlasfuse.jobs.fuse import fuse_files
from atlasfuse.jobs.phantom import phantom, phantom_grid, phantom_structures
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.report.tables import rows_table
from atlasfuse.runtime.workers import Workers


def run_demo(folder: Path, workers: Workers, force: bool = False) -> str:
    """Returns what to tell the user."""
    package = Path(__file__).parents[1]
    bundled = next(path for root in (package, package.parent) if (path := root / "sample_data").is_dir())
    sample, labels, report = folder / "sample", folder / "labels.nii.gz", folder / "report.html"
    target, names = sample / "target.nii.gz", sample / "label_names.csv"
    check_outputs([], [], folders=[sample], force=force)
    check_kind(sample, "an atlas set")
    for path in sample, labels:
        check_replaceable(path, force)
    with owned(sample, force) as copy:
        for file in filter(Path.is_file, bundled.rglob("*")):
            (copy / file.parent.relative_to(bundled)).mkdir(exist_ok=True)
            shutil.copyfile(file, copy / file.relative_to(bundled))

    def announce(*words: object) -> None:
        log.info("$ atlasfuse %s", shlex.join(map(str, words)))

    announce("fuse", "--target", target, "--atlases", sample, "--label-table", names, "-o", labels)
    request = Request([target], sample, label_table=names)
    fuse_files(request, Recipe(), OutputPaths(labels, force=force), workers)
    truth, outputs = sample / "truth.nii.gz", [folder / "scores.csv", report]
    announce(
        "evaluate", labels, truth, "--target", target, "--label-table", names, "-o", outputs[0], "-o", report
    )
    cohort = evaluate_files([labels], truth, target, "auto", Scoring(label_table=names), outputs, workers)
    return f"{rows_table(cohort, cohort.rows())}\n\nThe data are synthetic. Open the report: {report}"


def write_phantom_case(
    folder: Path,
    shape: Sequence[int],
    spacing: Sequence[float] | None,
    atlases: int,
    structures: int,
    seed: int,
    workers: Workers,
) -> None:
    """Write images/, labels/, label_names.csv, target.nii.gz and, last, truth.nii.gz."""
    grid = phantom_grid(shape, spacing)
    names = [(f"images/synthetic_{i:02}", f"labels/synthetic_{i:02}") for i in range(1, atlases + 1)]

    def write(subject: int) -> None:
        volumes = phantom(grid, 1000 * seed + subject, structures)
        for name, volume in zip([("target", "truth"), *names][subject], volumes, strict=True):
            write_volume(folder / f"{name}.nii.gz", volume)

    workers.map(write, range(1, atlases + 1), "Making atlases")
    rows = [{"label": label, "name": s.name} for label, s in phantom_structures(structures).items()]
    write_table(folder / "label_names.csv", ["label", "name"], rows)
    write(0)


def write_sample() -> None:
    """Make sample_data/ anew, from the root of the checkout."""
    write_phantom_case(Path("sample_data"), (64, 72, 40), (2.75, 2.75, 3.25), 8, 5, 0, Workers())
