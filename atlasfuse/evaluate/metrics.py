"""Every metric of every structure, for one result against one truth."""

import functools
import math
import statistics
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasfuse.core.structures import Segmentation
from atlasfuse.core.unit import unit_of
from atlasfuse.core.volume import Array, Grid, Volume, union_box
from atlasfuse.errors import UsageError
from atlasfuse.evaluate.columns import CONVENTIONS, DEFAULT_TOLERANCE, METRICS
from atlasfuse.evaluate.criteria import Criterion, tolerance_of
from atlasfuse.evaluate.runs import NO_RUNS, count_components, runs_box, structure_runs, voxel_count
from atlasfuse.evaluate.surfaces import SurfaceMeter
from atlasfuse.runtime.workers import Workers

_OVERLAPS = "dice", "jaccard", "precision", "surface_dice"


@dataclass(frozen=True)
class Measurement:
    """One structure of one case. `values` has every key of METRICS, with NaN for what is undefined."""

    label: int
    name: str
    values: dict[str, float]
    invented: bool = False  # the result has it, and the truth is a label map that says it is not there
    empty: tuple[str, ...] = ()  # "result" and "truth", if they list it by name without a voxel
    criterion: Criterion | None = None

    @property
    def title(self) -> str:
        return self.name or f"label {self.label}"

    @property
    def in_truth(self) -> bool:
        return self.values["truth_ml"] > 0

    @property
    def status(self) -> str:
        if self.in_truth:
            return "ok" if self.values["result_ml"] else "missed"
        return "extra" if self.values["result_ml"] else "absent"

    @property
    def badness(self) -> tuple[bool, float]:
        """Sorts the worst first, and those that the truth never contoured last."""
        return not self.counts_in("dice"), self.values["dice"]

    @property
    def failures(self) -> list[str]:
        """The metrics that miss their limits."""
        return self.criterion.failures(self.values) if self.criterion and self.counts_in("dice") else []

    @property
    def passed(self) -> bool | None:
        """None if it has no limits, or no truth to be judged by."""
        judged = self.criterion and self.criterion.limits and self.counts_in("dice")
        return not self.failures if judged else None

    def counts_in(self, metric: str) -> bool:
        """Is it part of this metric's means? An invented structure has no surface or volume to match."""
        return self.in_truth or (self.invented and metric in _OVERLAPS)


def absent(label: int, name: str) -> Measurement:
    """A structure that neither the result nor the truth has."""
    zeros = dict.fromkeys(("result_ml", "truth_ml", "components", "truth_components"), 0)
    return Measurement(label, name, dict.fromkeys(METRICS, math.nan) | zeros)


def measure(
    result: Segmentation,
    truth: Segmentation,
    *,
    convention: str = "deepmind",
    tolerance: float | None = None,
    covered: Container[int] = (),
    wanted: Callable[[int], bool] = lambda label: True,
    criterion_of: Callable[[int], Criterion | None] = lambda label: None,
    workers: Workers | None = None,
) -> list[Measurement]:
    """Compare structures of equal label value, in ascending order. Distances and `tolerance` are in mm.

    The two may be any crops and orientations of one lattice; each is background outside its own grid.
    A label map speaks for every label. A named truth speaks for those that it contours and those `covered`.
    A label's criterion may give it a tolerance of its own.
    """
    check_settings(convention, tolerance)
    tolerance = default_tolerance([(result.grid, truth.grid)]) if tolerance is None else tolerance
    workers = workers or Workers(1)
    grid = _slice_first(truth.grid.canonical())
    flat = grid.shape[0] == 1 and result.grid.box_in(grid)[0] == slice(0, 1)
    meter = functools.partial(_meter, tuple(grid.affine[:3, :3].flat), flat, convention)
    found, true = workers.map(lambda segmentation: structure_runs(segmentation, grid), (result, truth))
    listed = [label for side in (result, truth) if side.named for label in side.structures]
    names = {label: s.name for side in (result, truth) for label, s in side.structures.items()}

    def one(label: int) -> Measurement:
        name, criterion = names.get(label, ""), criterion_of(label)
        empty = tuple(
            word
            for word, side, runs in (("result", result, found), ("truth", truth, true))
            if side.named and label in side.structures and label not in runs
        )
        if label not in found and label not in true:
            return replace(absent(label, name), empty=empty, criterion=criterion)
        own_meter = meter(tolerance_of(criterion, tolerance))
        values = _compare(found.get(label, NO_RUNS), true.get(label, NO_RUNS), grid, own_meter)
        invented = label not in true and (label in covered or not truth.named)
        return Measurement(label, name, values, invented, empty, criterion)

    return workers.map(one, filter(wanted, sorted({*found, *true, *listed})))


