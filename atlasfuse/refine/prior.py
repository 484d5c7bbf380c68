"""The contour-driven prior of one image, in the form that the Gaussian process and spectral voting share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.masks import dilated, undecided
from atlasfuse.core.radius import to_four_digits
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.unit import mean_edge
from atlasfuse.core.volume import Array
from atlasfuse.refine.contours import contour_map, strongest_face
from atlasfuse.refine.covariance import Covariance, neighborhood

REACH = 2.5  # in contour scales


def contour_scale(case: Case) -> float:
    """A person's millimetre, kept between 1 and 1.25 mean voxel edges.

    No contour is finer than the voxels, and the covariance's size grows with the cube of its reach in voxels.
    """
    mean = mean_edge(case.shape, case.spacing)
    return min(max(case.unit, mean), 1.25 * mean)


@dataclass(frozen=True, eq=False)
class Prior:
    """Its arrays are the case's, except that an image of one plane is turned to be one slice."""

    case: Case
    scores: LabelScores | None  # None: the region is the whole image
    rho: float
    given_reach: float | None
    given_scale: float | None
    across_slices: bool

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The case's shape with its flat axes first, which moves no voxel in memory."""
        return tuple(self.case.shape[axis] for axis in self._axes)

    @cached_property
    def _axes(self) -> list[int]:
        return sorted(range(3), key=lambda axis: self.case.shape[axis] > 1)

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        return tuple(self.case.spacing[axis] for axis in self._axes)

    @cached_property
    def scale(self) -> float:
        return self.given_scale or contour_scale(self.case)

    @cached_property
    def reach(self) -> float:
        return self.given_reach or REACH * self.scale

    @cached_property
    def coupled_spacing(self) -> tuple[float, ...]:
        """Infinite along an axis on which voxels are not coupled."""
        coupled = (self.across_slices and self.shape[0] > 1, True, True)
        return tuple(edge if used else math.inf for edge, used in zip(self.spacing, coupled, strict=True))

    @cached_property
    def radius(self) -> list[int]:
        """The reach in voxels."""
        return neighborhood(self.coupled_spacing, self.reach)[0].max(0).tolist()

    @cached_property
    def region(self) -> Array:
        """All within reach of a voxel whose label is in doubt or differs from its neighbour's."""
        if self.scores is None:
            return np.ones(self.shape, bool)
        return dilated(undecided(self.scores).reshape(self.shape), self.radius)

    @cached_property
    def contours(self) -> Array:
        return self._contours(None)

    def _contours(self, needed: Array | None) -> Array:
        assert self.case.target is not None
        return contour_map(
            self.case.target.reshape(-1, *self.shape),
            self.region,
            self.spacing,
            scale=self.scale,
            unit=self.case.unit,
            hounsfield=self.case.hounsfield,
            across_slices=self.radius[0] > 0,
            needed=needed,
            workers=self.case.workers,
        )

    def covariance(self) -> Covariance:
        return Covariance.build(
            self.contours, self.region, self.coupled_spacing, self.rho, self.reach, self.case.workers
        )

    def whole_contour_map(self) -> Array:
        return strongest_face(self._contours(np.ones(self.shape, bool))).reshape(self.case.shape)

    def described(self, scores: LabelScores, **maps: Callable[[], Array]) -> LabelScores:
        """`scores` with the scales in force, these maps and the contour map."""
        details = {
            "reach_mm": to_four_digits(self.reach),
            "contour_scale_mm": to_four_digits(self.scale),
            "slices_coupled": self.radius[0] > 0,
        }
        return replace(scores, details=details, maps={"contours": self.whole_contour_map, **maps})
