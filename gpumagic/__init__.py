"""Device and stream guards for notebook cells, and GPU errors that name the line."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import backends as _backends  # noqa: F401  (registers the device types)

if TYPE_CHECKING:
    from . import collectives as collectives
    from .core.device import Device as Device
    from .core.device import DeviceType as DeviceType
    from .core.errors import BoundsError as BoundsError
    from .core.errors import Error as Error
    from .core.errors import LaunchError as LaunchError
    from .core.errors import NanError as NanError
    from .core.errors import RaceError as RaceError
    from .core.guards import DeviceGuard as DeviceGuard
    from .core.guards import MultiStreamGuard as MultiStreamGuard
    from .core.guards import StreamGuard as StreamGuard
    from .core.stream import Stream as Stream
    from .faults.uncaught import last_error as last_error
    from .monitor.reading import status as status
    from .panel.dashboard import Dashboard as Dashboard
    from .runtime.annotating import annotate as annotate
    from .runtime.block import device as device
    from .runtime.devices import array_module as array_module
    from .runtime.devices import current_device as current_device
    from .runtime.devices import device_count as device_count
    from .runtime.launching import launch as launch
    from .runtime.launching import launch_check as launch_check
    from .runtime.launching import synchronize as synchronize
    from .runtime.scripts import watch as watch
    from .runtime.streams import current_stream as current_stream
    from .runtime.streams import stream as stream

__version__ = "0.2.0"

# Names load at first use, which keeps `%load_ext gpumagic` quick.
_EXPORTS = {
    "core.device": ["Device", "DeviceType"],
    "core.errors": ["BoundsError", "Error", "LaunchError", "NanError", "RaceError"],
    "core.guards": ["DeviceGuard", "MultiStreamGuard", "StreamGuard"],
    "core.stream": ["Stream"],
    "faults.uncaught": ["last_error"],
    "monitor.reading": ["status"],
    "panel.dashboard": ["Dashboard"],
    "runtime.annotating": ["annotate"],
    "runtime.block": ["device"],
    "runtime.devices": ["array_module", "current_device", "device_count"],
    "runtime.launching": ["launch", "launch_check", "synchronize"],
    "runtime.scripts": ["watch"],
    "runtime.streams": ["current_stream", "stream"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, "collectives"])


def _load(name: str) -> Any:
    if name == "collectives":
        return importlib.import_module(".collectives", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


if not TYPE_CHECKING:  # so that a type checker still finds a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    from .shell import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .shell import extension

    extension.unload(shell)
