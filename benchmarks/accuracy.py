"""The accuracy of auto beside ANTs, what each of its parts adds, and how far its self-judgement holds.

python accuracy.py [COHORT ...]. A cohort is a name in the data folder, or a folder of registered cases.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import dice_per_label, registered_cases, table
from scipy.stats import spearmanr

import atlasfuse
from atlasfuse.catalog import Recipe
from atlasfuse.learn import auto
from atlasfuse.pipeline.stages import Aid, score_cases
from atlasfuse.quality.survey import Survey, screen


def scored(result, truth):
    """Of the truth's structures and the invented ones."""
    return {m.label: m.values for m in atlasfuse.compare(result, truth) if m.counts_in("dice")}


def means(metrics, found):
    """Dice over all structures, and HD95 over those in `found`: a missed structure has none."""
    return np.mean([row["dice"] for row in metrics.values()]), np.mean(
        [metrics[label]["hd95"] for label in found]
    )


def ablations(case):
    """auto, and then auto with one part left out at a time. It learns once for all."""
    bad = screen([Survey.of(case)])
    screened = case.with_atlases([i for i, name in enumerate(case.names) if name not in bad])
    model = auto.fit(screened.without_target())
    yield "auto", score_cases([case], Recipe(), aids=[Aid(model, lambda scores: scores)])[0]
    case, labels = screened, case.values.size
    evidence = auto.Evidence.of(case)
    corrected = auto.correct(evidence, auto.Corrector(**model), case)

    def decided(scores):
        return auto.supported(auto.favour_dice(scores, labels), evidence.start, case)

    followed = auto.follow_contours(corrected, case)
    yield "without the network", decided(auto.follow_contours(evidence.start, case))
    yield "without smoothing", decided(corrected)
    yield "without the Dice rule", auto.supported(followed, evidence.start, case)
    yield "without the test of support", auto.favour_dice(followed, labels)


def calibration_error(result, truth):
    """Expected calibration error of the winning probability over the disputed voxels, in ten bins."""
    case, scores = result.groups()[0]
    true = truth.on(case.grid).array.ravel()[scores.voxels]
    confidence, right = scores.scores[scores.winners], case.values[scores.codes[scores.winners]] == true
    bins = np.minimum(confidence * 10, 9).astype(int)
    return np.abs(np.bincount(bins, confidence) - np.bincount(bins, right)).sum() / bins.size


def spoilt(result):
    """The case with three atlases left out, and with them blank, moved by 10 mm, and with labels swapped."""
    case = result.prepared.cases[0]
    yield case.with_atlases(range(3, len(case.names)))
    labels, images, shift = case.codes.copy(), case.images.copy(), round(10 / case.spacing[2])
    labels[0], images[0] = 0, 0
    labels[1], images[1] = np.roll(labels[1], shift, -1), np.roll(images[1], shift, -1)
    labels[2] = np.where(labels[2] == 1, 2, np.where(labels[2] == 2, 1, labels[2]))
    yield replace(case, codes=labels, images=images)


def measure_cohort(name, estimates):
    found = defaultdict(list)
    for path in sorted(filter(Path.is_dir, Path(name).iterdir())) if "/" in name else registered_cases(name):
        truth = atlasfuse.read_image(path / "truth.nii.gz")
        jlf = atlasfuse.fuse(path / "target.nii.gz", path, method="jlf")
        others = {
            part: replace(jlf, recipe=Recipe(), scores=[scores])
            for part, scores in ablations(jlf.prepared.cases[0])
        } | {"jlf": jlf}
        result = others.pop("auto")
        metrics = scored(result, truth)
        found["calibration"].append([calibration_error(each, truth) for each in (result, jlf)])
        for row in result.quality["structures"]:
            if row["label"] in metrics:
                estimates.append((name, row["label"], row["estimated_dice"], metrics[row["label"]]["dice"]))
        if (path / "ants_jlf.nii.gz").exists():
            others["ANTs"] = path / "ants_jlf.nii.gz"
        if name in ("hippocampus", "headneck"):
            for part, case in zip(
                ("three atlases left out", "three atlases spoilt"), spoilt(result), strict=True
            ):
                others[part] = replace(result, scores=score_cases([case], Recipe()))
            found["named"].append(set(case.names[:3]) <= set(others[part].details["atlases_left_out"]))
        everyone = {"auto": metrics} | {part: scored(other, truth) for part, other in others.items()}
        common = [
            label
            for label in metrics
            if all(label in m and np.isfinite(m[label]["hd95"]) for m in everyone.values())
        ]
        for part, each in everyone.items():
            found[part].append(means(each, common))
    return {part: np.mean(values, 0) for part, values in found.items()}


