from typing import Any

from atlasfuse.cli.common import command
from atlasfuse.cli.options import input_options, output_options, recipe_options, take, take_recipe
from atlasfuse.cli.register import registration_options
from atlasfuse.runtime.workers import Workers


@command
@input_options
@output_options
@registration_options
@recipe_options
def segment(workers: Workers, **options: Any) -> None:
    """Label a scan from unregistered atlases: register them, then fuse.

    \b
    Example:
      atlasfuse segment --target ct.nii.gz --atlases atlases/ --work work/ -o labels.nii.gz
    """
    recipe = take_recipe(options)
    from atlasfuse.jobs.fuse import InputPaths, OutputPaths
    from atlasfuse.jobs.segment import segment_files

    paths, outputs = take(InputPaths, options), take(OutputPaths, options)
    segment_files(paths, recipe, outputs, workers, **options)
