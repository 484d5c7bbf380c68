"""`train` and `segment` on the real cohorts: accuracy, what each part adds, the estimate of Dice, and time.

usage: python benchmarks/library.py [COHORT...] [--minutes M] [--targets N] [--reuse] [--quick]
                                    [--old PROGRAM] [--peer unet_peer.py]

Everything runs on one thread. A cohort takes as long as its training, 10 to 20 minutes without --minutes.
--reuse takes the libraries of the last run. --quick leaves out the plain set and the MRF.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
from harness import DATA, OUT, measure, table
from scipy.stats import pearsonr, spearmanr

from atlasfuse.catalog import Recipe
from atlasfuse.evaluate import metrics
from atlasfuse.io.atlas_sets import open_atlases
from atlasfuse.io.library import open_library
from atlasfuse.jobs.request import Request
from atlasfuse.learn.library.panel import Panel
from atlasfuse.pipeline.run import Job, run
from atlasfuse.pipeline.stages import score_case
from atlasfuse.register.settings import Alignment
from atlasfuse.runtime.workers import Workers

COHORTS = "heart", "abdomen", "headneck", "hippocampus"
PROGRAM = [sys.executable, "-m", "atlasfuse"]


def segment(target, atlases):
    request = Request([*target.images[0].files], atlases)
    return run(Job(request.open(), Workers(1), Alignment()), Recipe(), force=True)


def with_parts(target, library, quick):
    """The library's result, and the same with one part after another."""
    panels, decided = [], Panel.decided

    def spied(panel, weights):
        panels.append((panel, weights))
        return decided(panel, weights)

    Panel.decided = spied
    try:
        result = segment(target, library)
    finally:
        Panel.decided = decided
    parts = {
        "Its atlases alone": lambda panel, _: panel.atlases,
        "Its network alone": lambda panel, _: panel.opinions[0].scores,
        "The network without far pieces": lambda panel, weights: panel.mixed(np.ones(weights.size)),
        "An even mix": lambda panel, weights: panel.mixed(np.full(weights.size, 0.5)),
        "The learnt weights": lambda panel, weights: panel.mixed(weights),
    }
    found = {}
    for name, part in parts.items() if len(panels) == len(result.scores) else ():
        found[name] = replace(result, scores=[part(*each) for each in panels])
    found["Library"] = result
    if not quick:
        smooth = [score_case(case, Recipe(None, mrf="smooth"), scores) for case, scores in result.groups()]
        found["Library and MRF"] = replace(result, scores=smooth)
    return found


def accuracy(cohort, library, targets, quick):
    """Each variant's Dice and HD95 for each target, and each structure's true and estimated Dice."""
    scores, pairs = defaultdict(list), defaultdict(list)
    for target in targets:
        results = {} if quick else {"Plain set": segment(target, DATA / cohort / "atlases")}
        for name, result in (results | with_parts(target, library, quick)).items():
            rows = [
                m for m in metrics.measure(result.segmentation, target.labels.read()) if m.counts_in("dice")
            ]
            distances = [m.values["hd95"] for m in rows if m.status == "ok"]
            scores[name].append((np.mean([m.values["dice"] for m in rows]), np.mean(distances)))
            if name == "Library":
                estimates = {row["label"]: row["estimated_dice"] for row in result.quality["structures"]}
                for m in rows:
                    if estimates.get(m.label) is not None:
                        pairs[m.label].append((m.values["dice"], estimates[m.label]))
    return scores, [np.array(own).T for own in pairs.values()]


def timed(program, target, atlases, output):
    words = ["--target", target.images[0].name, "--atlases", atlases, "-o", output, "--threads", 1]
    output.unlink(missing_ok=True)
    return measure([*program, "segment", *words], threads=1)


def benchmark(cohort, options):
    folder, atlases = OUT / "library" / cohort, DATA / cohort / "atlases"
    library, record = folder / "library", folder / "training.json"
    if not (options.reuse and record.exists()):
        shutil.rmtree(folder, ignore_errors=True)
        budget = ["--minutes", options.minutes] if options.minutes else []
        training = measure(
            [*PROGRAM, "train", "--atlases", atlases, "-o", library, "--threads", 1, *budget], threads=1
        )
        record.write_text(json.dumps(vars(training)))
    training = json.loads(record.read_text())
    targets = open_atlases(DATA / cohort / "targets")[: options.targets]
    scores, pairs = accuracy(cohort, library, targets, options.quick)
    table(
        f"{cohort}: {len(targets)} targets",
        ["", "Dice", "HD95 mm"],
        [[name, f"{np.mean(own, 0)[0]:.4f}", f"{np.mean(own, 0)[1]:.2f}"] for name, own in scores.items()],
    )
    first = timed(PROGRAM, targets[0], library, folder / "first.nii.gz")
    rows = [
        ["Route", open_library(library).facts["template"]["route"]],
        ["Training: CPU s, GB", f"{training['cpu_seconds']:.0f}, {training['gigabytes']:.2f}"],
        ["First target: CPU s, GB", f"{first.cpu_seconds:.1f}, {first.gigabytes:.2f}"],
        ["Estimated Dice: mean error", f"{np.mean(np.abs(np.concatenate([e - t for t, e in pairs]))):.3f}"],
    ]
    if ranked := [own for own in pairs if own.shape[1] > 3 and own.std(1).all()]:
        found = (np.mean([correlation(*own)[0] for own in ranked]) for correlation in (spearmanr, pearsonr))
        rows.append(["Estimated Dice within a structure: Spearman, Pearson", "{:.2f}, {:.2f}".format(*found)])
    if options.old:
        old = timed([options.old], targets[0], atlases, folder / "old.nii.gz")
        rows.append(
            ["First target: 0.1.0's CPU time over ours", f"{old.cpu_seconds / first.cpu_seconds:.1f}"]
        )
    if options.peer and cohort in COHORTS:
        said = subprocess.run(
            [sys.executable, options.peer, DATA / cohort], capture_output=True, text=True, check=True
        )
        rows.append(["U-Net peer", re.sub(r"\s+", " ", said.stdout)])
    table(f"{cohort}: time and estimates", ["", ""], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cohorts", nargs="*", default=COHORTS)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--targets", type=int)
    parser.add_argument("--reuse", action="store_true")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--old", help="release 0.1.0's program")
    parser.add_argument("--peer", help="the U-Net's script")
    arguments = parser.parse_args()
    for name in arguments.cohorts:
        benchmark(name, arguments)
