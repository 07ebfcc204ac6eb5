"""CuPy 13.6 and 14. Its device is the driver's current context, and its streams are its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..core.stream import Stream
from .adapter import Adapter, Bind


class _Entered(threading.local):
    """The streams that this adapter has put on CuPy's `with` stack, with their devices."""

    def __init__(self) -> None:
        self.stack: list[tuple[int, Any]] = []


class CuPy:
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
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
        wrapper = self._wrap(stream)
        wrapper.__enter__()
        self._entered.stack.append((index, wrapper))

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

    def restore_streams(self, indices: Sequence[int], saved: Any, bind: Bind) -> None:
        depth, streams = saved or (0, [self._default()] * len(indices))
        while len(self._entered.stack) > depth:
            index = self._entered.stack[-1][0]
            with bind(index):
                self._entered.stack.pop()[1].__exit__(None, None, None)
        for index, stream in zip(indices, streams, strict=True):
            if self._cuda.get_current_stream(index) is not stream:
                with bind(index):
                    stream.use()

    def _default(self) -> Any:
        from cupy_backends.cuda import stream  # loaded with CuPy

        per_thread = stream.get_default_stream_ptr() == self._cuda.Stream.ptds.ptr
        return self._cuda.Stream.ptds if per_thread else self._cuda.Stream.null


def watch(cupy: Any, wake: Callable[[Adapter], None]) -> None:
    wake(CuPy(cupy))
