"""The marks of one stream: which site's work each number stands for, and which have arrived."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable

from ..core import resets
from ..core.backend import Counter, backend_for
from ..core.device import Device, DeviceType
from ..core.errors import LaunchError
from ..core.health import health
from ..core.stream import PER_THREAD, Stream
from .sites import UNWATCHED, CoalescedCalls, Site

MOST_MARKS_IN_FLIGHT = 16384
_TIDY_EVERY = 16  # marks, since each look at the counter takes time
_MOST_STREAMS = 128
_CUDA = DeviceType.CUDA  # an enum's member is slow to look up
_WRAP = 2**32


def _has_arrived(number: int, latest: int) -> bool:
    return (latest - number) % _WRAP < _WRAP // 2


class _NoCounter:
    """The counter of a stream that a reset has destroyed."""

    def read(self) -> int:
        return 0

    def write(self, value: int, may_be_capturing: bool = True) -> bool:
        return False

    def close(self) -> None:
        return None


class StreamMarks:
    """The marks queued on one stream, and which have arrived. Reading makes no driver call."""

    def __init__(self, stream: Stream) -> None:
        self.device = stream.device
        self.handle = stream.handle
        self.name = stream.name
        self.priority: int | None = stream.priority  # None if the driver has not been asked
        self.kept = False  # a named stream's marks are never dropped
        self.first_refused: Site | None = None  # CUDA was dead when this site ended
        self.has_several_threads = (
            False  # two threads have marked it at once, since it was last idle
        )
        self.thread: int | None = None  # that of this cell's latest watched call
        # The site that each guard on this stream has open, with the guard's thread.
        self.writers: dict[object, tuple[int, Site | None]] = {}
        self._backend = backend_for(stream.device.type)
        self._counter: Counter = self._backend.open_counter(stream)
        self._lock = threading.Lock()
        self._last = self._tidy_at = 0
        self._marks: collections.deque[tuple[int, Site]] = collections.deque()
        self._unmarked: Site | None = None
        self._ended_call: Site | None = None  # the newest among the marks that were dropped
        self._is_closed = False
        self.calls: list[Site] = []  # the watched calls that are being made, on any thread
        self.coalesced: CoalescedCalls | None = None  # those since the last mark, if they have none

    def notice_reset(self) -> bool:
        """Asks whether the device has been reset. A driver may crash on a destroyed stream."""
        return self._backend.notice_reset(self.device)

    def mark(self, site: Site) -> bool:
        """Queues a mark behind the site's work. Failing that, the next mark covers it."""
        self.notice_reset()
        with self._lock:
            return self._mark(site)

    def _mark(self, site: Site, may_be_capturing: bool = True) -> bool:
        if self._unmarked is not None and self._unmarked is not site:
            site = self._unmarked.merged(site)
        self._unmarked = site
        if len(self._marks) >= self._tidy_at:
            self._drop_arrived()
            self._tidy_at = min(len(self._marks) + _TIDY_EVERY, MOST_MARKS_IN_FLIGHT)
            if len(self._marks) >= MOST_MARKS_IN_FLIGHT:
                return False
        number = (self._last + 1) % _WRAP
        try:
            if not self._counter.write(number, may_be_capturing):
                return False
        except LaunchError:
            # CUDA is dead, and a mark that never arrives says just that.
            self.first_refused = self.first_refused or site
        self._last = number  # only now, since a number that is never written never arrives
        self._marks.append((number, site))
        self._unmarked = self.coalesced = None
        return True

    def statement(self) -> Site | None:
        """Returns the site that a guard has open on the stream."""
        site = None
        for _, open_site in list(self.writers.values()):
            if open_site is not None:
                site = open_site if site is None else site.merged(open_site)
        return site

    def mark_other_work(self) -> bool:
        """Sets what was queued so far apart from a watched call."""
        self.notice_reset()
        with self._lock:
            return self._mark_other_work()

    def _mark_other_work(self, may_be_capturing: bool = True) -> bool:
        if self.calls:
            return self._mark(self._overlapping())
        return self._mark((self.writers and self.statement()) or UNWATCHED, may_be_capturing)

    def begin_call(self, site: Site, may_be_capturing: bool = True) -> None:
        """Queues the mark before a call. If the stream takes none just now, the call gets none.

        The caller must have asked `notice_reset`.
        """
        with self._lock:  # so that the open calls change only at a mark
            if self._mark_other_work(may_be_capturing):
                self.calls.append(site)

    def end_call(self, site: Site) -> None:
        """Queues the mark behind a call, unless it has one or is to get none."""
        with self._lock:
            if site in self.calls:
                ended = site if len(self.calls) == 1 else self._overlapping()
                self._mark(ended, may_be_capturing=False)
                self.calls.remove(site)

    def note_thread(self, thread: int, is_beyond_budget: bool) -> None:
        """Notes another thread's turn. Coalesced calls may land between any two."""
        self.has_several_threads |= is_beyond_budget and self.thread is not None
        self.thread = thread

    def abandon_call(self, site: Site, may_have_launched: bool) -> None:
        """Ends a call that has raised, without a mark."""
        if site in self.calls:
            self.calls.remove(site)
            if may_have_launched:
                self._unmarked = self._unmarked or site

    def begin_coalesced(self, site: Site) -> None:
        """Gives the next mark, whoever queues it, to the calls that share it."""
        with self._lock:
            self._unmarked, self.coalesced = site, site.coalesced

    def _overlapping(self) -> Site:
        """Returns one site for the calls of several threads, whose work no mark can tell apart."""
        calls = self.calls[:]
        places = [(s.kernel or "", bool(s.call and s.call.is_kernel), s.stack[:1]) for s in calls]
        coalesced = CoalescedCalls(places=dict(zip(places, places, strict=True)))
        return Site(calls[0].cell if calls else None, "", coalesced=coalesced)

    def settle(self) -> None:
        """Forgets the finished work, after a wait for the stream on the thread that marks it."""
        with self._lock:
            self._drop_arrived()
            self._unmarked = self.coalesced = None
            self.has_several_threads = self.has_several_threads and len(self.writers) > 1

    def restart(self, counter: Counter) -> None:
        """Forgets the work that a reset has ended, and goes on with that counter."""
        # No lock: a mark that fails may be what has noticed the reset.
        self._marks.clear()
        self._counter, self._last, self._ended_call = counter, 0, None
        self._unmarked = self.coalesced = None

    def _drop_arrived(self) -> None:
        arrived, marks = self._counter.read(), self._marks
        while marks and (arrived - marks[0][0]) % _WRAP < _WRAP // 2:  # _has_arrived, but quicker
            site = marks.popleft()[1]
            if site.call or site.coalesced:
                self._ended_call = site

    def ended_call(self) -> Site | None:
        """Returns the newest watched call whose work is known to have ended."""
        arrived = self._counter.read()
        sites = [site for number, site in self._marks.copy() if _has_arrived(number, arrived)]
        return next((site for site in sites[::-1] if site.call or site.coalesced), self._ended_call)

    def next_number(self) -> int:
        """Returns the number of the first mark that comes after all that is queued by now."""
        with self._lock:
            return self._last + 1

    def last_number(self) -> int:
        """Returns the number of the newest mark. It never waits for the lock."""
        return self._last

    def newest_arrived(self) -> int:
        """Returns the number of the newest mark that has arrived."""
        return self._counter.read()

    def has_passed(self, number: int) -> bool:
        """Whether the stream has got as far as the mark with that number."""
        return self._is_closed or _has_arrived(number, self._counter.read())

    def queued(self) -> Site | None:
        """Returns the oldest site whose mark is on its way."""
        # No lock: its holder may be stuck in the driver, behind a full launch queue.
        arrived = self._counter.read()
        for number, site in self._marks.copy():
            if not _has_arrived(number, arrived):
                return site
        return None

    def next_call(self) -> Site | None:
        """Returns the oldest watched call whose work is not known to have ended."""
        arrived = self._counter.read()
        sites = (site for number, site in self._marks.copy() if not _has_arrived(number, arrived))
        calls = (site for site in sites if site.call or site.coalesced)
        return next(calls, self._unmarked if self.coalesced else None)

    def unfinished(self) -> Site | None:
        """Returns the oldest site whose work is not known to have ended."""
        if site := self.queued():
            return site
        site, statement = self._unmarked, self.statement()
        return site.merged(statement) if site and statement else site or statement

    def any_arrived(self) -> bool:
        """Whether the GPU has written one of its marks."""
        return self.newest_arrived() != 0

    @property
    def busy(self) -> bool:
        """Whether a guard is using the stream, or marked work is still on it."""
        return self.device not in health.dead and (bool(self.writers) or self.queued() is not None)


