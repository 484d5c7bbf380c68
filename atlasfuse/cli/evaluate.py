from pathlib import Path
from typing import Any

import click

from atlasfuse.cli.common import PATH, Decorator, combined, command
from atlasfuse.cli.options import naming_options, selection_options, take
from atlasfuse.errors import log
from atlasfuse.evaluate.columns import CONVENTIONS, DEFAULT_TOLERANCE
from atlasfuse.runtime.workers import Workers

folders_option = click.option(
    "--folders",
    type=click.Choice(["auto", "cases", "masks"], case_sensitive=False),
    default="auto",
    help="Whether a folder's files are cases or the masks of one case.  [default: told from the files]",
)


def outputs_option(text: str) -> Decorator:
    return click.option("-o", "--output", "outputs", type=PATH, multiple=True, metavar="FILE", help=text)


scoring_options = combined(
    click.option(
        "--convention",
        type=click.Choice(list(CONVENTIONS), case_sensitive=False),
        default="deepmind",
        show_default=True,
        help="Whose definition of the surface distances.",
    ),
    click.option(
        "--tolerance",
        type=float,
        metavar="MM",
        help=f"For surface Dice and added path length.  [default: {DEFAULT_TOLERANCE:g} for a person]",
    ),
    click.option(
        "--criteria",
        type=PATH,
        metavar="CSV",
        help="Each structure's tolerance and limits, in columns such as structure,tolerance,dice,hd95.",
    ),
    naming_options,
    selection_options,
)


@command
@click.argument("results", type=PATH, nargs=-1, required=True, metavar="RESULT...")
@click.argument("truth", type=PATH)
@outputs_option("A .csv, .json or .html in place of the table on the terminal; repeat for several.")
@click.option("--target", type=PATH, metavar="IMAGE", help="The scan, or a folder of them, for the pictures.")
@folders_option
@scoring_options
def evaluate(
    results: tuple[Path, ...],
    truth: Path,
    outputs: tuple[Path, ...],
    target: Path | None,
    folders: str,
    workers: Workers,
    **options: Any,
) -> None:
    """Measure segmentations against their truth.

    RESULT and TRUTH are two files, two folders of cases paired by name, or two folders of one mask per
    structure. Several results are compared by paired tests.

    \b
    Examples:
      atlasfuse evaluate labels.nii.gz truth.nii.gz
      atlasfuse evaluate jlf/ lwv/ truth/ --target images/ -o scores.csv -o report.html
    """
    from atlasfuse.jobs.evaluate.run import check_complete, evaluate_files
    from atlasfuse.jobs.evaluate.scoring import Scoring
    from atlasfuse.report.tables import agreement_table, rows_table, summary_table, summary_text

    cohort = evaluate_files(results, truth, target, folders, take(Scoring, options), outputs, workers)
    if outputs:
        log.info("%s", summary_text(cohort))
    else:
        by_structure = [summary_table(cohort, list(cohort.structures))] if len(cohort.cases) > 1 else []
        by_structure += [agreement_table(cohort)] if cohort.agreements else []
        parts = rows_table(cohort, cohort.rows()), *by_structure, summary_text(cohort)
        click.echo("\n\n".join(map(str, parts)))
    check_complete(cohort)
