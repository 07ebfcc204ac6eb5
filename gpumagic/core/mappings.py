"""The ranges of this process's memory, as pairs of addresses. Only Linux lists them."""

import re
import sys
from pathlib import Path


def readable() -> list[tuple[int, int]]:
    """Returns the ranges that can be read."""
    return _with_permissions(b"r")


def read_only() -> list[tuple[int, int]]:
    """Returns the ranges in which a write would crash the process."""
    return _with_permissions(b"r-")


def _with_permissions(prefix: bytes) -> list[tuple[int, int]]:
    if sys.platform != "linux":
        return []
    found = re.findall(rb"(?m)^(\w+)-(\w+) " + prefix, Path("/proc/self/maps").read_bytes())
    return [(int(start, 16), int(stop, 16)) for start, stop in found]
