"""CuPy's NCCL binding: loading it, keeping communicators, and grouping calls."""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..backends.cuda import packages
from ..core import resets
from ..core.device import Device
from ..core.errors import UsageError

_lock = threading.Lock()  # a communicator serves one thread at a time
_communicators: dict[tuple[Device, ...], list[Any]] = {}


@functools.cache
def _binding() -> Any:
    with warnings.catch_warnings(action="ignore"):
        public = importlib.import_module("cupy.cuda.nccl")
    if public.available:
        return public
    # CuPy looks only once, and not every version looks in NVIDIA's wheel.
    try:
        wheels = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
        if library := next(filter(Path.exists, wheels), None):
            ctypes.CDLL(str(library))
        return importlib.import_module("cupy_backends.cuda.libs.nccl")
    except (ImportError, OSError) as error:
        advice = f"Run: pip install nvidia-nccl-cu{packages.wanted_major()}"
        if sys.platform != "linux":
            advice = "It exists only for Linux and WSL."
        raise UsageError(f"Collectives over several GPUs need NCCL ({error}). {advice}") from None


def constant(name: str) -> int:
    """NCCL's number for a type or an op, by NumPy's name for it."""
    return int(getattr(_binding(), f"NCCL_{name.upper()}"))


def communicators(devices: Sequence[Device]) -> list[Any]:
    """Returns a communicator per device, ranked by position, made once and again after a reset."""
    key = tuple(devices)
    with _lock:
        if key not in _communicators:
            ordinals = [device.ordinal for device in devices]
            _communicators[key] = _binding().NcclCommunicator.initAll(ordinals)
        return _communicators[key]


def _forget(index: int) -> None:
    for key in list(_communicators):
        if any(device.index == index for device in key):
            # Never freed: a communicator's destructor would use what the reset has destroyed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_communicators.pop(key)))


resets.forget.append(_forget)


def as_group(calls: Iterable[Callable[[], object]]) -> None:
    """Queues every rank's call, or none: a rank left out would hang the others' GPUs."""
    binding = _binding()
    steps = iter([binding.groupStart, *calls, binding.groupEnd])
    with _lock:
        try:
            # No Python code runs between these steps, so an interrupt cannot split them.
            list(map(operator.call, steps))
        except Exception:
            if binding.groupEnd in steps:
                with contextlib.suppress(binding.NcclError):  # it repeats the first error
                    binding.groupEnd()
            raise
