"""From what the user asked for to a device that exists."""

import importlib
import os
from types import ModuleType
from typing import Any, NamedTuple

from ..backends.cuda import inventory, packages
from ..core.backend import backend_for, selection
from ..core.device import Device, DeviceType, as_device
from ..core.errors import UsageError
from ..core.notices import say_once
from ..session import session
from . import placement


class Choice(NamedTuple):
    """A device that exists."""

    device: Device
    substitute: bool = False  # a CPU device that stands in for a GPU


def falls_back() -> bool:
    setting = session.fallback
    if setting is None:
        setting = os.environ.get("GPUMAGIC_FALLBACK", "")
    if setting.lower() not in ("", "none", "cpu"):
        raise UsageError(f'GPUMAGIC_FALLBACK is {setting!r}. Set it to "cpu", or unset it.')
    return setting.lower() == "cpu"


def choose(wanted: Any) -> Choice:
    """Returns the device that `wanted` means. It starts CUDA if that is a GPU that exists."""
    if isinstance(wanted, Choice):
        backend_for(wanted.device.type).require(wanted.device.index)
        return wanted
    word = wanted.lower() if isinstance(wanted, str) else ""
    if word in ("auto", "local") or word.startswith(("gpu-", "mig-")):
        return _placed(wanted, word)
    if word == "all":
        raise UsageError("all stands for every GPU, so it goes alone in a header or in device().")
    device = as_device(wanted)
    if device.type is DeviceType.CUDA and (device.index or 0) >= inventory.count() and falls_back():
        return _substitute(device, backend_for(DeviceType.CPU).require(device.index))
    return Choice(backend_for(device.type).require(device.index))


def _placed(wanted: str, word: str) -> Choice:
    if word == "auto":
        device = placement.auto()
        return Choice(device, substitute=device.type is DeviceType.CPU)
    if found := (placement.local() if word == "local" else placement.by_uuid(wanted)):
        return choose(found)
    if not falls_back():
        raise placement.unknown_uuid(wanted)
    return _substitute(wanted, Device(DeviceType.CPU, 0))


def _substitute(missing: object, host: Device) -> Choice:
    missing = "GPU" if missing == Device(DeviceType.CUDA) else missing
    text = f'there is no {missing}, so its work runs on {host} (fallback = "cpu").'
    say_once(("fallback", host), text)
    return Choice(host, substitute=True)


def device_count() -> int:
    """How many GPUs CUDA sees. Starts no CUDA."""
    return inventory.count()


def current_device() -> Device:
    """The guard's device. Outside one, the current GPU, or cpu:0 with none. Starts no CUDA."""
    if selection.device is not None:
        return backend_for(selection.device.type).get_device()
    if not inventory.count():
        return backend_for(DeviceType.CPU).get_device()
    return backend_for(DeviceType.CUDA).get_device()


def array_module() -> ModuleType:
    """CuPy if the current device is a GPU, and NumPy otherwise."""
    if current_device().type is DeviceType.CPU:
        return importlib.import_module("numpy")
    try:
        return importlib.import_module("cupy")
    except ModuleNotFoundError as error:
        if error.name != "cupy":
            raise
        raise UsageError(
            f"The current device is a GPU, but CuPy is missing. Run: {packages.cupy_command()}"
        ) from None
