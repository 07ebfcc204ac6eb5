"""The stand-in as a show for people with no GPU: its sensors move, and it says what it is."""

import threading
import time
from pathlib import Path
from typing import Any

import stand_in

from .model import Machine

NAME = "SIMULATED on the CPU"
NOTICE = (
    "THESE GPUS ARE SIMULATED. The libraries and gpumagic are real, but the driver is a stand-in "
    "that runs kernels on the CPU. Timings and sensor readings say nothing about a GPU. "
    "PyTorch's own kernels and cuBLAS compute nothing."
)
REMINDER = "[Simulated GPUs]"

_STYLE = "background: #ffe08a; color: #000; border-radius: 4px; padding: "
_SAMPLE_SECONDS = 0.1
_IDLE_CELSIUS, _IDLE_MILLIWATTS = 40, 70_000


def environment(gpus: int) -> dict[str, str]:
    """The whole environment for a process that starts Jupyter kernels."""
    startup = Path(__file__).resolve().parent / "startup" / "demo_kernel.py"
    return stand_in.environment(gpus, early=True, STAND_IN_WARN="1", PYTHONSTARTUP=str(startup))


def start() -> None:
    """Call it in an IPython kernel, before its first cell. Anywhere else it does nothing."""
    from IPython.core.getipython import get_ipython

    if (shell := get_ipython()) is None or not hasattr(stand_in, "machine"):
        return
    for gpu in stand_in.machine.gpus:
        gpu.name = NAME
    threading.Thread(target=_imitate_sensors, args=[stand_in.machine], daemon=True).start()
    shell.events.register("pre_run_cell", _Labels().show)


class _Labels:
    """The notice above the first cell's output, and a reminder above each later one's."""

    def __init__(self) -> None:
        self._first = True

    def show(self, info: Any) -> None:
        from IPython.display import display

        if not info.store_history:
            return
        text, html = REMINDER, f'<small style="{_STYLE}1px 6px">{REMINDER}</small>'
        if self._first:
            text, html = NOTICE, f'<div style="{_STYLE}12px"><b>{NOTICE}</b></div>'
        self._first = False
        display({"text/plain": text, "text/html": html}, raw=True)


def _imitate_sensors(machine: Machine) -> None:
    """A GPU counts as busy if a kernel ran on it since the last sample."""
    while True:
        since = time.monotonic()
        time.sleep(_SAMPLE_SECONDS)
        with machine.timeline.lock:
            busy = {
                work.device
                for work in machine.launches
                if work.started and (work.finished or work.started + work.seconds) >= since
            }
            for ordinal, gpu in enumerate(machine.devices.visible or ()):
                goal = 100 if ordinal in busy else 0
                gpu.utilization = int(0.8 * gpu.utilization + 0.2 * goal)
                gpu.temperature = _IDLE_CELSIUS + gpu.utilization * 2 // 5
                gpu.power = _IDLE_MILLIWATTS + gpu.utilization * 5_000
