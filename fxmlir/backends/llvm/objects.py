"""Loads an object file from LLVM's JIT, which can write one but cannot read it back.

The JIT uses the large code model, so the only relocation in x86-64 code is a 64-bit address.
Loading is then to lay the sections out in new pages, fill in those addresses, and make the pages
executable. Unwind tables are left out, since nothing is thrown through a kernel.
"""

import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import NamedTuple

from fxmlir.dialects.core.errors import Unsupported
from fxmlir.dialects.core.ops import require

# Magic, class and byte order; machine; where the section headers are; how many there are.
_HEADER = struct.Struct("<6s12xH20xQ12xH")
_ELF_64_LITTLE = b"\x7fELF\x02\x01"
_X86_64 = 62
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_PROGBITS, _SYMTAB, _RELA, _UNWIND = 1, 2, 4, 0x70000001
_WRITE, _ALLOC = 1, 2
_ABSOLUTE_64 = 1
_UNDEFINED = 0  # as the section of a symbol


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # of a symbol table: the section that has its names
    info: int  # of relocations: the section that they change
    alignment: int

    def bytes_in(self, image: bytes) -> bytes:
        return image[self.offset : self.offset + self.size]


def _sections(image: bytes) -> list[_Section]:
    require(image.startswith(_ELF_64_LITTLE), "it is not a 64-bit ELF object")
    _, machine, start, count = _HEADER.unpack_from(image)
    require(machine == _X86_64, "it is not for x86-64")
    headers = image[start : start + count * _SECTION.size]
    return [_Section(*fields) for fields in _SECTION.iter_unpack(headers)]


def _lay_out(sections: list[_Section]) -> tuple[dict[int, int], int]:
    """The offset of each section that is loaded, by its number, and the end of the last."""
    starts = {}
    end = 0
    for number, section in enumerate(sections):
        if section.flags & _ALLOC and section.kind != _UNWIND:
            is_constant = section.kind == _PROGBITS and not section.flags & _WRITE
            require(is_constant, "it has data that may be written")
            starts[number] = end + -end % max(section.alignment, 1)
            end = starts[number] + section.size
    return starts, end


class LoadedObject:
    """Its code is unmapped with it. Raises `Unsupported` for what only the JIT can load."""

    def __init__(self, image: bytes, resolve: Callable[[str], int | None]) -> None:
        """`resolve` gives the address of a symbol that the object does not define."""
        sections = _sections(image)
        starts, size = _lay_out(sections)
        self._pages = pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for number, start in starts.items():
            pages[start : start + sections[number].size] = sections[number].bytes_in(image)

        (table,) = (section for section in sections if section.kind == _SYMTAB)
        names = sections[table.link].bytes_in(image)
        addresses: list[int | None] = []
        self.symbols: dict[str, int] = {}
        for name_at, section, offset in _SYMBOL.iter_unpack(table.bytes_in(image)):
            name = names[name_at : names.index(0, name_at)].decode()
            if section in starts:
                self.symbols[name] = base + starts[section] + offset
                addresses.append(self.symbols[name])
            else:
                addresses.append(resolve(name) if name and section == _UNDEFINED else None)

        for relocations in (s for s in sections if s.kind == _RELA and s.info in starts):
            for at, kind, symbol, addend in _RELOCATION.iter_unpack(relocations.bytes_in(image)):
                if kind != _ABSOLUTE_64 or not (address := addresses[symbol]):
                    raise Unsupported(f"its relocation of kind {kind} cannot be resolved")
                struct.pack_into("<Q", pages, starts[relocations.info] + at, address + addend)

        access = mmap.PROT_READ | mmap.PROT_EXEC
        refused = ctypes.CDLL(None).mprotect(ctypes.c_void_p(base), ctypes.c_size_t(size), access)
        require(not refused, "its pages cannot be made executable")
