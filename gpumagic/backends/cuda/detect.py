"""Whether there is a driver, and whether CUDA has started. It needs no cuda-bindings."""

import ctypes
import functools
import os
import subprocess
import sys
import uuid
from typing import Any

from ...libraries import registry

# A process with none of these has not started CUDA in a way that matters to a guard.
_CUDA_USERS = ("cuda.bindings.driver", "pycuda", "tensorflow", *registry.CUDA_MODULES)
LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_started = False
_started_in = 0  # the process that saw it


@functools.cache
def _library() -> Any:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError:
        return None


def _number(function: str) -> int | None:
    answer = ctypes.c_int()
    if _library() is None or getattr(_library(), function)(ctypes.byref(answer)) != 0:
        return None
    return answer.value


def driver_cuda_version() -> int | None:
    """The newest CUDA that the driver runs, such as 12040. None without a driver."""
    return _number("cuDriverGetVersion")


def cuda_started() -> bool:
    """Whether cuInit has run in this process, by anybody's hand. Asking starts nothing."""
    global _started, _started_in
    if not _started and not sys.modules.keys().isdisjoint(_CUDA_USERS) and _library() is not None:
        _started = _number("cuDeviceGetCount") is not None
        _started_in = os.getpid()
    return _started


def started_here() -> bool:
    """Whether CUDA has started in this very process. A child forked after that cannot use it."""
    return cuda_started() and _started_in == os.getpid()


def started_gpus() -> list[tuple[str, str]]:
    """Each ordinal's bare UUID and name. CUDA must have started."""
    library, found = _library(), []
    # Only the second version tells a MIG instance from its GPU.
    get_uuid = getattr(library, "cuDeviceGetUuid_v2", None) or library.cuDeviceGetUuid
    for ordinal in range(_number("cuDeviceGetCount") or 0):
        raw, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
        get_uuid(raw, ordinal)
        library.cuDeviceGetName(name, len(name), ordinal)
        found.append((str(uuid.UUID(bytes=raw.raw)), name.value.decode(errors="replace")))
    return found


@functools.cache
def count_in_child(visible_devices: str | None) -> int:
    """Counts the GPUs in a child process, for a driver without NVML."""
    # The child inherits CUDA_VISIBLE_DEVICES, so the argument only keys the cache.
    if _library() is None:
        return 0
    program = (
        f"import ctypes; cuda, n = ctypes.CDLL({LIBRARY!r}), ctypes.c_int(); "
        "cuda.cuInit(0); cuda.cuDeviceGetCount(ctypes.byref(n)); print(n.value)"
    )
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    return int(child.stdout) if child.stdout.strip().isdigit() else 0


def forget() -> None:
    """Forgets that there was no driver, since the simulator has become one."""
    _library.cache_clear()
    count_in_child.cache_clear()
