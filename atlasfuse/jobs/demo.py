"""The synthetic sample case: writing one, and running the whole job on the one that is bundled."""

from collections.abc import Sequence
from pathlib import Path

from atlasfuse.io.tables import write_table
from atlasfuse.io.volumes import write_volume
from atlasfuse.phantom import phantom, phantom_grid, phantom_structures
from atlasfuse.workers import Workers


def write_phantom_case(
    folder: Path,
    shape: Sequence[int],
    spacing: Sequence[float] | None,
    atlases: int,
    structures: int,
    seed: int,
    workers: Workers,
) -> None:
    """Write images/, labels/, label_names.csv, target.nii.gz and, last, truth.nii.gz."""
    grid = phantom_grid(shape, spacing)
    names = [(f"images/synthetic_{i:02}", f"labels/synthetic_{i:02}") for i in range(1, atlases + 1)]

    def write(subject: int) -> None:
        volumes = phantom(grid, 1000 * seed + subject, structures)
        for name, volume in zip([("target", "truth"), *names][subject], volumes, strict=True):
            write_volume(folder / f"{name}.nii.gz", volume)

    workers.map(write, range(1, atlases + 1), "Making atlases")
    rows = [{"label": label, "name": s.name} for label, s in phantom_structures(structures).items()]
    write_table(folder / "label_names.csv", ["label", "name"], rows)
    write(0)
