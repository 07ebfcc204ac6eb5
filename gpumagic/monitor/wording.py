"""A snapshot put into words, as JSON values, so that text, HTML and the panel say the same."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TypedDict

from ..backends.cuda.inventory import SIMULATED
from ..backends.cuda.processes import Process
from ..core.device import DeviceType
from ..core.sizes import size_text
from ..faults.history import ErrorRecord
from ..runtime import placement
from .records import EngineStatus, GpuStatus, Snapshot, StreamStatus

MISSING = "n/a"
SHARES = ("arrays", "cache", "other")
RESTART = "CUDA needs a restart of the Jupyter kernel, after a fatal error that was cleared."
_WIDEST_LINE = 400
_SIMULATION = "These GPUs are simulated: timings and sensor readings say nothing of real ones."
_STALLED = "the GPU is idle, so this may have faulted"
_MOST_LINES = 60
_MOST_PROCESSES = 16
_WORTH_A_ROW = 2**30  # bytes; less may be the driver's own

ProcessWords = tuple[str, str, str, str, bool]  # id, user, command, memory, and whether it is this

Share = tuple[str, float]  # a size, and its percentage of the GPU's memory


class GpuWords(TypedDict):
    device: str
    name: str
    index: str  # NVML's index, or empty unless NVML counts this GPU differently
    current: bool
    memory: str
    percent: float | None  # of its memory, in use
    split: list[Share]  # one for each of SHARES, or none if the pools were not sampled
    utilization: str
    temperature: str
    power: str
    processes: list[ProcessWords] | None


class StreamWords(TypedDict):
    name: str
    device: str
    priority: str
    state: str
    work: str


class ErrorWords(TypedDict):
    title: str
    cell: int | None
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
    restart: str  # the notice that a restart is needed, if it is and the error does not say so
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
    error, dead = status.error, status.needs_restart
    return {
        "device": str(status.device or MISSING),
        "gpus": [_describe_gpu(gpu, status) for gpu in status.gpus],
        "gpu_note": _gpu_note(status),
        "streams": [_describe_stream(stream) for stream in status.streams],
        "error": describe_error(error, dead=dead) if error else None,
        "restart": RESTART if dead and not (error and error.sticky) else "",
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


def describe_error(
    record: ErrorRecord, title: str = "Last error", dead: bool = False
) -> ErrorWords:
    """Puts an error's record into words. `dead` is whether some error has killed CUDA."""
    survived = "not fatal" if dead else "no restart needed"
    facts = [title]
    if record.cell is not None:
        facts.append(f"In[{record.cell}]")
    if record.repeats:
        facts.append("seen again " + ("once" if record.repeats == 1 else f"{record.repeats} times"))
    return {
        "title": ", ".join(facts),
        "cell": record.cell,
        "fatal": record.sticky,
        "verdict": "restart needed" if record.sticky else survived,
        "messages": _clipped(record.messages),
        "notes": _clipped(record.notes),
    }


def _clipped(texts: Sequence[str]) -> list[str]:
    lines = [line for text in texts for line in text.splitlines()]
    if (spare := len(lines) - _MOST_LINES) > 1:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [f"... {spare:,} more lines"]
    return [
        f"{line[:_WIDEST_LINE]}... ({len(line) - _WIDEST_LINE:,} more characters in last_error())"
        if len(line) > _WIDEST_LINE
        else line
        for line in lines
    ]


def _merit(gpu: GpuStatus) -> tuple[float, bool]:
    free = (gpu.memory_total or 0) - (gpu.memory_used or 0)
    return placement.merit(free, gpu.memory_total, gpu.utilization)


def _gpu_note(status: Snapshot) -> str:
    if any(gpu.name == SIMULATED for gpu in status.gpus):
        return f"{_SIMULATION} {_note_on_finding_gpus(status)}".strip()
    return _note_on_finding_gpus(status)


def _note_on_finding_gpus(status: Snapshot) -> str:
    if unnumbered := [gpu for gpu in status.gpus if gpu.ordinal is None]:
        example = f"%%device {_title(max(unnumbered, key=_merit), status)}"
        return f"CUDA numbers the GPUs when it starts. Until then, choose one as in {example}"
    if status.gpus:
        return ""
    if status.device and status.device.type is DeviceType.CUDA:
        return "NVML gives no readings here. The GPUs are listed once CUDA has started."
    if status.falls_back:
        return "No GPU found. A cell that names one runs on the CPU instead."
    return (
        "No GPU found. %%device cpu works, but a cell that names a GPU fails, unless you set "
        '%config GPUMagic.fallback = "cpu". %gpu doctor looks for the cause, and %gpu simulate '
        "simulates some."
    )


def _title(gpu: GpuStatus, status: Snapshot) -> str:
    """What a header takes: the ordinal, or else as much of the UUID as tells it apart."""
    if gpu.device or not gpu.uuid:
        return str(gpu.device or f"cuda:{MISSING}")
    others = [each.uuid for each in status.gpus if each.uuid and each is not gpu]
    starts = (gpu.uuid[:length] for length in range(len("GPU-1234"), len(gpu.uuid)))
    return next((s for s in starts if not any(o.startswith(s) for o in others)), gpu.uuid)


def describe_processes(
    listed: Sequence[Process] | None, used: int | None
) -> list[ProcessWords] | None:
    """Puts a GPU's processes into words, with a row for the memory that none of them explains."""
    # `used` is the whole GPU's memory in use, of which a container may hide the owners.
    if listed is None:
        return None

    def size(memory: int | None) -> str:
        return MISSING if memory is None else size_text(memory)

    rows = [
        (str(p.pid), p.user or MISSING, p.command or MISSING, size(p.memory), p.is_this)
        for p in listed[:_MOST_PROCESSES]
    ]
    if rest := listed[_MOST_PROCESSES:]:
        rows.append(("", "", f"{len(rest)} more", size(sum(p.memory or 0 for p in rest)), False))
    hidden = (used or 0) - sum(each.memory or 0 for each in listed)
    if hidden > _WORTH_A_ROW and all(each.memory is not None for each in listed):
        rows.append((MISSING, MISSING, MISSING, size(hidden), False))
    return rows


def _describe_gpu(gpu: GpuStatus, status: Snapshot) -> GpuWords:
    used, total, current = gpu.memory_used, gpu.memory_total, status.device
    return {
        "device": _title(gpu, status),
        "name": gpu.name or MISSING,
        "index": "" if gpu.nvml_index in (None, gpu.ordinal) else f"NVML {gpu.nvml_index}",
        "current": current is not None and gpu.device == current,
        "memory": MISSING if used is None or not total else size_text(used, of=total),
        "percent": None if used is None or not total else round(100 * used / total, 1),
        "split": _split(gpu),
        "utilization": _measure(gpu.utilization, "%"),
        "temperature": _measure(gpu.temperature, " °C"),
        "power": _measure(gpu.power, " W"),
        "processes": describe_processes(gpu.processes, used),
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
    priority = "high" if (stream.priority or 0) < 0 else "normal"
    return {
        "name": stream.name,
        "device": str(stream.device),
        "priority": MISSING if stream.priority is None else priority,
        "state": _state(stream),
        "work": f"{_STALLED}: {stream.work}" if stream.stalled else stream.work or "",
    }


def _state(stream: StreamStatus) -> str:
    if stream.waiting:
        return "waiting"
    if stream.stalled:
        return "stalled"
    return "busy" if stream.busy else "idle"
