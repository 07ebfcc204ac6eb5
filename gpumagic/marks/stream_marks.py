"""The marks of one stream: which site's work each number stands for, and which have arrived."""

import collections
import threading

from ..core.backend import backend_for
from ..core.device import Device
from ..core.errors import LaunchError
from ..core.stream import Stream
from .sites import Site

MOST_MARKS_IN_FLIGHT = 16384
_MOST_STREAMS = 128
_WRAP = 2**32


def _has_arrived(number: int, latest: int) -> bool:
    return (latest - number) % _WRAP < _WRAP // 2


class StreamMarks:
    """The marks queued on one stream, and which have arrived. Reading makes no driver call."""

    def __init__(self, stream: Stream) -> None:
        self.device = stream.device
        self.handle = stream.handle
        self.name = stream.name
        self.priority = stream.priority
        self.kept = False  # a named stream's marks are never dropped
        self.first_refused: Site | None = None  # CUDA was dead when this site ended
        self.shared = False  # two threads have marked it at once, since it was last idle
        # The site that each guard on this stream has open, with the guard's thread.
        self.writers: dict[object, tuple[int, Site | None]] = {}
        self._counter = backend_for(stream.device.type).open_counter(stream)
        self._lock = threading.Lock()
        self._last = 0
        self._marks: collections.deque[tuple[int, Site]] = collections.deque()
        self._unmarked: Site | None = None

    def mark(self, site: Site) -> None:
        """Queues a mark behind the site's work. Failing that, the next mark covers it."""
        with self._lock:
            if self._unmarked is not None:
                site = self._unmarked.merged(site)
            self._unmarked = site
            self._drop_arrived()
            if len(self._marks) >= MOST_MARKS_IN_FLIGHT:
                return
            number = self._last = (self._last + 1) % _WRAP
            try:
                if not self._counter.write(number):
                    return
            except LaunchError:
                # CUDA is dead, and a mark that never arrives says just that.
                self.first_refused = self.first_refused or site
            self._marks.append((number, site))
            self._unmarked = None

    def settle(self) -> None:
        """Called after a wait for the stream succeeded, on the thread that marks it."""
        with self._lock:
            self._drop_arrived()
            self._unmarked = None
            self.shared = self.shared and len(self.writers) > 1

    def _drop_arrived(self) -> None:
        arrived = self._counter.read()
        while self._marks and _has_arrived(self._marks[0][0], arrived):
            self._marks.popleft()

    def queued(self) -> Site | None:
        """The oldest site whose mark is on its way."""
        # No lock: its holder may be stuck in the driver, behind a full launch queue.
        arrived = self._counter.read()
        for number, site in self._marks.copy():
            if not _has_arrived(number, arrived):
                return site
        return None

    def unfinished(self) -> Site | None:
        """The oldest site whose work is not known to have ended."""
        if site := self.queued():
            return site
        site = self._unmarked
        for _, open_site in list(self.writers.values()):
            if open_site is not None:
                site = open_site if site is None else site.merged(open_site)
        return site

    @property
    def busy(self) -> bool:
        """Whether a guard is using the stream, or marked work is still on it."""
        return self.device not in dead and (bool(self.writers) or self.queued() is not None)


# The GPUs that a recorded error has killed. A driver may leave the others alive.
dead: set[Device] = set()
_by_stream: dict[tuple[Device, int], StreamMarks] = {}
_lock = threading.Lock()


def marks_of(stream: Stream) -> StreamMarks:
    key = stream.device, stream.handle
    marks = _by_stream.get(key)
    if marks is None:
        with _lock:
            _drop_idle()
            marks = _by_stream.get(key) or _by_stream.setdefault(key, StreamMarks(stream))
    if not stream.name.startswith("0x"):  # a handle may have gone to a new stream
        marks.name, marks.priority = stream.name, stream.priority
    return marks


def all_marks() -> list[StreamMarks]:
    return list(_by_stream.values())


def _drop_idle() -> None:
    spare = [
        key
        for key, marks in _by_stream.items()
        if not marks.kept and marks.handle and not marks.busy
    ]
    for key in spare[: max(len(spare) - _MOST_STREAMS, 0)]:
        marks = _by_stream.pop(key)
        marks._marks.clear()
        marks._counter.close()
