"""Messages about many cases, without repeats."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from atlasfuse.errors import log

_PATH = re.compile(r"[^\s'\"]*[/\\][^\s:,'\"]*")
# A number in quotes or after "label" tells which structure is meant, and is kept as group 1.
_MEASURE = re.compile(r"((?<!\w)'[^']*'|label \d+)|(?<!\w)-?\d[\d.]*(?:e[+-]\d+)?")


def grouped(messages: Iterable[str]) -> list[str]:
    """One of the messages that differ only in their files and measurements, with the others' files after it.

    >>> grouped(["a/1.nii is 2 mm off.", "a/2.nii is 3.5 mm off.", "a/3.nii lacks label 4."])
    ['a/1.nii is 2 mm off. Likewise 1 more: a/2.nii.', 'a/3.nii lacks label 4.']
    >>> len(grouped(["a/1 lacks label 4.", "a/2 lacks label 5.", "a/3 lacks 'LN 2'.", "a/4 lacks 'LN 3'."]))
    4
    """
    kinds = defaultdict(list)
    for message in dict.fromkeys(messages):
        kinds[_MEASURE.sub(r"\1", _PATH.sub("", message)) if _PATH.search(message) else message].append(
            message
        )
    said = []
    for first, *others in kinds.values():
        files = dict.fromkeys(_telling_file(other, first) for other in others)
        said.append(f"{first} Likewise {len(files)} more: {', '.join(files)}." if others else first)
    return said


def _telling_file(message: str, first: str) -> str:
    own, known = ([path.rstrip(".") for path in _PATH.findall(text)] for text in (message, first))
    return next((path for path in own if path not in known), own[0])


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Yield a list that takes the warnings of the block, which then reach nobody else."""
    held: list[str] = []

    def hold(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(hold)
    try:
        yield held
    finally:
        log.removeFilter(hold)
