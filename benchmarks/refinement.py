"""Refinement and patch labelling: what the contours add, and our solvers beside dense ones.

python benchmarks/refinement.py [gains] [variance] [parotids] [search]      (default: all)
"""

import sys
import time

import numpy as np
from harness import THREADS, dice_per_label, phantom_case, registered_cases, table
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import blas, cho_factor, cho_solve
from threadpoolctl import threadpool_limits

from atlasfuse.catalog import Recipe
from atlasfuse.core.volume import Volume
from atlasfuse.fusion.patches.regions import region_boxes, voxels_to_label
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.request import Request
from atlasfuse.pipeline.prepare import prepare
from atlasfuse.pipeline.stages import score_case
from atlasfuse.refine.covariance import faces_crossed, neighborhood
from atlasfuse.refine.gp import posterior_mean, posterior_variance
from atlasfuse.refine.prior import Prior, contour_scale
from atlasfuse.runtime.workers import Workers

BLURS = 0.4, 0.6, 0.8  # in contour scales
COHORTS = "hippocampus", "headneck", "heart", "abdomen", "brain"


def parotid_phantom():
    return phantom_case("parotids", (512, 512, 150), (0.9, 0.9, 2.5), atlases=12, structures=2)


def load(folder):
    return prepare(Request([folder / "target.nii.gz"], folder).open(), Recipe("nlm"), Workers(THREADS))


def timed(function, *arguments):
    """The result, and the seconds on the clock and on the processors."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = function(*arguments)
    return result, np.array([time.perf_counter(), time.process_time()]) - start


def prior_of(case, scores, recipe):
    settings = recipe.settings(recipe.stages[-1])
    names = "rho", "reach", "contour_scale", "across_slices"
    return Prior(case, scores, *(settings[name] for name in names)), settings["noise_variance"]


def gains():
    """The blur's width is chosen for each cohort with the truth in hand."""
    changes = [np.mean([variants(folder) for folder in registered_cases(cohort)], 0) for cohort in COHORTS]
    rows = [
        ["`gp`", *(f"{own[0]:+.2f}" for own in changes)],
        ["`gp --balance 0`", *(f"{own[1]:+.2f}" for own in changes)],
        ["Best `blur --balance 0`", *(f"{own[2:].max():+.2f}" for own in changes)],
    ]
    table("Dice points that refinement adds to `rf`", ["", *COHORTS], rows)


def variants(folder):
    (case,), truth = load(folder).cases, open_image(folder / "truth.nii.gz").read()
    stages = [("none", {}), ("gp", {}), ("gp", {"balance": 0})]
    stages += [("blur", {"blur_sigma": width * contour_scale(case), "balance": 0}) for width in BLURS]
    dices = []
    for name, options in stages:
        codes = score_case(case, Recipe("rf", refine=name, options=options)).code_map()
        found = Volume(case.values.astype(np.uint16)[codes], case.grid).on(truth.grid)
        dices.append(100 * np.mean([*dice_per_label(found.array, truth.array.astype(np.uint16)).values()]))
    case.forget()
    return np.subtract(dices[1:], dices[0])


def variance():
    """Against eq. 4 solved to convergence, one voxel at a time, at 40 random voxels."""
    rows = []
    folders = {name: registered_cases(name)[0] for name in ("hippocampus", "headneck")}
    for name, folder in (folders | {"phantom": parotid_phantom()}).items():
        (case,) = load(folder).cases
        prior, noise = prior_of(case, score_case(case, Recipe("lwv")), Recipe("lwv", refine="gp"))
        kernel, errors = prior.covariance(), []
        estimate, seconds = timed(posterior_variance, kernel, noise, case.workers)
        for voxel in np.random.default_rng(0).choice(np.flatnonzero(prior.region), (40, 1)):
            strips, unit = kernel.around(voxel, np.ones(1), kernel.shape)
            exact = noise * posterior_mean(kernel.products(strips)[1], unit, noise, 1e-6)[unit > 0]
            errors.append(abs(estimate.ravel()[voxel] / exact - 1))
        rows.append(
            [name, f"{np.sqrt(np.mean(np.square(errors))):.2%}", f"{np.max(errors):.2%}", f"{seconds[0]:.1f}"]
        )
    table("Relative error of the posterior variance", ["Case", "RMS", "Largest", "Seconds"], rows)


