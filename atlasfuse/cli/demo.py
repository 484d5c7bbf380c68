from pathlib import Path

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.options import force_option
from atlasfuse.runtime.workers import Workers


@command
@click.argument("folder", metavar="DIR", type=PATH)
@force_option
def demo(folder: Path, force: bool, workers: Workers) -> None:
    """Run the whole job on a bundled synthetic head-and-neck CT.

    Copies the sample case to DIR/sample, fuses its atlases, and measures the result against its truth.

    \b
    Example:
      atlasfuse demo try-it
    """
    from atlasfuse.jobs.demo import run_demo

    click.echo(run_demo(folder, workers, force))
