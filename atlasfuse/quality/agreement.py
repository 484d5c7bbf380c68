"""How far each atlas agrees with a result, structure by structure."""

from dataclasses import dataclass

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.changes import SPAN, changes
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.runtime.jit import kernel, step
from atlasfuse.runtime.jit.simd import lowest_bit
from atlasfuse.runtime.jit.types import f64_3d, u16_1d, u16_2d


@dataclass(frozen=True, eq=False)
class Agreement:
    """Counts of voxels, each (N, L): for every atlas and code. Those of background mean nothing."""

    own: Array  # that the atlas gives the code
    found: Array  # that the result gives it, of those where the atlas has data
    common: Array  # that both give it

    @classmethod
    def of(cls, case: Case, code_map: Array) -> "Agreement":
        counts = np.zeros((len(case.names), 3, case.values.size))
        flat = case.codes.reshape(len(counts), -1)
        case.workers.spans(lambda a, b: _count(flat[a:b], code_map.ravel(), counts[a:b]), len(counts), 1)
        return cls(*counts.swapaxes(0, 1))

    @property
    def dice(self) -> Array:
        return 2 * self.common / np.maximum(self.own + self.found, 1)

    @property
    def voters(self) -> Array:
        """(N, L) has the atlas a say: does it have the structure, or data in most of its place?"""
        return (self.own > 0) | (2 * self.found >= self.found.max(0))

    @property
    def share(self) -> Array:
        """(L,) of the atlases with a say, those that have the structure."""
        return np.sum(self.own > 0, 0) / np.maximum(self.voters.sum(0), 1)

    @property
    def usual_size(self) -> Array:
        """(L,) the median among the atlases that have the structure."""
        return median_where(self.own, self.own > 0)


def median_where(values: Array, counted: Array) -> Array:
    """Along the first axis; 0 where nothing is counted."""
    ranked, count = np.sort(np.where(counted, values, np.inf), 0), counted.sum(0)[None]
    middle = sum(np.take_along_axis(ranked, np.maximum(at, 0), 0)[0] for at in ((count - 1) // 2, count // 2))
    return np.where(count[0], middle / 2, 0)


@kernel
def _count(atlases: u16_2d, result: u16_1d, counts: f64_3d) -> None:
    """A stretch in which neither map changes is counted at once."""
    for i in range(atlases.shape[0]):
        codes, start = atlases[i], 0
        for first in range(1, result.size, SPAN):
            ends = changes(codes, first) | changes(result, first)
            while ends:
                stop = first + lowest_bit(ends)
                _add(codes[np.uint64(start)], result[np.uint64(start)], stop - start, counts[i])
                start, ends = stop, ends & (ends - 1)
        _add(codes[start], result[start], result.size - start, counts[i])


@step
def _add(code: int, found: int, voxels: int, counts: Array) -> None:
    if code != ABSTAIN:
        counts[0, code] += voxels
        counts[1, found] += voxels
        counts[2, found] += voxels * (code == found)
