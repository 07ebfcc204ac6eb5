"""CUDA's error codes: each one's name, its meaning in plain words, and its likely cause."""

import functools
from pathlib import Path
from typing import NamedTuple

REFUSED_LAUNCH = (1, 9, 701)  # for its grid, block or shared memory
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
DEVICE_UNAVAILABLE = 46
INVALID_CONTEXT = 201
NO_BINARY = 209
INVALID_PTX = 218
PTX_TOO_NEW = 222
INVALID_HANDLE = 400
NOT_FOUND = 500
NOT_READY = 600
CONTEXT_IS_DESTROYED = 709
ASSERT = 710
COOPERATIVE_LAUNCH_TOO_LARGE = 720
NOT_PERMITTED = 800
NOT_SUPPORTED = 801
CAPTURE_UNSUPPORTED = 900
CAPTURE_IMPLICIT = 906
_INVALID_DEVICE_FUNCTION = 98
# A launch is also refused for its code, or for the size of a cooperative grid.
OF_A_LAUNCH = (
    *REFUSED_LAUNCH,
    _INVALID_DEVICE_FUNCTION,
    NO_BINARY,
    PTX_TOO_NEW,
    COOPERATIVE_LAUNCH_TOO_LARGE,
)

# CUDA documents these as the end of CUDA for the process.
FATAL = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class Explanation(NamedTuple):
    """An error code in words."""

    name: str
    meaning: str
    cause: str
    printed: str = ""  # how CUDA itself says it, for the codes that libraries give only so


@functools.cache
def _table() -> dict[int, Explanation]:
    """Reads codes.txt into explanations by code. An empty cause repeats the one above it."""
    table, cause = {}, ""
    for line in Path(__file__).with_name("codes.txt").read_text(encoding="utf-8").splitlines():
        code, name, meaning, own_cause, *printed = (column.strip() for column in line.split("|"))
        cause = own_cause or cause
        prefix = "" if name.startswith("cuda") else "CUDA_ERROR_"
        table[int(code)] = Explanation(prefix + name, meaning, cause, *printed)
    return table


def explain(code: int) -> Explanation:
    unlisted = Explanation("", "CUDA error", "look the number up in CUDA's list of error codes")
    return _table().get(code, unlisted)


def number_of(text: str) -> int | None:
    """Returns the code that has this name, or whose printed message starts the text, or None."""
    rows = _table().items()
    return next((c for c, r in rows if text == r.name or text.startswith(r.printed or "\0")), None)


def mentioned_in(text: str) -> set[int]:
    """Returns the codes whose name or printed message is anywhere in the text."""
    rows = _table().items()
    return {code for code, row in rows if row.name in text or (row.printed or "\0") in text}


def headline(code: int) -> str:
    name, meaning, *_ = explain(code)
    return f"{meaning} ({name}, {code})" if name else f"{meaning} {code}"
