"""One frozen picture of the devices, the streams and the last error, behind every view."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from ..backends import inventory, nvml
from ..core.device import Device, DeviceType, as_device
from ..faults import history
from ..faults.lanes import Lane, lanes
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
    temperature: int | None  # degrees Celsius
    power: float | None  # watts
    power_limit: float | None
    memory_live: int | None  # in this process's arrays at the last cell's end, if a panel is open
    memory_cached: int | None  # held by its pools for reuse, likewise

    @property
    def device(self) -> Device | None:
        return None if self.ordinal is None else Device(DeviceType.CUDA, self.ordinal)


@dataclass(frozen=True)
class StreamStatus:
    name: str
    device: Device
    priority: int  # lower is more urgent
    busy: bool
    waiting: bool  # busy, but behind other work
    work: str | None  # such as `In[7], line 3: step(x)`


@dataclass(frozen=True)
class EngineStatus:
    """One ipyparallel engine. Unless it is live, `status` is its last reading, if it gave one."""

    id: int
    state: Literal["live", "silent", "gone", "unavailable"] = "silent"
    problem: str | None = "It has not answered yet."
    host: str | None = None
    rank: int | None = None  # among its host's engines
    time: float | None = None  # of the reading, in seconds since the epoch on its host
    status: Status | None = None


@dataclass(frozen=True, repr=False)
class Status:
    device: Device | None
    gpus: tuple[GpuStatus, ...]
    streams: tuple[StreamStatus, ...]
    error: history.ErrorRecord | None
    engines: tuple[EngineStatus, ...] | None = None  # None unless a cluster was asked

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Status:
        """One process's status, from its `to_dict`."""
        error = fields["error"] and _with_device(fields["error"])
        if error and error["lines"]:
            error["lines"] = tuple(error["lines"])
        return cls(
            device=_with_device(fields)["device"],
            gpus=tuple(GpuStatus(**gpu) for gpu in fields["gpus"]),
            streams=tuple(StreamStatus(**_with_device(each)) for each in fields["streams"]),
            error=history.ErrorRecord(**error) if error else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """The same fields as JSON values, with devices as text."""
        return _fields(self)

    def __repr__(self) -> str:
        return views.status_text(describe(self))

    def _repr_html_(self) -> str:
        return views.status_html(describe(self))


def status(cluster: Any = None) -> Status:
    """This thread's device, the GPUs, the streams and the last error. Starts no CUDA.

    With an ipyparallel client as `cluster`, the same for each of its engines.
    """
    activity.publish()
    if cluster is None:
        return take()
    from .cluster import watcher_of

    return dataclasses.replace(take(), engines=watcher_of(cluster).read())


def take() -> Status:
    """Makes no CUDA call, so any thread may use it. The device is the one last published."""
    streams = [_look_at(lane) for lane in lanes()]
    streams.sort(key=lambda each: (each.device.type is DeviceType.CPU, each.device.index))
    return Status(
        device=activity.device,
        gpus=tuple(_read(gpu) for gpu in inventory.gpus()),
        streams=tuple(streams),
        error=history.last_error(),
    )


def _look_at(lane: Lane) -> StreamStatus:
    busy = lane.busy
    site = lane.unfinished() if busy else None
    waiting = site is not None and site.lines is None and lane.queued() is site
    work = site.describe() if site else None
    return StreamStatus(lane.name, lane.device, lane.priority, busy, waiting, work)


def _read(gpu: inventory.Gpu) -> GpuStatus:
    reading = nvml.read(gpu.card) if gpu.card else nvml.Reading()
    pools, ordinal = activity.pools, -1 if gpu.ordinal is None else gpu.ordinal
    live, cached = (None, None) if pools is None else pools.get(ordinal, (0, 0))
    return GpuStatus(
        ordinal=gpu.ordinal,
        nvml_index=gpu.card.index if gpu.card else None,
        name=gpu.name,
        uuid=gpu.uuid,
        memory_used=reading.memory_used,
        memory_total=reading.memory_total,
        utilization=reading.utilization,
        temperature=reading.temperature,
        power=reading.power,
        power_limit=reading.power_limit,
        memory_live=live,
        memory_cached=cached,
    )


def _fields(record: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(record)]
    if isinstance(record, Status) and record.engines is None:
        names.remove("engines")
    return {name: _json(getattr(record, name)) for name in names}


def _with_device(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"device": fields["device"] and as_device(fields["device"])}


def _json(value: object) -> object:
    if isinstance(value, Device):
        return str(value)
    if isinstance(value, list | tuple):
        return [_json(each) for each in value]
    return _fields(value) if dataclasses.is_dataclass(value) else value
