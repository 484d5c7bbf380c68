"""Judges left against right, for structures whose names pair them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from atlasfuse.core.naming import name_key
from atlasfuse.core.sides import split_side
from atlasfuse.core.structures import Structure
from atlasfuse.core.volume import Array
from atlasfuse.quality.flags import Judge, is_outlier


def side_reasons(judges: Sequence[Judge], structures: Mapping[int, Structure]) -> Iterator[tuple[int, str]]:
    """Labels, and why each should be reviewed."""
    pairs: dict[str, dict[str, tuple[Judge, int]]] = defaultdict(dict)
    for judge in judges:
        for code, label in enumerate(judge.case.values.tolist()):
            side, rest = split_side(structures[label].name) if label in structures else ("", "")
            if side and judge.sizes[code]:
                pairs[name_key(rest)][side] = judge, code
    for pair in (pair for pair in pairs.values() if len(pair) == 2):
        left, right = pair["left"], pair["right"]
        ratio = left[0].sizes[left[1]] / right[0].sizes[right[1]]
        lefts, rights = _volumes(*left), _volumes(*right)
        usual = np.array([lefts[name] / rights[name] for name in lefts.keys() & rights.keys()])
        apart = _centre(*left) - _centre(*right)
        for judge, code in left, right:
            if apart[0] > 0.9 * np.linalg.norm(apart):  # the heart's sides lie askew, and are not meant
                yield int(judge.case.values[code]), "the left one lies on the patient's right"
            if is_outlier(ratio, usual):
                reason = f"the left one is {ratio:.2g} times the right, where {np.median(usual):.2g} is usual"
                yield int(judge.case.values[code]), reason


def _volumes(judge: Judge, code: int) -> dict[str, float]:
    return {
        name: size for name, size in zip(judge.case.names, judge.agreement.own[:, code], strict=True) if size
    }


def _centre(judge: Judge, code: int) -> Array:
    """In RAS mm, from the starts of its runs."""
    pieces = judge.pieces
    own = pieces.codes[pieces.owners] == code
    lengths = np.diff(pieces.bounds)[own]
    middles = np.unravel_index(pieces.bounds[:-1][own] + lengths // 2, judge.code_map.shape)
    return (judge.case.grid.affine @ [*np.average(middles, 1, lengths), 1])[:3]
