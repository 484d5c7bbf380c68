"""Case: one target and its atlases in memory, as the algorithms take them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from atlasfuse.core.paged import taken
from atlasfuse.core.radius import Radius, to_four_digits
from atlasfuse.core.region import Region, find_region
from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Array, Box, Grid
from atlasfuse.runtime.workers import Workers

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Case:
    """Everything is cropped to a box around the structures, and indexed (Z, Y, X) in C order.

    The axes are canonical (`Grid.canonical`), so axis 0 counts axial slices, and the atlases are sorted
    by content. That is why no result depends on how the files were stored or listed.

    Intensities are int16 on one scale that all images of a channel share; see `intensity`.
    """

    grid: Grid
    values: Array  # (L,) the label value of each code; values[0] is 0
    names: tuple[str, ...]  # (N,) of the atlases
    codes: Array  # (N, Z, Y, X) uint16, ABSTAIN where an atlas has no data
    images: Array | None = None  # (N, C, Z, Y, X) int16
    target: Array | None = None  # (C, Z, Y, X) int16
    hounsfield: bool = False  # is the first channel CT, in steps of `intensity.STEPS_PER_HU`?
    mask: Array | None = None  # (Z, Y, X) bool; everything outside it is background
    excluded: Mapping[int, Array] = field(default_factory=dict)  # code -> (Z, Y, X) bool where it is barred
    stored_axes: tuple[int, ...] = (2, 1, 0)  # the place of each axis in the target's file
    scan: Grid | None = None  # the whole target's grid
    blank: Array | None = None  # (3, n) bool: along each axis, the planes in which the target has no image
    # A large case keeps the atlases' images only in the rows near its structures, and 0 in the others.
    held: Array | None = None  # (Z, Y) bool: those rows
    sketches: Array | None = None  # (N, ...) int16: the first channel everywhere, at `sketch_steps`
    workers: Workers = field(default_factory=Workers)
    _memory: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        """In mm, rounded."""
        return tuple(to_four_digits(edge) for edge in self.grid.spacing)

    @cached_property
    def unit(self) -> float:
        """The mm that stand for one of a person's, rounded as `spacing` is."""
        return to_four_digits(unit_of(self.scan or self.grid))

    @cached_property
    def sketch_steps(self) -> tuple[int, ...]:
        return tuple(math.ceil(3 * min(self.spacing) / edge - 1e-3) or 1 for edge in self.spacing)

    @cached_property
    def region(self) -> Region:
        """The voxels that the atlases dispute, and their votes there."""
        return find_region(self.codes, self.mask, self.workers)

    @property
    def voxels_outside(self) -> int:
        """How many of the target's lie outside the box."""
        return math.prod((self.scan or self.grid).shape) - math.prod(self.shape)

    def intensities(self) -> tuple[Array, Array]:
        """The target and the atlases' images, for a stage whose table entry says that it reads them."""
        assert self.target is not None and self.images is not None
        return self.target, self.images

    def radius(self, radius: Radius) -> tuple[int, ...]:
        """A radius in voxels along (Z, Y, X); 0 along an axis of a single voxel."""
        spacing = [edge if size > 1 else np.inf for edge, size in zip(self.spacing, self.shape, strict=True)]
        sizes = radius.voxels(spacing, self.stored_axes)
        return tuple(r if size > 1 else 0 for r, size in zip(sizes, self.shape, strict=True))

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for all the stages and methods that run on this case."""
        if key not in self._memory:
            self._memory[key] = compute()
        return self._memory[key]

    def forget(self) -> None:
        """Drop what was shared. It refers back to the case, which would else wait for the cycle collector."""
        for value in self._memory.values():
            if isinstance(value, Case) and value is not self:
                value.forget()
        self._memory.clear()

    def without_target(self) -> Case:
        """The atlases alone, as whatever learns from them gets them."""
        atlases = replace(self, target=None, excluded={})
        vars(atlases)["region"] = self.region
        return atlases

    def cropped(self, box: Box) -> Case:
        """The atlases alone, as views of a box."""
        inside: Any = (..., *box)
        images, mask = (None if whole is None else whole[inside] for whole in (self.images, self.mask))
        part = replace(self, grid=self.grid.crop(box), codes=self.codes[inside], images=images, mask=mask)
        return replace(part, target=None, excluded={}, blank=None, held=None, sketches=None)

    def with_atlases(self, keep: Sequence[int]) -> Case:
        """The same target with only some of the atlases."""
        keep = sorted(keep)
        if len(keep) == len(self.names):
            return self
        images, sketches = (
            None if each is None else taken(each, keep) for each in (self.images, self.sketches)
        )
        names = tuple(self.names[i] for i in keep)
        return replace(self, names=names, codes=taken(self.codes, keep), images=images, sketches=sketches)
