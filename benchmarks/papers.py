"""The two papers' comparisons, measured by `atlasfuse crossval`, as one Markdown table for each.

python benchmarks/papers.py [gorthi] [wachinger] [--cohorts NAME ...] [--preset paper] [--cases N]

Each run's report, with all metrics and pictures, stays in out/papers.
"""

import argparse
import json
import shutil
import subprocess
from collections import defaultdict
from statistics import mean
from typing import NamedTuple

from harness import ATLASFUSE, OUT, THREADS, phantom_case, registered_cases, table

from atlasfuse.evaluate.statistics import holm, wilcoxon

COHORTS = "hippocampus", "headneck", "heart", "abdomen"
PHANTOM_SHAPE, PHANTOM_SPACING, PHANTOM_CASES = (200, 222, 52), (0.9, 0.9, 2.5), 6
SIGNIFICANT = 0.05
AS_PRINTED = "sba+smooth:scaling=paper:smooth-weight=3:edge-sensitivity=0"
# Gorthi et al., Table I: Dice in per cent, alone, with smoothness, and with the neighbourhood prior too.
PUBLISHED = {
    "mv": (60.5, 62.6, 63.3),
    "gwv": (62.7, 64.0, 64.9),
    "lwv": (66.6, 67.9, 64.2),
    "sba": (53.7, 45.3, 62.8),
    "gwsba": (58.2, 52.4, 63.1),
    "lwsba": (60.7, 54.2, 63.0),
    "prior": (63.3,),
}
MRFS = "", "+smooth", "+full"
REFINEMENTS = "", "+spectral", "+blur", "+gp"


class Finding(NamedTuple):
    better: str
    worse: str
    metric: str = "dice"
    remark: str = ""


GORTHI = [
    Finding("lwv", "mv"),
    Finding("lwv+smooth", "lwv"),
    Finding("lwv", "lwv+full"),
    Finding("mv", "sba"),
    Finding("gwsba", "sba"),
    Finding("lwsba", "gwsba"),
    Finding("sba+full", "sba"),
    Finding("lwsba+full", "lwsba"),
    Finding("sba", AS_PRINTED, remark=", paper's weights"),
]
WACHINGER = [
    Finding("rf", "nlm"),
    Finding("rf+spectral", "rf"),
    Finding("nlm+gp", "nlm"),
    Finding("rf+gp", "rf"),
    Finding("rf+gp", "rf+spectral"),
    Finding("rf+gp", "rf", "modified_hausdorff", ", MHD"),
    Finding("rf+gp:balance=0", "rf", remark=", unbalanced"),
    Finding("rf+gp", "rf+blur"),
]


def cases(cohort, limit):
    if cohort != "phantom":
        return registered_cases(cohort)[:limit]
    seeds = range(1, PHANTOM_CASES + 1)[:limit]
    return [phantom_case(f"parotids-{seed}", PHANTOM_SHAPE, PHANTOM_SPACING, 8, 2, seed) for seed in seeds]


def cross_validate(study, findings, cohort, options):
    """Each case's mean over its structures, by method and metric: Dice in per cent, distances in mm."""
    folder = OUT / "papers" / f"{study}-{cohort}-{options.preset}"
    shutil.rmtree(folder / "cases", ignore_errors=True)  # the rest resumes, unless the code has changed
    (folder / "cases").mkdir(parents=True)
    for case in cases(cohort, options.cases):
        (folder / "cases" / case.name).symlink_to(case.resolve())
    methods = ",".join([study, *(method for finding in findings for method in finding[:2])])
    words = "--atlases", folder / "cases", "--methods", methods, "--preset", options.preset
    command = [*ATLASFUSE, "crossval", *words, "--threads", str(options.threads), "-o", folder / "out"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    values = defaultdict(lambda: defaultdict(list))
    for row in json.loads((folder / "out" / "results.json").read_text())["rows"]:
        if row["status"] in ("ok", "missed"):
            values[row["method"], "modified_hausdorff"][row["case"]].append(float(row["modified_hausdorff"]))
        if row["status"] in ("ok", "missed") or row["invented"]:
            values[row["method"], "dice"][row["case"]].append(100 * row["dice"])
    return {key: [mean(own[case]) for case in sorted(own)] for key, own in values.items()}


def slashed(figures):
    return "/".join(f"{figure:.1f}" for figure in figures)


def judged(findings, runs):
    """For each finding: its title, each cohort's difference, and the verdict over all patients."""
    rows, gains = [], []
    for better, worse, metric, remark in findings:
        cells, pooled = [], []
        for run in runs.values():
            first, second = run[better, metric], run[worse, metric]
            differences = [0 if a == b else a - b for a, b in zip(first, second, strict=True)]
            cells.append(f"{mean(differences):+.2f}" + "†" * (wilcoxon(first, second) < SIGNIFICANT))
            pooled += [difference if metric == "dice" else -difference for difference in differences]
        rows.append([f"`{better.split(':')[0]}` beats `{worse.split(':')[0]}`{remark}", *cells])
        gains.append(pooled)
    p_values = holm([wilcoxon(pooled, [0] * len(pooled)) for pooled in gains])
    for row, pooled, p in zip(rows, gains, p_values, strict=True):
        verdict = "unclear" if p >= SIGNIFICANT else "yes" if mean(pooled) > 0 else "no"
        row.append(f"{verdict} ({'<0.001' if p < 0.001 else f'{p:.3f}'})")
    return rows


def gorthi(options):
    runs = {cohort: cross_validate("gorthi", GORTHI, cohort, options) for cohort in options.cohorts}
    published, rows = {}, []
    for method, figures in PUBLISHED.items():
        variants = [method + mrf for mrf in MRFS[: len(figures)]]
        published |= dict(zip(variants, figures, strict=True))
        ours = (slashed(mean(run[variant, "dice"]) for variant in variants) for run in runs.values())
        rows.append([f"`{method}`", slashed(figures), *ours, ""])
    for finding, (title, *cells) in zip(GORTHI, judged(GORTHI, runs), strict=True):
        theirs = published[finding.better] - published[finding.worse.split(":")[0]]
        rows.append([title, f"{theirs:+.1f}", *cells])
    table("Gorthi et al.", ["Dice %: alone/`smooth`/`full`", "Paper", *runs, "Holds (p)"], rows)


def wachinger(options):
    runs = {cohort: cross_validate("wachinger", WACHINGER, cohort, options) for cohort in options.cohorts}
    rows = [
        [f"`{m}`", *(slashed(mean(run[m + r, "dice"]) for r in REFINEMENTS) for run in runs.values()), ""]
        for m in ("nlm", "rf")
    ]
    header = ["Dice %: alone/`spectral`/`blur`/`gp`", *runs, "Holds (p)"]
    table("Wachinger et al.", header, rows + judged(WACHINGER, runs))


if __name__ == "__main__":
    studies = {"gorthi": gorthi, "wachinger": wachinger}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="gorthi|wachinger", help="default: both")
    parser.add_argument("--cohorts", nargs="+", choices=[*COHORTS, "brain", "phantom"], default=COHORTS)
    parser.add_argument("--preset", choices=["default", "paper"], default="default")
    parser.add_argument("--cases", type=int, metavar="N", help="only the first N cases of each cohort")
    parser.add_argument("--threads", type=int, default=THREADS)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"there is no study {unknown.pop()}")
    for name in arguments.studies or studies:
        studies[name](arguments)
    print(
        f"\n† Wilcoxon p < {SIGNIFICANT} in the cohort. Holds: over all patients, with Holm's correction. "
        "MHD is the modified Hausdorff distance in mm."
    )
