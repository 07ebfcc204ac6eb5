"""The host as a device type. Any index exists, and each stream is a worker thread."""

import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Sequence

from ...core.backend import Backend, Event, Undo, selection
from ...core.device import Device, DeviceType
from ...core.stream import Stream
from ...libraries.jax import default_device as jax
from ..cuda import contexts
from .job_queue import Milestone, Worker

_device = functools.cache(functools.partial(Device, DeviceType.CPU))


class _Current(threading.local):
    def __init__(self) -> None:
        self.device = _device(0)
        self.streams: dict[Device, Stream] = {}  # the current ones; replaced, never changed


def _worker(stream: Stream) -> Worker:
    assert isinstance(stream.owner, Worker)
    return stream.owner


def _run(context: contextvars.Context, call: Callable[[], object]) -> None:
    jax.catch_up()
    context.run(call)


class _Counter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._value = 0

    def read(self) -> int:
        return self._value

    def write(self, value: int, may_be_capturing: bool = True) -> bool:
        if self._worker.idle:
            self._value = value
        else:
            self._worker.submit(functools.partial(setattr, self, "_value", value))
        return True

    def close(self) -> None:
        """Does nothing, since the counter owns nothing."""


class CpuBackend(Backend):
    """The CPU's devices, and the threads that are their streams."""

    def __init__(self) -> None:
        self._current = _Current()
        self._handles = itertools.count(1)
        self._lock = threading.RLock()
        self._defaults: dict[Device, Stream] = {}
        self._streams: dict[Device, tuple[Stream, ...]] = {}

    def require(self, index: int | None) -> Device:
        return self._current.device if index is None else _device(index)

    def get_device(self) -> Device:
        return self._current.device

    def save_device(self) -> Undo:
        device, restore_jax = self._current.device, jax.save()

        def undo() -> None:
            self._current.device = device
            restore_jax()

        return undo

    def set_device(self, device: Device) -> None:
        self._current.device = device
        jax.follow(DeviceType.CPU, device.ordinal, contexts.kept)

    def get_stream(self, device: Device) -> Stream:
        return (
            self._current.streams.get(device)
            or self._defaults.get(device)
            or self.default_stream(device)
        )

    def save_streams(self, devices: Sequence[Device] | None) -> Undo:
        saved = self._current.streams

        def undo() -> None:
            if devices is None:
                self._current.streams = saved
            else:
                others = {d: s for d, s in self._current.streams.items() if d not in devices}
                self._current.streams = others | {d: saved[d] for d in devices if d in saved}

        return undo

    def set_stream(self, stream: Stream) -> None:
        self._current.streams = self._current.streams | {stream.device: stream}

    def default_stream(self, device: Device) -> Stream:
        with self._lock:
            if device not in self._defaults:
                self._defaults[device] = self.create_stream(device, "default", False)
            return self._defaults[device]

    def create_stream(self, device: Device, name: str, high_priority: bool) -> Stream:
        def prepare() -> None:
            selection.device = device
            self.set_device(device)
            self.set_stream(stream)

        worker = Worker(f"gpumagic {device} {name}", prepare)
        priority = -1 if high_priority else 0
        stream = Stream(name, device, next(self._handles), priority, blocking=False, owner=worker)
        with self._lock:
            self._streams[device] = (*self._streams.get(device, ()), stream)
        return stream

    def submit(self, stream: Stream, call: Callable[[], object]) -> None:
        _worker(stream).submit(functools.partial(_run, contextvars.copy_context(), call))

    def record(self, stream: Stream, timed: bool = False) -> Event:
        return _worker(stream).milestone()

    def wait_event(self, stream: Stream, event: Event) -> None:
        assert isinstance(event, Milestone)
        if not event.done():
            _worker(stream).submit(event.wait)

    def order(self, stream: Stream, other: Stream) -> None:
        if stream != other and not _worker(other).idle:
            self.wait_event(stream, self.record(other))

    def query(self, stream: Stream) -> bool:
        idle = _worker(stream).idle
        _worker(stream).raise_failure()
        return idle

    def finish(self, device: Device, streams: Collection[Stream], everything: bool) -> bool:
        waited = self._streams.get(device, ()) if everything else streams
        for stream in waited:
            _worker(stream).wait()
        for stream in waited:
            _worker(stream).raise_failure()
        return True

    def check(self, device: Device) -> None:
        for stream in self._streams.get(device, ()):
            _worker(stream).raise_failure()

    def open_counter(self, stream: Stream) -> _Counter:
        return _Counter(_worker(stream))

    def in_use(self) -> list[Device]:
        return list(self._streams)


backend = CpuBackend()
