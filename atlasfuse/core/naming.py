"""Matching structures by name, and giving each one label value across a set of segmentations."""

import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from atlasfuse.core.layers import label_map, labels_in, present_labels, relabel
from atlasfuse.core.sides import split_side
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError

_PLACEHOLDER = re.compile(r"(?:segment|label)?[ _-]?0*([1-9]\d{0,8})", re.IGNORECASE | re.ASCII)


def name_key(name: str) -> str:
    """What two spellings of a name share: no case, and no separators except between digits (PTV_5_4)."""
    text = re.sub(r"[\s_.\-\u2010-\u2015]+", "_", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<!\d)_|_(?!\d)", "", text) or name


def structure_key(name: str) -> str:
    """What all names of one structure share: as `name_key`, however the side is spelt and wherever it is."""
    side, rest = split_side(name)
    return name_key(rest) + side[:1]


def placeholder_numbers(names: Sequence[str]) -> list[int] | None:
    """The numbers in names like Segment_7 or Label_7, if every name has one of its own."""
    numbers = [int(match[1]) for name in names if (match := _PLACEHOLDER.fullmatch(name))]
    return numbers if len(set(numbers)) == len(names) else None


def distinct(names: Sequence[str], remark: Callable[[str, str], None]) -> list[str]:
    """A name that a file uses again gets a number, so that the two structures stay two."""
    names = list(names)
    for place, name in enumerate(names):
        if name in names[:place]:
            names[place] = next(new for n in itertools.count(2) if (new := f"{name} ({n})") not in names)
            remark("names that repeat, and are numbered", names[place])
    return names


def numbered(names: Sequence[str], own: Sequence[int] = ()) -> list[int]:
    """Labels for a file's structures: from names like Label_7, else its own if distinct, else by name.

    Names come first because programs renumber: Slicer does whenever it merges layers.
    """
    if numbers := placeholder_numbers(names):
        return numbers
    if len({label for label in own if label > 0}) == len(names):
        return list(own)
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
    of name. Two structures of one file stay two, however alike their names, unless an alias joins them.
    """
    if not any(each.named for each in segmentations):
        return _unify_label_maps(segmentations, table)
    meanings = _meanings(aliases)
    segmentations = [each if each.named else _name_by_table(each, table, meanings) for each in segmentations]
    key = matching([[own.name for own in each.structures.values()] for each in segmentations], aliases)
    found: dict[str, list[tuple[int, Structure]]] = defaultdict(list)
    for each in segmentations:
        for label, structure in each.structures.items():
            found[key(structure.name)].append((label, structure))
    listed: dict[str, list[int]] = defaultdict(list)
    for label, structure in table.items():
        listed[key(structure.name)].append(label)
    preferred = {key(name): name for name in sorted(meanings.values(), reverse=True)}
    seen = {name: [structure for _, structure in own] for name, own in found.items()}
    spelt = {name: name_key(preferred.get(name) or _describe(own, None).name) for name, own in seen.items()}
    for name in found.keys() & listed.keys():
        alike = [label for label in listed[name] if name_key(table[label].name) == spelt[name]]
        listed[name] = alike or listed[name]
    order = sorted(found, key=lambda name: (spelt[name], name))
    values = _choose_values({name: {label for label, _ in found[name]} for name in order}, listed, table)
    structures = {
        value: _describe(seen[name], table.get(value) or Structure(preferred.get(name, "")))
        for name, value in values.items()
    }
    return [
        _renumber(each, {label: values[key(own.name)] for label, own in each.structures.items()}, structures)
        for each in segmentations
    ]


def matching(files: Sequence[Collection[str]], aliases: Mapping[str, str] = {}) -> Callable[[str], str]:
    """A function that gives equal keys to the names of one structure, given the names in each file."""
    meanings = _meanings(aliases)
    by_side = {structure_key(alias): meanings[name_key(alias)] for alias in sorted(aliases)}
    counts = Counter(name for names in files for name in names)
    # Only capitals show the side in LParotid, and lparotid must still be the same.
    sided = {name_key(name): structure_key(name) for name in sorted(counts) if split_side(name)[0]}

    def meaning(name: str) -> str | None:
        return meanings.get(name_key(name)) or by_side.get(structure_key(name))

    @functools.cache
    def shared(name: str) -> str:
        name = meaning(name) or name
        return sided.get(name_key(name)) or structure_key(name)

    # Of a file's names with one key, the commonest keeps it, and the others match only to the letter.
    apart = set()
    for names in files:
        keepers: dict[str, str] = {}
        for name in sorted(names, key=lambda name: (-counts[name], name)):
            if name_key(name) not in meanings and keepers.setdefault(shared(name), name) != name:
                apart.add(name)
    return lambda name: f"{shared(name)}\0{name}" if name in apart else shared(name)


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
    """What the table says, else the commonest among the files, else the first in sorted order."""

    def commonest(*fields: str) -> dict[str, Any]:
        givers = [listed] if listed and getattr(listed, fields[0]) else seen
        rows = [[getattr(each, name) for name in fields] for each in givers if getattr(each, fields[0])]
        rows.sort(key=lambda row: (row[0], repr(row)))
        return dict(zip(fields, max(rows, key=rows.count), strict=True)) if rows else {}

    parts = commonest("name") | commonest("color") | commonest("kind") | commonest("tags")
    structure = replace(seen[0], **parts | commonest("code", "category", "modifier"))
    if len(seen) > 1:  # that an atlas was "completed" says nothing of what is made from it
        return replace(
            structure, tags=tuple(tag for tag in structure.tags if tag[0] != "Segmentation.Status")
        )
    return structure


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
    structures = {new: all_[new] for new in sorted(sources)}
    return replace(segmentation, layers=tuple(layers), structures=structures, named=True)
