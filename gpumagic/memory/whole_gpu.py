"""A whole GPU's memory, as NVML accounts for it: this process's, and the others'."""

import os
from typing import NamedTuple

from ..backends.cuda import inventory, nvml, processes
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..libraries import jax

_NEARLY_FULL = 2**29  # bytes free, in which cuBLAS or cuDNN may fail to start
JAX_SWITCH = (
    "JAX takes most of a GPU as it starts. Restart, and first set "
    "XLA_PYTHON_CLIENT_PREALLOCATE=false"
)
JAX_SHARE = (
    "JAX may use only a share of a GPU, 75% unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise. "
    "Restart, and first raise that"
)


class Account(NamedTuple):
    """One GPU's memory in bytes. `own` is None where a container hides which process this is."""

    total: int
    free: int
    used: int
    own: int | None


def account(ordinal: int) -> Account | None:
    inventory.refresh()
    gpu = next((each for each in inventory.gpus() if each.ordinal == ordinal), None)
    reading = nvml.read(gpu.card) if gpu and gpu.card else nvml.Reading()
    if gpu is None or reading.memory_total is None:
        return None
    own: int | None = 0
    if Device(DeviceType.CUDA, ordinal) in backend_for(DeviceType.CUDA).in_use():
        own = next((each.memory for each in processes.on(gpu) or () if each.is_this), None)
    return Account(reading.memory_total, reading.memory_free or 0, reading.memory_used or 0, own)


def accounts() -> dict[int, Account]:
    return {n: found for n in range(inventory.count()) if (found := account(n))}


def is_nearly_full(ordinal: int) -> bool:
    found = account(ordinal)
    return found is not None and found.free < min(_NEARLY_FULL, found.total // 10)


def jax_preallocates() -> bool:
    setting = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower()
    return jax.has_started_on_cuda() and setting not in ("false", "0")
