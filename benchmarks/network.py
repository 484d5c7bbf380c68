"""The network alone against the U-Net peer: Dice on each cohort's targets, and CPU time on one thread.

usage: network.py [COHORT...] [--share 0.1] [--peer]

`--share` is the part of the planned steps that is run. `--peer` also trains the peer, for 3 to 8 minutes a
cohort. As for the peer, each label's largest piece is scored.
"""

import argparse
import subprocess
import sys
import time

import numpy as np
from harness import DATA, table
from scipy import ndimage

from atlasfuse.core.layers import labels_in, relabel
from atlasfuse.core.volume import Volume
from atlasfuse.io.volumes import open_image
from atlasfuse.learn.network import Scan, plan, predict, train
from atlasfuse.runtime.workers import Workers

PEER = DATA.parent / "tools" / "unet_peer.py"


def read(folder):
    for path in sorted((folder / "images").iterdir()):
        labels = open_image(folder / "labels" / path.name).read()
        yield open_image(path).read(), Volume(labels.array.astype(np.uint16), labels.grid)


def dice_of_largest_piece(mask, truth):
    pieces, _ = ndimage.label(mask)
    kept = pieces == 1 + np.bincount(pieces.ravel(), minlength=2)[1:].argmax()
    return 2 * (kept & truth).sum() / (kept.sum() + truth.sum())


def row(cohort, share, peer):
    atlases, workers = list(read(DATA / cohort / "atlases")), Workers(1)
    values = sorted({value for _, labels in atlases for value in labels_in(labels.array)})
    codes = {value: code for code, value in enumerate(values, 1)}
    scans = [Scan([image], [relabel(labels, codes)]) for image, labels in atlases]
    start = time.process_time()
    planned = plan(scans, [len(values) + 1])
    model = train(scans, planned, steps=(steps := round(share * planned.steps)), workers=workers)
    training, each, dice = time.process_time() - start, [], []
    for image, labels in read(DATA / cohort / "targets"):
        start = time.process_time()
        found = predict(model, [image], workers)[0].code_map()
        each.append(time.process_time() - start)
        truth = relabel(labels, codes).on(image.grid.canonical()).array
        dice.append(np.mean([dice_of_largest_piece(found == k, truth == k) for k in labels_in(truth)]))
    theirs = subprocess.check_output([sys.executable, PEER, DATA / cohort], text=True).strip() if peer else ""
    return [cohort, steps, f"{np.mean(dice):.3f}", f"{training:.0f}", f"{np.median(each):.2f}", theirs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="*", default=["heart", "abdomen", "headneck", "hippocampus"])
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    header = ["Cohort", "Steps", "Dice", "CPU s to train", "CPU s a target", "The peer"]
    table("The network alone", header, [row(name, options.share, options.peer) for name in options.cohorts])
