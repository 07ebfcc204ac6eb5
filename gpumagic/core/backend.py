"""What a device type must provide, and where the guards find it."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Protocol

from .device import Device, DeviceType
from .errors import LaunchError, UsageError

if TYPE_CHECKING:
    from .stream import Stream

Undo = Callable[[], None]


class Event(Protocol):
    """A point in a stream's work."""

    def done(self) -> bool:
        """Whether the work before it has ended, or never will. Safe on any thread."""

    def wait(self) -> None:
        """Waits until the event is done. Ctrl-C breaks the wait."""

    def seconds_since(self, start: Event) -> float:
        """The device's time between two timed events of one stream, both done.

        It is NaN if the device has been reset since the first.
        """


class Counter(Protocol):
    """A 32-bit number in host memory, which a stream sets when its work gets that far."""

    def read(self) -> int:
        """The last value that arrived. Makes no call to the device's driver."""

    def write(self, value: int, may_be_capturing: bool = True) -> bool:
        """Queues a write. False if the stream takes none just now; LaunchError if it is dead."""

    def close(self) -> None:
        """Gives the memory back. No write may be in flight."""


class Backend(Protocol):
    """One device type. The current device and streams are per thread.

    Saving changes nothing, and an Undo may run twice. That lets a guard survive an interrupt
    between any two steps.
    """

    def require(self, index: int | None) -> Device:
        """That device, or the current one for None. UsageError if it does not exist."""

    def get_device(self) -> Device:
        """The current device. Starts nothing."""

    def save_device(self) -> Undo:
        """Returns what puts the current device back, in every library."""

    def set_device(self, device: Device) -> None:
        """Makes the device current, and leaves the streams alone."""

    def get_stream(self, device: Device) -> Stream:
        """The device's current stream."""

    def save_streams(self, devices: Sequence[Device] | None) -> Undo:
        """Returns what puts back the current streams of these devices, or of all for None."""

    def set_stream(self, stream: Stream) -> None:
        """Makes the stream current on its own device, and leaves the current device alone."""

    def default_stream(self, device: Device) -> Stream:
        """The stream that is current until another is set."""

    def create_stream(self, device: Device, name: str, high_priority: bool) -> Stream:
        """A new stream, which lives until its device is reset."""

    def submit(self, stream: Stream, call: Callable[[], object]) -> None:
        """Orders the call's work on the stream, which is current. It may run at once, or later."""

    def record(self, stream: Stream, timed: bool = False) -> Event:
        """An event after everything that is queued on the stream."""

    def wait_event(self, stream: Stream, event: Event) -> None:
        """Holds the stream's later work behind the event. The host does not wait."""

    def order(self, stream: Stream, other: Stream) -> None:
        """Holds the stream's later work behind `other`'s, unless it is so already."""

    def query(self, stream: Stream) -> bool:
        """Whether the stream is idle. Raises its failure, if one is known."""

    def finish(self, device: Device, streams: Collection[Stream], everything: bool) -> bool:
        """Waits for the streams, interruptibly, and raises their failure.

        With `everything`, also for the device's other streams. False if some work could not be
        waited for.
        """

    def check(self, device: Device) -> None:
        """Raises a failure that is already known, without waiting."""

    def in_use(self) -> list[Device]:
        """The devices that may have work: for CUDA, those with a context. Starts nothing."""

    def streams_in_use(self) -> list[Stream]:
        """The named streams that have been current since their device's last wait."""
        return []

    def dead(self, device: Device) -> LaunchError | None:
        """The error that has ended the device for this process. One not in use is not touched."""
        return None

    def has_answered(self, device: Device) -> bool:
        """Whether a wait or a check has ever found the device well. Makes no call to its driver."""
        return True

    def is_capturing(self, stream: Stream) -> bool:
        """Whether a graph capture forbids events and waits on the stream just now."""
        return False

    def adopt(self, handle: int, name: str | None, owner: object, home: Device | None) -> Stream:
        """A library's stream as ours. A default stream has no device, so it gets `home`."""
        raise UsageError(f"{owner!r} is not a stream of this device type.")

    def notice_reset(self, device: Device) -> bool:
        """Asks whether other code has reset the device. If so, all that it held is forgotten."""
        return False

    def reset(self) -> None:
        """Puts this thread back as it was before the device type had started."""
        return None

    def open_counter(self, stream: Stream) -> Counter:
        """A counter at 0. It holds no reference to the stream's owner."""

    def writes_counters(self, stream: Stream) -> bool:
        """Whether the stream's device may take counters' writes. False means it never will."""
        return True


class _Selection(threading.local):
    device: Device | None = None
    streams_set: list[Stream] | None = None  # while it is a list, guards add their streams to it
    guarded_streams: tuple[Stream, ...] = ()  # those of the open blocks, innermost first


# The device that this thread's innermost guard chose. Its type is the current device's type.
selection = _Selection()

_modules: dict[DeviceType, str] = {}


def register(kind: DeviceType, module: str) -> None:
    """Names the module whose `backend` serves a device type. It is imported at first use."""
    _modules[kind] = module


@functools.cache
def backend_for(kind: DeviceType) -> Backend:
    backend: Backend = importlib.import_module(_modules[kind]).backend
    return backend
