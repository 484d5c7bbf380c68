"""Matching structures by name, and giving each one label value across a set of segmentations."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from atlasfuse.core.layers import label_map, labels_in, present_labels, relabel
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError

_PLACEHOLDER = re.compile(r"(?:segment|label)?[ _-]?0*([1-9]\d{0,8})", re.IGNORECASE | re.ASCII)


def name_key(name: str) -> str:
    """What two spellings of a name share: no case, and no separators except between digits (PTV_5_4)."""
    text = re.sub(r"[\s_.\-\u2010-\u2015]+", "_", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<!\d)_|_(?!\d)", "", text) or name


def numbered(names: Sequence[str], own: Sequence[int] = ()) -> list[int]:
    """Labels for a file's structures: its own if distinct, else from names like Label_7, else by name."""
    in_names = [int(match[1]) for name in names if (match := _PLACEHOLDER.fullmatch(name))]
    for labels in (own, in_names):
        if len({label for label in labels if label > 0}) == len(names):
            return list(labels)
    order = sorted(range(len(names)), key=lambda index: name_key(names[index]))
    return [order.index(index) + 1 for index in range(len(names))]


def from_names(grid: Grid, layers: Iterable[Volume], structures: Mapping[int, Structure]) -> Segmentation:
    """A file's structures. If their names are all like Segment_1, they are known by value instead."""
    named = not all(_PLACEHOLDER.fullmatch(structure.name) for structure in structures.values())
    return Segmentation(grid, tuple(layers), dict(sorted(structures.items())), named or not structures)


def described(segmentation: Segmentation) -> dict[int, Structure]:
    """The structures to write out, ascending: all that are named, or else those that have a voxel."""
    labels = sorted({*present_labels(segmentation), *(segmentation.structures if segmentation.named else ())})
    return {label: segmentation.structures.get(label, Structure(f"Label_{label}")) for label in labels}


def unify(
    segmentations: Sequence[Segmentation],
    table: Mapping[int, Structure] = {},
    aliases: Mapping[str, str] = {},
) -> list[Segmentation]:
    """The same segmentations with one label value, name and colour for each structure.

    Named structures take their values from the table, else from their files if these agree, else in order
    of name. Two names of one file that mean the same structure are merged.
    """
    if not any(each.named for each in segmentations):
        return _unify_label_maps(segmentations, table)
    meanings = _meanings(aliases)
    segmentations = [each if each.named else _name_by_table(each, table, meanings) for each in segmentations]

    def key(name: str) -> str:
        return name_key(meanings.get(name_key(name), name))

    found: dict[str, list[tuple[int, Structure]]] = defaultdict(list)
    for each in segmentations:
        for label, structure in each.structures.items():
            found[key(structure.name)].append((label, structure))
    listed: dict[str, list[int]] = defaultdict(list)
    for label, structure in table.items():
        listed[key(structure.name)].append(label)
    values = _choose_values(
        {name: {label for label, _ in found[name]} for name in sorted(found)}, listed, table
    )
    preferred = {name_key(name): name for name in sorted(meanings.values(), reverse=True)}
    structures = {}
    for name, value in values.items():
        seen = [structure for _, structure in found[name]]
        structures[value] = _describe(seen, table.get(value) or Structure(preferred.get(name, "")))
    return [
        _renumber(each, {label: values[key(own.name)] for label, own in each.structures.items()}, structures)
        for each in segmentations
    ]


def _meanings(aliases: Mapping[str, str]) -> dict[str, str]:
    """The name that each alias's key comes to, following aliases of aliases."""
    direct = {name_key(alias): name for alias, name in aliases.items()}
    meanings = {}
    for alias, name in direct.items():
        passed = {alias}
        while name_key(direct.get(name_key(name), name)) != name_key(name):
            if name_key(name) in passed:
                raise AtlasfuseError(f"the aliases of '{name}' lead round in a circle. Remove one of them.")
            passed.add(name_key(name))
            name = direct[name_key(name)]
        meanings[alias] = name
    return meanings


