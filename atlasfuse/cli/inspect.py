from typing import Any

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.options import atlas_options, naming_options, selection_options
from atlasfuse.runtime.workers import Workers


@command
@atlas_options
@click.option("-o", "--output", type=PATH, multiple=True, metavar="FILE", help="An .html or a .csv; repeat.")
@click.option(
    "--save-aliases", type=PATH, metavar="CSV", help="Write a draft for --aliases, with TG-263 names."
)
@naming_options
@selection_options
def inspect(workers: Workers, **options: Any) -> None:
    """Show what a set of atlases holds, and what is odd in it.

    \b
    Example:
      atlasfuse inspect --atlases export/ -o export.html --save-aliases aliases.csv
    """
    from atlasfuse.jobs.inspect import inspect_files

    click.echo(inspect_files(workers, **options).text())