# The newest exception that a watched call raised, with that call and its stream.
last_raised: tuple[Callable[[], object], Site, StreamMarks] | None = None
_by_stream: dict[tuple[object, ...], StreamMarks] = {}
# The marks of named streams that a reset has destroyed. A guard may still have them open.
_awaiting_stream: dict[tuple[Device, str], StreamMarks] = {}
_lock = threading.Lock()


def note_raised(error: BaseException, site: Site, marks: StreamMarks) -> None:
    """Notes the call that raised an error. It is not put on the error, which may be pickled."""
    global last_raised
    with contextlib.suppress(TypeError):
        last_raised = weakref.ref(error), site, marks


def _key(kind: DeviceType, index: int | None, handle: int) -> tuple[object, ...]:
    own = kind is DeviceType.CUDA and handle == PER_THREAD
    return kind, index, handle, threading.get_ident() if own else None


def marks_of(stream: Stream) -> StreamMarks:
    key = _key(stream.device.type, stream.device.index, stream.handle)
    marks = _by_stream.get(key)
    if marks is None:
        with _lock:
            _drop_idle()
            marks = _by_stream.get(key) or _by_stream.setdefault(key, StreamMarks(stream))
    if not stream.name.startswith("0x"):  # a handle may have gone to a new stream
        marks.name, marks.priority = stream.name, stream.priority
    return marks


