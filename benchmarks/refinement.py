"""Refinement and patch labelling: accuracy against the best blur, speed against dense solvers, and memory.

python benchmarks/refinement.py [gains] [variance] [parotids] [search] [brain] [large]      (default: all)
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import ATLASFUSE, THREADS, measure, phantom_case, registered_cases, table
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import blas, cho_factor, cho_solve
from threadpoolctl import threadpool_limits

from atlasfuse.catalog import Recipe
from atlasfuse.evaluate.overlap import dice_per_label
from atlasfuse.fusion.patches.regions import region_boxes, voxels_to_label
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.request import Request
from atlasfuse.pipeline.prepare import prepare
from atlasfuse.pipeline.run import Job, run
from atlasfuse.pipeline.stages import score_case
from atlasfuse.refine.covariance import faces_crossed, neighborhood
from atlasfuse.refine.gp import posterior_mean, posterior_variance
from atlasfuse.refine.prior import Prior, contour_scale
from atlasfuse.runtime.workers import Workers

BLURS = 0.1, 0.4, 0.5, 0.6, 0.8  # in contour scales; the first is no blur at all
BALANCES = 0, 0.1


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
    for cohort in "hippocampus", "headneck", "brain":
        cohort_gains(cohort, registered_cases(cohort))
    cohort_gains("two parotids", [parotid_phantom()])


def cohort_gains(cohort, folders):
    """The blur's width and balance are chosen for each row with the truth in hand."""
    rows = []
    for method in "nlm", "rf", "lwv", "jlf":
        plain, gp, unbalanced, *blurs = np.mean([variants(folder, method) for folder in folders], 0)
        changes = gp - plain, unbalanced - plain, max(blurs) - plain, gp - max(blurs)
        rows.append([method, f"{plain:.4f}", *(f"{change:+.4f}" for change in changes)])
    header = ["Method", "Dice", "gp", "gp, balance 0", "Best blur", "gp over best blur"]
    table(f"What refinement adds: {cohort}", header, rows)


def variants(folder, method):
    job = Job(Request([folder / "target.nii.gz"], folder).open(), Workers(THREADS))
    truth, case = open_image(folder / "truth.nii.gz").read(), run(job, Recipe(method)).prepared.cases[0]
    scale = contour_scale(case.shape, case.spacing)
    stages = [("none", {}), ("gp", {}), ("gp", {"balance": 0})]
    for width, balance in itertools.product(BLURS, BALANCES):
        stages.append(("blur", {"blur_sigma": width * scale, "balance": balance}))
    true = truth.array.astype(np.uint16)
    found = (run(job, Recipe(method, refine=name, options=options)).labels for name, options in stages)
    dices = (dice_per_label(volume.on(truth.grid).array, true) for volume in found)
    return [np.mean([*dice.values()]) for dice in dices]


def variance():
    """Against eq. 4 solved to convergence, one voxel at a time, at 100 random voxels."""
    rows = []
    folders = {name: registered_cases(name)[0] for name in ("hippocampus", "headneck")}
    for name, folder in (folders | {"phantom": parotid_phantom()}).items():
        (case,) = load(folder).cases
        prior, noise = prior_of(case, score_case(case, Recipe("lwv")), Recipe("lwv", refine="gp"))
        kernel, errors = prior.covariance(), []
        estimate, seconds = timed(posterior_variance, kernel, noise, case.workers)
        for voxel in np.random.default_rng(0).choice(np.flatnonzero(prior.region), (100, 1)):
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
    folder, rows = parotid_phantom(), []
    (case,) = load(folder).cases
    scores = score_case(case, Recipe("lwv"))
    probabilities = np.array([scores.probability(code) for code in range(len(case.values))])
    for preset in "default", "paper":
        recipe = Recipe(None, "none", "gp", preset, {"across_slices": False, "balance": 0})
        score_case(case, Recipe(None, refine="gp", options={"rho": 1}), scores)  # loads the kernels
        ours, seconds = timed(score_case, case, recipe, scores)
        prior, noise = prior_of(case, scores, recipe)
        sizes = prior.region.sum((1, 2))
        used, _ = np.flatnonzero(sizes), prior.contours
        dense, agreeing = np.zeros(2), []
        for z in (sample := used[len(used) // 6 :: len(used) // 3][:3]):
            means, spent = timed(dense_means, prior, z, probabilities[:, z, prior.region[z]].T, noise)
            dense += spent
            agreeing.append(np.mean(means.argmax(1) == ours.code_map()[z][prior.region[z]]))
        dense *= (sizes**2.0).sum() / (sizes[sample] ** 2.0).sum()
        times = f"{seconds[0]:.2f}", f"{dense[0]:.1f}", *(f"{ratio:.0f}x" for ratio in dense / seconds)
        rows.append([preset, sizes.max(), *times, f"{np.mean(agreeing):.2%}"])
    header = ["Preset", "Most pixels in a slice", "gp, s", "Dense, s", "Ratio", "CPU ratio", "Same label"]
    table("Two parotids, 512 x 512 x 150: gp against dense Cholesky, scaled from three slices", header, rows)
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "probabilities")
        atlases = ["--atlases", folder]
        commands = {
            "fuse --method lwv --save-probabilities": [
                "fuse",
                *atlases,
                "--method",
                "lwv",
                "--save-probabilities",
                saved,
            ],
            "refine --probabilities": ["refine", "--probabilities", saved],
            "refine --probabilities --preset paper": [
                "refine",
                "--probabilities",
                saved,
                "--preset",
                "paper",
            ],
            "refine --initial lwv": ["refine", *atlases, "--initial", "lwv"],
            "refine --initial nlm": ["refine", *atlases, "--initial", "nlm"],
        }
        processes("Two parotids, whole process", folder, commands)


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


def processes(title, folder, commands, repeats=2):
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        common = ["--target", folder / "target.nii.gz", "--threads", THREADS, "-o", Path(scratch, "x.nii.gz")]
        for name, words in commands.items():
            timing = measure([*ATLASFUSE, *words, *common], repeats)
            rows.append([name, *(f"{x:.2f}" for x in (timing.seconds, timing.cpu_seconds, timing.gigabytes))])
    table(title, ["Command", "Seconds", "CPU seconds", "GB"], rows)


def on_atlases(folder, *names):
    return {name: [*name.split(), "--atlases", folder] for name in names}


def brain():
    (folder,) = registered_cases("brain")
    processes(
        "brain, whole process", folder, on_atlases(folder, "fuse --method jlf", "refine --initial lwv"), 3
    )


def large():
    folders = {
        "brain": registered_cases("brain")[0],
        "512 x 512 x 200 phantom": phantom_case("large", (512, 512, 200), (0.9, 0.9, 2.0), 30, 20),
    }
    for name, folder in folders.items():
        commands = on_atlases(folder, "refine --initial nlm", "fuse --method rf")
        processes(f"{name}: patch methods, whole process", folder, commands, 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gains, variance, parotids, search, brain, large)}
    for name in sys.argv[1:] or parts:
        # The command line keeps BLAS to one thread inside ours; the dense peers need theirs.
        with threadpool_limits(THREADS if name in ("parotids", "search") else 1):
            parts[name]()
