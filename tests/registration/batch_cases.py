"""Running `batch` without new processes."""

from click.testing import CliRunner

from atlasfuse.cli import main


def cli(*words, status=0):
    done = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def in_this_process(self, tasks):
    """Stands in for `Local.run`."""
    for each in tasks:
        each.run(1)
        yield each, ""
