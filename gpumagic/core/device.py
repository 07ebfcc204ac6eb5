"""Device types and devices, as plain values."""

import enum
import functools
import operator
import re
from dataclasses import dataclass
from typing import Any

from .errors import UsageError

_STRICT = re.compile(r"(cpu|cuda)(?::(0|[1-9][0-9]{0,8}))?")
_TYPED = re.compile(r"(?:(cpu|cuda|gpu)(?::([0-9]{1,9}))?|([0-9]{1,9}))", re.IGNORECASE)


class DeviceType(enum.StrEnum):
    """A kind of device."""

    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True, init=False, slots=True)
class Device:
    """A device type and an index. An index of None (or c10's -1) means the current one.

    Making a Device touches no hardware, so it may name a GPU that does not exist.
    """

    type: DeviceType
    index: int | None

    def __init__(self, type: DeviceType | str, index: int | None = None) -> None:
        match = _STRICT.fullmatch(type) if isinstance(type, str) else None
        if match is None:
            raise UsageError(f'{type!r} is not a device. Write "cpu", "cuda" or "cuda:1".')
        if match[2] is not None:
            if index is not None:
                raise UsageError(f"{type!r} has an index already. Give only one.")
            index = int(match[2])
        object.__setattr__(self, "type", DeviceType(match[1]))
        object.__setattr__(self, "index", _checked_index(index))

    def __str__(self) -> str:
        return self.type.value if self.index is None else f"{self.type.value}:{self.index}"

    def __repr__(self) -> str:
        return f'Device("{self}")'

    @property
    def ordinal(self) -> int:
        """The index of a device that is known to have one."""
        if self.index is None:
            raise UsageError(f'{self!r} has no index. Write "{self}:0".')
        return self.index


def _checked_index(index: Any) -> int | None:
    if index is None:
        return None
    if isinstance(index, bool) or not hasattr(index, "__index__") or index < -1:
        raise UsageError(f"{index!r} is not a device index. Give a whole number from 0 up.")
    return None if index == -1 else operator.index(index)


def _of_library(value: Any) -> Device | None:
    """Reads PyTorch's or CuPy's device object, without importing either."""
    for kind in type(value).__mro__:
        name = f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"
        if name == "torch.device":
            return Device(value.type, value.index)
        if name == "cupy.Device":
            return Device(DeviceType.CUDA, value.id)
    return None


@functools.lru_cache(maxsize=64)
def _typed(text: str) -> Device | None:
    if not (match := _TYPED.fullmatch(text)):
        return None
    word, digits = (match[1] or "gpu").lower(), match[2] or match[3]
    return Device("cuda" if word == "gpu" else word, int(digits) if digits else None)


def as_device(value: Any) -> Device:
    """Reads what people type: 1, "gpu:1", "CUDA:1", "cpu", or a library's own device object."""
    if isinstance(value, Device):
        return value
    if isinstance(value, str):
        if device := _typed(value):
            return device
    elif device := _of_library(value):
        return device
    elif hasattr(value, "__index__"):
        return Device(DeviceType.CUDA, value)
    raise UsageError(f"{value!r} is not a device. Write 0, cuda:0 or cpu.")
