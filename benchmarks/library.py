"""`train` and `segment` on the real cohorts: accuracy, what each part adds, the estimate of Dice, and time.

usage: python benchmarks/library.py [COHORT...] [--quick] [--peer unet_peer.py]

Everything runs on one thread. Training takes 5 to 10 minutes a cohort, and 40 for brain. With $REUSE set, the
libraries of the last run will do. --quick leaves out the plain set and the MRF.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
from harness import DATA, OUT, fresh, measure, table
from scipy.stats import spearmanr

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

COHORTS = "heart", "abdomen", "headneck", "hippocampus", "brain"
PROGRAM = [sys.executable, "-m", "atlasfuse"]


def trained(cohort):
    """The library of the default training, and what that took."""
    folder = OUT / "library" / cohort
    library, record = folder / "library", folder / "training.json"
    if not (os.environ.get("REUSE") and record.exists()):
        fresh(f"library/{cohort}")
        words = ["--atlases", DATA / cohort / "atlases", "-o", library, "--threads", 1]
        record.write_text(json.dumps(vars(measure([*PROGRAM, "train", *words], threads=1))))
    return library, json.loads(record.read_text())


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
        "Their mix": lambda panel, weights: panel.mixed(weights),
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


def benchmark(cohort, options):
    (library, training), targets = trained(cohort), open_atlases(DATA / cohort / "targets")
    scores, pairs = accuracy(cohort, library, targets, options.quick)
    table(
        f"{cohort}: {len(targets)} targets",
        ["", "Dice", "HD95 mm", "Each target"],
        [
            [name, *"{:.4f} {:.2f}".format(*np.mean(own, 0)).split(), " ".join(f"{d:.3f}" for d, _ in own)]
            for name, own in scores.items()
        ],
    )
    words = [
        "--target",
        targets[0].images[0].name,
        "--atlases",
        library,
        "-o",
        fresh(f"first/{cohort}") / "labels.nii.gz",
    ]
    first = measure([*PROGRAM, "segment", *words, "--threads", 1], threads=1)
    rows = [
        ["Route", open_library(library).facts["template"]["route"]],
        ["Training: CPU s, GB", f"{training['cpu_seconds']:.0f}, {training['gigabytes']:.2f}"],
        ["First target: CPU s, GB", f"{first.cpu_seconds:.1f}, {first.gigabytes:.2f}"],
        ["Estimated Dice: mean error", f"{np.mean(np.abs(np.concatenate([e - t for t, e in pairs]))):.3f}"],
    ]
    if ranks := [spearmanr(*own)[0] for own in pairs if own.shape[1] > 3 and own.std(1).all()]:
        rows.append(["Estimated Dice: rank correlation within a structure", f"{np.mean(ranks):.2f}"])
    if options.peer and cohort != "brain":
        said = subprocess.check_output([sys.executable, options.peer, DATA / cohort], text=True)
        rows.append(["U-Net peer", said.strip()])
    table(f"{cohort}: time and estimates", ["", ""], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cohorts", nargs="*", default=COHORTS)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peer", help="the U-Net's script")
    arguments = parser.parse_args()
    for name in arguments.cohorts:
        benchmark(name, arguments)
