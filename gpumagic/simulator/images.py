"""Reads a cubin: its kernels' parameters and resources, and the PTX that it may hold."""

import ctypes
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .native import Pointer

ELF = b"\x7fELF"
FATBIN = b"\x50\xed\x55\xba"

_SECTION = "II16xQQ24x"  # name, type, offset, size
_SYMBOL_SIZE = 24
_NO_BITS = 8
_PTX_ENTRY = 1
_SIZED_FORMAT = 4
_MAX_THREADS, _REQUIRED_THREADS, _REGISTER_COUNT = 0x05, 0x10, 0x2F
_KPARAM_INFO, _KPARAM_INFO_V2 = 0x17, 0x45
_RESERVED_SHARED = 1024  # which a kernel's section counts, and the driver does not


class KernelInfo(NamedTuple):
    """What the assembler recorded about a kernel."""

    parameters: list[tuple[int, int]]  # each one's offset and size
    registers: int = 32
    shared: int = 0
    most_threads: int | None = None
    required_block: tuple[int, ...] | None = None


def copy(address: int) -> bytes:
    """Returns the image at an address, which comes with no size and may be freed after loading."""
    if not address:
        return b""
    if not (text := ctypes.string_at(address)).startswith(ELF):
        return text
    table, count = Pointer(address).read("40xQ12xH")
    ends = [table + count * struct.calcsize(_SECTION)]
    for number in range(count):
        header = Pointer(address + table + number * struct.calcsize(_SECTION))
        _, kind, offset, size = header.read(_SECTION)
        # Only a section that lies behind the table makes the image longer.
        if kind != _NO_BITS and offset > table:
            ends.append(offset + size)
    return ctypes.string_at(address, max(ends))


def ptx_in_fatbin(address: int) -> bytes | None:
    """Returns the last PTX in a fatbin that is not compressed, as PyTorch's own are."""
    magic, header, size = Pointer(address).read("I2xHQ")
    if struct.pack("I", magic) != FATBIN:
        return None
    entry, found = address + header, None
    while entry < address + header + size:
        kind, start, length, compressed = Pointer(entry).read("H2xIQI")
        if kind == _PTX_ENTRY and not compressed:
            found = ctypes.string_at(entry + start, length).partition(b"\0")[0]
        entry += start + length
    return found


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start)].decode()


class Cubin:
    """An ELF file of machine code."""

    def __init__(self, image: bytes) -> None:
        table, count, names = struct.unpack_from("40xQ12xHH", image)
        size = count * struct.calcsize(_SECTION)
        headers = list(struct.iter_unpack(_SECTION, image[table : table + size]))
        self.sections = {
            _string(image, headers[names][2] + name): (
                bytes(size) if kind == _NO_BITS else image[offset : offset + size]
            )
            for name, kind, offset, size in headers
        }

    def ptx(self) -> str | None:
        """Returns the PTX that a cubin with line information holds."""
        texts = [data for name, data in self.sections.items() if ".nv_debug_ptx_txt" in name]
        return b"\n".join(texts).replace(b"\0", b"\n").decode() or None

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        info, position = self.sections.get(section, b""), 0
        while position < len(info):
            form, attribute, size = struct.unpack_from("BBH", info, position)
            position += 4
            if form == _SIZED_FORMAT:
                yield attribute, info[position : position + size]
                position += size

    def _registers(self, kernel: str) -> int:
        for attribute, value in self._attributes(".nv.info"):
            if attribute == _REGISTER_COUNT:
                symbol, count = struct.unpack("II", value)
                (name,) = struct.unpack_from("I", self.sections[".symtab"], symbol * _SYMBOL_SIZE)
                if _string(self.sections[".strtab"], name) == kernel:
                    return int(count)
        return 0

    def kernel(self, name: str) -> KernelInfo | None:
        if f".nv.info.{name}" not in self.sections:
            return None
        parameters, blocks = {}, {}
        for attribute, value in self._attributes(f".nv.info.{name}"):
            if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
                ordinal, offset, bits = struct.unpack("4xHHI", value)
                size = bits >> 18 if attribute == _KPARAM_INFO else bits & 0xFFFF
                parameters[ordinal] = offset, size
            elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
                blocks[attribute] = struct.unpack("3I", value)
        return KernelInfo(
            parameters=[parameters[ordinal] for ordinal in sorted(parameters)],
            registers=self._registers(name),
            shared=max(0, len(self.sections.get(f".nv.shared.{name}", b"")) - _RESERVED_SHARED),
            most_threads=min(map(math.prod, blocks.values()), default=None),
            required_block=blocks.get(_REQUIRED_THREADS),
        )
