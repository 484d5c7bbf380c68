"""How much memory a fusion will need, so that one that cannot fit is refused before it starts."""

import math
import os
import resource
from collections.abc import Sequence

from atlasfuse.catalog import Recipe
from atlasfuse.errors import AtlasfuseError
from atlasfuse.workers import cgroup_settings

_PROGRAM = 100e6  # bytes: Python, numpy and LLVM
_PER_BOX_VOXEL = 16  # for the masks and maps of a stage
_PER_VOTE = 8  # one atlas at one disputed voxel: its label, similarity and weight
_PER_FILE_VOXEL = 2  # while a thread reads a file


def available_memory() -> int:
    """The bytes that the machine, cgroups, Slurm and `ulimit -v` allow this process."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    limits += [int(text) for text in cgroup_settings("memory.max", "memory.limit_in_bytes") if text.isdigit()]
    if os.environ.get("SLURM_MEM_PER_NODE", "").isdigit():
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20)
    return min(limit for limit in limits if limit > 0)


def check_memory(
    recipes: Sequence[Recipe],
    boxes: Sequence[tuple[int, ...]],
    disputed: Sequence[int],
    channels: int,
    reading: int,
) -> None:
    """Refuse a job whose estimate is more than it may use.

    `boxes` are the (N, Z, Y, X) shapes of its cases and `disputed` their regions' sizes. `reading` is the
    number of voxels that are being read at once.
    """
    held = sum(math.prod(box) * 2 * (1 + channels) + math.prod(box[1:]) * _PER_BOX_VOXEL for box in boxes)
    stages = [stage for recipe in recipes for stage in recipe.stages]
    per_voxel, fixed = (
        max(stage.bytes_per_voxel for stage in stages),
        max(stage.most_fixed_bytes for stage in stages),
    )
    work = sum(count * (box[0] * _PER_VOTE + per_voxel) for box, count in zip(boxes, disputed, strict=True))
    needed = _PROGRAM + held + max(reading * _PER_FILE_VOXEL, work + min(fixed, 20 * work))
    if needed > (available := available_memory()):
        raise AtlasfuseError(
            f"this job needs about {needed / 1e9:.2g} GB of memory, and may use {available / 1e9:.2g} GB. "
            "Allow it more, or use fewer atlases, structures or threads."
        )
