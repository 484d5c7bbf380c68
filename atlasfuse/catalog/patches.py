"""The table's entries for patch labelling and contour refinement."""

from atlasfuse.catalog.base import Stage

METHODS: list[Stage] = []
REFINEMENTS: list[Stage] = []
