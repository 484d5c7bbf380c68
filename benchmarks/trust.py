"""Are bad structures flagged or refused, and good ones left in peace? On sound and on spoilt cases.

python trust.py [--method NAME] [--cases N] [COHORT ...]. Cohorts without registered cases are registered
first, once. The brain is taken at 2 mm.
"""

import argparse
import logging
from collections import Counter, defaultdict

import damage
import numpy as np
from harness import OUT, dice_per_label, registered_cases, table

from atlasfuse.catalog import Recipe
from atlasfuse.jobs.request import Request
from atlasfuse.pipeline.run import Job, run
from atlasfuse.runtime.workers import Workers

COHORTS = "hippocampus", "headneck", "heart", "abdomen", "brain"
SETS = {"sound": damage.SOUND, "spoilt": damage.SPOILT, "spoilt, held out": damage.HELD_OUT}


def judged(scene, method):
    """Was it refused? And each structure's true Dice, and what the result says of it."""
    target, atlases = scene.arguments()
    job = Job(Request([target], pairs=atlases).open(), Workers(), models=OUT / "models")
    result = run(job, Recipe(method), force=True)
    dice = dice_per_label(result.labels.array.astype(np.uint16), scene.truth)
    rows = result.quality["structures"]
    return bool(result.misfit), [(dice[row["label"]], row) for row in rows if row["label"] in dice]


def measure(cohort, method, count):
    """Counts for each kind of change, and the errors of the estimates on untouched cases."""
    folders, step = registered_cases(cohort)[:count], 2 if cohort == "brain" else 1
    counts, errors = defaultdict(Counter), []
    for number, folder in enumerate(folders):
        scene, other = (damage.Scene.read(f, step) for f in (folder, folders[number - 1]))
        for seed, change in enumerate(change for changes in SETS.values() for change in changes):
            if change is damage.other_patient and len(folders) == 1:
                continue
            refused, structures = judged(scene.changed(change, 100 * number + seed, other), method)
            counts[change].update(cases=1, refused=refused)
            for dice, row in structures:
                kind = "bad" if dice < 0.5 else "good" if dice > 0.8 else "fair"
                counts[change].update({kind: 1, f"{kind} flagged": row["review"]})
                if change is damage.untouched and row["estimated_dice"] is not None:
                    errors.append(abs(dice - row["estimated_dice"]))
                if (kind == "bad" and not row["review"]) or (
                    kind == "good" and row["review"] and not refused
                ):
                    logging.info("%s %s %s: Dice %.2f, %s", cohort, number, change.__name__, dice, row)
    return counts, errors


def cells(counts):
    total = sum(counts, Counter())
    pairs = ("refused", "cases"), ("bad flagged", "bad"), ("good flagged", "good")
    return [f"{total[part]} of {total[whole]}" for part, whole in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="*", default=COHORTS)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--cases", type=int, default=10)
    parser.add_argument("--verbose", action="store_true", help="List each miss and false alarm.")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO if options.verbose else logging.ERROR, format="%(message)s")
    logging.getLogger("atlasfuse").setLevel(logging.ERROR)
    found = {cohort: measure(cohort, options.method, options.cases) for cohort in options.cohorts}
    header = ["Refused", "Flagged, of Dice under 0.5", "Flagged, of Dice over 0.8"]
    rows = [
        [cohort, name, *cells(counts[change] for change in changes)]
        for cohort, (counts, _) in found.items()
        for name, changes in SETS.items()
    ]
    table("By cohort", ["Cohort", "Cases", *header], rows)
    rows = [
        [change.__name__, *cells(counts[change] for counts, _ in found.values())]
        for changes in SETS.values()
        for change in changes
    ]
    table("By kind of change", ["Change", *header], rows)
    table("Mean error of the estimated Dice", list(found), [[f"{np.mean(e):.3f}" for _, e in found.values()]])


if __name__ == "__main__":
    main()
