from typing import Any

import click

from atlasfuse.cli.common import command
from atlasfuse.cli.options import input_options, opinion_options, output_options, recipe_options, run_fusion
from atlasfuse.cli.register import registration_options
from atlasfuse.runtime.workers import Workers


@command
@input_options
@opinion_options
@click.option(
    "--same-subject",
    is_flag=True,
    help="The atlas is this patient's earlier scan, so target volumes and points carry over.",
)
@output_options
@registration_options
@recipe_options
def segment(workers: Workers, **options: Any) -> None:
    """Label a scan from unregistered atlases: register them, then fuse.

    \b
    Example:
      atlasfuse segment --target scan.nii.gz --atlases atlases/ --work work/ -o labels.nii.gz
    """
    run_fusion(workers, options, register=True)
