import numpy as np
import SimpleITK as sitk
from cases import blobs, fused, head, like, mean_dice, probabilities, stack

import atlasfuse


def slow_staple(votes, labels, rounds):
    """Of (N, V) votes. A voxel's true label is one that some atlas gives it."""
    said = votes[..., None] == np.arange(labels)
    posterior = said.mean(0)
    prior = posterior.mean(0)
    for _ in range(rounds):
        confusion = np.einsum("nvs,vt->nts", said, posterior) / posterior.sum(0)[:, None]
        posterior = prior * np.einsum("nvs,nts->nvt", said, confusion).prod(0) * said.any(0)
        posterior /= posterior.sum(1, keepdims=True)
    return posterior


def test_equals_expectation_maximisation_over_the_disputed_voxels():
    _, atlases = blobs(9, atlases=6)
    result = atlasfuse.fuse(None, atlases, method="staple")
    labels = stack(atlases)
    disputed = (labels != labels[0]).any(0)
    expected = slow_staple(labels[:, disputed], 4, result.details["staple_iterations"])
    assert np.allclose(probabilities(result, range(4))[:, disputed].T, expected, atol=1e-3)


def test_over_all_voxels_it_agrees_with_simpleitk_and_swells():
    _, truth, atlases = head(9)
    peer = sitk.GetArrayFromImage(sitk.MultiLabelSTAPLE([sitk.GetImageFromArray(a) for a in stack(atlases)]))
    whole = fused(None, atlases, method="staple", staple_region="all", iterations=200)
    assert mean_dice(whole, peer * (peer <= 5)) > 0.9  # it also relabels undisputed voxels
    assert np.count_nonzero(whole) > 1.1 * np.count_nonzero(fused(None, atlases, method="staple"))
    assert np.count_nonzero(whole) > np.count_nonzero(truth.array)


def test_it_learns_which_raters_are_careless():
    random = np.random.default_rng(0)
    truth = blobs(10, (20, 20, 12))[1][0][1]

    def rater(slips):
        noise = random.integers(0, 4, truth.array.shape)
        return None, like(truth, np.where(random.random(noise.shape) < slips, noise, truth.array))

    raters = [rater(slips) for slips in (0.05, 0.05, 0.9, 0.9, 0.9, 0.9)]
    staple, voting = (np.mean(fused(None, raters, method=m) == truth.array) for m in ("staple", "mv"))
    assert staple > 0.94 > 0.88 > voting
