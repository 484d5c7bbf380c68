"""How much memory a fusion will need, so that one that cannot fit is refused before it starts."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from atlasfuse.catalog import Recipe
from atlasfuse.core.inputs import Inputs
from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.runtime.limits import available_memory

_PROGRAM = 100e6  # bytes: Python, numpy and LLVM
_HEADROOM = 300e6  # for registration, and for what headers cannot tell
_PER_BOX_VOXEL = 16  # for the masks and maps of a stage
_PER_VOTE = 8  # one atlas at one disputed voxel: its label, similarity and weight
_PER_PLAIN_VOTE = 3  # in `auto`, which weighs only a few voxels, in bytes
_PER_FILE_VOXEL = 2  # while a thread reads a file
_PAGE_SLACK = 0.03  # share of the rows that lie in the same pages as those that are held


def needed_memory(
    recipe: Recipe,
    boxes: Sequence[tuple[int, ...]],
    disputed: Sequence[int],
    channels: int,
    reading: int,
    rows: Sequence[Array | None] = (),
) -> float:
    """In bytes.

    `boxes` are the (N, Z, Y, X) shapes of its cases and `disputed` their regions' sizes. `reading` is the
    number of voxels that are being read at once. `rows` are the cases' `held`.
    """
    held = 0.0
    for box, own in zip_longest(boxes, rows):
        share = 1.0 if own is None else float(own.mean()) + _PAGE_SLACK
        held += math.prod(box[1:]) * (box[0] * 2 * (1 + channels) * share + _PER_BOX_VOXEL)
    per_voxel = max(stage.bytes_per_voxel for stage in recipe.stages)
    per_vote = _PER_PLAIN_VOTE if all(stage.fit for stage in recipe.stages) else _PER_VOTE
    fixed = max(stage.most_fixed_bytes for stage in recipe.stages)
    work = sum(count * (box[0] * per_vote + per_voxel) for box, count in zip(boxes, disputed, strict=True))
    return _PROGRAM + held + max(reading * _PER_FILE_VOXEL, work + min(fixed, 20 * work))


def likely_memory(inputs: Inputs, recipe: Recipe) -> float:
    """From headers alone, for planning: as if the structures filled the scan and an eighth were disputed."""
    shape = inputs.reference.grid.shape
    boxes, disputed = [(len(inputs.atlases), *shape)], [math.prod(shape) // 8]
    return _HEADROOM + needed_memory(recipe, boxes, disputed, len(inputs.target), 0)


def check_memory(needed: float) -> None:
    if needed > (available := available_memory()):
        raise AtlasfuseError(
            f"this job needs about {needed / 1e9:.2g} GB of memory, and may use {available / 1e9:.2g} GB. "
            "Allow it more, or use fewer atlases, structures or threads."
        )
