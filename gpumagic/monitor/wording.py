"""A snapshot put into words, as JSON values, so that text, HTML and the panel say the same."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from ..core.device import Device
    from ..faults.history import ErrorRecord
    from .snapshot import EngineStatus, GpuStatus, Status, StreamStatus

MISSING = "n/a"


class Gauge(TypedDict):
    text: str
    percent: int | None


class GpuWords(TypedDict):
    device: str
    name: str
    index: str  # empty unless NVML counts this GPU differently
    current: bool
    memory: Gauge
    utilization: Gauge


class StreamWords(TypedDict):
    name: str
    device: str
    priority: str
    state: str


class ErrorWords(TypedDict):
    title: str
    fatal: bool
    verdict: str
    messages: list[str]
    notes: list[str]


class StatusWords(TypedDict):
    device: str
    gpus: list[GpuWords]
    gpu_note: str
    streams: list[StreamWords]
    error: ErrorWords | None
    cluster: ClusterWords | None


class EngineWords(TypedDict):
    title: str
    place: str
    state: str
    problem: str
    status: StatusWords | None


class ClusterWords(TypedDict):
    summary: str
    engines: list[EngineWords]


def describe(status: Status) -> StatusWords:
    return {
        "device": str(status.device or MISSING),
        "gpus": [_describe_gpu(gpu, status.device) for gpu in status.gpus],
        "gpu_note": _gpu_note(status),
        "streams": [_describe_stream(stream) for stream in status.streams],
        "error": describe_error(status.error) if status.error else None,
        "cluster": None if status.engines is None else _describe_cluster(status.engines),
    }


def _describe_cluster(engines: tuple[EngineStatus, ...]) -> ClusterWords:
    live = sum(engine.state == "live" for engine in engines)
    return {
        "summary": f"{live} of {len(engines)} answering" if engines else "none registered",
        "engines": [_describe_engine(engine) for engine in engines],
    }


def _describe_engine(engine: EngineStatus) -> EngineWords:
    problem = engine.problem or ""
    if problem and engine.time is not None:
        clock = time.strftime("%H:%M:%S", time.localtime(engine.time))
        problem += f" This reading is stale, from {clock}."
    rank = MISSING if engine.rank is None else engine.rank
    return {
        "title": f"Engine {engine.id}",
        "place": f"host {engine.host}, rank {rank}" if engine.host else "",
        "state": engine.state,
        "problem": problem,
        "status": describe(engine.status) if engine.status else None,
    }


def describe_error(record: ErrorRecord) -> ErrorWords:
    facts = ["Last error"]
    if record.cell is not None:
        facts.append(f"In[{record.cell}]")
    if record.repeats:
        facts.append("seen again " + ("once" if record.repeats == 1 else f"{record.repeats} times"))
    return {
        "title": ", ".join(facts),
        "fatal": record.sticky,
        "verdict": "restart needed" if record.sticky else "no restart needed",
        "messages": list(record.messages),
        "notes": list(record.notes),
    }


def _gpu_note(status: Status) -> str:
    if not status.gpus:
        return "NVML shows no GPU to this process."
    if any(gpu.ordinal is None for gpu in status.gpus):
        return "CUDA numbers the GPUs when it starts."
    return ""


def _describe_gpu(gpu: GpuStatus, current: Device | None) -> GpuWords:
    return {
        "device": str(gpu.device or f"cuda:{MISSING}"),
        "name": gpu.name or MISSING,
        "index": "" if gpu.nvml_index in (None, gpu.ordinal) else f"NVML {gpu.nvml_index}",
        "current": current is not None and gpu.device == current,
        "memory": _memory(gpu.memory_used, gpu.memory_total),
        "utilization": {
            "text": MISSING if gpu.utilization is None else f"{gpu.utilization}%",
            "percent": gpu.utilization,
        },
    }


def _memory(used: int | None, total: int | None) -> Gauge:
    if used is None or not total:
        return {"text": MISSING, "percent": None}
    text = f"{used / 2**30:.1f} / {total / 2**30:.1f} GiB"
    return {"text": text, "percent": round(100 * used / total)}


def _describe_stream(stream: StreamStatus) -> StreamWords:
    return {
        "name": stream.name,
        "device": str(stream.device),
        "priority": "high" if stream.priority < 0 else "normal",
        "state": "busy" if stream.busy else "idle",
    }
