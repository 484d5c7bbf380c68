"""Examples to learn from: in a block of the case, one atlas is the target of the others."""

import itertools
import math
from dataclasses import replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array, Box, bounding_box, grow_box
from atlasfuse.learn.auto.evidence import REACH, Evidence
from atlasfuse.learn.auto.looks import Looks
from atlasfuse.learn.auto.network import Examples
from atlasfuse.runtime.workers import Workers

_BLOCK = 36  # voxels along each axis, at most
_MOST_FOLDS = 16  # of one block
_VOXELS = 1_200_000  # disputed ones, over all folds
_EXAMPLES = 300_000  # of those; neighbours are alike, so more scans teach more than more voxels do


def leave_each_out(case: Case) -> tuple[list[tuple[Examples, Array]], float]:
    """Each fold's examples and right entries; and in how many atlases a place was seen, on average."""
    (planned, each), looks = _plan(case), Looks(case)
    atlases = sorted({atlas for atlas, _ in planned})
    own = dict(zip(atlases, case.workers.map(looks.of_atlas, atlases), strict=True))
    share = _EXAMPLES / (each * case.region.voxels.size)
    folds = case.workers.map(
        lambda fold: _examples(case, *fold, own[fold[0]], share), planned, "Leaving out each atlas"
    )
    return [*filter(None, folds)], each


def _plan(case: Case) -> tuple[list[tuple[int, Box]], float]:
    """Pairs of an atlas and a block; and how many atlases a block gets, on average."""
    disputed, atlases = case.region.mask(), len(case.names)
    each = min(_VOXELS / case.region.voxels.size, atlases, _MOST_FOLDS)
    whole = bounding_box(disputed) or ()
    cuts = [
        np.linspace(side.start, side.stop, math.ceil((side.stop - side.start) / _BLOCK) + 1)
        .astype(int)
        .tolist()
        for side in whole
    ]
    sides = [itertools.starmap(slice, itertools.pairwise(own)) for own in cuts]
    blocks = [block for block in itertools.product(*sides) if disputed[block].any()]
    # The atlases take turns, so that all are used and no block has one twice.
    turns = range(max(round(each * len(blocks)), 1))
    return [(turn % atlases, blocks[turn * len(blocks) // len(turns)]) for turn in turns], each


def _examples(
    case: Case, atlas: int, block: Box, looks: Array, share: float
) -> tuple[Examples, Array] | None:
    """From this share of its doubtful voxels; and the entry of each that this atlas has."""
    box = grow_box(block, (REACH,) * 3, case.shape)
    part = replace(case.cropped(box), workers=Workers(1))
    fold = part.with_atlases([i for i in range(len(case.names)) if i != atlas])
    if part.images is not None:
        fold = replace(fold, target=np.ascontiguousarray(part.images[atlas]))
    if not (voxels := fold.region.voxels).size:
        return None
    inner = np.zeros(fold.shape, bool)
    inner[
        tuple(
            slice(own.start - side.start, own.stop - side.start) for own, side in zip(block, box, strict=True)
        )
    ] = True
    evidence, true = Evidence(fold, looks), part.codes[atlas].ravel()[voxels]
    fold.forget()
    rows = evidence.doubtful(0, voxels.size)
    rows = rows[np.random.default_rng(atlas).random(rows.size) < share]
    rows = rows[
        inner.ravel()[voxels[rows]]
        & (fold.region.votes[rows] == true[rows, None]).any(1)
        & (true[rows] != ABSTAIN)
    ]
    examples = evidence.examples(rows)[0]
    return examples, np.flatnonzero(examples.codes == np.repeat(true[rows], np.diff(examples.starts)))


def joined(folds: list[tuple[Examples, Array]], workers: Workers) -> tuple[Examples, Array]:
    firsts = np.cumsum([0] + [examples.codes.size for examples, _ in folds])
    pairs = list(zip(folds, firsts, strict=False))
    starts = np.concatenate([*(examples.starts[:-1] + first for (examples, _), first in pairs), firsts[-1:]])
    columns = [np.empty((firsts[-1], *column.shape[1:]), column.dtype) for column in folds[0][0][1:]]

    def copy(number: int) -> None:
        for whole, part in zip(columns, folds[number][0][1:], strict=True):
            whole[firsts[number] : firsts[number + 1]] = part

    workers.map(copy, range(len(folds)))
    return Examples(starts, *columns), np.concatenate([truth + first for (_, truth), first in pairs])
