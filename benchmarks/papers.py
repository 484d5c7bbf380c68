"""The two papers' comparisons, measured by `atlasfuse crossval`, as Markdown.

python benchmarks/papers.py [gorthi] [wachinger] [--cohorts NAME ...] [--cases N] [--resume]
"""

import argparse
import json
import shutil
import subprocess

from harness import ATLASFUSE, OUT, THREADS, phantom_case, registered_cases, table

REAL = "hippocampus", "headneck"
PHANTOM_SHAPE, PHANTOM_SPACING, PHANTOM_CASES = (200, 222, 52), (0.9, 0.9, 2.5), 6
PRESETS = {"default": "our defaults", "paper": "`--preset paper`"}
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
GORTHI_FINDINGS = [
    ("gwv", "mv"),
    ("lwv", "mv"),
    ("lwv+smooth", "lwv"),
    ("gwsba", "sba"),
    ("lwsba", "sba"),
    ("sba", "sba+smooth"),
    ("sba+full", "sba"),
    ("gwsba+full", "gwsba"),
    ("lwsba+full", "lwsba"),
    ("lwv", "lwv+full"),
]


class Run:
    """One `crossval` over a cohort's cases."""

    def __init__(self, study, cohort, preset, options):
        folder = OUT / "papers" / f"{study}-{cohort}-{preset}"
        # `crossval` resumes across edits to the code, which leave the version as it was.
        shutil.rmtree(folder / "cases" if options.resume else folder, ignore_errors=True)
        (folder / "cases").mkdir(parents=True)
        for case in cases(cohort, options.cases):
            (folder / "cases" / case.name).symlink_to(case.resolve())
        words = "--atlases", folder / "cases", "--methods", study, "--preset", preset, "-o", folder / "out"
        command = [*ATLASFUSE, "crossval", *words, "--threads", str(options.threads)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self.results = json.loads((folder / "out" / "results.json").read_text())
        self.summary = {entry["method"]: entry for entry in self.results["summary"]}
        self.methods = list(self.results["methods"])

    def mean(self, method):
        return self.summary[method]["dice"]["mean"]

    def cell(self, method, metric, scale=1, digits=1):
        entry = self.summary[method]
        mean, sd, median = (entry[metric][key] for key in ("mean", "sd", "median"))
        if mean == "inf":
            return f"inf ({entry['missed']} missed; median {float(median):.{digits}f})"
        return f"{scale * mean:.{digits}f}" + ("" if sd is None else f" ± {scale * sd:.{digits}f}")

    def tests(self, metric, scale):
        return {
            f"{test['first']} against {test['second']}": (
                f"{scale * float('nan' if test['difference'] is None else test['difference']):+.2f} "
                f"(p {test['p']:.3f}, Holm {test['p_holm']:.3f})"
            )
            for test in self.results["comparisons"]
            if test["metric"] == metric
        }


def cases(cohort, limit):
    if cohort != "phantom":
        return registered_cases(cohort)[:limit]
    seeds = range(1, PHANTOM_CASES + 1)[:limit]
    return [phantom_case(f"parotids-{seed}", PHANTOM_SHAPE, PHANTOM_SPACING, 8, 2, seed) for seed in seeds]


def tests_table(title, runs, metric, scale):
    tests = [run.tests(metric, scale) for run in runs.values()]
    table(title, ["Wilcoxon", *runs], [[pair, *(found[pair] for found in tests)] for pair in tests[0]])


def gorthi(options):
    published = {
        method + mrf: dice
        for method, figures in PUBLISHED.items()
        for mrf, dice in zip(("", "+smooth", "+full"), figures, strict=False)
    }
    columns = ("Dice %", "dice", 100), ("sensitivity %", "sensitivity", 100), ("components", "components", 1)
    for preset in options.presets or PRESETS:
        runs = {c: Run("gorthi", c, preset, options) for c in options.cohorts or REAL}
        header = ["Method", "Paper's Dice %", *(f"{c} {title}" for c in runs for title, *_ in columns)]
        rows = [
            [method, dice, *(run.cell(method, *column) for run in runs.values() for _, *column in columns)]
            for method, dice in published.items()
        ]
        table(f"Gorthi et al., Table I, with {PRESETS[preset]}", header, rows)
        tests_table(f"Differences in Dice points, with {PRESETS[preset]}", runs, "dice", 100)
        findings = []
        for better, worse in GORTHI_FINDINGS:
            gains = [100 * (run.mean(better) - run.mean(worse)) for run in runs.values()]
            figures = published[better] - published[worse], *gains, sum(gains) / len(gains)
            holds = "yes" if min(gains) > 0 else "on average" if sum(gains) > 0 else "no"
            findings.append([f"{better} above {worse}", *(f"{figure:+.2f}" for figure in figures), holds])
        table(
            f"The paper's findings, with {PRESETS[preset]}",
            ["Finding", "Paper", *runs, "Mean", "Holds"],
            findings,
        )


def wachinger(options):
    for preset in options.presets or ["default"]:
        runs = {c: Run("wachinger", c, preset, options) for c in options.cohorts or (*REAL, "phantom")}
        columns = ("Dice %", "dice", 100, 1), ("MHD mm", "modified_hausdorff", 1, 2)
        rows = [
            [method, *(run.cell(method, *column) for run in runs.values() for _, *column in columns)]
            for method in next(iter(runs.values())).methods
        ]
        header = ["Method", *(f"{cohort} {title}" for cohort in runs for title, *_ in columns)]
        table(f"Wachinger et al., Fig. 3, with {PRESETS[preset]}", header, rows)
        tests_table("Differences in Dice points", runs, "dice", 100)
        tests_table("Differences in modified Hausdorff distance, mm", runs, "modified_hausdorff", 1)


if __name__ == "__main__":
    studies = {"gorthi": gorthi, "wachinger": wachinger}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="gorthi|wachinger", help="default: both")
    parser.add_argument("--cohorts", nargs="+", choices=[*REAL, "phantom"])
    parser.add_argument("--presets", nargs="+", choices=list(PRESETS))
    parser.add_argument("--cases", type=int, metavar="N", help="only the first N cases of each cohort")
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--resume", action="store_true", help="keep the segmentations of an earlier run")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(studies):
        parser.error(f"there is no study {unknown.pop()}")
    for name in arguments.studies or studies:
        studies[name](arguments)
