import re
from typing import Any

import click

from atlasfuse.cli.common import PATH, combined, command
from atlasfuse.cli.options import (
    atlas_options,
    channel_labels_option,
    constraint_options,
    flatten_option,
    force_option,
    naming_options,
    recipe_options,
    selection_options,
    take,
    take_recipe,
)
from atlasfuse.cli.register import registration_options
from atlasfuse.errors import UsageError
from atlasfuse.runtime.workers import Workers

_FORMATS = ("nii.gz", "nii", "nrrd", "seg.nrrd", "mha", "mgz", "dcm", "seg.dcm", "masks", "bids")
_SIZE = r"(?i)\d+[KMGT]B?|\d{3,}|0"  # to Slurm, a bare 16 is megabytes
_EXTRAS = {
    "--save-probabilities": "probabilities",
    "--save-uncertainty": "uncertainty",
    "--save-contours": "contours",
    "--report": "HTML report, and the cohort's index.html",
}


def _slurm_option(flag: str, metavar: str, pattern: str, text: str, default: str | None = None) -> Any:
    """An option that goes into a job script, and so must have this form."""

    def check(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value):
            raise click.BadParameter(f"{value!r} is not valid here. {text}")
        return value

    shown = f"  [default: {default}]" if default else ""
    return click.option(flag, metavar=metavar, callback=check, help=f"{text}{shown}")


@command
@click.option(
    "--targets",
    type=PATH,
    required=True,
    metavar="DIR_OR_CSV",
    help="The scans to label, a BIDS study, or a folder of cases that each hold a target and its registered "
    "atlases.",
)
@click.option(
    "--participant", "--participant-label", multiple=True, metavar="A,B", help="Of a BIDS study, only these."
)
@click.option("--session", multiple=True, metavar="A,B", help="Of a BIDS study, only these sessions.")
@click.option(
    "--suffix",
    multiple=True,
    metavar="A,B",
    help="A BIDS study's scan for each channel, such as T1w or acq-tse_T2w.  [default: as the atlases]",
)
@atlas_options
@click.option("--registered", is_flag=True, help="The atlases share the targets' space: fuse, and no more.")
@naming_options
@selection_options
@constraint_options
@click.option(
    "--opinion",
    type=PATH,
    metavar="DIR",
    help="Your own network's probabilities P for each target: NAME.npz from nnU-Net, or volumes.",
)
@channel_labels_option
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="DIR", help="For the labels and summary.csv."
)
@click.option("--format", type=click.Choice(_FORMATS, False), default=_FORMATS[0], help="Of the labels.")
@combined(
    *(
        click.option(f, type=PATH, metavar="DIR", help=f"For each target's {what}.")
        for f, what in _EXTRAS.items()
    )
)
@flatten_option
@force_option
@registration_options
@click.option("--executor", type=click.Choice(["local", "slurm"], False), default="local", show_default=True)
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="The most targets to work on at once.")
@_slurm_option("--partition", "NAME", r"[\w.,-]+", "Slurm's partition.")
@_slurm_option("--account", "NAME", r"[\w.@-]+", "Slurm's account.")
@_slurm_option(
    "--time",
    "TIME",
    r"(?i)(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE",
    "Slurm's limit per target: 30 or 2:00:00.",
    "120",
)
@_slurm_option("--memory", "SIZE", _SIZE, "Slurm's memory per target: 8G or 500M.", "8G")
@_slurm_option("--cpus", "N", r"[1-9]\d*", "Slurm's processors per target.", "--threads, or 2")
@click.option("--dry-run", is_flag=True, help="List what would be done, and change nothing.")
@recipe_options
def batch(workers: Workers, executor: str, jobs: int | None, dry_run: bool, **options: Any) -> None:
    """Label a cohort, on this machine or through Slurm. A rerun does only what is missing or has changed.

    Registrations are kept in DIR/work, unless --work names another folder. A mask may be a folder with a
    file for each target.

    \b
    Example:
      atlasfuse batch --targets scans/ --atlases atlases/ -o labels/ --executor slurm --jobs 50
    """
    recipe = take_recipe(options)
    from atlasfuse.jobs.batch import run as job
    from atlasfuse.jobs.batch.executors import Local
    from atlasfuse.jobs.batch.plan import plan
    from atlasfuse.jobs.batch.scheduler import Scheduler
    from atlasfuse.jobs.batch.slurm import Slurm
    from atlasfuse.jobs.batch.study import Filters
    from atlasfuse.jobs.batch.targets import Batch
    from atlasfuse.jobs.request import Request
    from atlasfuse.jobs.save import OutputPaths
    from atlasfuse.register.settings import Alignment

    resources = {name: value for name in Scheduler.RESOURCES if (value := options.pop(name)) is not None}
    if resources and executor != "slurm":
        raise UsageError(f"--{next(iter(resources))} is for --executor slurm.")
    paths, outputs = take(Request, options), take(OutputPaths, options)
    alignment, filters = take(Alignment, options), take(Filters, options)
    request = Batch(
        paths=paths, recipe=recipe, outputs=outputs, alignment=alignment, filters=filters, **options
    )
    runner: Local | Slurm = Local(workers.threads, jobs)
    if executor == "slurm":
        given = click.get_current_context().params["threads"]
        resources = {"cpus": str(given or 2), **resources}
        runner = Slurm(Scheduler(outputs.output.resolve() / "slurm", **resources), jobs)
    cases = plan(request, workers, save=not dry_run)
    if dry_run:
        click.echo(job.preview(cases), nl=False)
        job.raise_failures(cases)
    else:
        job.run_batch(request, cases, runner, workers)
