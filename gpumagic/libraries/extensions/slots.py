"""The slots through which a loaded library calls other libraries: its global offset table."""

import ctypes
import itertools
import mmap
import struct
from collections.abc import Collection

from ...core import mappings

_LINK_MAP = 2  # RTLD_DI_LINKMAP
_STRINGS, _SYMBOLS, _SYMBOL_SIZE = 5, 6, 24
_TABLES = ((23, 2), (7, 8))  # the tags of the address and size of the lazy and other relocations
_IMPORTS = (6, 7, 1025, 1026)  # GLOB_DAT and JUMP_SLOT, on x86-64 and on AArch64

_libc = ctypes.CDLL(None, use_errno=True)


def _read(layout: str, address: int) -> tuple[int, ...]:
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def find(library: ctypes.CDLL, names: Collection[str]) -> dict[int, str]:
    """Returns the address of each slot for one of those functions. The file is not read."""
    link_map = ctypes.c_void_p()
    _libc.dlinfo(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(link_map))
    base, _, dynamic = _read("3Q", link_map.value or 0)
    entries = (_read("2Q", address) for address in itertools.count(dynamic, 16))
    tags = {each[0]: each[1] for each in itertools.takewhile(lambda each: each[0], entries)}

    def address_of(tag: int) -> int:
        return tags[tag] if tags[tag] >= base else base + tags[tag]  # glibc has added the base

    found = {}
    for table, size in (each for each in _TABLES if each[0] in tags):
        relocations = ctypes.string_at(address_of(table), tags[size])
        for offset, kind, symbol in struct.iter_unpack("QII8x", relocations):
            if kind in _IMPORTS:
                (text,) = _read("I", address_of(_SYMBOLS) + symbol * _SYMBOL_SIZE)
                if (name := ctypes.string_at(address_of(_STRINGS) + text).decode()) in names:
                    found[base + offset] = name
    return found


def exchange(slot: int, function: int) -> int:
    """Points a slot at a function, and returns what it held. Its page may be read-only."""
    is_read_only = any(start <= slot < stop for start, stop in mappings.read_only())
    page, word = ctypes.c_void_p(slot - slot % mmap.PAGESIZE), ctypes.c_uint64.from_address(slot)
    if is_read_only and _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), "its table of imports cannot be written")
    before, word.value = word.value, function
    if is_read_only:
        _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ)
    return before
