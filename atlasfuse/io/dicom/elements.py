"""The few elements that locate a slice or a contour, read straight from a file.

An export has thousands of headers, and pydicom takes five times as long over each, besides longer to import
than a CT takes to read. It is left what is hard: character sets, compressed pixels, and writing.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom.tags import TAGS
from atlasfuse.io.formats.streams import damaged

IMPLICIT, EXPLICIT = "1.2.840.10008.1.2", "1.2.840.10008.1.2.1"
_BIG_ENDIAN, _DEFLATED = "1.2.840.10008.1.2.2", "1.2.840.10008.1.2.1.99"
_MAX_INFLATED = 1 << 31
_UNDEFINED = 0xFFFFFFFF
_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_LONG = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())  # with four bytes of length
_UNPACK = {  # an element's start in implicit and in explicit form, and a long length
    order: [struct.Struct(order + layout).unpack_from for layout in ("HH0sI", "HH2sH", "I")] for order in "<>"
}


class Item:
    """A data set or an item of a sequence. Asking for an element that it lacks gives an empty value."""

    __slots__ = ("charset", "data", "explicit", "order", "places", "sequences")

    def __init__(
        self, data: Any = b"", explicit: bool = True, order: str = "<", charset: bytes = b""
    ) -> None:
        self.data, self.explicit, self.order, self.charset = data, explicit, order, charset
        self.places: dict[int, tuple[int, int]] = {}
        self.sequences: dict[int, list[Item]] = {}  # those without a length are read in passing

    def __contains__(self, keyword: str) -> bool:
        return TAGS[keyword] in self.places

    @property
    def uncompressed(self) -> bool:
        return self.word("TransferSyntaxUID") in ("", IMPLICIT, EXPLICIT) and "PixelData" in self

    def raw(self, keyword: str) -> bytes:
        start, stop = self.places.get(TAGS[keyword], (0, 0))
        return self.data[start:stop]

    def view(self, keyword: str) -> memoryview:
        """As `raw`, without a copy."""
        return memoryview(self.data)[slice(*self.places[TAGS[keyword]])]

    def word(self, keyword: str) -> str:
        """A UID, code string or other value that is ASCII whatever the character set."""
        return self.raw(keyword).strip(b" \0").decode("latin-1")

    def text(self, keyword: str) -> str:
        value = self.raw(keyword).strip(b" \0")
        if value.isascii() and b"\x1b" not in value:
            return value.decode()
        from atlasfuse.io.dicom.library import pydicom

        encodings = pydicom.charset.convert_encodings(self.charset.decode("latin-1").strip().split("\\"))
        return pydicom.charset.decode_bytes(value, encodings, pydicom.valuerep.TEXT_VR_DELIMS)

    def numbers(self, keyword: str) -> Array:
        value = self.raw(keyword).strip(b" \0")
        numbers = np.array(value.split(b"\\") if value else [], float)
        if not np.isfinite(numbers).all():
            raise ValueError
        return numbers

    def number(self, keyword: str, default: float = 0) -> float:
        return float(self.word(keyword).partition("\\")[0] or default)

    def short(self, keyword: str) -> int:
        """A binary number of 16 bits."""
        return int.from_bytes(self.raw(keyword)[:2], "little" if self.order == "<" else "big")

    def items(self, keyword: str) -> "list[Item]":
        tag = TAGS[keyword]
        if tag in self.sequences or tag not in self.places:
            return self.sequences.get(tag, [])
        start, stop = self.places[tag]
        return self._sequence(start, stop, unknown=self.data[start - 8 : start - 6] == b"UN")[0]

    def walk(self, at: int, stop: int, *, only_meta: bool = False) -> int:
        """Note where each element lies, up to `stop` or the item's end. Returns the place after it."""
        data, places = self.data, self.places
        head, long = _UNPACK[self.order][self.explicit], _UNPACK[self.order][2]
        while at < stop:
            group, element, kind, length = head(data, at)
            tag = group << 16 | element
            if only_meta and group != 2:
                break
            if tag == _ITEM_END:
                return at + 8
            if not tag and TAGS["PixelData"] in places:  # zeros that pad the file
                return stop
            at += 8
            if kind in _LONG:
                (length,), at = long(data, at), at + 4
            if length != _UNDEFINED:
                end = at + length
            elif group == 0x7FE0:
                end = self._after_fragments(at)
            else:
                self.sequences[tag], end = self._sequence(at, None, unknown=kind == b"UN")
            if end > stop:
                raise EOFError
            if tag == 0x00080005:
                self.charset = data[at:end]
            places[tag], at = (at, end), end
        return at

    def _sequence(self, at: int, stop: int | None, *, unknown: bool) -> "tuple[list[Item], int]":
        """A program that does not know a sequence passes it on as it came, in implicit form."""
        items: list[Item] = []
        while stop is None or at < stop:
            group, element, _, length = _UNPACK[self.order][0](self.data, at)
            if group << 16 | element == _SEQUENCE_END:
                return items, at + 8
            if group << 16 | element != _ITEM:
                raise ValueError
            items.append(Item(self.data, self.explicit and not unknown, self.order, self.charset))
            at = items[-1].walk(at + 8, len(self.data) if length == _UNDEFINED else at + 8 + length)
        return items, at

    def _after_fragments(self, at: int) -> int:
        while True:
            group, element, _, length = _UNPACK[self.order][0](self.data, at)
            if group << 16 | element == _SEQUENCE_END:
                return at + 8
            at += 8 + length


def read_into(dataset: Item, path: Path) -> Item:
    """Fill an empty item from a file. If that fails, it holds the elements before the damage."""
    with path.open("rb") as file:
        dataset.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    at = dataset.walk(132 * (dataset.data[128:132] == b"DICM"), len(dataset.data), only_meta=True)
    syntax = dataset.word("TransferSyntaxUID")
    if syntax == _DEFLATED:
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(dataset.data[at:], _MAX_INFLATED)
        dataset.data = dataset.data[:at] + inflated
    # Files without a syntax, or with the wrong one, show by their first element whether types are named.
    dataset.explicit = (kind := dataset.data[at + 4 : at + 6]).isalpha() and kind.isupper()
    dataset.order = ">" if syntax == _BIG_ENDIAN else "<"
    dataset.walk(at, len(dataset.data))
    return dataset


def read_elements(path: Path) -> Item:
    with parsing(path):
        return read_into(Item(), path)


@contextmanager
def parsing(path: Path, cause: str = "a DICOM element is missing or cannot be parsed") -> Iterator[None]:
    """A damaged file fails in many ways, and some errors quote its text, which may identify the patient."""
    try:
        yield
    except (AtlasfuseError, MemoryError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise damaged(path, cause) from None
