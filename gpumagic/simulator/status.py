"""CUDA's status codes. The driver and the runtime number these alike."""

import functools
from pathlib import Path

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
FILE_NOT_FOUND = 301
NOT_FOUND = 500
INVALID_HANDLE = 400
ILLEGAL_STATE = 401
NOT_READY = 600
ILLEGAL_ADDRESS = 700
CONTEXT_IS_DESTROYED = 709
ASSERT = 710
ALREADY_REGISTERED = 712
NOT_REGISTERED = 713
NOT_SUPPORTED = 801
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901
CAPTURE_ISOLATION = 905
CAPTURE_IMPLICIT = 906
CAPTURED_EVENT = 907


class Refusal(Exception):
    """Ends a call with a status other than success."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


@functools.cache
def known_statuses() -> dict[int, tuple[str, str]]:
    """The driver's name and description of each code."""
    lines = Path(__file__).with_name("statuses.txt").read_text().splitlines()
    return {int(code): (name, text) for code, name, text in (row.split(" ", 2) for row in lines)}
