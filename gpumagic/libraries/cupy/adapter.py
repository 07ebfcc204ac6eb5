"""CuPy's current device and streams."""

import collections
import threading
from typing import Any

from ...core.stream import Stream
from ...core.undo import call_once
from ..library import Bind


class _Entry:
    """A stream on CuPy's `with` stack. It goes on and comes off once, whatever interrupts."""

    def __init__(self, stream: Any) -> None:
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
        self.stacks: dict[int, list[_Entry]] = collections.defaultdict(list)  # by GPU


class CuPyAdapter:
    """The adapter through which a guard steers CuPy."""

    name = "CuPy"

    def __init__(self, cupy: Any, bind: Bind) -> None:
        self._cuda = cupy.cuda
        self._bind = bind
        self._entered = _Entered()

    def get_device(self) -> int:
        return int(self._cuda.runtime.getDevice())

    def follow_device(self, index: int) -> None:
        """Does nothing: the runtime would remember a cudaSetDevice after the context has gone."""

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
        entry = _Entry(self._wrap(stream))
        self._entered.stacks[index].append(entry)
        entry.enter()

    def _wrap(self, stream: Stream) -> Any:
        if isinstance(stream.owner, self._cuda.Stream):
            return stream.owner
        if stream.handle == 0:
            return self._cuda.Stream.null
        if hasattr(self._cuda.Stream, "from_external"):
            return self._cuda.Stream.from_external(stream)
        return self._cuda.ExternalStream(stream.handle, stream.device.ordinal)

    def save_stream(self, index: int) -> Any:
        return len(self._entered.stacks[index]), self._cuda.get_current_stream(index)

    def restore_stream(self, index: int, saved: Any) -> None:
        depth, stream = saved or (0, self._default())
        stack = self._entered.stacks[index]
        while len(stack) > depth:
            with self._bind(index):
                stack[-1].leave()
                stack.pop()
        if self._cuda.get_current_stream(index) is not stream:
            with self._bind(index):
                stream.use()

    def _default(self) -> Any:
        from cupy_backends.cuda import stream  # loaded with CuPy

        per_thread = stream.get_default_stream_ptr() == self._cuda.Stream.ptds.ptr
        return self._cuda.Stream.ptds if per_thread else self._cuda.Stream.null
