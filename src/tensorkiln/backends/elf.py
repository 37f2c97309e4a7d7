"""Reading the sections and relocations of the little-endian ELF64 files that LLVM and ptxas have just emitted."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

WRITABLE, ALLOCATED, EXECUTABLE = 1, 2, 4
_RELOCATIONS = 4
_FILE_HEADER = struct.Struct("<40xQ12xHH")
_SECTION_HEADER = struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    data: bytes
    link: int
    """The section that has its symbols, or their names."""
    info: int
    """For relocations, the section that they change."""
    alignment: int


class Relocation(NamedTuple):
    kind: int
    section: int
    offset: int
    symbol: str
    target_section: int
    target_offset: int


def sections_of(file: bytes) -> list[Section]:
    first, count, names = _FILE_HEADER.unpack_from(file)
    headers = list(_SECTION_HEADER.iter_unpack(file[first : first + count * _SECTION_HEADER.size]))
    return [
        Section(_text(file, headers[names][3] + name), kind, flags, file[start : start + size], link, info, alignment)
        for name, kind, flags, start, size, link, info, alignment in headers
    ]


def relocations_in(sections: Sequence[Section]) -> Iterator[Relocation]:
    for table in (own for own in sections if own.kind == _RELOCATIONS):
        symbols = sections[table.link]
        for offset, kind, number, addend in _RELOCATION.iter_unpack(table.data):
            name, section, value = _SYMBOL.unpack_from(symbols.data, number * _SYMBOL.size)
            yield Relocation(
                kind, table.info, offset, _text(sections[symbols.link].data, name), section, value + addend
            )


def _text(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()
