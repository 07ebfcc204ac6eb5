"""A queue of work on one device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from . import resets
from .backend import backend_for
from .device import Device, DeviceType
from .errors import UsageError

PER_THREAD = 2  # the highest of the handles that stand for a context's default streams


@dataclass(frozen=True, slots=True, repr=False)
class Stream:
    """A queue of work on one device, from `gpumagic.stream` or `gpumagic.current_stream`.

    A Stream never destroys its handle. `owner` keeps alive the library object that would.
    """

    name: str = field(compare=False)
    device: Device
    handle: int
    priority: int = field(default=0, compare=False)  # lower is more urgent
    blocking: bool = field(default=True, compare=False)
    owner: object = field(default=None, compare=False)
    # For a named stream: returns the stream that has its name now.
    _by_name: Callable[[], Stream] | None = field(default=None, compare=False, kw_only=True)
    _made: int = field(default_factory=resets.now, compare=False, kw_only=True)

    def synchronize(self) -> None:
        """Waits for the stream's work, interruptibly, and raises its failure."""
        with _explaining():
            backend_for(self.device.type).finish(self.device, [self], everything=False)

    def query(self) -> bool:
        """Whether all its work has ended. Raises its failure, if one is known."""
        with _explaining():
            return backend_for(self.device.type).query(self)

    def wait(self, other: Stream) -> None:
        """Holds this stream's later work behind what `other` has queued. The host goes on."""
        if not isinstance(other, Stream) or other.device.type is not self.device.type:
            raise UsageError(
                f"{self!r} can wait only for a {self.device.type} Stream, not for {other!r}. "
                "gpumagic.stream(x) converts a library's stream."
            )
        with _explaining():
            backend = backend_for(self.device.type)
            backend.wait_event(self, backend.record(other))

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device.type is not DeviceType.CUDA:
            raise TypeError(f"{self!r} is not a CUDA stream")
        return 0, alive(self).handle

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} belongs to this process, and cannot be pickled")

    def __repr__(self) -> str:
        return f'<Stream "{self.name}" on {self.device}>'


def _explaining() -> AbstractContextManager[None]:
    # The core's one import from above: these public methods raise errors with their reports.
    from ..faults.explain import explaining

    return explaining()


def is_destroyed(stream: Stream) -> bool:
    """Whether a reset of its GPU has destroyed the stream's handle."""
    return (
        resets.since(stream.device.index, stream._made)
        and stream.device.type is DeviceType.CUDA
        and stream.handle > PER_THREAD
    )


def give_name(stream: Stream, by_name: Callable[[], Stream]) -> None:
    """Makes a new stream a named one. `by_name` returns the stream that has its name by then."""
    object.__setattr__(stream, "_by_name", by_name)


def successor(stream: Stream) -> Stream | None:
    """Returns the stream that has a named stream's name now, and makes it if need be."""
    return stream._by_name() if stream._by_name else None


def alive(stream: Stream) -> Stream:
    """Returns the stream or, after a reset, its successor. Raises UsageError if it has none."""
    if found := successor(stream) if is_destroyed(stream) else stream:
        return found
    raise UsageError(
        f'Stream "{stream.name}" was destroyed when {stream.device} was reset. Make it again.'
    )
