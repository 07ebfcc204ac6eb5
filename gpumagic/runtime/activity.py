"""What the shell's thread publishes, for views that may not ask CUDA themselves."""

import collections
import time
from dataclasses import dataclass, field

from ..backends.cuda import driver, inventory
from ..core import resets
from ..core.backend import backend_for
from ..core.device import Device, DeviceType
from ..core.errors import Error, chain
from ..core.health import health
from ..faults import attached, history
from ..marks import stream_marks, stream_variables
from ..marks.stream_marks import StreamMarks
from .devices import current_device

KEPT_RUNS = 200
ISOLATED = -1  # in place of a handle, for the streams of the isolated worker
# A run's outcomes, beside the name of an exception that has no report. Success is "".
FAILED = "failed"  # it has a report
KILLED, NEVER_RAN = "killed", "never ran"  # by or after a fatal fault that is not known as its own
UNCONFIRMED = "unconfirmed"  # its last marks are missing, and no fault has been reported yet
_SHORTEST_PAUSE = 0.05  # seconds


def is_failure(error: BaseException | None) -> bool:
    """Whether an exception, or one that led to it, has been recorded with a report."""
    return any(map(attached.record_of, chain(error)))


@dataclass(slots=True, eq=False)
class Run:
    """A cell's or a block's work on its streams. Times are the host's, as from `time.time()`."""

    cell: int | None
    streams: tuple[tuple[Device, int], ...]  # with their handles
    queued: float
    start: float | None  # None while it is behind other work
    end: float | None = None
    # The numbers of the marks before and behind its work, on each stream.
    first_marks: dict[StreamMarks, int] = field(default_factory=dict)
    last_marks: dict[StreamMarks, int] = field(default_factory=dict)
    raised: str = ""  # the name of the exception that ended it, or FAILED
    since: int = field(default_factory=resets.now)
    has_coalesced: bool = False  # so its last mark may have been queued long after its work ended

    def note_last_marks(self) -> None:
        """Takes the marks that are queued by now as the end of its work."""
        self.last_marks = {marks: marks.last_number() for marks in self.first_marks}

    def finish(self) -> None:
        # A reset starts the numbers afresh, so only those that are missing now are kept.
        self.last_marks = {
            marks: self.last_marks[marks]
            for marks in self.cut_short_on()
            if not resets.since(marks.device.index, self.since)
        }
        if not self.last_marks:
            self.first_marks = {}
        self.end = time.time()
        self.start = self.start or self.end

    def note(self, error: BaseException | None) -> None:
        """Notes an exception that has ended its cell or block."""
        if error is not None and self.raised != FAILED:
            self.raised = FAILED if is_failure(error) else type(error).__name__

    def note_late_failure(self) -> None:
        """Notes an error that was recorded for its cell after that had returned."""
        if any(each.cell == self.cell and each.time >= self.queued for each in history.errors()):
            self.raised = FAILED

    def cut_short_on(self) -> list[StreamMarks]:
        """Returns the streams that its last marks are missing from."""
        return [marks for marks, last in self.last_marks.items() if not marks.has_passed(last)]

    def outcome(self) -> str:
        """Returns how it has ended, by the same rules with a header and without."""
        streams = self.cut_short_on() if self.end else []
        if not streams:
            return self.raised
        if (death := health.dead.get(streams[0].device)) is None:
            return self.raised or UNCONFIRMED
        if death.report.cell == self.cell:
            return FAILED
        starts = [marks.has_passed(first) for marks, first in self.first_marks.items()]
        if starts and not any(starts):
            return NEVER_RAN
        return FAILED if self.raised == FAILED else KILLED


runs: collections.deque[Run] = collections.deque(maxlen=KEPT_RUNS)

# The shell's current device, as of the last guard, watched call or `publish`.
device: Device | None = None

# Live and cached bytes by CUDA ordinal, at the last cell's end. None unless a panel is open.
pools: dict[int, tuple[int, int]] | None = None


def begin(cell: int | None, streams: tuple[tuple[Device, int], ...], is_block: bool = False) -> Run:
    """Starts a run, or reopens the last one if the same block has only just ended."""
    # A loop's blocks make one run, or they would crowd out all others.
    now, last = time.time(), runs[-1] if runs else None
    same = is_block and last and (last.cell, last.streams, last.raised) == (cell, streams, "")
    if last and same and last.end and now - last.end < _SHORTEST_PAUSE:
        last.end = None
        return last
    runs.append(run := Run(cell, streams, now, now))
    return run


def publish_device() -> None:
    """Publishes this thread's device, and the GPUs' numbers. It starts no CUDA."""
    global device
    inventory.refresh()
    try:
        device = current_device()
    except Error:
        device = None


def publish() -> None:
    """Publishes this thread's device, the GPUs in use and the streams' priorities.

    It may call the driver, but starts no CUDA.
    """
    publish_device()
    backend_for(DeviceType.CUDA).in_use()  # which tells the views where this process is
    unknown = [marks for marks in stream_marks.all_marks() if marks.priority is None]
    held = stream_variables.cuda_streams().values() if unknown and driver.ready() else ()
    priorities = {(stream.device, stream.handle): stream.priority for stream in held}
    for marks in unknown:
        marks.priority = priorities.get((marks.device, marks.handle))
