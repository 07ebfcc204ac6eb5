"""Compares compiled GPU code, to prove that a second compile has made the same as the first."""

import re
import struct

_ELF = b"\x7fELF"
_HEADER = "<40xQ12xHH"  # the section table's offset, its length, and the section with the names
_SECTION = "<II16xQQ24x"  # name, type, offset, size
_NO_BITS = 8
# The machine code, and the data that it starts with.
_MEANINGFUL = (b".text.", b".nv.constant", b".nv.global.init")


def is_same_code(first: bytes, second: bytes) -> bool:
    """Whether two cubins, or two PTX texts, have the same code and data."""
    return _contents(first) == _contents(second)


def _contents(image: bytes) -> list[bytes]:
    if not image.startswith(_ELF):
        return re.sub(rb"//[^\n]*|\0", b"", image).split()
    table, count, names = struct.unpack_from(_HEADER, image)
    end = table + count * struct.calcsize(_SECTION)
    sections = list(struct.iter_unpack(_SECTION, image[table:end]))
    # Without their names, which may hold a hash of the source file's path.
    return sorted(
        image[offset : offset + size]
        for name, kind, offset, size in sections
        if kind != _NO_BITS and image.startswith(_MEANINGFUL, sections[names][2] + name)
    )