def _choose_values(
    own: Mapping[str, set[int]], listed: Mapping[str, list[int]], table: Mapping[int, Structure]
) -> dict[str, int]:
    values = {}
    for name in own.keys() & listed.keys():
        choices = listed[name] if len(listed[name]) == 1 else sorted(own[name] & set(listed[name]))
        if len(choices) != 1:
            raise AtlasfuseError(
                f"the label table gives '{table[listed[name][0]].name}' the labels "
                f"{' and '.join(map(str, listed[name]))}. Give each its own name."
            )
        values[name] = choices[0]
    rest = [name for name in own if name not in values]
    theirs = [label for name in rest for label in own[name]]
    if len(theirs) == len(rest) == len(set(theirs) - table.keys()):
        return values | dict(zip(rest, theirs, strict=True))
    return values | {name: value for value, name in enumerate(rest, max(table, default=0) + 1)}


def _describe(seen: Sequence[Structure], listed: Structure | None) -> Structure:
    """The table's name and colour, else the commonest among the files, else the first in sorted order."""
    names, colors = sorted(each.name for each in seen), sorted(each.color for each in seen if each.color)
    kinds = sorted(each.kind for each in seen if each.kind)
    listed = listed or Structure("")
    return Structure(
        listed.name or max(names, key=names.count),
        listed.color or max(colors, key=colors.count, default=None),
        listed.kind or max(kinds, key=kinds.count, default=""),
    )


def _unify_label_maps(
    segmentations: Sequence[Segmentation], table: Mapping[int, Structure]
) -> list[Segmentation]:
    seen = defaultdict(list)
    for each in segmentations:
        for label, structure in each.structures.items():
            seen[label].append(structure)
    structures = {**table, **{label: _describe(own, table.get(label)) for label, own in seen.items()}}
    if 255 not in structures and _are_masks_of_1_and_255(segmentations):
        segmentations = [
            replace(each, layers=tuple(relabel(layer, {1: 1, 255: 1}) for layer in each.layers))
            for each in segmentations
        ]
    return [replace(each, structures=structures) for each in segmentations]


def _are_masks_of_1_and_255(segmentations: Sequence[Segmentation]) -> bool:
    """Programs disagree on which value marks the inside of a mask."""
    highest = set()
    for each in segmentations:
        highest.add(max((int(layer.array.max()) for layer in each.layers), default=0))
        if not highest <= {0, 1, 255}:
            return False
    return highest >= {1, 255} and all(len(present_labels(each)) <= 1 for each in segmentations)


def _name_by_table(
    segmentation: Segmentation, table: Mapping[int, Structure], meanings: Mapping[str, str]
) -> Segmentation:
    """A label map among named structures, named by the table or by aliases of names like Segment_1."""
    names = {label: own for label, own in segmentation.structures.items() if name_key(own.name) in meanings}
    names = {**table, **names}
    labels = present_labels(segmentation)
    if unknown := [label for label in labels if label not in names]:
        raise AtlasfuseError(
            f"some inputs name their structures and others are label maps, where label {unknown[0]} has no "
            "name. Give --label-table with a name for every label."
        )
    return replace(segmentation, structures={label: names[label] for label in labels}, named=True)


def _renumber(
    segmentation: Segmentation, mapping: Mapping[int, int], all_: Mapping[int, Structure]
) -> Segmentation:
    sources = defaultdict(list)
    for old, new in mapping.items():
        sources[new].append(old)
    layers = list(segmentation.layers)
    if any(old != new for old, new in mapping.items()):
        single = {olds[0]: new for new, olds in sources.items() if len(olds) == 1}
        held = [{old: single[old] for old in labels_in(layer.array) if old in single} for layer in layers]
        layers = [relabel(layer, own) for layer, own in zip(layers, held, strict=True) if own]
        for new, olds in sources.items():
            if len(olds) > 1:
                union = label_map(segmentation, olds)
                layers.append(relabel(union, dict.fromkeys(olds, new)))
    layers = layers or [label_map(segmentation, ())]
    return Segmentation(segmentation.grid, tuple(layers), {new: all_[new] for new in sorted(sources)}, True)
