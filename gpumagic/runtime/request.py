"""What a header or a `with device(...)` asks for, and the devices and streams that it means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.device import Device
from ..core.errors import UsageError
from ..core.stream import Stream
from . import streams
from .devices import Choice, choose


class Variable(NamedTuple):
    """A stream object, with the name that the user knows it by."""

    name: str
    value: Any


class Request(NamedTuple):
    devices: Sequence[Any] = ()
    streams: Sequence[Any] = ()  # names, stream objects or Variables
    priority: str | None = None
    trace: bool = False
    step: bool = False


class Plan(NamedTuple):
    devices: list[Device]
    streams: list[Stream] | None  # None keeps each device's current stream
    substitute: bool


def resolve(request: Request) -> Plan:
    """Raises UsageError for what cannot be met, and changes no thread's state."""
    high = streams.is_high(request.priority)
    wanted = [w if isinstance(w, Variable) else Variable("", w) for w in request.streams]
    if high is not None and not wanted:
        raise UsageError("A priority belongs to a stream. Name one, as in --stream s.")
    choices = _choose_devices(request.devices, wanted)
    devices = [choice.device for choice in choices]
    substitute = choices[0].substitute
    if not wanted:
        return Plan(devices, None, substitute)
    chosen = [
        streams.on_device(value, device, high, name or None)
        for device, (name, value) in zip(devices, wanted, strict=True)
    ]
    return Plan(devices, chosen, substitute)


def _choose_devices(devices: Sequence[Any], wanted: list[Variable]) -> list[Choice]:
    unnamed = not devices or (len(devices) == 1 and str(devices[0]).lower() in ("cuda", "gpu"))
    if unnamed and wanted and not any(isinstance(value, str) for _, value in wanted):
        return [choose(streams.adopt(value, name or None).device) for name, value in wanted]
    return [choose(device) for device in devices or ["cuda"]]