def keep(stream: Stream) -> None:
    """Gives a new named stream its marks for good: those of its name, if it had any before."""
    if marks := _awaiting_stream.pop((stream.device, stream.name), None):
        marks.handle = stream.handle
        marks.restart(backend_for(stream.device.type).open_counter(stream))
        _by_stream[_key(stream.device.type, stream.device.index, stream.handle)] = marks
    marks_of(stream).kept = True


def _forget(index: int) -> None:
    for key, marks in list(_by_stream.items()):
        if key[:2] != (_CUDA, index):
            continue
        if marks.handle == 0 or key[3] == threading.get_ident():  # these outlive a reset
            stream = Stream(marks.name, marks.device, marks.handle)
            marks.restart(backend_for(_CUDA).open_counter(stream))
            continue
        _by_stream.pop(key, None)
        marks.restart(_NoCounter())
        if marks.kept:
            _awaiting_stream[marks.device, marks.name] = marks


resets.forget.append(_forget)


def on_gpu(index: int, handle: int) -> StreamMarks:
    """Returns the marks of a library's stream, without asking the driver about it."""
    if marks := _by_stream.get((_CUDA, index, handle, None)):
        return marks
    name = {0: "default", 1: "default", PER_THREAD: "per-thread"}.get(handle, f"{handle:#x}")
    marks = marks_of(Stream(name, Device(DeviceType.CUDA, index), 0 if handle == 1 else handle))
    if name.startswith("0x"):
        marks.priority = None
    return marks


def forget_calls() -> None:
    global last_raised
    last_raised = None
    for marks in all_marks():
        marks._marks.clear()
        marks._ended_call = marks._unmarked = marks.coalesced = None


def forget_threads() -> None:
    """Starts afresh, for a new cell, on each stream that has no work left."""
    for marks in all_marks():
        if not marks.busy:
            marks.thread, marks.has_several_threads = None, False


def all_marks() -> list[StreamMarks]:
    return list(_by_stream.values())


def _drop_idle() -> None:
    spare = [
        key
        for key, marks in list(_by_stream.items())
        if marks.handle and not (marks.kept or marks.busy or marks.calls or marks.coalesced)
    ]
    for key in spare[: max(len(spare) - _MOST_STREAMS, 0)]:
        marks = _by_stream.pop(key)
        marks._marks.clear()
        marks._is_closed = True
        marks._counter.close()
