"""Streams, events and graph capture: which work waits for which."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from . import status
from .devices import Devices
from .status import Refusal
from .timeline import Action, Job, Step, Timeline

LEAST_PRIORITY, GREATEST_PRIORITY = 0, -5
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
HISTORY = 10_000
_PER_THREAD_HANDLE = 2
_NON_BLOCKING = 1
_EVENT_FLAGS = 7
_INTERPROCESS = 4
_DISABLE_TIMING = 2
_WAIT_EXTERNAL = 1


@dataclass(slots=True)
class Work:
    """One operation on a stream. The times are `time.monotonic()`'s."""

    kind: str
    name: str = ""
    seconds: float = 0.0
    effect: Action | None = field(default=None, repr=False)
    device: int = 0
    stream: int = 0
    started: float | None = None
    finished: float | None = None
    # Makes a kernel's run each time that the work is queued, so anew for each replay of a graph.
    arm: Callable[[], Job] | None = field(default=None, repr=False)


@dataclass(eq=False)
class Capture:
    mode: int
    graph: int  # the handle that its graph will have, which is also its id
    thread: int = field(default_factory=threading.get_ident)
    nodes: list[Work] = field(default_factory=list)
    valid: bool = True


@dataclass(eq=False)
class Stream:
    handle: int
    device: int
    flags: int = 0
    priority: int = 0

    @property
    def blocking(self) -> bool:
        return not self.flags & _NON_BLOCKING


@dataclass
class Event:
    device: int
    flags: int
    mark: Step | Capture | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.capture_mode = GLOBAL
        self.default_streams: dict[int, Stream] = {}


def _forbid(captures: list[Capture], code: int) -> None:
    """Refuse a call that these captures do not allow, which also ruins them."""
    for capture in captures:
        capture.valid = False
    if captures:
        raise Refusal(code)