def measure_arrays(
    result: Array,
    truth: Array,
    spacing: Sequence[float] = (1, 1, 1),
    *,
    convention: str = "deepmind",
    tolerance: float | None = None,
) -> dict[int, dict[str, float]]:
    """The metrics of each label of two 3D label maps or masks. Axis 0 counts the slices.

    >>> truth = np.zeros((9, 9, 9), bool); truth[2:6, 2:6, 2:6] = True
    >>> metrics = measure_arrays(np.roll(truth, 1, 0), truth, (2.5, 1, 1))[1]
    >>> metrics["dice"], metrics["hausdorff"]
    (0.75, 2.5)
    """
    affine = np.diag([*spacing, 1.0])[[2, 1, 0, 3]]
    grid = Grid(truth.shape, affine)
    pair = [Segmentation(grid, (Volume(labels, grid),)) for labels in (result, truth)]
    return {m.label: m.values for m in measure(*pair, convention=convention, tolerance=tolerance)}


def default_tolerance(cases: Iterable[Iterable[Grid]]) -> float:
    """One for all cases. Of each one's grids the largest counts, since labels may be cropped to a lens."""
    units = [unit_of(max(grids, key=lambda grid: math.prod(grid.shape))) for grids in cases]
    return float(f"{DEFAULT_TOLERANCE * statistics.median_low(units or [1]):.3g}")


def check_settings(convention: str, tolerance: float | None) -> None:
    if convention not in CONVENTIONS:
        raise UsageError(f"there is no convention {convention!r}. Choose from {', '.join(CONVENTIONS)}.")
    if tolerance is not None and not 0 <= tolerance <= 1000:
        raise UsageError(f"--tolerance: {tolerance} is not a distance from 0 to 1000 mm.")


@functools.lru_cache(64)
def _meter(axes: tuple[float, ...], flat: bool, convention: str, tolerance: float) -> SurfaceMeter:
    """The cases of a cohort often share one."""
    return SurfaceMeter(np.reshape(axes, (3, 3)), flat, convention, tolerance)


def _slice_first(grid: Grid) -> Grid:
    """A 2D image is one slice, whatever its plane."""
    order = sorted(range(3), key=lambda axis: grid.shape[axis] > 1)
    return Grid(tuple(grid.shape[axis] for axis in order), grid.affine[:, [*order, 3]])


def _compare(result: Array, truth: Array, grid: Grid, meter: SurfaceMeter) -> dict[str, float]:
    box = union_box(runs_box(runs) for runs in (result, truth) if len(runs))
    corner = np.array([side.start - 1 for side in box])
    shape = tuple(side.stop - side.start + 2 for side in box)
    strides = shape[1] * shape[2], shape[2], 1
    edges = [
        (runs[:, 2:] + (runs[:, :2] @ strides[:2])[:, None] - corner @ strides).ravel()
        for runs in (result, truth)
    ]
    found, true, common = voxel_count(result), voxel_count(truth), _common(*edges)
    values = meter.measure(edges[0], edges[1], shape) | {
        "dice": 2 * common / (found + true),
        "jaccard": common / (found + true - common),
        "sensitivity": common / true if true else math.nan,
        "precision": common / found if found else math.nan,
        "result_ml": found * grid.voxel_ml,
        "truth_ml": true * grid.voxel_ml,
        "components": count_components(result),
        "truth_components": count_components(truth),
    }
    return {name: values[name] for name in METRICS}


def _common(first: Array, second: Array) -> int:
    """The voxels that two structures share: those between their edges where both are inside."""
    edges = np.concatenate([first, second])
    order = np.argsort(edges, kind="stable")
    inside = np.cumsum(1 - 2 * (order & 1))
    return int(np.diff(edges[order])[inside[:-1] == 2].sum())
