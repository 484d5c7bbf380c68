"""Opens what `--opinion` is given: nnU-Net's .npz, or probabilities in the layouts that `refine` takes."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from atlasfuse.core.inputs import Inputs, Probabilities
from atlasfuse.core.volume import Volume, bounding_box, in_memory, union_box
from atlasfuse.errors import AtlasfuseError, UsageError
from atlasfuse.io.paths import check_file
from atlasfuse.io.probabilities import with_probabilities

_KEYS = "probabilities", "softmax"  # of nnU-Net 2 and 1


def open_opinion(inputs: Inputs, path: Path, labels: Sequence[int] | None) -> Sequence[Probabilities]:
    if not inputs.target:
        raise UsageError("--opinion needs --target, the scan that it was made from.")
    if path.suffix.lower() == ".npz":
        return [_open_npz(inputs, path, labels)]
    if given := with_probabilities(replace(inputs, atlases=[]), path, labels).probabilities:
        return given
    raise AtlasfuseError(
        f"{path} holds labels, where probabilities were expected. nnU-Net writes them with "
        "--save_probabilities."
    )


def _open_npz(inputs: Inputs, path: Path, labels: Sequence[int] | None) -> Probabilities:
    """It has no geometry, and its axes run the other way round. The .pkl beside it is never opened."""
    check_file(path)
    target = inputs.target[0]
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            key = next((key for key in _KEYS if key in arrays), None)
            stack = arrays[key] if key else None
    except (EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error):
        raise AtlasfuseError(f"{path} is damaged, or holds no plain arrays. Write it again.") from None
    if stack is None or stack.dtype.kind != "f":
        raise AtlasfuseError(
            f"{path} has no array of fractions called {' or '.join(_KEYS)}, as nnU-Net's has."
        )
    grid = target.grid
    if stack.shape[1:] != grid.shape[::-1] and key == "softmax":
        # nnU-Net 1 leaves out the planes that are 0 in all channels of the scan.
        boxes = filter(None, (bounding_box(each.read().on(grid).array != 0) for each in inputs.target))
        grid = grid.crop(union_box([*boxes] or [(slice(0, 1),) * 3]))
    if stack.shape[1:] != grid.shape[::-1]:
        raise AtlasfuseError(
            f"{path} has volumes of the shape {stack.shape[1:]}, where {grid.shape[::-1]} was expected for "
            f"{target.name}. Give the very file that the network was given as --target, or save the "
            "probabilities as a 4D NIfTI."
        )
    volumes = (Volume(channel.astype(np.float32, copy=False).T, grid) for channel in stack)
    channels = [replace(in_memory(volume, str(path)), files=(path,)) for volume in volumes]
    return Probabilities(str(path), channels, labels)
