"""What the driver and the compiler have to say about an error, for a report."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from ..backends.cuda import contexts, detect, driver
from ..core import codes
from ..core.device import Device
from ..core.errors import LaunchError
from . import output

_LOG_BYTES = 25_600
_MOST_LOG_LINES = 3
_RETURNING = re.compile(r"Returning (\d+)\b")

_log_cursor: Any = None


def driver_log(code: int) -> list[str]:
    """Returns the driver's new log lines about an error. CUDA keeps a log from version 12.9."""
    global _log_cursor
    if not driver.ready():
        return []
    if (detect.driver_cuda_version() or 0) < 12090 or not hasattr(driver.api(), "cuLogsCurrent"):
        return []
    api, buffer = driver.api(), bytes(_LOG_BYTES)
    status, _, size = api.cuLogsDumpToMemory(_log_cursor, buffer, len(buffer), 0)
    failed, cursor = driver.attempt("cuLogsCurrent", 0)
    _log_cursor = _log_cursor if failed else cursor
    text = "" if int(status) else buffer[:size].decode(errors="replace")
    lines = [re.sub(r"^(\[[^]]*\]\s*)+", "", line).strip("\0 ") for line in text.splitlines()]
    relevant = list(dict.fromkeys(_about(code, lines)))
    return [f"driver log: {line}" for line in relevant[-_MOST_LOG_LINES:]]


def _about(code: int, lines: list[str]) -> list[str]:
    """Returns the lines about one code. A failed call logs its reasons, and then its status."""
    found: list[str] = []
    reasons: list[str] = []
    for line in filter(None, lines):
        if not (returned := _RETURNING.search(line)):
            reasons.append(line)
            continue
        if int(returned[1]) == code and "cuFuncGetParamInfo" not in line:  # our own question
            # After a fatal error every call fails, and which one did says nothing.
            found = [*found, *reasons] if code in codes.FATAL else [*reasons, line]
        reasons = []
    return [*found, *reasons]


def asserts(code: int | None, dead: Sequence[Device]) -> list[str]:
    """Returns the failed asserts, after the synchronize that prints them and ends all marks."""
    if code != codes.ASSERT:
        return []
    for device in dead:
        with contextlib.suppress(LaunchError), contexts.bound(device.ordinal):
            driver.attempt("cuCtxSynchronize")
    output.flush()
    return output.take_asserts()
