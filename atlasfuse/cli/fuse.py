from typing import Any

from atlasfuse.cli.common import command
from atlasfuse.cli.options import input_options, output_options, recipe_options, roi_option, take, take_recipe
from atlasfuse.runtime.workers import Workers


@command
@input_options
@roi_option
@output_options
@recipe_options
def fuse(workers: Workers, **options: Any) -> None:
    """Label a scan from atlases that are registered to it.

    \b
    Example:
      atlasfuse fuse --target ct.nii.gz --atlases registered/ -o labels.nii.gz
    """
    recipe = take_recipe(options)
    from atlasfuse.jobs.fuse import InputPaths, OutputPaths, fuse_files

    fuse_files(take(InputPaths, options), recipe, take(OutputPaths, options), workers)