def few_atlases(cohorts):
    """auto's lead over the best fixed method, with atlases drawn at random for each case."""
    rows = []
    loaded = {
        cohort: [
            (path, atlasfuse.fuse(path / "target.nii.gz", path, method="lwv"))
            for path in registered_cases(cohort)
        ]
        for cohort in cohorts
    }
    for images, count in (True, 2), (True, 3), (True, 5), (False, 2), (False, 5), (False, None):
        methods, leads = ["auto", "mv", "sba", *(["lwv", "lwsba", "jlf"] * images)], []
        for cohort in cohorts:
            dice = []
            for seed, (path, result) in enumerate(loaded[cohort]):
                case = result.prepared.cases[0]
                case = case.with_atlases(
                    np.random.default_rng(seed).permutation(len(case.names))[:count].tolist()
                )
                case = case if images else replace(case, images=None, target=None)
                results = (replace(result, scores=score_cases([case], Recipe(method))) for method in methods)
                truth = atlasfuse.read_image(path / "truth.nii.gz").on(result.prepared.grid).array
                dice.append([np.mean([*dice_per_label(r.labels.array, truth).values()]) for r in results])
            ours, *fixed = np.mean(dice, 0)
            leads.append(f"{ours - max(fixed):+.3f}")
        rows.append(["With images" if images else "Labels alone", count or "All", *leads])
    table("auto's lead over the best fixed method", ["Atlases", "Count", *cohorts], rows)


def rank_correlations(estimates):
    cohorts, labels, estimated, true = map(np.array, zip(*estimates, strict=True))
    groups = {"all": np.ones(len(true), bool), "all but brain": cohorts != "brain"}
    groups |= {cohort: cohorts == cohort for cohort in np.unique(cohorts)}
    groups |= {
        f"{c}, label {v}": (cohorts == c) & (labels == v)
        for c, v in sorted(set(zip(cohorts, labels, strict=True)))
    }
    return [
        [
            name,
            rows.sum(),
            f"{spearmanr(estimated[rows], true[rows])[0]:.2f}",
            f"{np.mean(estimated[rows] - true[rows]):+.3f}",
        ]
        for name, rows in groups.items()
        if rows.sum() > 2
    ]


def main(names):
    estimates = []
    cohorts = {name: measure_cohort(name, estimates) for name in names}
    parts = [
        p
        for p in dict.fromkeys(p for found in cohorts.values() for p in found)
        if p not in ("calibration", "named")
    ]
    rows = [
        [p, *("{:.4f}, {:.2f}".format(*found[p]) if p in found else "" for found in cohorts.values())]
        for p in parts
    ]
    rows.append(
        ["share of cases with all three named", *(found.get("named", "") for found in cohorts.values())]
    )
    rows.append(
        [
            "calibration error: auto, jlf",
            *("{:.3f}, {:.3f}".format(*found["calibration"]) for found in cohorts.values()),
        ]
    )
    table("Mean Dice, and mean HD95 in mm over the structures that every row finds", ["", *cohorts], rows)
    table(
        "Estimated against true Dice",
        ["Structures", "Count", "Rank correlation", "Mean error"],
        rank_correlations(estimates),
    )
    few_atlases([name for name in names if name in ("hippocampus", "headneck")])


if __name__ == "__main__":
    main(sys.argv[1:] or ["hippocampus", "headneck", "brain", "heart", "abdomen"])
