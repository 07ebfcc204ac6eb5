"""A collective's arguments, checked by the same rules for GPUs and the CPU."""

from __future__ import annotations

import enum
import numbers
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.device import Device, DeviceType
from ..core.errors import UsageError

OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Kind(enum.StrEnum):
    """A kind of collective."""

    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"

    @property
    def reduces(self) -> bool:
        return self not in (Kind.BROADCAST, Kind.ALL_GATHER)


@dataclass(frozen=True)
class Plan:
    """A collective that can run. `shape` is that of each result."""

    kind: Kind
    arrays: list[Any]
    devices: list[Device]
    op: str
    root: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].type is DeviceType.CUDA

    @property
    def receivers(self) -> list[int]:
        """The positions that get a result."""
        return [self.root] if self.kind is Kind.REDUCE else list(range(len(self.arrays)))


def make_plan(kind: Kind, given: Iterable[Any], op: str, root: int) -> Plan:
    if hasattr(given, "shape") or not isinstance(given, Iterable):
        raise UsageError(f"{kind}() takes a list of arrays, one per device, not {_type_of(given)}.")
    arrays = list(given)
    if not arrays:
        raise UsageError(f"{kind}() needs at least one array.")
    devices = [_device_of(array, position) for position, array in enumerate(arrays)]
    _check_alike(arrays, devices)
    count, first = len(arrays), arrays[0]
    if isinstance(root, bool) or not isinstance(root, numbers.Integral) or not 0 <= root < count:
        raise UsageError(f"root is {root!r}. Give a position in the list, from 0 to {count - 1}.")
    if kind.reduces:
        _check_reduction(op, first.dtype)
    shape = _result_shape(kind, first.shape, count)
    return Plan(kind, arrays, devices, op, int(root), shape, first.dtype)


def _type_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def _device_of(array: Any, position: int) -> Device:
    if isinstance(array, np.ma.MaskedArray):
        raise UsageError(f"arrays[{position}] would lose its mask. Pass its .filled(value).")
    # NumPy gives a scalar where CuPy gives a 0-d array, as from x.sum().
    if isinstance(array, np.ndarray | np.generic):
        return Device(DeviceType.CPU, position)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return Device(DeviceType.CUDA, array.device.id)
    raise UsageError(
        f"arrays[{position}] is of type {_type_of(array)}. "
        "Convert it with cupy.asarray or numpy.asarray."
    )


def _check_alike(arrays: list[Any], devices: list[Device]) -> None:
    for position, (array, device) in enumerate(zip(arrays, devices, strict=True)):
        if device.type is not devices[0].type:
            raise UsageError(
                f"arrays[{position}] is on {device}, and arrays[0] on {devices[0]}. "
                "Pass only CuPy arrays, or only NumPy arrays."
            )
        if (earlier := devices.index(device)) != position:
            raise UsageError(
                f"arrays[{earlier}] and arrays[{position}] are both on {device}. "
                "Pass one array per device."
            )
        for quality in ("shape", "dtype"):
            own, wanted = getattr(array, quality), getattr(arrays[0], quality)
            if own != wanted:
                raise UsageError(
                    f"arrays[{position}] has {quality} {own}, and arrays[0] has {wanted}. "
                    f"Give them all one {quality}."
                )


def _check_reduction(op: str, dtype: np.dtype[Any]) -> None:
    if not isinstance(op, str) or op not in OPS:
        raise UsageError(f"op is {op!r}. Choose from {', '.join(map(repr, OPS))}.")
    if dtype.kind not in "biufc":
        raise UsageError(f"Arrays of {dtype} cannot be reduced. Convert them to a number type.")
    if dtype.kind == "c" and op != "sum":
        raise UsageError(
            f'The only op for {dtype} is "sum". For {op!r}, all_gather the arrays and reduce there.'
        )


def _result_shape(kind: Kind, shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    if kind is Kind.ALL_GATHER:
        return (count * shape[0], *shape[1:]) if shape else (count,)
    if kind is not Kind.REDUCE_SCATTER:
        return shape
    if not shape or shape[0] % count:
        raise UsageError(
            f"Shape {shape} cannot be cut into {count} equal parts. "
            f"Give the arrays a first axis whose length is a multiple of {count}."
        )
    return (shape[0] // count, *shape[1:])
