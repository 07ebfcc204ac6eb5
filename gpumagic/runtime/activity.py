"""What the shell's thread publishes, for views that may not ask CUDA themselves."""

import collections
import time
from dataclasses import dataclass, field

from ..backends.cuda import inventory
from ..core.device import Device
from ..core.errors import Error
from .devices import current_device

KEPT_RUNS = 200


@dataclass(slots=True)
class Run:
    """One guarded cell on its streams. Times are the host's, in seconds since the epoch."""

    cell: int | None
    streams: tuple[tuple[Device, str], ...]
    start: float = field(default_factory=time.time)
    end: float | None = None
    failed: bool = False
    last_seen_waiting: float | None = None  # behind another stream, before any work of its own

    def finish(self, failed: bool) -> None:
        self.end, self.failed = time.time(), self.failed or failed


runs: collections.deque[Run] = collections.deque(maxlen=KEPT_RUNS)

# Inside a guarded cell, that cell's device. Between cells it is as fresh as the last `publish`.
device: Device | None = None

# Live and cached bytes by CUDA ordinal, at the last cell's end. None unless a panel is open.
pools: dict[int, tuple[int, int]] | None = None


def publish() -> None:
    """Reads this thread's state. It may call the driver, but starts no CUDA."""
    global device
    inventory.refresh()
    try:
        device = current_device()
    except Error:
        device = None
