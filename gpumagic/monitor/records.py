"""What a snapshot holds, as frozen records, and as JSON values."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from ..backends.cuda.processes import Process
from ..core.device import Device, DeviceType, as_device
from ..faults import history


@dataclass(frozen=True)
class GpuStatus:
    """One GPU's readings. Whatever is not known is None."""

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
    processes: tuple[Process, ...] | None = None

    @property
    def device(self) -> Device | None:
        return None if self.ordinal is None else Device(DeviceType.CUDA, self.ordinal)


@dataclass(frozen=True)
class StreamStatus:
    """One stream, and what it is working on."""

    name: str
    device: Device
    priority: int | None  # lower is more urgent
    busy: bool
    waiting: bool  # busy, but behind other work
    work: str | None  # such as `In[7], line 3: step(x)`
    handle: int = 0
    stalled: bool = False  # busy, but with no progress on an idle GPU, as after a fault


@dataclass(frozen=True)
class EngineStatus:
    """One ipyparallel engine. Unless it is live, `status` is its last reading, if it gave one."""

    id: int
    state: Literal["live", "silent", "gone", "unavailable"] = "silent"
    problem: str | None = "It has not answered yet."
    host: str | None = None
    rank: int | None = None  # among its host's engines
    time: float | None = None  # of the reading, in seconds since the epoch on its host
    status: Snapshot | None = None


@dataclass(frozen=True, repr=False)
class Snapshot:
    """One process's current device, GPUs, streams and last error."""

    device: Device | None
    gpus: tuple[GpuStatus, ...]
    streams: tuple[StreamStatus, ...]
    error: history.ErrorRecord | None
    engines: tuple[EngineStatus, ...] | None = None  # None unless a cluster was asked
    needs_restart: bool = False  # after a fatal error, even one that was cleared
    falls_back: bool = False  # whether a header's missing GPU becomes the CPU
    time: float | None = dataclasses.field(default=None, compare=False)  # when it was taken

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """One process's status, from its `to_dict`."""
        error = fields["error"] and _with_device(fields["error"])
        if error and error["lines"]:
            error["lines"] = tuple(error["lines"])
        if error:
            error["stack"] = tuple(history.Frame(**frame) for frame in error["stack"])
        return cls(
            device=_with_device(fields)["device"],
            gpus=tuple(_gpu(gpu) for gpu in fields["gpus"]),
            streams=tuple(StreamStatus(**_with_device(each)) for each in fields["streams"]),
            error=history.ErrorRecord(**error) if error else None,
            needs_restart=fields["needs_restart"],
            falls_back=fields["falls_back"],
            time=fields["time"],
        )

    def to_dict(self) -> dict[str, Any]:
        """The same fields as JSON values, with devices as text."""
        return _fields(self)


def _fields(record: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(record) if field.name != "indices"]
    if isinstance(record, Snapshot) and record.engines is None:
        names.remove("engines")
    return {name: _json(getattr(record, name)) for name in names}


def _gpu(fields: dict[str, Any]) -> GpuStatus:
    listed = fields["processes"]
    processes = None if listed is None else tuple(Process(**each) for each in listed)
    return dataclasses.replace(GpuStatus(**fields), processes=processes)


def _with_device(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"device": fields["device"] and as_device(fields["device"])}


def _json(value: object) -> object:
    if isinstance(value, Device):
        return str(value)
    if isinstance(value, list | tuple):
        return [_json(each) for each in value]
    return _fields(value) if dataclasses.is_dataclass(value) else value
