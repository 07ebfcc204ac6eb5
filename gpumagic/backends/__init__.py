"""The device types. Each is imported when it is first used."""

from ..core.backend import Backend, register
from ..core.device import DeviceType


def _cpu() -> Backend:
    from .cpu import backend

    return backend


def _cuda() -> Backend:
    from .cuda import backend

    return backend


register(DeviceType.CPU, _cpu)
register(DeviceType.CUDA, _cuda)
