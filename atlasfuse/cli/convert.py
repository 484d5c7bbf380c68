from typing import Any

import click

from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.options import (
    add_to_option,
    flatten_option,
    force_option,
    naming_options,
    selection_options,
)
from atlasfuse.runtime.workers import Workers


@command
@click.argument("source", metavar="INPUT", type=PATH)
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    metavar="OUTPUT",
    help="A volume, a .seg.nrrd, a folder for masks, a .dcm for an RTSTRUCT, or a .seg.dcm.",
)
@click.option(
    "--reference",
    type=PATH,
    metavar="IMAGE",
    help="The image whose grid the output takes: for an RTSTRUCT, the DICOM series that it is drawn on.",
)
@naming_options
@selection_options
@add_to_option
@flatten_option
@force_option
def convert(workers: Workers, **options: Any) -> None:
    """Convert an image or a segmentation to another format, without interpolation.

    \b
    Examples:
      atlasfuse convert ct/ -o ct.nii.gz
      atlasfuse convert rtstruct.dcm --reference ct/ -o masks/
      atlasfuse convert labels.nii.gz --label-table names.csv --reference ct/ -o rtstruct.dcm
    """
    from atlasfuse.jobs.convert import convert_file

    convert_file(**options)
