"""A whole GPU's memory, as NVML accounts for it: this process's, and the others'."""

import os
import sys
from typing import NamedTuple

from ..backends.cuda import inventory, nvml
from ..core.backend import backend_for
from ..core.device import DeviceType

_NEARLY_FULL = 2**29  # bytes free, in which cuBLAS or cuDNN may fail to start
JAX_SWITCH = (
    "JAX takes most of a GPU as it starts. Restart, and first set "
    "XLA_PYTHON_CLIENT_PREALLOCATE=false"
)


class Account(NamedTuple):
    """In bytes. `own` is None where a container hides which process this is."""

    total: int
    free: int
    used: int
    own: int | None


def _with_context() -> list[int]:
    return [device.ordinal for device in backend_for(DeviceType.CUDA).in_use()]


def _own(processes: dict[int, int | None] | None) -> int | None:
    """Of a GPU on which this process has a context, so that a lone process must be this one."""
    if processes and len(processes) == 1:
        return next(iter(processes.values()))
    return (processes or {}).get(os.getpid())


def account(ordinal: int) -> Account | None:
    inventory.refresh()
    card = next((gpu.card for gpu in inventory.gpus() if gpu.ordinal == ordinal), None)
    reading = nvml.read(card) if card else nvml.Reading()
    if card is None or reading.memory_total is None:
        return None
    own = _own(nvml.processes(card)) if ordinal in _with_context() else 0
    return Account(reading.memory_total, reading.memory_free or 0, reading.memory_used or 0, own)


def accounts() -> dict[int, Account]:
    return {n: found for n in range(inventory.count()) if (found := account(n))}


def is_nearly_full(ordinal: int) -> bool:
    found = account(ordinal)
    return found is not None and found.free < min(_NEARLY_FULL, found.total // 10)


def jax_preallocates() -> bool:
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    setting = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower()
    return "cuda" in backends and setting not in ("false", "0")
