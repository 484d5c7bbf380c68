"""What made each result, by its provenance file, and whether its own patient was among the atlases."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.selection import without
from atlasfuse.core.structures import Segmentation
from atlasfuse.errors import AtlasfuseError, log
from atlasfuse.evaluate.cohort import Origin
from atlasfuse.evaluate.runs import structure_runs
from atlasfuse.io.bids_labels import recorded_names
from atlasfuse.io.outputs import provenance_path, read_json
from atlasfuse.io.ownership import state_of
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image

_UNREADABLE = OSError, ValueError, LookupError, TypeError, AttributeError


def own_part(result: Segmentation, path: Path) -> Segmentation:
    """Without the ROIs that --add-to took over, which may be the truth's, and under the atlases' names."""
    with suppress(*_UNREADABLE):
        if result.named and read_json(provenance_path(path))["inputs"]["add_to"]:
            ours = {}
            for recorded in recorded_names(path).values():
                written = re.compile(rf"{re.escape(recorded.name)}(_auto(_\d+)?)?", re.IGNORECASE)
                if labels := [v for v, own in result.structures.items() if written.fullmatch(own.name)]:
                    ours[max(labels)] = replace(result.structures[max(labels)], name=recorded.name)
            if ours:
                return replace(without(result, result.structures.keys() - ours.keys()), structures=ours)
    return result


@dataclass(frozen=True)
class Origins:
    """Reads an atlas at most once, however many results name it."""

    _outlines: dict[Path, set[bytes] | None] = field(default_factory=dict)

    def of(self, result: Path, truth: Segmentation) -> Origin | None:
        """None for a result that has no provenance file which can be read."""
        try:
            provenance = read_json(provenance_path(result))
            atlases, options = provenance["inputs"]["atlases"], provenance["options"]
            stages = [options.get(stage) for stage in ("method", "mrf", "refine")]
            if "output" in provenance and state_of(result) == "edited":
                log.warning("%s was edited, so its scores are not those of the method.", result.absolute())
            # A run that saw no images, or one of release 0.1.0, could not tell; the labels may.
            same = provenance.get("same_as_target")
            same, checked = (same, True) if same is not None else self._same_labels(atlases, result, truth)
            return Origin(
                str(provenance["version"]),
                "+".join(stage for stage in stages if stage not in (None, "none")),
                [str(atlas["name"]) for atlas in atlases],
                [*map(str, same)],
                checked,
                [*map(str, provenance["inputs"].get("same_patient", ()))],
            )
        except _UNREADABLE:
            return None

    def _same_labels(
        self, atlases: Iterable[Mapping[str, Any]], result: Path, truth: Segmentation
    ) -> tuple[list[str], bool]:
        """The atlases whose structures are the truth's, voxel for voxel, and whether all could be read."""
        own = _outlines(truth)
        found = {atlas["name"]: self._read(atlas, result) for atlas in atlases}
        # A couch can be the same for two patients, but not most of their structures.
        same = [name for name, its in found.items() if its and 2 * len(own & its) > min(len(own), len(its))]
        return same, bool(found) and None not in found.values()

    def _read(self, atlas: Mapping[str, Any], result: Path) -> set[bytes] | None:
        # Paths are as they were typed, in a folder that is not recorded but usually lies above the result.
        for base in Path(), *result.absolute().parents:
            if (path := base / atlas["labels"]).exists():
                if path not in self._outlines:
                    try:
                        grid = open_image(base / atlas["images"][0]).grid if atlas["images"] else None
                        self._outlines[path] = _outlines(open_segmentation(path, reference=grid).read())
                    except AtlasfuseError:
                        self._outlines[path] = None
                return self._outlines[path]
        return None


def _outlines(segmentation: Segmentation) -> set[bytes]:
    """A digest of each structure's voxels and place, whatever its label, format, orientation and crop."""
    grid, digests = segmentation.grid.canonical(), set()
    for runs in structure_runs(segmentation, grid).values():
        first = runs[0, [0, 1, 2, 2]]
        # In voxels, and off the halves and wholes that origins lie on, where rounding could go either way.
        place = np.floor((grid.affine @ [*first[:3], 1])[:3] / grid.spacing[::-1] + 0.29).astype(int)
        digests.add(hashlib.sha256((runs - first).tobytes() + place.tobytes()).digest())
    return digests
