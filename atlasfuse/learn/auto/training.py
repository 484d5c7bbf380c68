"""Learns the fixed methods' mistakes from the atlases: each in turn is the target of the others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import CODE
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.evidence import REACH, Evidence
from atlasfuse.learn.auto.network import BATCH, Examples, predict, train
from atlasfuse.runtime.workers import Workers

Model = Mapping[str, Array]  # named arrays, so that it can be stored as it is

_FEWEST_TO_LEARN = 3  # atlases: one to play the target, and two to dispute it
_MOST_FOLDS = 16
_FOLD_BUDGET = 30e6  # voxels times atlases, over all folds; beyond it a fold is a slab of the case
_MOST_COPIED = 50e6  # atlas voxels that a fold should copy, however few of them are disputed
_MOST_EXAMPLES = 400_000  # voxels
_NETWORKS = 4
_FEWEST_SUBJECTS = 8  # in which a label must be seen; with fewer, the network would learn their quirks
_EPOCHS, _MOST_STEPS = 2, 10_000


@dataclass(frozen=True, eq=False)
class Corrector:
    networks: Array  # the parameters of each
    mean: Array  # of each feature
    scale: Array
    identities: Array  # what the networks know each code as

    def __call__(self, evidence: Evidence, workers: Workers) -> Array:
        """(E,) the networks' mean probability of each candidate."""

        def correct(first: int, stop: int) -> Array:
            examples = self.standardised(evidence.examples(np.arange(first, stop)))
            return np.mean([predict(network, examples) for network in self.networks], 0)

        return np.concatenate(workers.spans(correct, evidence.start.voxels.size, 2048, "Correcting"))

    def standardised(self, examples: Examples) -> Examples:
        """In place. Outliers are pulled in, since the target may show what no atlas does."""
        features = examples.features
        features -= self.mean
        features *= self.scale
        np.clip(features, -8, 8, out=features)
        return examples._replace(codes=self.identities[examples.codes])


def fit(case: Case) -> Model:
    """A Corrector's fields from the atlases alone, or none if they are too few or dispute too little."""
    count = min(len(case.names), _MOST_FOLDS)
    work = case.region.voxels.size * len(case.names) * count
    if not work or count < _FEWEST_TO_LEARN:
        return {}
    needed = math.ceil(max(work / _FOLD_BUDGET, case.codes.size / _MOST_COPIED))
    slabs = _slabs(case, min(needed, count, case.region.voxels.size))

    def fold(number: int) -> tuple[Examples, Array] | None:
        return _fold(
            case, number * len(case.names) // count, slabs[number % len(slabs)], _MOST_EXAMPLES // count
        )

    folds = case.workers.map(fold, range(count), "Leaving out each atlas")
    if sum(fold[1].size for fold in folds if fold) < BATCH:
        return {}
    examples, truth = _joined([fold for fold in folds if fold])
    del folds
    sample = examples.features[:: 1 + len(examples.features) // 50_000].astype(float)
    mean, scale = sample.mean(0).astype(np.float32), (1 / (sample.std(0) + 1e-2)).astype(np.float32)
    codes = np.arange(case.values.size, dtype=CODE)
    untrained = Corrector(
        np.empty(0), mean, scale, codes if count // len(slabs) >= _FEWEST_SUBJECTS else np.minimum(codes, 1)
    )
    examples, steps = untrained.standardised(examples), min(_EPOCHS * truth.size // BATCH, _MOST_STEPS)
    labels = int(untrained.identities[-1]) + 1
    networks = case.workers.map(
        lambda seed: train(examples, truth, labels, steps, seed), range(_NETWORKS), "Learning"
    )
    return vars(replace(untrained, networks=np.array(networks)))


def _fold(case: Case, atlas: int, inner: slice, most: int) -> tuple[Examples, Array] | None:
    """Examples from some planes, with one atlas as the target, and the entry of each that this atlas has."""
    slab = slice(max(inner.start - REACH, 0), min(inner.stop + REACH, case.shape[0]))
    others = np.delete(np.arange(len(case.names)), atlas)
    fold = replace(
        case,
        grid=case.grid.crop((slab, slice(0, case.shape[1]), slice(0, case.shape[2]))),
        names=tuple(case.names[i] for i in others),
        codes=np.ascontiguousarray(case.codes[others, slab]),
        images=None if case.images is None else np.ascontiguousarray(case.images[others, :, slab]),
        target=None if case.images is None else np.ascontiguousarray(case.images[atlas, :, slab]),
        mask=None if case.mask is None else case.mask[slab],
        workers=Workers(1),
    )
    if not fold.region.voxels.size:
        return None
    evidence, true = Evidence(fold), case.codes[atlas, slab].ravel()[fold.region.voxels]
    start = evidence.start
    rows = start.rows[start.codes == true[start.rows]]
    planes = slab.start + start.voxels[rows] // start.base[0].size
    rows = rows[(planes >= inner.start) & (planes < inner.stop)]
    rows = np.sort(np.random.default_rng(atlas).permutation(rows)[:most])
    examples = evidence.examples(rows)
    return examples, np.flatnonzero(examples.codes == np.repeat(true[rows], np.diff(examples.starts)))


def _slabs(case: Case, count: int) -> list[slice]:
    """Runs of planes that hold equal shares of the region."""
    plane = case.codes[0, 0].size
    parts = np.array_split(case.region.voxels, count)
    return [slice(int(part[0]) // plane, int(part[-1]) // plane + 1) for part in parts]


def _joined(folds: list[tuple[Examples, Array]]) -> tuple[Examples, Array]:
    firsts = np.cumsum([0] + [examples.codes.size for examples, _ in folds])
    shifted = [
        (examples.starts[:-1] + first, truth + first)
        for (examples, truth), first in zip(folds, firsts, strict=False)
    ]
    starts, truth = map(np.concatenate, zip(*shifted, strict=True))
    columns = list(zip(*(examples for examples, _ in folds), strict=True))[1:]
    return Examples(np.append(starts, firsts[-1]), *map(np.concatenate, columns)), truth
