"""Cells whose work is still running: what they keep alive, and who must wait for them."""

import atexit
import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..core.backend import Event, backend_for
from ..core.device import DeviceType
from ..core.errors import LaunchError
from ..core.health import health
from ..core.notices import say
from ..core.stream import Stream
from ..core.undo import count_changes, revert_changes
from ..faults import attached, history, output
from ..faults.explain import explain, explaining, is_repeat
from ..marks import stream_variables, waiting
from ..session import session
from . import references
from .activity import Run

_WATCH_INTERVAL = 0.01  # seconds
_LAST_WAIT = 2  # seconds; Jupyter kills a kernel that takes much longer to end


class Pending:
    """A cell that has returned, and whose work has not ended.

    `data` holds the variables that it used, and is None after an interrupt. `kept` is whatever
    else must outlive the work.
    """

    def __init__(
        self, streams: Sequence[Stream], data: Iterable[tuple[str, Any]] | None, kept: object = None
    ) -> None:
        self.streams = streams
        # Pools reuse freed memory at once, so the values must outlive the work.
        self._data = None if data is None else list(data)
        self._kept = kept
        self.events: list[tuple[Stream, Event]] = []
        self.ended = False
        self.abandoned = False
        self.when_ended: list[Callable[[], object]] = []  # called on any thread
        self.when_retired: list[Callable[[], object]] = []  # after its failure, if any, is recorded
        for stream in streams:
            backend = backend_for(stream.device.type)
            with contextlib.suppress(LaunchError):  # a dead stream's fault is found on retiring
                if not backend.is_capturing(stream):
                    self.events.append((stream, backend.record(stream)))
                    if stream.device.type is DeviceType.CUDA:
                        backend.query(stream)  # Windows holds launches back until then

    @property
    def interrupted(self) -> bool:
        return self._data is None

    def shares(self, data: Mapping[str, Any]) -> bool:
        """Returns whether the cell shares any of that data. When unsure, it says yes."""
        identities = {id(value) for value in data.values()}
        if self._data is None or any(n in data or id(v) in identities for n, v in self._data):
            return True
        if not (data and self._data):
            return False
        ours = references.arrays_in((value for _, value in self._data), session.namespace)
        theirs = references.arrays_in(data.values(), session.namespace)
        return ours is None or theirs is None or not ours.keys().isdisjoint(theirs)

    def poll(self) -> bool:
        with _lock:
            if self._has_just_ended():
                # A cell that it waited for must not seem to end after it.
                for earlier in itertools.takewhile(lambda each: each is not self, running()):
                    if earlier._has_just_ended():
                        earlier._end()
                self._end()
        return self.ended

    def _has_just_ended(self) -> bool:
        return not self.ended and all(event.done() for _, event in self.events)

    def _end(self) -> None:
        self.ended = True
        for callback in self.when_ended:
            callback()

    def wait_on_host(self, kind: DeviceType) -> None:
        """Waits for the cell's work on one type of device.

        After Ctrl-C, later cells wait no more: a launch that hangs must not end the notebook.
        """
        try:
            for stream, event in self.events:
                if stream.device.type is kind and not self.abandoned:
                    event.wait()
        except KeyboardInterrupt:
            self.abandoned = True
            say("the earlier work is still running, but later cells will not wait for it.")
            raise


_lock = threading.RLock()
_pending: list[Pending] = []
_unraised: list[LaunchError] = []
_starting: dict[Run, list[Event]] = {}
_awaited: list[tuple[Callable[[], bool], Callable[[], object]]] = []
_watcher: threading.Thread | None = None


def exists() -> bool:
    return bool(_pending or _unraised)


def running() -> list[Pending]:
    return [each for each in list(_pending) if not each.ended]


def add(pending: Pending) -> None:
    with _lock:
        session.has_left_work = True
        session.once(_watch_exit)
        if pending not in _pending:
            _pending.append(pending)
        _start_watching()


def time_start(run: Run, streams: Sequence[Stream]) -> None:
    """Sets a run's start to when its streams reach an event, as it may be behind a pending cell.

    That covers the orders that gpumagic knows nothing of, such as the default stream's.
    """
    pairs = [(backend_for(stream.device.type), stream) for stream in streams]
    with contextlib.suppress(LaunchError):
        events = [backend.record(s) for backend, s in pairs if not backend.is_capturing(s)]
        if all(event.done() for event in events):
            note_ends()
            run.start = time.time()
            return
        with _lock:
            run.start, _starting[run] = None, events
            _start_watching()


def when(condition: Callable[[], bool], action: Callable[[], object]) -> None:
    """Calls `action` as soon as the condition holds: now, or later on another thread."""
    if condition():
        action()
        return
    with _lock:
        _awaited.append((condition, action))
        session.once(_forget_awaited_at_the_end)
        _start_watching()


def _forget_awaited_at_the_end() -> None:
    session.undo.callback(_awaited.clear)


def note_ends() -> None:
    for each in running():
        each.poll()


def _start_watching() -> None:
    global _watcher
    if _watcher is None or not _watcher.is_alive():
        _watcher = threading.Thread(target=_watch, name="gpumagic-async", daemon=True)
        _watcher.start()


