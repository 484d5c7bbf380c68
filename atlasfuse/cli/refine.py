from typing import Any

import click

from atlasfuse.catalog import DEFAULT_METHOD, METHODS, REFINEMENTS
from atlasfuse.cli.common import PATH, command
from atlasfuse.cli.options import (
    channel_labels_option,
    input_options,
    mrf_option,
    output_options,
    roi_option,
    run_fusion,
    setting_options,
    stage_option,
)
from atlasfuse.errors import UsageError
from atlasfuse.runtime.workers import Workers

_FOR_ATLASES = "atlases", "atlas", "method", "mrf", "select", "roi"


@command
@click.option(
    "--probabilities",
    type=PATH,
    metavar="P",
    help="What to refine: a folder from --save-probabilities, a 4D volume, or labels.",
)
@channel_labels_option
@input_options
@roi_option
@output_options
@stage_option("--method", REFINEMENTS.values(), "gp", "refine")
@stage_option("--initial", METHODS.values(), None, "method", "Fuse --atlases first, by any --method of fuse.")
@mrf_option
@setting_options
def refine(workers: Workers, **options: Any) -> None:
    """Move a segmentation's borders toward the contours of the scan.

    \b
    Examples:
      atlasfuse refine --target scan.nii.gz --probabilities probabilities/ -o labels.nii.gz
      atlasfuse refine --target scan.nii.gz --atlases registered/ --initial nlm -o labels.nii.gz
    """
    if not options["target"]:
        raise UsageError("refine needs --target, the scan whose contours it follows.")
    if options["probabilities"] is None:
        if not options["atlases"] and not options["atlas"]:
            raise UsageError("there is nothing to refine. Give --probabilities P, or --atlases SET.")
        if options["channel_labels"]:
            raise UsageError("--channel-labels is for --probabilities.")
        options["method"] = options["method"] or DEFAULT_METHOD
    elif any(options[name] not in (None, (), "none") for name in _FOR_ATLASES):
        raise UsageError(
            "--probabilities takes the place of --atlases, --atlas, --initial, --mrf, --select and --roi. "
            "Give one or the other."
        )
    run_fusion(workers, options)
