"""Puts a kernel's machine code into memory without LLVM, whose loading takes longer than a small fusion.

That is simple for the x86-64 ELF objects that LLVM makes for its own engine: every reference is a whole
address. Anything else is left to LLVM.
"""

import ctypes
import mmap
import struct
from collections import namedtuple

_Section = namedtuple("_Section", "name kind flags address offset size link info alignment entry_size")
_START, _X86_64 = b"\x7fELF\x02\x01", 62
_CONTENT, _SYMBOLS, _RELOCATIONS, _UNWINDING = 1, 2, 4, 0x70000001  # kinds of section
_WRITABLE, _IN_MEMORY = 1, 2  # their flags
_WHOLE_ADDRESS = 1  # a kind of relocation

_mapped: list[mmap.mmap] = []  # machine code lives as long as the process


def address_of(symbol: bytes, code: bytes) -> int | None:
    """Where a function of this object file now lies, or None if it cannot be loaded here."""
    if not code.startswith(_START) or struct.unpack_from("<H", code, 18) != (_X86_64,):
        return None
    table, count = struct.unpack_from("<Q12xH", code, 40)
    sections = [_Section._make(struct.unpack_from("<IIQQQQIIQQ", code, table + 64 * i)) for i in range(count)]
    starts, size = {}, 0
    for i, section in enumerate(sections):
        if section.flags & _IN_MEMORY and section.kind != _UNWINDING:
            if section.kind != _CONTENT or section.flags & _WRITABLE:
                return None
            starts[i] = size + -size % max(section.alignment, 1)
            size = starts[i] + section.size
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    base, library = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.CDLL(None)

    def content(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    [listed] = (section for section in sections if section.kind == _SYMBOLS)
    names, symbols = content(sections[listed.link]), []
    for at, home, offset in struct.iter_unpack("<I2xHQ8x", content(listed)):
        name = names[at : names.index(0, at)]
        outside = getattr(library, name.decode(), 0) if name and not home else 0  # as memset and expf
        symbols.append(
            (
                name,
                base + starts[home] + offset
                if home in starts
                else ctypes.cast(outside, ctypes.c_void_p).value,
            )
        )
    for i, start in starts.items():
        memory[start : start + sections[i].size] = content(sections[i])
    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, index, addend in struct.iter_unpack("<QIIq", content(section)):
                if kind != _WHOLE_ADDRESS or (address := symbols[index][1]) is None:
                    return None
                struct.pack_into("<Q", memory, starts[section.info] + offset, address + addend)
    if library.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    _mapped.append(memory)
    return dict(symbols)[symbol]
