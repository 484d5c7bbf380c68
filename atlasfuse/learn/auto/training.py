"""Learns the simple votes' mistakes from the atlases: each in turn is the target of the others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from atlasfuse.core.case import Case
from atlasfuse.core.scores import CODE
from atlasfuse.core.volume import Array
from atlasfuse.learn.auto.evidence import Evidence
from atlasfuse.learn.auto.folds import joined, leave_each_out
from atlasfuse.learn.auto.network import BATCH, Examples, predict, train
from atlasfuse.runtime.workers import Workers

Model = Mapping[str, Array]  # named arrays, so that it can be stored as it is

_FEWEST_TO_LEARN = 3  # atlases: one to play the target, and two to dispute it
_NETWORKS = 4
_FEWEST_SUBJECTS = 8  # in which a label must be seen; with fewer, the network would learn their quirks
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 3, 1000, 2000


@dataclass(frozen=True, eq=False)
class Corrector:
    networks: Array  # the parameters of each
    mean: Array  # of each feature
    scale: Array
    identities: Array  # what the networks know each code as

    def __call__(self, evidence: Evidence, workers: Workers) -> Array:
        """(E,) the networks' mean probability of each candidate; the start's, where that is sure."""
        scores = evidence.start.scores.copy()

        def correct(first: int, stop: int) -> None:
            if (rows := evidence.doubtful(first, stop)).size:
                examples, entries = evidence.examples(rows)
                examples = self.standardised(examples)
                scores[entries] = np.mean([predict(network, examples) for network in self.networks], 0)

        workers.spans(correct, evidence.start.voxels.size, 4096, "Correcting")
        return scores

    def standardised(self, examples: Examples) -> Examples:
        """In place. Outliers are pulled in, since the target may show what no atlas does."""
        features = examples.features
        features -= self.mean
        features *= self.scale
        np.clip(features, -8, 8, out=features)
        return examples._replace(codes=self.identities[examples.codes])


def fit(case: Case) -> Model:
    """A Corrector's fields from the atlases alone, or none if they are too few or dispute too little."""
    if len(case.names) < _FEWEST_TO_LEARN or not case.region.voxels.size:
        return {}
    folds, subjects = leave_each_out(case)
    if sum(truth.size for _, truth in folds) < BATCH:
        return {}
    every = 1 + sum(examples.codes.size for examples, _ in folds) // 10_000
    sample = np.concatenate([examples.features[::every] for examples, _ in folds], dtype=float)
    mean, scale = sample.mean(0).astype(np.float32), (1 / (sample.std(0) + 1e-2)).astype(np.float32)
    codes = np.arange(case.values.size, dtype=CODE)
    untrained = Corrector(
        np.empty(0), mean, scale, codes if subjects >= _FEWEST_SUBJECTS else np.minimum(codes, 1)
    )
    folds = case.workers.map(lambda fold: (untrained.standardised(fold[0]), fold[1]), folds)
    examples, truth = joined(folds, case.workers)
    del folds
    # Few examples must be seen more often, but the quirks of few subjects must not be learnt.
    usual = _EPOCHS * truth.size // BATCH
    steps = min(max(usual, min(int(usual * (subjects - 2)), _FEWEST_STEPS)), _MOST_STEPS)
    labels = int(untrained.identities[-1]) + 1
    networks = case.workers.map(
        lambda seed: train(examples, truth, labels, steps, seed), range(_NETWORKS), "Learning"
    )
    return vars(replace(untrained, networks=np.array(networks)))
