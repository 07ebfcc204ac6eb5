"""CuPy 13.6 and 14. Its device is the driver's current context, and its streams are its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..core.stream import Stream
from ..core.undo import call_once
from .adapter import Adapter, Bind


class _Entry:
    """A stream on CuPy's `with` stack. It goes on and comes off once, whatever interrupts."""

    def __init__(self, index: int, stream: Any) -> None:
        self.index = index
        self._stream = stream
        self._entered: list[object] = []
        self._left: list[object] = []

    def enter(self) -> None:
        call_once(self._entered, self._stream.__enter__)

    def leave(self) -> None:
        if self._entered:
            call_once(self._left, self._stream.__exit__, None, None, None)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Entry] = []


class CuPy:
    name = "CuPy"

    def __init__(self, cupy: Any, bind: Bind) -> None:
        self._cuda = cupy.cuda
        self._bind = bind
        self._entered = _Entered()

    def get_device(self) -> int:
        return int(self._cuda.runtime.getDevice())

    def follow_device(self, index: int) -> None:
        """Calls no cudaSetDevice, which the runtime would remember after the context has gone."""

    def restore_device(self, index: int) -> None:
        self._cuda.runtime.setDevice(index)

    def get_stream(self, index: int) -> tuple[int, object]:
        stream = self._cuda.get_current_stream(index)
        return stream.ptr, stream

    def set_stream(self, stream: Stream) -> None:
        index = stream.device.ordinal
        if self._cuda.get_current_stream(index).ptr == stream.handle:
            return
        # Entered, not just used: a `with` in the body returns to the top of CuPy's stack.
        entry = _Entry(index, self._wrap(stream))
        self._entered.stack.append(entry)
        entry.enter()

    def _wrap(self, stream: Stream) -> Any:
        if isinstance(stream.owner, self._cuda.Stream):
            return stream.owner
        if stream.handle == 0:
            return self._cuda.Stream.null
        if hasattr(self._cuda.Stream, "from_external"):
            return self._cuda.Stream.from_external(stream)
        return self._cuda.ExternalStream(stream.handle, stream.device.ordinal)

    def save_streams(self, indices: Sequence[int]) -> Any:
        return len(self._entered.stack), [self._cuda.get_current_stream(i) for i in indices]

    def restore_streams(self, indices: Sequence[int], saved: Any) -> None:
        depth, streams = saved or (0, [self._default()] * len(indices))
        while len(self._entered.stack) > depth:
            entry = self._entered.stack[-1]
            with self._bind(entry.index):
                entry.leave()
                self._entered.stack.pop()
        for index, stream in zip(indices, streams, strict=True):
            if self._cuda.get_current_stream(index) is not stream:
                with self._bind(index):
                    stream.use()

    def _default(self) -> Any:
        from cupy_backends.cuda import stream  # loaded with CuPy

        per_thread = stream.get_default_stream_ptr() == self._cuda.Stream.ptds.ptr
        return self._cuda.Stream.ptds if per_thread else self._cuda.Stream.null


def watch(cupy: Any, wake: Callable[[Adapter], None], bind: Bind) -> None:
    wake(CuPy(cupy, bind))
