"""Streams by name, and the libraries' streams as ours."""

import functools
import threading
from typing import Any

from ..backends.cuda import inventory
from ..core.backend import backend_for
from ..core.device import Device, DeviceType, as_device
from ..core.errors import UsageError
from ..core.stream import Stream, alive, give_name, is_destroyed
from ..faults.explain import explaining
from ..libraries import recognise
from ..marks import stream_marks, stream_variables
from .devices import choose, current_device

_named: dict[tuple[Device, str], tuple[Stream, bool]] = {}
_lock = threading.Lock()


def is_high(priority: str | None) -> bool | None:
    if priority not in (None, "high", "normal"):
        raise UsageError(f"{priority!r} is not a priority. Write high or normal.")
    return None if priority is None else priority == "high"


def names() -> list[str]:
    return sorted({name for _, name in list(_named)})


def called(name: str) -> list[Stream]:
    """The named streams of that name, on any device."""
    return [stream for (_, own), (stream, _) in list(_named.items()) if own == name]


def named(name: str, device: Device, high: bool | None = None) -> Stream:
    """Returns the stream of that name, which is made once, and again after a reset."""
    if name == "default":
        if high:
            raise UsageError("The default stream has no priority. Name a stream of your own.")
        return backend_for(device.type).default_stream(device)
    if not _exists(name, device):
        if not name.strip():
            raise UsageError("A stream's name cannot be empty.")
        with _lock:
            if not _exists(name, device):
                _make(name, device, _named.get((device, name), (None, bool(high)))[1])
    found, was_high = _named[device, name]
    if high is not None and high != was_high:
        raise UsageError(
            f'Stream "{name}" on {device} exists with {"high" if was_high else "normal"} '
            "priority, which cannot change. Choose another name."
        )
    return found


def _exists(name: str, device: Device) -> bool:
    return (device, name) in _named and not is_destroyed(_named[device, name][0])


def _make(name: str, device: Device, high: bool) -> None:
    made = backend_for(device.type).create_stream(device, name, high)
    give_name(made, functools.partial(named, name, device))
    stream_marks.keep(made)
    _named[device, name] = made, high


def adopt(value: Any, name: str | None = None, home: Device | None = None) -> Stream:
    """Returns a library's stream as ours. A default stream has no device, so it gets `home`."""
    if isinstance(value, Stream):
        return alive(value)
    if not recognise.is_stream(value):
        raise UsageError(f"{value!r} is not a stream. Give a name, or a library's CUDA stream.")
    backend = backend_for(DeviceType.CUDA)
    backend.require(None)
    if known := stream_variables.known(value):
        alive(known)
    on_gpu = home if home is not None and home.type is DeviceType.CUDA else None
    on_gpu = recognise.of(value).stream_device(value) or on_gpu
    return backend.adopt(recognise.stream_handle(value), name, value, on_gpu)


def on_device(wanted: Any, device: Device, high: bool | None, name: str | None = None) -> Stream:
    if isinstance(wanted, str):
        return named(wanted, device, high)
    found = adopt(wanted, name, device)
    if found.device != device:
        raise UsageError(
            f'Stream "{name or found.name}" belongs to {found.device}, not to {device}. '
            f"Use the device {found.device}, or another stream."
        )
    if high is not None and high != (found.priority < 0):
        raise UsageError(f'Stream "{found.name}" exists already. Leave the priority out.')
    return found


def stream(name: Any, device: Any = None, *, priority: str | None = None) -> Stream:
    """The stream of that name on the device, made once and kept. A library's stream is wrapped.

    `priority` is "high" or "normal", and is fixed when the stream is made.
    """
    with explaining():
        if device is None and not isinstance(name, str):
            device = adopt(name).device
        chosen = choose(current_device() if device is None else device).device
        return on_device(name, chosen, is_high(priority))


def current_stream(device: Any = None) -> Stream:
    """The stream that work goes to now, on that device or the current one."""
    wanted = current_device() if device is None else as_device(device)
    if wanted.type is DeviceType.CUDA and (wanted.index or 0) >= inventory.count():
        wanted = choose(wanted).device
    backend = backend_for(wanted.type)
    return backend.get_stream(backend.get_device() if wanted.index is None else wanted)
