"""What a header or a `with device(...)` asks for, and the devices and streams that it means."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.device import Device
from ..core.errors import UsageError
from ..core.stream import Stream
from ..session import RACES_EVERYWHERE, session
from . import streams
from .devices import Choice, choose, device_count


class Variable(NamedTuple):
    """A stream object, with the name that the user knows it by."""

    name: str
    value: Any


class Request(NamedTuple):
    """A header's words, or the arguments of `device`."""

    devices: Sequence[Any] = ()
    streams: Sequence[Any] = ()  # names, stream objects or Variables
    priority: str | None = None
    trace: bool = False
    step: bool = False
    asynchronous: bool = False
    after: Sequence[Any] | None = None  # the streams to wait for, as above; None infers them
    time: bool = False
    isolate: bool = False
    check: bool = False
    races: bool = False
    nan: bool = False

    @property
    def is_checked(self) -> bool:
        """Whether it asks for --check, or for --races, which includes that."""
        return self.check or self.races


class Plan(NamedTuple):
    """The devices and streams that a request means."""

    devices: list[Device]
    streams: list[Stream] | None  # None keeps each device's current stream
    substitute: bool
    after: list[Stream] | None


def _variables(values: Sequence[Any]) -> list[Variable]:
    return [value if isinstance(value, Variable) else Variable("", value) for value in values]


def resolve(request: Request) -> Plan:
    """Returns the devices and streams that a request means, and changes no thread's state.

    It raises UsageError for what cannot be met.
    """
    high = streams.is_high(request.priority)
    wanted = _variables(request.streams)
    if high is not None and not wanted:
        raise UsageError("A priority belongs to a stream. Name one, as in --stream s.")
    choices = _choose_devices(request.devices, wanted)
    devices = [choice.device for choice in choices]
    if len(choices) > 1:
        _check_several(choices)
    if len(wanted) == 1:
        wanted *= len(devices)
    if wanted and len(wanted) != len(devices):
        raise UsageError(
            f"There are {len(wanted)} streams for {', '.join(map(str, devices))}. "
            "Give one stream for each device, or one name for them all."
        )
    chosen = [
        streams.on_device(value, device, high, name or None)
        for device, (name, value) in zip(devices, wanted, strict=False)
    ]
    after = None
    if request.after is not None:
        after = [s for name, value in _variables(request.after) for s in _existing(name, value)]
    return Plan(devices, chosen or None, any(choice.substitute for choice in choices), after)


def portable(request: Request) -> Request:
    """The same request for another process: its devices chosen, and its streams by name."""
    wanted = _variables(request.streams)
    names = [value if isinstance(value, str) else name or value.name for name, value in wanted]
    devices = _choose_devices(request.devices, wanted)
    races = request.races or RACES_EVERYWHERE in session.races
    check = request.check or session.check
    nan = request.nan or session in session.nan_users
    return request._replace(
        devices=devices, streams=names, isolate=False, check=check, races=races, nan=nan
    )


def _choose_devices(devices: Sequence[Any], wanted: list[Variable]) -> list[Choice]:
    word = str(devices[0]).lower() if len(devices) == 1 else None
    if word == "all":
        return [choose(index) for index in range(device_count() or 1)]
    unnamed = not devices or word in ("cuda", "gpu")
    if unnamed and wanted and not any(isinstance(value, str) for _, value in wanted):
        return [choose(streams.adopt(value, name or None).device) for name, value in wanted]
    return [choose(device) for device in devices or ["cuda"]]


def _check_several(choices: list[Choice]) -> None:
    devices = [choice.device for choice in choices]
    for device in devices:
        if devices.count(device) > 1:
            raise UsageError(f"{device} is listed twice. List each device once.")
    if len({choice.device.type for choice in choices if not choice.substitute}) > 1:
        raise UsageError("The list mixes GPUs and the CPU. List devices of one type.")


def _existing(name: str, value: Any) -> list[Stream]:
    if not isinstance(value, str):
        return [streams.adopt(value, name or None)]
    if not (found := streams.called(value)):
        known = ", ".join(streams.names()) or "none yet"
        raise UsageError(f'There is no stream "{value}" to wait for. The streams are: {known}.')
    return found