def dense_means(prior, z, observed, noise):
    """Eq. 3 in one slice: W filled in one offset at a time, K = B B^T, and Cholesky, in double precision."""
    y, x = np.nonzero(prior.region[z])
    pad = max(prior.radius)
    numbers = np.full(np.add(prior.shape[1:], 2 * pad), -1)
    numbers[y + pad, x + pad] = np.arange(y.size)
    contours = np.pad(prior.contours[:, z], [(0, 0), (pad, pad), (pad, pad)])
    weights = np.zeros((y.size, y.size))
    for offset, taper in zip(*neighborhood(prior.coupled_spacing, prior.reach), strict=True):
        strongest, others = np.zeros(y.size), numbers[y + pad + offset[1], x + pad + offset[2]]
        linked = others >= 0
        for axis, _, dy, dx in faces_crossed(offset.tolist()):
            at = y + pad + dy, x + pad + dx
            strongest, linked = np.maximum(strongest, contours[axis][at]), linked & (numbers[at] >= 0)
        weights[linked, others[linked]] = taper * np.exp(-strongest[linked] / prior.rho)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    noisy = blas.dsyrk(1.0, weights.T, trans=1)
    noisy[np.diag_indices(y.size)] += noise
    return observed - noise * cho_solve(cho_factor(noisy, overwrite_a=True, check_finite=False), observed)


def parotids():
    """Both sides solve slice by slice, over the same pixels. Only ours is charged for the contours."""
    (case,), rows = load(parotid_phantom()).cases, []
    scores = score_case(case, Recipe("lwv"))
    probabilities = np.array([scores.probability(code) for code in range(len(case.values))])
    for preset in "default", "paper":
        recipe = Recipe(None, "none", "gp", preset, {"across_slices": False, "balance": 0})
        score_case(case, Recipe(None, refine="gp", options={"rho": 1}), scores)  # loads the kernels
        ours, seconds = timed(score_case, case, recipe, scores)
        prior, noise = prior_of(case, scores, recipe)
        sizes = prior.region.sum((1, 2))
        used, _ = np.flatnonzero(sizes), prior.contours
        z = used[np.argsort(sizes[used])[len(used) // 2]]
        means, dense = timed(dense_means, prior, z, probabilities[:, z, prior.region[z]].T, noise)
        agreeing = means.argmax(1) == ours.code_map()[z][prior.region[z]]
        dense *= ((sizes / sizes[z]) ** 2).sum()
        times = f"{seconds[0]:.2f}", f"{dense[0]:.1f}", *(f"{ratio:.0f}x" for ratio in dense / seconds)
        rows.append([preset, sizes.max(), *times, f"{np.mean(agreeing):.2%}"])
    header = ["Preset", "Most pixels in a slice", "gp, s", "Dense, s", "Ratio", "CPU ratio", "Same label"]
    table(
        "Two parotids, 512 x 512 x 150: gp against dense Cholesky, scaled from the median slice", header, rows
    )


def search():
    """Each patch of the region against all atlas patches in its box. The peer is timed on a sample."""
    from sklearn.neighbors import NearestNeighbors

    (case,) = load(parotid_phantom()).cases
    _, window = timed(score_case, case, Recipe("nlm"))
    _, ours = timed(score_case, case, Recipe("nlm", options={"search": "region"}))
    padded = np.pad([case.target[0], *case.images[:, 0]], [(0, 0), (1, 1), (3, 3), (3, 3)], "edge")
    patches, wanted = sliding_window_view(padded, (3, 7, 7), (1, 2, 3)), voxels_to_label(case, 0)
    peer = np.zeros(2)
    for box in region_boxes(wanted):
        queries = patches[0][box][wanted[box]].reshape(-1, 147).astype(np.float32)
        library = patches[1:, *box].reshape(-1, 147).astype(np.float32)
        index = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(library)
        peer += timed(index.kneighbors, queries[:2048])[1] * len(queries) / len(queries[:2048])
    row = [f"{window[0]:.2f}", f"{ours[0]:.1f}", f"{peer[0]:.1f}", *(f"{r:.1f}x" for r in peer / ours)]
    header = ["nlm in its window, s", "nlm --search region, s", "scikit-learn, s", "Ratio", "CPU ratio"]
    table("Two parotids: the 10 nearest patches", header, [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gains, variance, parotids, search)}
    for name in sys.argv[1:] or parts:
        # The command line keeps BLAS to one thread inside ours; the dense peers need theirs.
        with threadpool_limits(THREADS if name in ("parotids", "search") else 1):
            parts[name]()
