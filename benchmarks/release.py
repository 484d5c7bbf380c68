"""What `fuse` and `evaluate` cost beside release 0.1.0, whose source is in the folder $ATLASFUSE_RELEASE.

The labels of the fixed methods are compared too.
"""

import compileall
import os
import sys

import numpy as np
from harness import ATLASFUSE, OUT, ROOT, THREADS, measure, registered_cases, table

import atlasfuse

RECIPES = {
    "auto": ("--method", "auto"),
    "jlf": ("--method", "jlf"),
    "lwv+gp": ("--method", "lwv", "--refine", "gp"),
    "mv": ("--method", "mv"),
}


def main():
    source = os.environ["ATLASFUSE_RELEASE"]
    for folder in source, ROOT:  # as an install does
        compileall.compile_dir(f"{folder}/atlasfuse", quiet=1)
    old = {"PYTHONPATH": source, "ATLASFUSE_CACHE": str(OUT / "release-kernels")}
    programs = {"old": ([sys.executable, "-P", "-m", "atlasfuse"], old), "new": (ATLASFUSE, {})}
    rows = {name: [name] for name in (*RECIPES, "evaluate")}
    cohorts = "hippocampus", "headneck", "brain"
    for cohort in cohorts:
        case = registered_cases(cohort)[0]
        for name, row in rows.items():
            seconds, files = [], [OUT / "release" / f"{cohort}-{name}-{which}.nii.gz" for which in programs]
            for (program, env), file in zip(programs.values(), files, strict=True):
                words = ["evaluate", case / "ants_jlf.nii.gz", case / "truth.nii.gz"]
                if name in RECIPES:
                    words = [
                        "fuse",
                        "--target",
                        case / "target.nii.gz",
                        "--atlases",
                        case,
                        *RECIPES[name],
                        "-o",
                        file,
                    ]
                repeats = 4 if cohort != "brain" else 1 if name == "auto" else 2
                seconds.append(measure([*program, *words, "--threads", THREADS], repeats, env=env).seconds)
            row.append(f"{seconds[0]:.2f}, {seconds[1]:.2f} ({seconds[1] / seconds[0] - 1:+.0%})")
            if name in RECIPES and name != "auto":
                differing = np.not_equal(*(atlasfuse.read_image(file).array for file in files)).sum()
                print(f"{cohort}, {name}: {differing} voxels differ")
    table("Seconds with 0.1.0, and now", ["", *cohorts], rows.values())


if __name__ == "__main__":
    main()
