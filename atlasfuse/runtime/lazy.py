"""`cached_property` for classes whose instances several threads work on at once."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def cached_property(function: Callable[[Any], T]) -> "functools.cached_property[T]":
    """Python 3.11's has one lock for all instances, so they would take turns. Later versions have none."""
    made = functools.cached_property(function)
    vars(made)["lock"] = contextlib.nullcontext()
    return made
