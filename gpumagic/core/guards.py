"""c10's guards as context managers, written once over the Backend protocol."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Self

from .backend import backend_for, selection
from .device import Device, as_device
from .errors import UsageError
from .stream import Stream
from .undo import UndoStack, count_changes, revert_changes
from .with_frames import entering_frame, has_ended


class _Open(threading.local):
    def __init__(self) -> None:
        self.guards: list[Guard] = []


_open = _Open()


def close_abandoned() -> None:
    """Leaves this thread's guards whose `with` statement is over, innermost first."""
    revert_changes(0)
    for guard in _open.guards[::-1]:
        if has_ended(guard.frame):
            guard.abandon(None)


class Guard:
    """A context manager that sets one thread's state, and puts it back on leaving.

    No Python code can catch an interrupt that comes as `__exit__` starts. A guard that is hit
    there stays open until the guard around it is left, or `close_abandoned` is called.
    """

    def __init__(self) -> None:
        self._undo = UndoStack()
        self.thread: int | None = None
        self.frame: FrameType | None = None
        self._listed_in: list[Guard] = []
        self._changes = 0

    def _apply(self) -> None:
        raise NotImplementedError

    def _finish(self, error: BaseException | None) -> None:
        """Does a subclass's work after the body, with the state still set."""

    def _forget(self) -> None:
        """Drops what an earlier `with` block recorded."""

    def _require_entered(self) -> None:
        if self.thread != threading.get_ident():
            name = type(self).__name__
            raise UsageError(f"Change a {name} inside its `with` block, on the same thread.")

    def __enter__(self) -> Self:
        if self.thread is not None:
            raise UsageError(f"This {type(self).__name__} is in use already. Make another.")
        try:
            self._listed_in, self._changes = _open.guards, count_changes()
            self._listed_in.append(self)
            self.frame = entering_frame(sys._getframe(1))
            self.thread = threading.get_ident()
            self._forget()
            self._apply()
            return self
        except BaseException as error:
            self._report(error)
            self.leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close_inner(error)
            self._report(error)
            self._finish(error)
            self.leave(error)
        except BaseException as raised:
            self._report(raised)
            self.abandon(raised)
            raise

    def _report(self, error: BaseException | None) -> None:
        """Lets a subclass give a failure its report, while the state is still set."""

    def abandon(self, error: BaseException | None) -> None:
        """Leaves a block whose `__exit__` was cut short, or never ran. It may run twice."""
        self.leave(error)

    def _close_inner(self, error: BaseException | None) -> None:
        listed = self._listed_in
        if listed and listed[-1] is not self and self in listed:
            for inner in listed[: listed.index(self) : -1]:
                if inner.frame and (inner.frame is self.frame or has_ended(inner.frame)):
                    inner.abandon(error)

    def leave(self, error: BaseException | None) -> None:
        """Puts the state back, and does no more. It may run twice."""
        if self not in self._listed_in:
            return
        self.thread = None
        self._close_inner(error)
        if count_changes() > self._changes:
            self._undo.push("the CUDA context", functools.partial(revert_changes, self._changes))
        try:
            self._undo.unwind(error)
        except Exception:  # unlike an interrupt, this comes only after the last step
            self._unlist()
            raise
        self._unlist()

    def _unlist(self) -> None:
        self.frame = None
        self._listed_in.remove(self)


class DeviceGuard(Guard):
    """A guard that makes a device current, and goes back whatever the body switched.

    With no device it sets nothing, and restores nothing, until `set_device` is called.
    """

    def __init__(self, device: Any = None) -> None:
        super().__init__()
        self._wanted = None if device is None else as_device(device)
        self._forget()

    def _forget(self) -> None:
        self._original: Device | None = None
        self._current: Device | None = None

    def _apply(self) -> None:
        if self._wanted is not None:
            self.set_device(self._wanted)

    @property
    def original_device(self) -> Device | None:
        """The device of the guard's type that was current before it."""
        return self._original

    @property
    def current_device(self) -> Device | None:
        """The device that the guard last set. It is not a live query."""
        return self._current

    def set_device(self, device: Any) -> None:
        """Makes the device current, and keeps the original to go back to."""
        # A change of type first restores the old type.
        self._require_entered()
        wanted = as_device(device)
        backend = backend_for(wanted.type)
        target = backend.require(wanted.index)
        if self._original is None or self._original.type is not wanted.type:
            self._undo.unwind(None)
            self._forget()
            original = backend.get_device()
            self._undo.push("the current device", backend.save_device())
            reselect = functools.partial(setattr, selection, "device", selection.device)
            self._undo.push("the device type", reselect)
            self._original = original
        elif wanted.index is None:
            return
        backend.set_device(target)
        selection.device = self._current = target


class StreamGuard(Guard):
    """A guard that makes a stream and its device current. With none, see `reset_stream`."""

    def __init__(self, stream: Stream | None = None) -> None:
        super().__init__()
        self._wanted = None if stream is None else _checked(stream)
        self._forget()

    def _forget(self) -> None:
        self._original: Stream | None = None
        self._current: Stream | None = None
        self._device_guard = DeviceGuard()

    def _apply(self) -> None:
        self._undo.push("the current device", lambda: self._device_guard.leave(None))
        self._device_guard.__enter__()
        if self._wanted is not None:
            self.reset_stream(self._wanted)

    @property
    def original_stream(self) -> Stream | None:
        """The stream that was current on the original device."""
        return self._original

    @property
    def current_stream(self) -> Stream | None:
        """The stream that the guard last set. It is not a live query."""
        return self._current

    def reset_stream(self, stream: Stream) -> None:
        """Makes the stream and its device current."""
        # A change of device first restores the stream of the device that it leaves.
        self._require_entered()
        device = _checked(stream).device
        backend = backend_for(device.type)
        if self._current is None or self._current.device != device:
            self._undo.unwind(None, keep=1)
            self._current = None
            if self._original is None or self._original.device.type is not device.type:
                self._original = backend.get_stream(backend.get_device())
            self._undo.push(f"the stream of {device}", backend.save_streams([device]))
        self._device_guard.set_device(device)
        _set_stream(stream)
        self._current = stream


class MultiStreamGuard(Guard):
    """A guard that sets each stream on its own device, and keeps the current device."""

    def __init__(self, streams: Iterable[Stream]) -> None:
        super().__init__()
        if not isinstance(streams, Iterable):
            raise UsageError(f"A MultiStreamGuard takes a list of streams, not {streams!r}.")
        self._streams = [_checked(stream) for stream in streams]
        if len({stream.device.type for stream in self._streams}) > 1:
            raise UsageError("A MultiStreamGuard's streams must all be of one device type.")

    def _apply(self) -> None:
        for stream in self._streams:
            backend = backend_for(stream.device.type)
            self._undo.push(f"the stream of {stream.device}", backend.save_streams([stream.device]))
            _set_stream(stream)


def _set_stream(stream: Stream) -> None:
    backend_for(stream.device.type).set_stream(stream)
    if selection.streams_set is not None and stream not in selection.streams_set:
        selection.streams_set.append(stream)


def _checked(stream: object) -> Stream:
    if not isinstance(stream, Stream):
        raise UsageError(
            f"{stream!r} is not a gpumagic Stream. gpumagic.stream(x) makes one from a name, "
            "or from a library's stream."
        )
    return stream
