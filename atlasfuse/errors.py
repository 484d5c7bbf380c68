"""The failures that users can mend, and the channel for everything else that they should hear."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

# `log.warning` reaches the terminal and the provenance file; `log.info` only the terminal.
log = logging.getLogger("atlasfuse")


class AtlasfuseError(Exception):
    """Names the file, what was found, what was expected and the remedy. Exit status 1."""


class UsageError(AtlasfuseError):
    """The options contradict each other or lack something. Exit status 2."""


class MisfitError(AtlasfuseError):
    """The atlases do not fit the target, so that labels from them would be wrong."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the atlases do not fit this target: {cause}. --force goes on regardless.")


class GridError(AtlasfuseError):
    """A volume is not on the grid that it should be. A caller that knows a better remedy keeps the cause."""

    def __init__(self, cause: str, remedy: str = "Run 'atlasfuse register' first.") -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause = cause


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that gathers the warnings logged inside the block."""
    collector = _Collector()
    log.addHandler(collector)
    try:
        yield collector.messages
    finally:
        log.removeHandler(collector)
