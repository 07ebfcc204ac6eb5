"""PyTorch's current device and streams. Its device is the driver's, unless it has put off a switch.

It puts off a return to a GPU that has no context, and only notes that GPU for the thread.
"""

import contextlib
from typing import Any

from ...core.stream import Stream
from ..library import Bind


class TorchAdapter:
    """The adapter through which a guard steers PyTorch."""

    name = "PyTorch"

    def __init__(self, torch: Any, bind: Bind) -> None:
        self._cuda = torch.cuda
        self._has_context = torch._C._cuda_hasPrimaryContext
        self._bind = bind
        self._streams_are_set_up = False
        # PyTorch may use a stream whenever it frees a tensor, and never says that it is done.
        self._lenders: dict[int, object] = {}

    def get_device(self) -> int:
        return int(self._cuda.current_device())

    def follow_device(self, index: int) -> None:
        if self.get_device() != index:
            self._cuda._exchange_device(index)

    def restore_device(self, index: int) -> None:
        self._cuda._maybe_exchange_device(index)
        self.follow_device(index)  # that call leaves an older note in force

    def _current(self, index: int) -> Any:
        """Returns a GPU's current stream, or None for the default one."""
        if not (self._streams_are_set_up or self._has_context(index)):
            return None
        try:
            # The first question reads the range of priorities, which needs some context.
            with contextlib.nullcontext() if self._streams_are_set_up else self._bind(index):
                stream = self._cuda.current_stream(index)
        except RuntimeError:
            return None  # CUDA has died, and PyTorch cannot say
        self._streams_are_set_up = True
        return stream if stream.stream_id else None

    def get_stream(self, index: int) -> tuple[int, object]:
        stream = self._current(index)
        return (0 if stream is None else stream.cuda_stream), stream

    def set_stream(self, stream: Stream) -> None:
        index = stream.device.ordinal
        if self.get_stream(index)[0] != stream.handle:
            self._use(index, self._wrap(stream))

    def _wrap(self, stream: Stream) -> Any:
        if not stream.handle:
            return None
        if isinstance(stream.owner, self._cuda.Stream):
            return stream.owner
        if stream.owner is not None:
            self._lenders.setdefault(stream.handle, stream.owner)
        return self._cuda.ExternalStream(stream.handle, stream.device.ordinal)

    def _use(self, index: int, stream: Any) -> None:
        """Makes a stream current on a GPU, whose context must be current."""
        noted = self.get_device()
        self._cuda.set_stream(self._cuda.default_stream(index) if stream is None else stream)
        if noted != index:  # set_stream has switched the device too
            self._cuda._maybe_exchange_device(noted)

    def save_stream(self, index: int) -> Any:
        return self._current(index)

    def restore_stream(self, index: int, saved: Any) -> None:
        if self.get_stream(index)[0] != (0 if saved is None else saved.cuda_stream):
            with self._bind(index):
                self._use(index, saved)
