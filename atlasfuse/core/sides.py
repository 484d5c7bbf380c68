"""Which side of the body a structure's name speaks of."""

import re
import unicodedata
from typing import Literal

Side = Literal["left", "right", ""]

_WORDS: dict[str, Side] = {
    **dict.fromkeys(("l", "lt", "lft", "lh", "left", "links", "linker", "gauche", "sx", "izq"), "left"),
    **dict.fromkeys(("izquierdo", "izquierda", "sinistra", "sinistro", "sinister"), "left"),
    **dict.fromkeys(("r", "rt", "rgt", "rh", "right", "rechts", "rechter", "droit", "droite"), "right"),
    **dict.fromkeys(("dx", "derecho", "derecha", "destra", "destro", "dextra", "dexter"), "right"),
}
# These mean other things inside a name, as in "re-plan".
_LAST_WORDS: dict[str, Side] = {"li": "left", "sin": "left", "re": "right", "dex": "right", "dxt": "right"}
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")  # ParotidLT holds two, and so does LParotid
_RUN_TOGETHER = re.compile(
    r"^(?:left(?!over)|right)(?=[a-z]{3})|(?<=[a-z]{3})(?:(?<!c)left|(?<!up)right)$", re.I
)
_LUMBAR = re.compile(r"l[\W_]*(?:spine|vert[a-z]*)|(?:vbs?|spine|vert[a-z]*)[\W_]*l|l[\W_]*\d", re.I)
_SEPARATORS = " _-.,:/"


def split_side(name: str) -> tuple[Side, str]:
    """The side that a name gives, or '', and the name without it.

    `Lt Parotid`, `L_Parotid`, `Parotid (L)` and `ParotidLeft` all give ("left", "Parotid"), and
    `ctx-rh-insula` gives ("right", "ctx-insula"). `Vertebra_L1` and `Lung L+R` have no side.
    """
    text = unicodedata.normalize("NFKC", name)
    found: list[tuple[Side, re.Match[str]]]
    found = [(side, word) for word in _WORD.finditer(text) if (side := _side(word))]
    if not found and (word := _RUN_TOGETHER.search(text)):
        found = [(_WORDS[word[0].lower()], word)]
    if len({side for side, _ in found}) != 1 or _LUMBAR.fullmatch(text):
        return "", name
    side, word = found[-1]
    before, after = text[: word.start()], text[word.end() :]
    if before.endswith(("(", "[")) and after.startswith((")", "]")):
        before, after = before[:-1], after[1:]
    rest = (before + after.lstrip(_SEPARATORS) if before[-1:] in _SEPARATORS else before + after).strip(
        _SEPARATORS
    )
    return (side, rest) if rest else ("", name)


def _side(word: re.Match[str]) -> Side:
    text, after = word[0].lower(), word.string[word.end() :]
    # L5 is a vertebra, and LNs are lymph nodes.
    if len(text) == 1 and (after[:1].isdigit() or (after[:1].isalpha() and not after[:3].ljust(3).isalpha())):
        return ""
    return _WORDS.get(text, "" if after.strip(_SEPARATORS + ")]") else _LAST_WORDS.get(text, ""))
