from typing import Any

from atlasfuse.cli.common import command
from atlasfuse.cli.options import (
    input_options,
    opinion_options,
    output_options,
    recipe_options,
    roi_option,
    run_fusion,
)
from atlasfuse.runtime.workers import Workers


@command
@input_options
@opinion_options
@roi_option
@output_options
@recipe_options
def fuse(workers: Workers, **options: Any) -> None:
    """Label a scan from atlases that are registered to it.

    \b
    Example:
      atlasfuse fuse --target scan.nii.gz --atlases registered/ -o labels.nii.gz
    """
    run_fusion(workers, options)
