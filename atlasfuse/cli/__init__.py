"""The command line. A command's module imports only click and the method table until it runs."""

import atexit
import gc
import importlib

import click

from atlasfuse import __version__

COMMANDS = (
    "fuse",
    "refine",
    "evaluate",
    "volumes",
    "register",
    "segment",
    "train",
    "batch",
    "crossval",
    "inspect",
    "convert",
    "demo",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)


@click.group("atlasfuse", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="atlasfuse")
def main() -> None:
    """Multi-atlas segmentation of NIfTI, NRRD and DICOM volumes. Research software, not a medical device.

    \b
    Example:
      atlasfuse demo try-it
    """
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # spares a last search for garbage, which a short run would notice
