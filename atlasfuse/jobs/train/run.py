"""`train`, from file names to a library: checks, decides what can be kept, builds, and writes."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from atlasfuse.core.library import Library
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.io.library import REPORT, check_library_output, is_library, open_library, write_library
from atlasfuse.io.library_scans import grid_record
from atlasfuse.io.outputs import check_outputs, check_outside
from atlasfuse.jobs.request import Request
from atlasfuse.jobs.save import listed_folders
from atlasfuse.jobs.train.build import Builder
from atlasfuse.jobs.train.network import label_groups
from atlasfuse.jobs.train.trials import FEWEST_PEOPLE
from atlasfuse.jobs.train.workshop import Training, Workshop
from atlasfuse.learn.network import can_train
from atlasfuse.report.commissioning import Commissioning
from atlasfuse.runtime.workers import Workers


def train_files(request: Request, output: Path, training: Training, workers: Workers) -> Commissioning:
    """Write the library, or leave one that is up to date."""
    started, inputs = time.monotonic(), request.open()
    check_library_output(output, request.files(inputs))
    if not inputs.library:
        check_outside([output], listed_folders(request, inputs))
    check_outputs([work_folder(output) / "any.npz"], [])
    if training.network and not can_train():
        log.warning(
            "PyTorch is not installed, so no network is trained, and the labels will be about as good as a "
            "plain set's. Install 'atlasfuse[train]' and run this again."
        )
        training = replace(training, network=False)
    if resumed := work_folder(output).exists():
        log.info("Resuming from %s.", work_folder(output))
    try:
        shop = Workshop.of(inputs, training.mirror, work_folder(output), workers)
    except AtlasfuseError:
        if not resumed:
            shutil.rmtree(work_folder(output), ignore_errors=True)
        raise
    given = inputs.library.facts["channels"] if inputs.library else None
    facts = {
        "channels": given or [grid_record(image.grid) for image in inputs.atlases[0].images],
        "training": {"minutes": training.minutes, "seed": training.seed, "network": training.network},
        "groups": label_groups(shop),
    }
    earlier = _earlier(output, shop)
    continued = earlier is not None and _can_continue(earlier, facts, training)
    if earlier and continued and _unchanged(earlier, shop):
        log.info("%s is up to date.", output)
        os.utime(output)  # for Make
        report = Commissioning(earlier)
    else:
        builder = Builder(shop, training, started, earlier, continued)
        report = Commissioning(library := builder.build(facts), builder.samples)
        write_library(output, library, shop.records, shop.folder, report.html())
        log.info("Wrote %s, which holds the scans themselves. Read %s.", output, output / REPORT)
    shutil.rmtree(shop.folder, ignore_errors=True)
    if not report.library.facts["trials"]:
        log.warning(
            "No scan could be held out, which takes at least %d people's. So the library has no network, and "
            "its accuracy is unknown.",
            FEWEST_PEOPLE,
        )
    for warning in report.warnings():
        log.warning("%s", warning)
    return report


def work_folder(output: Path) -> Path:
    """It lasts until the library is written."""
    output = Path(os.path.realpath(output))
    return output.with_name(f".{output.name[-200:]}.atlasfuse-training")


def _earlier(output: Path, shop: Workshop) -> Library | None:
    """The library that is there, unless it has learnt from an atlas that was changed or taken away."""
    if not is_library(output):
        return None
    try:
        library = open_library(output)
    except AtlasfuseError:
        log.info("%s is damaged, so it is built anew.", output)
        return None
    return library if set(library.keys.values()) <= set(shop.keys.values()) else None


def _can_continue(earlier: Library, facts: Mapping[str, Any], training: Training) -> bool:
    """Without PyTorch, a network that is there is kept, whatever it was trained with."""
    before = earlier.facts
    if before["groups"] != facts["groups"] or not before["trials"]:
        return False
    return before["training"] == facts["training"] or not can_train()


def _unchanged(earlier: Library, shop: Workshop) -> bool:
    def described(library: Library | Workshop) -> str:
        atlases = [(a.name, a.subject, repr(a.labels.read().structures)) for a in library.atlases]
        return json.dumps([library.keys, atlases])

    return described(earlier) == described(shop)
