"""What the shell's thread publishes, for views that may not ask CUDA themselves."""

import collections
import time
from dataclasses import dataclass

from ..backends.cuda import driver, inventory
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import Error
from ..faults import attached
from ..marks import stream_marks, stream_variables
from .devices import current_device

KEPT_RUNS = 200
ISOLATED = -1  # in place of a handle, for the streams of the isolated worker
FAILED = "failed"
_SHORTEST_PAUSE = 0.05  # seconds


@dataclass(slots=True, eq=False)
class Run:
    """A guarded cell or block on its streams. Times are the host's, in seconds since the epoch."""

    cell: int | None
    streams: tuple[tuple[Device, int], ...]  # with their handles
    queued: float
    start: float | None  # None while it is behind other work
    end: float | None = None
    stopped_by: str = ""  # the name of the exception that ended it, or FAILED if it has a report

    def finish(self) -> None:
        self.end = time.time()
        self.start = self.start or self.end

    def note(self, error: BaseException | None) -> None:
        if error is not None and self.stopped_by != FAILED:
            self.stopped_by = FAILED if attached.record_of(error) else type(error).__name__


runs: collections.deque[Run] = collections.deque(maxlen=KEPT_RUNS)

# The current device: a guarded cell's own, or between cells, that of the last `publish`.
device: Device | None = None

# Live and cached bytes by CUDA ordinal, at the last cell's end. None unless a panel is open.
pools: dict[int, tuple[int, int]] | None = None


def begin(cell: int | None, streams: tuple[tuple[Device, int], ...], is_block: bool = False) -> Run:
    """Starts a run, or reopens the last one if the same block has only just ended."""
    # A loop's blocks make one run, or they would crowd out all others.
    now, last = time.time(), runs[-1] if runs else None
    same = is_block and last and (last.cell, last.streams, last.stopped_by) == (cell, streams, "")
    if last and same and last.end and now - last.end < _SHORTEST_PAUSE:
        last.end = None
        return last
    runs.append(run := Run(cell, streams, now, now))
    return run


def publish() -> None:
    """Publishes this thread's device, the GPUs in use and the streams' priorities.

    It may call the driver, but starts no CUDA.
    """
    global device
    inventory.refresh()
    try:
        device = current_device()
    except Error:
        device = None
    backend_for(DeviceType.CUDA).in_use()  # which tells the views where this process is
    unknown = [marks for marks in stream_marks.all_marks() if marks.priority is None]
    held = stream_variables.cuda_streams().values() if unknown and driver.ready() else ()
    priorities = {(stream.device, stream.handle): stream.priority for stream in held}
    for marks in unknown:
        marks.priority = priorities.get((marks.device, marks.handle))
