"""Time, memory and Dice of the same arrays at 1 mm, as a person's, and at 0.05 mm, as a mouse's.

python benchmarks/units.py
"""

import shutil

from harness import ATLASFUSE, OUT, THREADS, mean_dice, measure, table

import atlasfuse
from atlasfuse.jobs.phantom import phantom, phantom_grid
from atlasfuse.register.transform import scaling

SHAPE, ATLASES, EDGES = (96, 104, 68), 6, (1, 0.05)


def written(edge, subjects):
    folder = OUT / "units" / f"{edge:g}"
    shutil.rmtree(folder, ignore_errors=True)
    grid = atlasfuse.Grid(SHAPE, scaling(edge))
    names = [(f"set/images/{i}", f"set/labels/{i}") for i in range(ATLASES)]
    for pair, subject in zip([("target", "truth"), *names], subjects, strict=True):
        for name, volume in zip(pair, subject, strict=True):
            atlasfuse.write(folder / f"{name}.nii.gz", atlasfuse.Volume(volume.array, grid))
    return folder


def figures(folder, repeats=1):
    """For each command, its seconds, gigabytes and Dice. Those of `register` and `refine` follow a vote."""
    target, registered, voted = folder / "target.nii.gz", folder / "registered", folder / "mv.nii.gz"
    common = ["--target", target, "--threads", THREADS]
    fuse = [*ATLASFUSE, "fuse", *common, "--atlases", registered, "--method"]
    commands = {
        "register": [*ATLASFUSE, "register", *common, "--atlases", folder / "set"],
        "auto": [*fuse, "auto"],
        "nlm": [*fuse, "nlm"],
        "refine": [*ATLASFUSE, "refine", *common, "--probabilities", voted],
    }
    found = {}
    for name, command in commands.items():
        output = registered if name == "register" else folder / f"{name}.nii.gz"
        timing = measure([*command, "-o", output], repeats)
        if name == "register":
            measure([*fuse, "mv", "-o", output := voted])
        found[name] = timing.seconds, timing.gigabytes, mean_dice(output, folder / "truth.nii.gz")
    return found


def main():
    subjects = [phantom(phantom_grid(SHAPE), seed) for seed in range(ATLASES + 1)]
    # The first run of each command may compile kernels.
    person, mouse = (figures(written(edge, subjects), repeats=2) for edge in EDGES)
    rows = [
        [
            name,
            *(
                f"{each[name][i]:.{digits}f}"
                for i, digits in enumerate((2, 2, 3))
                for each in (person, mouse)
            ),
        ]
        for name in person
    ]
    header = [f"{what}, {edge:g} mm" for what in ("Seconds", "GB", "Dice") for edge in EDGES]
    table("The same arrays at two spacings", ["Command", *header], rows)


if __name__ == "__main__":
    main()
