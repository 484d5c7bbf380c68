"""The three weightings, equal, global and local, that voting, shape averaging and the MRF's prior share."""

from typing import Any

import numpy as np

from atlasfuse.catalog.fusion import DEFAULT_GAINS, DEFAULT_WINDOW
from atlasfuse.core.case import Case
from atlasfuse.core.radius import Radius
from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.fusion.similarity import global_similarity, local_similarity

_FLOOR = 1e-6  # added to correlation and information, so that weights are equal where nothing matches
_TINY = np.finfo(np.float32).tiny
_WINDOW = Radius(DEFAULT_WINDOW)


def atlas_weights(case: Case, weighting: str, **settings: Any) -> Array:
    """`weights_at` the region, computed once for all methods."""
    region, key = case.region, ("weights", weighting, *settings.items())
    return case.shared(key, lambda: weights_at(case, region.voxels, region.votes, weighting, **settings))


def weights_at(
    case: Case,
    voxels: Array,
    votes: Array,
    weighting: str,
    similarity: str = "msd",
    gain: float | None = None,
    window: Radius = _WINDOW,
) -> Array:
    """(V, N) float32 weights that sum to 1 at each voxel, and are 0 where an atlas abstains."""
    likeness, power = np.ones((len(case.names), 1), np.float32), 0.0
    if weighting != "equal" and voxels.size:
        power = DEFAULT_GAINS[weighting, similarity] if gain is None else gain
        likeness = (
            _local(case, voxels, similarity, window) if weighting == "local" else _global(case, similarity)
        )
        likeness += 0 if similarity == "msd" else _FLOOR
    likeness = np.broadcast_to(likeness, votes.shape[::-1])
    weights = np.empty(votes.shape, np.float32)

    def normalise(a: int, b: int) -> None:
        present = np.ascontiguousarray(votes[a:b].T) != ABSTAIN
        part = likeness[:, a:b] * present
        part = (part / np.maximum(part.max(0), _TINY)) ** np.float32(power) * present
        weights[a:b] = (part / np.maximum(part.sum(0), _TINY)).T

    case.workers.spans(normalise, len(votes), 8192)
    return weights


def most_similar(case: Case, count: int) -> list[int]:
    """The atlases that correlate best with the target over the region."""
    likeness = _global(case, "ncc")[:, 0] if case.region.voxels.size else np.zeros(len(case.names))
    return np.argsort(-likeness, kind="stable")[:count].tolist()


def _global(case: Case, similarity: str) -> Array:
    """(N, 1), averaged over channels."""
    target, images = case.intensities()

    def measure(i: int) -> float:
        voxels = case.region.voxels[case.region.votes[:, i] != ABSTAIN]
        if not voxels.size:
            return 0.0
        pairs = zip(target, images[i], strict=True)
        channels = [global_similarity(similarity, t.ravel()[voxels], a.ravel()[voxels]) for t, a in pairs]
        return float(_over_channels(similarity, np.array(channels)))

    return np.array(case.workers.map(measure, range(len(images)), "Weighing atlases"), np.float32)[:, None]


def _local(case: Case, voxels: Array, similarity: str, window: Radius) -> Array:
    """(N, V), averaged over channels."""
    target, images = case.intensities()
    measures = [local_similarity(similarity, channel, voxels, case.radius(window)) for channel in target]
    likeness = np.empty((len(images), voxels.size), np.float32)

    def measure(i: int) -> None:
        channels = [compare(image) for compare, image in zip(measures, images[i], strict=True)]
        likeness[i] = channels[0] if len(channels) == 1 else _over_channels(similarity, np.array(channels))

    case.workers.map(measure, range(len(images)), "Weighing atlases")
    return likeness


def _over_channels(similarity: str, channels: Array) -> Array:
    return 1 / (1 / channels).mean(0) if similarity == "msd" else channels.mean(0)