def _watch() -> None:
    """Notes when work starts and ends, for the timeline and for --time."""
    global _watcher
    while True:
        time.sleep(_WATCH_INTERVAL)
        with _lock:
            if not (running() or _starting or _awaited):
                _watcher = None
                return
            starting = list(_starting.items())
        begun = [run for run, events in starting if run.end or all(e.done() for e in events)]
        note_ends()  # in between, so that no run seems to start before the one ahead has ended
        for each in [each for each in _awaited[:] if each[0]()]:
            each[1]()
            with contextlib.suppress(ValueError):  # the extension has been unloaded
                _awaited.remove(each)
        for run in begun:
            run.start = run.start or time.time()
            _starting.pop(run, None)


def _watch_exit() -> None:
    atexit.register(_report_at_exit)
    session.undo.callback(atexit.unregister, _report_at_exit)


def _report_at_exit() -> None:
    """Prints a failure that no cell is left to raise, as under nbconvert."""
    deadline = time.monotonic() + _LAST_WAIT
    while not all(each.poll() for each in running()) and time.monotonic() < deadline:
        time.sleep(_WATCH_INTERVAL)
    retire()
    lines = [f"an --async cell failed, and no cell raised it: {each}" for each in take_failures()]
    if any(not each.interrupted for each in running()):
        lines.append("an --async cell was still running, so a failure of its work would go unseen.")
    console = getattr(sys.stderr, "_original_stdstream_copy", None) or 2  # past ipykernel's pipe
    for line in lines:
        with contextlib.suppress(OSError):
            os.write(console, f"gpumagic: {line}\nEnd the notebook with %gpu sync.\n".encode())


def retire() -> None:
    """Lets go of the cells that have ended. A failure is recorded, and kept for `check`."""
    before = count_changes()
    try:
        _retire()
    finally:
        revert_changes(before)  # between cells, no guard would end one that an interrupt left


def _retire() -> None:
    for each in list(_pending):
        ended = each.poll()
        try:
            for stream in each.streams:
                if ended or stream.device.type is DeviceType.CPU:
                    backend_for(stream.device.type).query(stream)
        except LaunchError as error:
            if not is_repeat(error):
                explain(error)
                _unraised.append(error)
        with _lock:
            if not ended or each not in _pending:
                continue
            _pending.remove(each)
        for callback in each.when_retired:
            callback()


def check() -> None:
    """Raises the failure of a cell that has returned already."""
    retire()
    if failures := take_failures():
        for other in failures[1:]:
            failures[0].add_note(f"Another cell's work failed too: {other}")
        raise failures[0]


def take_failures() -> list[LaunchError]:
    """Returns the failures that no cell has raised yet. None will now."""
    with _lock:
        failures, _unraised[:] = list(_unraised), []
    return failures


def clear_errors(until: float = math.inf) -> str | None:
    """Forgets the errors up to that time, those of --async cells too. It may return a warning."""
    retire()
    with _lock:
        records = [(error, attached.record_of(error)) for error in _unraised]
        _unraised[:] = [error for error, record in records if record and record.time > until]
    history.clear(until)
    if history.errors():
        return "The errors that were shown are cleared. A later one is kept."
    if health.latest is None:
        return None
    return "The report is cleared, but CUDA stays unusable until the kernel restarts."


def hold_back(streams: Iterable[Stream], behind: Iterable[Pending]) -> None:
    """Orders each stream behind the cells' streams of its own type. The host does not wait."""
    events = [pair for each in behind for pair in each.events]
    for stream in dict.fromkeys(streams) if events else ():
        backend = backend_for(stream.device.type)
        if not backend.is_capturing(stream):
            for source, event in events:
                if source.device.type is stream.device.type and source != stream:
                    backend.wait_event(stream, event)


def current_gpu_streams(behind: Sequence[Pending]) -> list[Stream]:
    """Returns the current stream of each GPU in use, if any of those cells ran on a GPU."""
    if not any(s.device.type is DeviceType.CUDA for each in behind for s in each.streams):
        return []
    cuda = backend_for(DeviceType.CUDA)
    return [cuda.get_stream(device) for device in cuda.in_use() if device not in health.dead]


def finish_all(dead_too: bool = True) -> None:
    """Waits for every device that is in use, and raises the first failure."""
    gpus, user = backend_for(DeviceType.CUDA).in_use(), object()
    dead = [gpu for gpu in gpus if gpu in health.dead]  # last, since they end the wait
    devices = [*backend_for(DeviceType.CPU).in_use(), *(gpu for gpu in gpus if gpu not in dead)]
    with contextlib.ExitStack() as cleanup, explaining():
        if gpus:
            cleanup.callback(output.detach, user)
            output.attach(user)  # a synchronize is when kernels' printf comes out
        check()
        for each in running():
            for _, event in each.events:
                event.wait()
        check()
        streams = stream_variables.cuda_streams().values() if gpus else ()
        waiting.for_devices(devices + dead if dead_too else devices, list(streams), whole_cpu=True)
