from pathlib import Path
from typing import Any

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.evaluate import folders_option, outputs_option
from atlasfuse.cli.options import naming_options, selection_options, take
from atlasfuse.runtime.workers import Workers


@command
@click.argument("labels", type=PATH, nargs=-1, required=True)
@outputs_option(
    "A .csv or .tsv in place of CSV on the terminal, or .html for the cohort page; may be repeated."
)
@folders_option
@naming_options
@selection_options
def volumes(
    labels: tuple[Path, ...], outputs: tuple[Path, ...], folders: str, workers: Workers, **options: Any
) -> None:
    """Make a table of volumes in ml, with a row for each scan and a column for each structure.

    LABELS are folders of results, other folders of labels, or files. A scan that failed has a blank row.

    \b
    Example:
      atlasfuse volumes labels/ -o volumes.csv
    """
    from atlasfuse.io.tables import format_table
    from atlasfuse.jobs.evaluate.scoring import Scoring
    from atlasfuse.jobs.volumes.run import check_complete, measure_volumes, volume_table

    study = measure_volumes(labels, folders, take(Scoring, options), outputs, workers)
    if not outputs:
        click.echo(format_table(*volume_table(study)), nl=False)
    check_complete(study)
