"""One frozen picture of the devices, the streams and the last error, behind every view."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..backends import inventory, nvml
from ..core.device import Device, DeviceType
from ..faults import history
from ..faults.lanes import lanes
from ..runtime import activity
from . import views
from .wording import describe


@dataclass(frozen=True)
class GpuStatus:
    """Whatever is not known is None."""

    ordinal: int | None  # CUDA's, as in `%%device 1`
    nvml_index: int | None  # as nvidia-smi counts
    name: str | None
    uuid: str | None
    memory_used: int | None  # bytes, by all processes
    memory_total: int | None
    utilization: int | None  # percent

    @property
    def device(self) -> Device | None:
        return None if self.ordinal is None else Device(DeviceType.CUDA, self.ordinal)


@dataclass(frozen=True)
class StreamStatus:
    name: str
    device: Device
    priority: int  # lower is more urgent
    busy: bool


@dataclass(frozen=True, repr=False)
class Status:
    device: Device | None
    gpus: tuple[GpuStatus, ...]
    streams: tuple[StreamStatus, ...]
    error: history.ErrorRecord | None

    def to_dict(self) -> dict[str, Any]:
        """The same fields as JSON values, with devices as text."""
        return _fields(self)

    def __repr__(self) -> str:
        return views.status_text(describe(self))

    def _repr_html_(self) -> str:
        return views.status_html(describe(self))


def status() -> Status:
    """This thread's device, the GPUs, the streams and the last error. Starts no CUDA."""
    activity.publish()
    return take()


def take() -> Status:
    """Makes no CUDA call, so any thread may use it. The device is the one last published."""
    streams = [StreamStatus(each.name, each.device, each.priority, each.busy) for each in lanes()]
    streams.sort(key=lambda each: (each.device.type is DeviceType.CPU, each.device.index))
    return Status(
        device=activity.device,
        gpus=tuple(_read(gpu) for gpu in inventory.gpus()),
        streams=tuple(streams),
        error=history.last_error(),
    )


def _read(gpu: inventory.Gpu) -> GpuStatus:
    reading = nvml.read(gpu.card) if gpu.card else nvml.Reading()
    return GpuStatus(
        ordinal=gpu.ordinal,
        nvml_index=gpu.card.index if gpu.card else None,
        name=gpu.name,
        uuid=gpu.uuid,
        memory_used=reading.memory_used,
        memory_total=reading.memory_total,
        utilization=reading.utilization,
    )


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: _json(getattr(record, field.name)) for field in dataclasses.fields(record)}


def _json(value: object) -> object:
    if isinstance(value, Device):
        return str(value)
    if isinstance(value, list | tuple):
        return [_json(each) for each in value]
    return _fields(value) if dataclasses.is_dataclass(value) else value
