"""Readings from NVML, which starts no CUDA. A reading that fails in any way is None."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG instance of one. `index` is NVML's, which need not be CUDA's ordinal."""

    index: int
    uuid: str | None
    name: str | None
    handle: Any = field(repr=False, compare=False)
    instances: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Reading:
    """One card's sensors and memory."""

    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    memory_free: int | None = None
    utilization: int | None = None  # percent
    temperature: int | None = None  # degrees Celsius
    power: float | None = None  # watts
    power_limit: float | None = None


@functools.cache
def _library() -> Any:
    """Returns pynvml, initialized, or None if that fails."""
    # It stays initialized: NVML counts its users, so this disturbs no other.
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


def available() -> bool:
    return _library() is not None


def _ask(function: str, *args: object) -> Any:
    library = _library()
    if library is None:
        return None
    try:
        answer = getattr(library, function)(*args)
        return answer.decode() if isinstance(answer, bytes) else answer
    except Exception:  # not only NVMLError: under WSL, driver 555 gives a name that is no UTF-8
        return None


def _then(value: Any, convert: Callable[[Any], T]) -> T | None:
    return None if value is None else convert(value)


def _card(index: int, handle: Any, instances: tuple[Card, ...] = ()) -> Card:
    if handle is None:  # counted, but denied
        return Card(index, None, None, None)
    uuid, name = _ask("nvmlDeviceGetUUID", handle), _ask("nvmlDeviceGetName", handle)
    return Card(index, uuid, name, handle, instances)


def _instances(index: int, handle: Any) -> tuple[Card, ...]:
    mode = None if handle is None else _ask("nvmlDeviceGetMigMode", handle)
    if not mode or not mode[0]:
        return ()
    slots = range(_ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    handles = [_ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
    return tuple(_card(index, found) for found in handles if found is not None)


@functools.cache
def cards() -> tuple[Card, ...]:
    """Every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says."""
    count = _ask("nvmlDeviceGetCount") or 0
    handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(count)]
    return tuple(_card(i, handle, _instances(i, handle)) for i, handle in enumerate(handles))


def with_instances() -> list[Card]:
    """Every GPU, each followed by its MIG instances."""
    return [each for card in cards() for each in (card, *card.instances)]


def _memory(handle: Any) -> Any:
    """Returns NVML's memory figures for a card, or None if it gives none."""
    # Version 2 where there is one: version 1 counts the driver's own reserve as used.
    second = getattr(_library(), "nvmlMemory_v2", None)
    memory = _ask("nvmlDeviceGetMemoryInfo", handle, second) if second else None
    if memory is None:
        memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    return memory if memory is not None and memory.total else None  # unified memory shows as 0


def read(card: Card) -> Reading:
    if card.handle is None:
        return Reading()
    memory = _memory(card.handle)
    return Reading(
        memory_used=_then(memory, lambda m: int(m.used)),
        memory_total=_then(memory, lambda m: int(m.total)),
        memory_free=_then(memory, lambda m: int(m.free)),
        utilization=_then(_ask("nvmlDeviceGetUtilizationRates", card.handle), lambda u: int(u.gpu)),
        temperature=_ask("nvmlDeviceGetTemperature", card.handle, 0),
        power=_then(_ask("nvmlDeviceGetPowerUsage", card.handle), lambda mw: mw / 1000),
        power_limit=_then(_ask("nvmlDeviceGetEnforcedPowerLimit", card.handle), lambda m: m / 1000),
    )


def processes(card: Card, kind: str = "Compute") -> dict[int, int | None] | None:
    """The bytes that each process holds, by its id. `kind` is "Compute" or "Graphics"."""
    asked = f"nvmlDeviceGet{kind}RunningProcesses"
    found = None if card.handle is None else _ask(asked, card.handle)
    return _then(found, lambda listed: {int(each.pid): each.usedGpuMemory for each in listed})


def capability(card: Card) -> tuple[int, int] | None:
    """The compute capability, such as (7, 5)."""
    found = None if card.handle is None else _ask("nvmlDeviceGetCudaComputeCapability", card.handle)
    return _then(found, lambda pair: (int(pair[0]), int(pair[1])))


def driver_version() -> str | None:
    return _then(_ask("nvmlSystemGetDriverVersion"), str)


def forget() -> None:
    """Forgets that there was no NVML, since the simulator has become one."""
    _library.cache_clear()
    cards.cache_clear()
