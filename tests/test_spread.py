"""A cohort's cases in several processes."""

import os
from functools import partial
from pathlib import Path

import pytest

from atlasfuse.errors import collected_warnings, log
from atlasfuse.jobs import spread
from atlasfuse.runtime.workers import Workers


def work(number, parent, fault, workers):
    if number == 3 and fault == "error":
        raise OSError("the disk is full")
    if number == 3 and fault == "killed" and os.getpid() != parent:
        os._exit(9)
    log.warning("Case %d.", number)
    return number, os.getpid() == parent


def cases(parent, fault=None, first=0):
    return [(str(number), partial(work, number, parent, fault)) for number in range(first, 6)]


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr(spread, "_WORTH_STARTING", 0)
    monkeypatch.setattr(spread, "used_memory", lambda: 1)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def done_here(fault=None, first=0):
    """For each case. All must be done once, and speak in order."""
    with collected_warnings() as said:
        found = list(
            spread.spread(cases(os.getpid(), fault), partial(cases, os.getpid(), fault, first), Workers(2))
        )
    assert [number for number, _ in found] == [*range(6)] and said == [f"Case {n}." for n in range(6)]
    return [here for _, here in found]


def test_all_but_the_first_case_go_elsewhere():
    assert done_here() == [True] + [False] * 5


def test_a_process_that_dies_loses_nothing():
    assert all(done_here("killed")[3:])


def test_an_error_is_raised_as_it_would_be_here():
    with pytest.raises(OSError, match="disk is full"):
        done_here("error")


def test_a_process_that_finds_other_cases_does_none():
    assert all(done_here(first=1))


def test_too_little_memory_starts_no_process(monkeypatch):
    monkeypatch.setattr(spread, "available_memory", lambda: 3)
    assert all(done_here())
