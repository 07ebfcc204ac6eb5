"""What a panel draws, in parts that change at different rates and so are sent separately."""

import collections
import time
from typing import Any

from ..backends.cuda import inventory, nvml, processes
from ..core.health import health
from ..faults import history
from ..monitor import snapshot, timeline
from ..monitor.records import GpuStatus
from ..monitor.wording import (
    ErrorWords,
    ProcessWords,
    clock,
    describe,
    describe_error,
    describe_processes,
)
from ..runtime import switches

KEPT_SAMPLES = 180
EARLIER_ERRORS = 5
_SAMPLE_INTERVAL = 0.9  # seconds, so every second poll

Frame = dict[str, Any]
# A time, and each GPU's memory (percent), utilization, temperature, and power (percent of limit).
Sample = tuple[float, dict[str, list[int | None]]]

samples: collections.deque[Sample] = collections.deque(maxlen=KEPT_SAMPLES)
process_rows: dict[str, list[ProcessWords] | None] = {}  # by GPU, the longest unread first


def take() -> Frame:
    """The values of a panel's traits. Makes no CUDA call."""
    status, now = snapshot.take(with_processes=False), time.time()
    if not samples or abs(now - samples[-1][0]) >= _SAMPLE_INTERVAL:
        samples.append((round(now, 1), {_key(gpu): _plotted(gpu) for gpu in status.gpus}))
    words, bars = describe(status), timeline.bars(status.streams)
    origin = int(bars[0].queued) if bars else 0

    def offset(moment: float | None) -> float | None:
        return None if moment is None else round(moment - origin, 3)

    def listed(bar: timeline.Bar) -> list[object]:
        times = map(offset, (bar.queued, bar.start, bar.end))
        fields: list[object] = [bar.row, bar.cell, *times, bar.outcome]
        return [*fields, True] if bar.is_bound else fields  # most updates carry 40 bars

    return {
        "_device": words["device"],
        "_gpus": [
            {name: each for name, each in gpu.items() if name != "processes"} | {"key": _key(read)}
            for gpu, read in zip(words["gpus"], status.gpus, strict=True)
        ],
        "_gpu_note": words["gpu_note"],
        "_sample": samples[-1],  # also the sign of life
        "_streams": [[each["name"], each["device"], each["priority"]] for each in words["streams"]],
        "_work": {
            str(row): [each["state"], each["work"]]
            for row, each in enumerate(words["streams"])
            if each["state"] != "idle"
        },
        "_bars": [listed(bar) for bar in bars],
        "_now": offset(now) if any(bar.end is None for bar in bars) else None,
        "_error": words["error"],
        "_earlier": earlier_errors(),
        "_newest": max((record.time for record in history.errors()), default=None),
        "_restart": words["restart"],
        "_switches": switches.states(),
    }


def read_processes(count: int | None = None) -> None:
    """Updates `process_rows` for the `count` GPUs whose turn it is, or for all."""
    # Asking is slow, and the rows of all the GPUs together would be too many.
    gpus = {_key(gpu): gpu for gpu in inventory.gpus()}
    due = [*(key for key in gpus if key not in process_rows), *list(process_rows)]
    for key in due[:count]:
        process_rows.pop(key, None)
        if gpu := gpus.get(key):
            used = nvml.read(gpu.card).memory_used if gpu.card else None
            process_rows[key] = describe_processes(processes.on(gpu), used)


def earlier_errors() -> list[ErrorWords]:
    records = history.errors()[1 : 1 + EARLIER_ERRORS]
    dead = health.latest is not None
    return [describe_error(record, clock(record.time), dead) for record in records]


def _key(gpu: GpuStatus | inventory.Gpu) -> str:
    """Returns a key for a GPU's plot that stays the same when CUDA starts and reorders them."""
    index = gpu.nvml_index if isinstance(gpu, GpuStatus) else gpu.card and gpu.card.index
    return (gpu.uuid or str(index))[-8:]


def _plotted(gpu: GpuStatus) -> list[int | None]:
    def percent(part: float | None, whole: float | None) -> int | None:
        return round(100 * part / whole) if part is not None and whole else None

    # Where NVML gives no limit, the plot is in watts and scales itself.
    power = percent(gpu.power, gpu.power_limit or 100)
    return [percent(gpu.memory_used, gpu.memory_total), gpu.utilization, gpu.temperature, power]
