"""Makes up each GPU's utilization, temperature and power, from the work that it has run."""

import _thread
import time

from .model import Machine

_SAMPLE_SECONDS = 0.1
_IDLE_CELSIUS, _IDLE_MILLIWATTS = 40, 70_000


def start(machine: Machine) -> None:
    # Like a driver's own threads, this one stays out of `threading.enumerate()`.
    _thread.start_new_thread(_sample, (machine,))


def _sample(machine: Machine) -> None:
    """Counts a GPU as busy if a kernel has run on it since the last sample."""
    while True:
        since = time.monotonic()
        time.sleep(_SAMPLE_SECONDS)
        with machine.timeline.lock:
            busy = {
                work.device
                for work in machine.launches
                if work.started and (work.finished is None or work.finished >= since)
            }
            for ordinal, gpu in enumerate(machine.devices.visible or ()):
                goal = 100 if ordinal in busy else 0
                gpu.utilization = int(0.8 * gpu.utilization + 0.2 * goal)
                gpu.temperature = _IDLE_CELSIUS + gpu.utilization * 2 // 5
                gpu.power = _IDLE_MILLIWATTS + gpu.utilization * 5_000
