"""What every command shares: --threads, --quiet, progress bars, messages and exit statuses."""

import functools
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from atlasfuse.errors import AtlasfuseError, UsageError, log
from atlasfuse.runtime.workers import Workers

PATH = click.Path(path_type=Path, readable=False)  # the readers say what is wrong with a file
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def command(function: Callable[..., None]) -> click.Command:
    """Make a subcommand of a function that has click options and takes `workers` too."""

    @functools.wraps(function)
    def run(threads: int | None, quiet: bool, **options: Any) -> None:
        workers = Workers(threads, _Bars() if not quiet and sys.stderr.isatty() else None)
        # Set before numpy and ITK load. BLAS runs inside our own threads, and its sums depend on its count.
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")
        os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = str(workers.threads)
        messages = _Messages()
        log.addHandler(messages)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to remove partial files
        try:
            with workers.as_current():
                function(workers=workers, **options)
        except UsageError as error:
            raise click.UsageError(str(error), click.get_current_context()) from None
        except BrokenPipeError:
            raise
        except (AtlasfuseError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException(
                "out of memory. Allow more, or use fewer atlases or threads."
            ) from None
        finally:
            signal.signal(signal.SIGTERM, previous)
            log.removeHandler(messages)
            messages.sum_up()

    made = click.command()(run)
    threads_help = "Threads to use.  [default: all that Slurm and cgroups allow]"
    made.params += [
        click.Option(["--threads"], type=click.IntRange(1), metavar="N", help=threads_help),
        click.Option(["-q", "--quiet"], is_flag=True, help="Show warnings and errors only."),
    ]
    return made


def combined(*decorators: Decorator) -> Decorator:
    """Several click options as one decorator."""
    return lambda function: functools.reduce(lambda f, decorate: decorate(f), reversed(decorators), function)


class _Messages(logging.Handler):
    """Says each thing once. A remark that many files call for is made of the first, and summed up at last."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()
        self.remarks: dict[str, dict[Path, list[str]]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if remark := getattr(record, "remark", None):
            files = self.remarks.setdefault(remark.what, {})
            files[remark.file] = remark.structures
            if next(iter(files)) != remark.file:
                return
        if text not in self.said:
            self.said.add(text)
            click.echo(text, err=True)

    def sum_up(self) -> None:
        for what, (_, *others) in ((what, files.items()) for what, files in self.remarks.items()):
            if others:
                names = ", ".join(sorted({name for _, own in others for name in own}))
                click.echo(
                    f"{len(others)} more file(s), such as {others[0][0]}, have {what}: {names}.", err=True
                )


class _Bars:
    """One progress bar for each stage under way."""

    def __init__(self) -> None:
        self.bars: dict[str, Any] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if stage not in self.bars:
            self.bars[stage] = tqdm(desc=stage, total=total, leave=False, unit="")
        self.bars[stage].update(done - self.bars[stage].n)
        if done == total:
            self.bars.pop(stage).close()
