"""A snapshot put into words, as JSON values, so that text, HTML and the panel say the same."""

from __future__ import annotations

import time
from typing import TypedDict

from ..core.device import Device
from ..core.sizes import size_text
from ..faults.history import ErrorRecord
from .records import EngineStatus, GpuStatus, Snapshot, StreamStatus

MISSING = "n/a"
SHARES = ("arrays", "cache", "other")

Share = tuple[str, float]  # a size, and its percentage of the GPU's memory


class GpuWords(TypedDict):
    device: str
    name: str
    index: str  # empty unless NVML counts this GPU differently
    current: bool
    memory: str
    percent: float | None  # of its memory, in use
    split: list[Share]  # one for each of SHARES, or none if the pools were not sampled
    utilization: str
    temperature: str
    power: str


class StreamWords(TypedDict):
    name: str
    device: str
    priority: str
    state: str
    work: str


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


def describe(status: Snapshot) -> StatusWords:
    return {
        "device": str(status.device or MISSING),
        "gpus": [_describe_gpu(gpu, status.device) for gpu in status.gpus],
        "gpu_note": _gpu_note(status),
        "streams": [_describe_stream(stream) for stream in status.streams],
        "error": describe_error(status.error) if status.error else None,
        "cluster": describe_cluster(status.engines),
    }


def describe_cluster(engines: tuple[EngineStatus, ...] | None) -> ClusterWords | None:
    if engines is None:
        return None
    live = sum(engine.state == "live" for engine in engines)
    return {
        "summary": f"{live} of {len(engines)} answering" if engines else "none registered",
        "engines": [_describe_engine(engine) for engine in engines],
    }


def _describe_engine(engine: EngineStatus) -> EngineWords:
    problem = engine.problem or ""
    if problem and engine.time is not None:
        problem += f" This reading is stale, from {clock(engine.time)}."
    rank = MISSING if engine.rank is None else engine.rank
    return {
        "title": f"Engine {engine.id}",
        "place": f"host {engine.host}, rank {rank}" if engine.host else "",
        "state": engine.state,
        "problem": problem,
        "status": describe(engine.status) if engine.status else None,
    }


def clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def describe_error(record: ErrorRecord, title: str = "Last error") -> ErrorWords:
    facts = [title]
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


def _gpu_note(status: Snapshot) -> str:
    if not status.gpus:
        return "NVML shows no GPU to this process."
    if any(gpu.ordinal is None for gpu in status.gpus):
        return "CUDA numbers the GPUs when it starts."
    return ""


def _describe_gpu(gpu: GpuStatus, current: Device | None) -> GpuWords:
    used, total = gpu.memory_used, gpu.memory_total
    return {
        "device": str(gpu.device or f"cuda:{MISSING}"),
        "name": gpu.name or MISSING,
        "index": "" if gpu.nvml_index in (None, gpu.ordinal) else f"NVML {gpu.nvml_index}",
        "current": current is not None and gpu.device == current,
        "memory": MISSING if used is None or not total else size_text(used, of=total),
        "percent": None if used is None or not total else round(100 * used / total, 1),
        "split": _split(gpu),
        "utilization": _measure(gpu.utilization, "%"),
        "temperature": _measure(gpu.temperature, " °C"),
        "power": _measure(gpu.power, " W"),
    }


def _measure(value: float | None, unit: str) -> str:
    return MISSING if value is None else f"{value:.0f}{unit}"


def _split(gpu: GpuStatus) -> list[Share]:
    if gpu.memory_live is None or gpu.memory_cached is None:
        return []
    ours, used, total = gpu.memory_live + gpu.memory_cached, gpu.memory_used, gpu.memory_total
    # The pools' figures are older than NVML's, so they can exceed it.
    other = None if used is None else max(used - ours, 0)
    return [
        (MISSING if n is None else size_text(n), round(100 * n / total, 1) if n and total else 0)
        for n in (gpu.memory_live, gpu.memory_cached, other)
    ]


def _describe_stream(stream: StreamStatus) -> StreamWords:
    return {
        "name": stream.name,
        "device": str(stream.device),
        "priority": "high" if stream.priority < 0 else "normal",
        "state": "waiting" if stream.waiting else "busy" if stream.busy else "idle",
        "work": stream.work or "",
    }
