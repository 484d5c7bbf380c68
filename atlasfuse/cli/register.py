from pathlib import Path
from typing import Any

import click

from atlasfuse.cli.common import PATH, combined, command
from atlasfuse.cli.options import (
    atlas_options,
    force_option,
    naming_options,
    selection_options,
    take,
    target_option,
)
from atlasfuse.runtime.workers import Workers

mirror_option = click.option(
    "--mirror", is_flag=True, help="Also use each atlas mirrored, with left and right structures exchanged."
)
registration_options = combined(
    click.option(
        "--work", type=PATH, metavar="DIR", help="Keeps the registrations, for later runs to reuse."
    ),
    click.option(
        "--resolution",
        type=click.FloatRange(0, 1000, min_open=True, max_open=True),
        metavar="MM",
        help="Voxel edge of the deformable step.  [default: the target's, within 170 across the structures]",
    ),
    mirror_option,
    click.option(
        "--target-mask", type=PATH, metavar="MASK", help="Register on this part of the target only."
    ),
)


@command
@target_option
@atlas_options
@naming_options
@selection_options
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="The new atlas set.")
@click.option("--select", type=click.IntRange(1), metavar="N", help="Keep only the N most similar atlases.")
@force_option
@registration_options
def register(workers: Workers, output: Path, **options: Any) -> None:
    """Register atlases to a scan, and write them as an atlas set on its grid.

    \b
    Example:
      atlasfuse register --target scan.nii.gz --atlases atlases/ -o registered/
    """
    from atlasfuse.jobs.register import register_files
    from atlasfuse.jobs.request import Request
    from atlasfuse.register.settings import Alignment

    register_files(take(Request, options), output, workers, take(Alignment, options), **options)