class Scheduler:
    def __init__(self, devices: Devices, timeline: Timeline) -> None:
        self.streams: dict[int, Stream] = {}
        self.events: dict[int, Event] = {}
        self.graphs: dict[int, list[Work]] = {}
        self.launches: deque[Work] = deque(maxlen=HISTORY)
        self.captured: deque[Work] = deque(maxlen=HISTORY)
        self.handles = itertools.count(0x100000, 0x40)
        # Each use of a stream or an event that was destroyed. A real driver may crash on it.
        self.undefined: list[str] = []
        self.destroyed: set[int] = set()
        self._devices = devices
        self._timeline = timeline
        self._thread = _Thread()
        self._legacy: dict[int, Stream] = {}
        self._busy: dict[Stream, Step] = {}
        self._captures: dict[Stream, Capture] = {}

    def stream(self, handle: int) -> Stream:
        if handle in self.streams:
            self._timeline.check(self.streams[handle].device)
            return self.streams[handle]
        self._timeline.check()
        if handle > _PER_THREAD_HANDLE:
            raise self._invalid("stream", handle)
        device = self._devices.current()
        if handle == _PER_THREAD_HANDLE:
            return self._thread.default_streams.setdefault(device, Stream(handle, device))
        return self._legacy.setdefault(device, Stream(0, device))

    def _invalid(self, kind: str, handle: int) -> Refusal:
        if handle in self.destroyed:
            self.undefined.append(f"{kind} {handle:#x}")
        return Refusal(status.INVALID_HANDLE)

    def reset(self, device: int) -> None:
        """Destroys a GPU's streams and events, and the captures that are open on it."""
        for table in (self.streams, self.events):
            for handle in [key for key, each in table.items() if each.device == device]:
                del table[handle]
                self.destroyed.add(handle)
        self._busy = {key: each for key, each in self._busy.items() if key.device != device}
        self._captures = {key: each for key, each in self._captures.items() if key.device != device}

    def create_stream(self, flags: int = 0, priority: int = 0) -> int:
        self._timeline.check()
        if flags & ~_NON_BLOCKING:
            raise Refusal(status.INVALID_VALUE)
        handle = next(self.handles)
        priority = sorted((GREATEST_PRIORITY, priority, LEAST_PRIORITY))[1]
        self.streams[handle] = Stream(handle, self._devices.current(), flags, priority)
        return handle

    def destroy_stream(self, handle: int) -> None:
        self._captures.pop(self.stream(handle), None)
        if not self.streams.pop(handle, None):
            raise Refusal(status.INVALID_HANDLE)
        self.destroyed.add(handle)

    def submit(self, handle: int, work: Work, after: Iterable[Step] = ()) -> Step | Capture:
        """Queue `work` and return its last step, or return the capture that took it instead."""
        stream = self.stream(handle)
        work.device, work.stream = stream.device, stream.handle
        _forbid(self._captures_joined_by(stream), status.CAPTURE_IMPLICIT)
        if capture := self._captures.get(stream):
            if not capture.valid:
                raise Refusal(status.CAPTURE_INVALIDATED)
            capture.nodes.append(work)
            self.captured.append(work)
            return capture
        first = self._timeline.add([*after, *self._ahead_of(stream)], stream.device)
        lasts = work.seconds or work.arm
        last = self._timeline.add([first], stream.device, work.seconds) if lasts else first
        if work.arm:
            last.job, work.arm = work.arm(), None
            work.effect = last.job.end

        def begin() -> None:
            work.started = first.due

        def complete() -> None:
            if self._busy.get(stream) is last:
                del self._busy[stream]
            effect, work.effect = work.effect, None
            work.started, work.finished = first.due, last.due
            if effect:
                effect()

        first.action = begin
        last.action = complete
        self._busy[stream] = last
        if work.kind == "kernel":
            self.launches.append(work)
        return last

    def _ahead_of(self, stream: Stream) -> list[Step]:
        """Returns the steps that a stream's next one waits for, with the legacy stream's order."""
        return [
            step
            for other, step in self._busy.items()
            if other is stream
            or (
                other.device == stream.device
                and (other.blocking and stream.blocking)
                and not (other.handle and stream.handle)
            )
        ]

    def stream_work(self, handle: int) -> list[Step]:
        """What a query or a synchronize of this stream is about."""
        self._timeline.notice(self.streams[handle].device if handle in self.streams else None)
        stream = self.stream(handle)
        _forbid(self._captures_joined_by(stream), status.CAPTURE_IMPLICIT)
        if stream in self._captures:
            _forbid([self._captures[stream]], status.CAPTURE_UNSUPPORTED)
        self.unsafe_call()
        if not stream.handle:
            return self._ahead_of(stream)
        return [self._busy[stream]] if stream in self._busy else []

    def work_ahead(self, handle: int) -> list[Step]:
        """The steps that a kernel launched on this stream now would wait for."""
        return self._ahead_of(self.stream(handle))

    def outstanding(self, device: int | None) -> list[Step]:
        """The last step of each busy stream on one device, or on all."""
        return [step for stream, step in self._busy.items() if device in (None, stream.device)]

    def synchronize_device(self, device: int) -> None:
        captures = [each for stream, each in self._captures.items() if stream.device == device]
        _forbid(captures, status.CAPTURE_UNSUPPORTED)
        self.unsafe_call()
        if not self._devices[device].has_context:
            raise Refusal(status.CONTEXT_IS_DESTROYED)
        self._timeline.wait(self.outstanding(device), device)

    def event(self, handle: int) -> Event:
        self._timeline.check(self.events[handle].device if handle in self.events else None)
        if handle not in self.events:
            raise self._invalid("event", handle)
        return self.events[handle]

    def create_event(self, flags: int = 0) -> int:
        self._timeline.check()
        if flags & ~_EVENT_FLAGS or (flags & _INTERPROCESS and not flags & _DISABLE_TIMING):
            raise Refusal(status.INVALID_VALUE)
        handle = next(self.handles)
        self.events[handle] = Event(self._devices.current(), flags)
        return handle

    def destroy_event(self, handle: int) -> None:
        self.event(handle)
        del self.events[handle]
        self.destroyed.add(handle)

    def record(self, handle: int, stream: int) -> None:
        event = self.event(handle)
        if event.device != self.stream(stream).device:
            raise Refusal(status.INVALID_HANDLE)
        event.mark = self.submit(stream, Work("event"))

    def wait_for_event(self, handle: int, event: int, flags: int = 0) -> None:
        stream, mark = self.stream(handle), self.event(event).mark
        if flags & ~_WAIT_EXTERNAL:
            raise Refusal(status.INVALID_VALUE)
        if flags and stream not in self._captures:
            raise Refusal(status.ILLEGAL_STATE)
        if isinstance(mark, Capture):
            if mark not in self._captures.values():
                raise Refusal(status.INVALID_VALUE)
            if not stream.handle:
                _forbid([mark], status.CAPTURE_IMPLICIT)
            self._captures.setdefault(stream, mark)
        elif mark and stream in self._captures and not flags & _WAIT_EXTERNAL:
            _forbid([self._captures[stream]], status.CAPTURE_ISOLATION)
        self.submit(handle, Work("wait"), [mark] if isinstance(mark, Step) else [])

    def event_work(self, handle: int) -> list[Step]:
        """What a query or a synchronize of this event is about."""
        self._timeline.notice(self.events[handle].device if handle in self.events else None)
        mark = self.event(handle).mark
        if isinstance(mark, Capture):
            _forbid([mark], status.CAPTURED_EVENT)
        self.unsafe_call()
        return [mark] if isinstance(mark, Step) else []

    def milliseconds_between(self, start: int, end: int) -> float:
        first, second = self.event(start), self.event(end)
        steps = self.event_work(start) + self.event_work(end)
        untimed = (first.flags | second.flags) & _DISABLE_TIMING
        if untimed or len(steps) < 2 or first.device != second.device:
            raise Refusal(status.INVALID_HANDLE)
        self._timeline.query(steps)
        return 1000 * (steps[1].due - steps[0].due)

    def begin_capture(self, handle: int, mode: int = RELAXED) -> None:
        stream = self.stream(handle)
        if not stream.handle:
            raise Refusal(status.CAPTURE_UNSUPPORTED)
        if stream in self._captures:
            raise Refusal(status.ILLEGAL_STATE)
        self._captures[stream] = Capture(mode, next(self.handles))

    def end_capture(self, handle: int) -> int:
        ended = self._captures.get(self.stream(handle))
        if ended is None:
            raise Refusal(status.ILLEGAL_STATE)
        self._captures = {key: each for key, each in self._captures.items() if each is not ended}
        if not ended.valid:
            raise Refusal(status.CAPTURE_INVALIDATED)
        self.graphs[ended.graph] = ended.nodes
        return ended.graph

    def capture_of(self, handle: int) -> Capture | None:
        return self._captures.get(self.stream(handle))

    def capture_status(self, handle: int) -> int:
        """0 for none, 1 for active, 2 for invalidated. Asking harms no capture."""
        stream = self.stream(handle)
        if self._captures_joined_by(stream):
            raise Refusal(status.CAPTURE_IMPLICIT)
        if stream not in self._captures:
            return 0
        return 1 if self._captures[stream].valid else 2

    def _captures_joined_by(self, stream: Stream) -> list[Capture]:
        return [
            capture
            for other, capture in self._captures.items()
            if not stream.handle and other.blocking and other.device == stream.device
        ]

    def exchange_capture_mode(self, mode: int) -> int:
        self._timeline.check_context()
        previous, self._thread.capture_mode = self._thread.capture_mode, mode
        return previous

    def unsafe_call(self) -> None:
        """Queries, waits and allocations break strict captures, even of unrelated streams."""
        mode, thread = self._thread.capture_mode, threading.get_ident()
        strict = [
            capture
            for capture in self._captures.values()
            if RELAXED not in (mode, capture.mode)
            and (capture.thread == thread or mode == capture.mode == GLOBAL)
        ]
        _forbid(strict, status.CAPTURE_UNSUPPORTED)

    def add_graph(self, nodes: list[Work]) -> int:
        handle = next(self.handles)
        self.graphs[handle] = nodes
        return handle

    def nodes(self, graph: int) -> list[Work]:
        if graph not in self.graphs:
            raise Refusal(status.INVALID_VALUE)
        return self.graphs[graph]

    def launch_graph(self, graph: int, stream: int) -> None:
        for node in self.nodes(graph):
            self.submit(stream, replace(node))
