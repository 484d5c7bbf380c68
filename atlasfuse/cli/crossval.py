from pathlib import Path
from typing import Any

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.evaluate import scoring_options
from atlasfuse.cli.options import force_option, setting_options, take
from atlasfuse.cli.register import mirror_option
from atlasfuse.runtime.workers import Workers


@command
@click.option(
    "--atlases",
    type=PATH,
    required=True,
    metavar="SET",
    help="An atlas set, or a folder of registered cases.",
)
@click.option(
    "--methods",
    multiple=True,
    metavar="LIST",
    help="Such as mv,lwv+smooth,nlm+gp,jlf:beta=1; gorthi and wachinger stand for the methods of those "
    "papers.  [default: the usual ones]",
)
@click.argument("more", nargs=-1, metavar="")  # the methods after the first, where spaces separate them
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="A rerun resumes here.")
@click.option(
    "--register/--no-register",
    default=None,
    help="Register the atlases to each left-out scan.  [default: if the images are not on one grid]",
)
@mirror_option
@force_option
@scoring_options
@setting_options
def crossval(
    atlases: Path,
    methods: tuple[str, ...],
    more: tuple[str, ...],
    output: Path,
    register: bool | None,
    mirror: bool,
    force: bool,
    workers: Workers,
    **options: Any,
) -> None:
    """Rank methods on your own atlases, by leaving out each in turn.

    \b
    Example:
      atlasfuse crossval --atlases atlases/ --methods mv,lwv+smooth,jlf -o comparison/
    """
    from atlasfuse.jobs.crossval.run import cross_validate
    from atlasfuse.jobs.evaluate.run import Scoring, check_complete
    from atlasfuse.report.tables import summary_text

    scoring = take(Scoring, options)
    settings = {name: value for name, value in options.items() if value is not None}
    cohort, winner = cross_validate(
        atlases, [*methods, *more], settings, register, scoring, output, workers, force, mirror
    )
    click.echo(f"{summary_text(cohort)}\n\nBest by mean Dice: {cohort.ranking[0]}\n{winner}")
    check_complete(cohort)
