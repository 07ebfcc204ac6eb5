"""What a panel draws, in parts that change at different rates and so are sent separately."""

import collections
import time
from typing import Any

from ..faults import history
from ..monitor import snapshot, timeline
from ..monitor.records import GpuStatus
from ..monitor.wording import ErrorWords, clock, describe, describe_error

KEPT_SAMPLES = 180
EARLIER_ERRORS = 5
_SAMPLE_INTERVAL = 0.9  # seconds, so every second poll

Frame = dict[str, Any]
# A time, and each GPU's memory (percent), utilization, temperature, and power (percent of limit).
Sample = tuple[float, dict[str, list[int | None]]]

samples: collections.deque[Sample] = collections.deque(maxlen=KEPT_SAMPLES)


def take() -> Frame:
    """The values of a panel's traits. Makes no CUDA call."""
    status, now = snapshot.take(), time.time()
    timeline.note_waiting(now)
    if not samples or abs(now - samples[-1][0]) >= _SAMPLE_INTERVAL:
        samples.append((round(now, 1), {_key(gpu): _plotted(gpu) for gpu in status.gpus}))
    words, bars = describe(status), timeline.bars(status.streams, now)
    origin = int(bars[0].queued) if bars else 0

    def offset(moment: float | None) -> float | None:
        return None if moment is None else round(moment - origin, 3)

    return {
        "_device": words["device"],
        "_gpus": [
            {**gpu, "key": _key(read)} for gpu, read in zip(words["gpus"], status.gpus, strict=True)
        ],
        "_gpu_note": words["gpu_note"],
        "_sample": samples[-1] if status.gpus else None,
        "_streams": [[each["name"], each["device"], each["priority"]] for each in words["streams"]],
        "_work": {
            str(row): [each["state"], each["work"]]
            for row, each in enumerate(words["streams"])
            if each["state"] != "idle"
        },
        "_bars": [
            [bar.row, bar.cell, *map(offset, (bar.queued, bar.start, bar.end)), int(bar.failed)]
            for bar in bars
        ],
        "_now": offset(now) if any(bar.end is None for bar in bars) else None,
        "_error": words["error"],
        "_earlier": earlier_errors(),
        "_dead": history.fatal() is not None,
    }


def earlier_errors() -> list[ErrorWords]:
    records = history.errors()[1 : 1 + EARLIER_ERRORS]
    return [describe_error(record, clock(record.time)) for record in records]


def _key(gpu: GpuStatus) -> str:
    """Keeps a plot with its GPU when CUDA starts and puts the GPUs in its own order."""
    return (gpu.uuid or str(gpu.nvml_index))[-8:]


def _plotted(gpu: GpuStatus) -> list[int | None]:
    def percent(part: float | None, whole: float | None) -> int | None:
        return round(100 * part / whole) if part is not None and whole else None

    # Where NVML gives no limit, the plot is in watts and scales itself.
    power = percent(gpu.power, gpu.power_limit or 100)
    return [percent(gpu.memory_used, gpu.memory_total), gpu.utilization, gpu.temperature, power]
