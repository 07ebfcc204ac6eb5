"""Reads where a kernel's parameters lie from the cubin or the PTX that was loaded."""

import ctypes
import re
import struct
from collections.abc import Iterator

from .native import Pointer

Parameter = tuple[int, int]  # offset and size

_ELF = b"\x7fELF"
_SECTION = "II16xQQ24x"  # name, type, offset, size
_NO_BITS = 8
_SIZED_FORMAT = 4
_KPARAM_INFO, _KPARAM_INFO_V2 = 0x17, 0x45


def copy(address: int) -> bytes:
    """The image at an address, which its owner may free after loading. It comes with no size."""
    if not address:
        return b""
    if not (text := ctypes.string_at(address)).startswith(_ELF):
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


def parameters(image: bytes, kernel: str) -> list[Parameter] | None:
    """None if the image is of another kind, such as a fatbin, or lacks the kernel."""
    if image.startswith(_ELF):
        return _from_cubin(image, kernel)
    return _from_ptx(image.decode(errors="replace"), kernel)


def _section(image: bytes, wanted: str) -> bytes | None:
    table, count, names = struct.unpack_from("40xQ12xHH", image)
    headers = list(struct.iter_unpack(_SECTION, image[table:][: count * struct.calcsize(_SECTION)]))
    for name, _, offset, size in headers:
        if image.startswith(f"{wanted}\0".encode(), headers[names][2] + name):
            return image[offset : offset + size]
    return None


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("BBH", info, position)
        position += 4
        if form == _SIZED_FORMAT:
            yield attribute, info[position : position + size]
            position += size


def _from_cubin(image: bytes, kernel: str) -> list[Parameter] | None:
    if (info := _section(image, f".nv.info.{kernel}")) is None:
        return None
    found: dict[int, Parameter] = {}
    for attribute, value in _attributes(info):
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
            ordinal, offset, bits = struct.unpack("4xHHI", value)
            found[ordinal] = offset, bits >> 18 if attribute == _KPARAM_INFO else bits & 0xFFFF
    return [found[ordinal] for ordinal in sorted(found)]


def _from_ptx(text: str, kernel: str) -> list[Parameter] | None:
    text = re.sub(r"//.*", "", text)
    if not (entry := re.search(rf"\.entry\s+{re.escape(kernel)}(?![\w$])\s*(\([^)]*)?", text)):
        return None
    found, end = [], 0
    # An alignment that comes after the type is that of what a pointer points to.
    declaration = r"\.param\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+))?"
    for alignment, bits, count in re.findall(declaration, entry[1] or ""):
        item = int(bits) // 8
        offset = end + -end % int(alignment or item)
        end = offset + item * int(count or 1)
        found.append((offset, end - offset))
    return found
