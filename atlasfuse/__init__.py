"""Multi-atlas segmentation of NIfTI, NRRD and DICOM volumes. See docs/python.md.

The names below are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from atlasfuse.api import compare, fuse, read_image, read_labels, train, write
    from atlasfuse.catalog import METHODS
    from atlasfuse.core.scores import LabelScores
    from atlasfuse.core.structures import Segmentation, Structure
    from atlasfuse.core.volume import Grid, Volume
    from atlasfuse.errors import AtlasfuseError
    from atlasfuse.pipeline.result import Result
    from atlasfuse.refine.sampling import sample_prior

__all__ = [
    "METHODS",
    "AtlasfuseError",
    "Grid",
    "LabelScores",
    "Result",
    "Segmentation",
    "Structure",
    "Volume",
    "compare",
    "fuse",
    "read_image",
    "read_labels",
    "sample_prior",
    "train",
    "write",
]
_MODULES = {
    "METHODS": "catalog",
    "AtlasfuseError": "errors",
    "LabelScores": "core.scores",
    "Structure": "core.structures",
    "sample_prior": "refine.sampling",
}  # all else: api


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)
