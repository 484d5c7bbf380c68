"""3D Slicer's .seg.nrrd: named segments in layers."""

import colorsys
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, urlencode

import numpy as np

from atlasfuse.core.layers import label_map, label_type, labels_in, plan_disjoint, relabel
from atlasfuse.core.naming import described, distinct, from_names, numbered, placeholder_numbers
from atlasfuse.core.structures import Code, Segmentation, Structure
from atlasfuse.core.volume import Grid
from atlasfuse.errors import log
from atlasfuse.io.formats import nrrd
from atlasfuse.io.formats.header import Header
from atlasfuse.io.formats.streams import damaged
from atlasfuse.io.labels import MAX_LABEL, as_labels

ANATOMY = Code("123037004", "SCT", "Anatomical Structure")  # the category of a code that came without one
_TERMINOLOGY, _KIND, _DETAILS = "TerminologyEntry", "DICOM.RTROIInterpretedType", "DICOM.CodeDetails"
_CONTEXTS = ("Segmentation category and type - DICOM master list", "Anatomic codes - DICOM master list")


@dataclass(frozen=True)
class _Segment:
    layer: int
    value: int
    structure: Structure


def has_segments(header: Header) -> bool:
    return any(re.match(r"Segment\d+_", key) for key in header.fields)


def _segments(header: Header) -> list[_Segment]:
    numbers = {int(match[1]) for key in header.fields if (match := re.match(r"Segment(\d+)_", key))}
    segments = []
    for number in sorted(numbers):
        prefix = f"Segment{number}_"
        own = {
            key.removeprefix(prefix): text for key, text in header.fields.items() if key.startswith(prefix)
        }
        try:
            # Before Slicer 4.11 each segment had a layer to itself, and neither field.
            layer = int(own.get("Layer", number if header.count > 1 else 0))
            value = int(own.get("LabelValue", 1))
            shades = [min(max(round(255 * float(part)), 0), 255) for part in own.get("Color", "").split()]
        except (ValueError, OverflowError):
            raise damaged(header.path, f"the description of segment {number} makes no sense") from None
        if not (0 <= layer < header.count and 0 < value <= MAX_LABEL):
            raise damaged(header.path, f"segment {number} lies in layer {layer} with value {value}")
        color = (shades[0], shades[1], shades[2]) if len(shades) >= 3 else None
        structure = _tagged(Structure(own.get("Name") or f"Segment_{value}", color), own.get("Tags", ""))
        segments.append(_Segment(layer, value, structure))
    return segments


def _tagged(structure: Structure, text: str) -> Structure:
    """With what the tags say. A terminology entry is context~category~type~modifier~ and then a region."""
    tags = {key: value for key, colon, value in (tag.partition(":") for tag in text.split("|")) if colon}
    terms = [term.split("^") for term in tags.get(_TERMINOLOGY, "").split("~")[1:]] + [[]] * 3
    category, code, modifier = (
        Code(term[1], term[0], term[2]) if len(term) == 3 and all(term) else None for term in terms[:3]
    )
    kind, details = tags.pop(_KIND, ""), tuple(parse_qsl(tags.pop(_DETAILS, "")))
    code = code and replace(code, details=details)
    return replace(
        structure, kind=kind, code=code, category=category, modifier=modifier, tags=tuple(tags.items())
    )


def _tags(structure: Structure) -> str:
    tags = dict(structure.tags)
    if structure.code and _TERMINOLOGY not in tags:
        terms = [
            "^".join(re.sub(r"[|~^]", " ", part) for part in (code.scheme, code.value, code.meaning))
            if code
            else "^^"
            for code in (structure.category or ANATOMY, structure.code, structure.modifier)
        ]
        tags[_TERMINOLOGY] = "~".join([_CONTEXTS[0], *terms, _CONTEXTS[1], "^^", "^^"])
    ours = {_KIND: structure.kind, _DETAILS: urlencode(structure.code.details) if structure.code else ""}
    tags |= {key: value for key, value in ours.items() if value}
    return "|".join(f"{key}:{value}" for key, value in tags.items()) + "|"


def read(header: Header) -> Segmentation:
    segments = _segments(header)
    volumes = [as_labels(header, each.trimmed()) for each in header.all_stored()]
    # Another program may have added labels and kept the header.
    listed = {(segment.layer, segment.value) for segment in segments}
    held = [(index, value) for index, volume in enumerate(volumes) for value in labels_in(volume.array)]
    segments += [_Segment(*place, Structure(f"Label_{place[1]}")) for place in held if place not in listed]
    names, values = [each.structure.name for each in segments], [each.value for each in segments]
    if not all(placeholder_numbers([name]) for name in names):
        names = distinct(names, lambda what, name: log.warning(f"{header.path} has {what}: {name}."))
    labels = numbered(names, values)
    if placeholder_numbers(names) and header.count == 1 and sorted(labels) != sorted(values):
        name, label, value = next(row for row in zip(names, labels, values, strict=True) if row[1] != row[2])
        log.warning(
            f"{header.path}: {name} is stored as {value}, and read as label {label}, because Slicer changes "
            "the stored values. If they are what counts, name the segments after them or export a label map."
        )
    layers = []
    for index, volume in enumerate(volumes):
        pairs = zip(segments, labels, strict=True)
        mapping = {segment.value: label for segment, label in pairs if segment.layer == index}
        layers.append(relabel(volume, mapping))
    structures = {
        label: replace(segment.structure, name=name)
        for segment, label, name in zip(segments, labels, names, strict=True)
    }
    return from_names(header.grid, layers, structures)


def default_color(label: int) -> tuple[int, int, int]:
    """A colour for a structure that has none; near labels get far hues."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.65, 0.95))
    return red, green, blue


def encode(segmentation: Segmentation) -> Iterable[bytes]:
    # Slicer reads no 2D segmentations, so a plane is written as one slice.
    grid, structures = Grid(segmentation.grid.shape, segmentation.grid.affine), described(segmentation)
    groups = plan_disjoint(segmentation, structures) or [()]
    layers = [label_map(segmentation, group) for group in groups]
    texts: dict[str, str] = {}
    for number, (label, structure) in enumerate(structures.items()):
        layer = next(index for index, group in enumerate(groups) if label in group)
        fields = {
            "Color": " ".join(f"{part / 255:.6g}" for part in structure.color or default_color(label)),
            "ColorAutoGenerated": "0",
            "Extent": " ".join(f"0 {size - 1}" for size in grid.shape),
            "ID": f"Segment_{label}",
            "LabelValue": str(label),
            "Layer": str(layer),
            "Name": structure.name,
            "NameAutoGenerated": "0",
            "Tags": _tags(structure),
        }
        texts |= {f"Segment{number}_{key}": text for key, text in fields.items()}
    texts |= {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    dtype = label_type(structures).newbyteorder("<")

    def slabs() -> Iterator[bytes]:
        for start in range(0, grid.shape[2], 8):
            box = (
                slice(0, grid.shape[0]),
                slice(0, grid.shape[1]),
                slice(start, min(start + 8, grid.shape[2])),
            )
            yield np.stack([layer.on(grid.crop(box)).array.T for layer in layers], -1, dtype=dtype).tobytes()

    return nrrd.encode_layers(grid, dtype, slabs(), len(layers), texts)
