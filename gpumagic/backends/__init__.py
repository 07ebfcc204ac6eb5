"""The device types. Each is imported when it is first used."""

from ..core.backend import register
from ..core.device import DeviceType

register(DeviceType.CPU, f"{__name__}.cpu.backend")
register(DeviceType.CUDA, f"{__name__}.cuda.backend")
