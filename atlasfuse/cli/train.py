from pathlib import Path
from typing import Any

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.options import atlas_options, naming_options, selection_options, take
from atlasfuse.runtime.workers import Workers


@command
@atlas_options
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="LIBRARY", help="A folder; a rerun resumes."
)
@click.option("--minutes", type=float, metavar="M", help="A time budget.  [default: what the atlases need]")
@click.option(
    "--seed", type=int, default=0, show_default=True, metavar="N", help="Of the network's training."
)
@click.option("--network/--no-network", default=True, help="Train a network, if PyTorch is installed.")
@click.option("--mirror", is_flag=True, help="Also use each atlas mirrored, with left and right exchanged.")
@naming_options
@selection_options
def train(workers: Workers, output: Path, **options: Any) -> None:
    """Make a library from atlases. It serves wherever they do, and is often more accurate.

    A library holds the atlases' scans, a template, and a network that is trained on them.

    \b
    Example:
      atlasfuse train --atlases atlases/ -o library/
    """
    from atlasfuse.jobs.request import Request
    from atlasfuse.jobs.train.run import train_files
    from atlasfuse.jobs.train.workshop import Training

    click.echo(train_files(take(Request, options), output, take(Training, options), workers).text())
