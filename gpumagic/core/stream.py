"""A queue of work on one device."""

from __future__ import annotations

from dataclasses import dataclass, field

from .backend import backend_for
from .device import Device, DeviceType
from .errors import UsageError, reporting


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

    def synchronize(self) -> None:
        """Waits for the stream's work, interruptibly, and raises its failure."""
        with reporting:
            backend_for(self.device.type).finish(self.device, [self], everything=False)

    def query(self) -> bool:
        """Whether all its work has ended. Raises its failure, if one is known."""
        with reporting:
            return backend_for(self.device.type).query(self)

    def wait(self, other: Stream) -> None:
        """Holds this stream's later work behind what `other` has queued. The host goes on."""
        if not isinstance(other, Stream) or other.device.type is not self.device.type:
            raise UsageError(
                f"{self!r} can wait only for a {self.device.type} Stream, not for {other!r}. "
                "gpumagic.stream(x) converts a library's stream."
            )
        with reporting:
            backend = backend_for(self.device.type)
            backend.wait_event(self, backend.record(other))

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.device.type is not DeviceType.CUDA:
            raise TypeError(f"{self!r} is not a CUDA stream")
        return 0, self.handle

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} belongs to this process, and cannot be pickled")

    def __repr__(self) -> str:
        return f'<Stream "{self.name}" on {self.device}>'
