"""NVIDIA GPUs as a device type, through the driver API."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Sequence

from ...core import codes, resets
from ...core.backend import Backend, Event, Undo
from ...core.device import Device, DeviceType
from ...core.errors import LaunchError, UsageError
from ...core.polling import poll
from ...core.stream import PER_THREAD, Stream, alive, is_destroyed, successor
from . import contexts, detect, driver, inventory
from .contexts import LEGACY
from .counters import CudaCounter, slots_of
from .events import CudaEvent, NoWork
from .switching import Switcher

_EXPLICIT_LEGACY = 1
_NON_BLOCKING = 1
_MOST_URGENT = -100  # the driver clamps it


@functools.cache
def _device(index: int) -> Device:
    return Device(DeviceType.CUDA, index)


def _has_context(device: Device) -> bool:
    return detect.cuda_started() and contexts.is_active(device.ordinal)


def _missing(index: int | None) -> UsageError:
    if inventory.count():
        return UsageError(f"There is no cuda:{index}. Choose from {inventory.listing()}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if detect.driver_cuda_version() is None:
        reason = "no NVIDIA driver was found"
    elif visible is not None:
        reason = f"CUDA_VISIBLE_DEVICES is {visible!r}"
    else:
        reason = "the NVIDIA driver finds none"
    return UsageError(
        f"There is no GPU: {reason}. To simulate some, run %gpu simulate first, or use "
        "`gpumagic simulate`. Or else use the device cpu, or let GPU cells run there with "
        '%config GPUMagic.fallback = "cpu" (or GPUMAGIC_FALLBACK=cpu).'
    )


class CudaBackend(Backend):
    """The GPUs, their streams, and waiting for them."""

    def __init__(self) -> None:
        self._switcher = Switcher()
        self._created: dict[int, Stream] = {}
        self._used: set[Stream] = set()  # named streams that were current since their last wait
        self._answered: set[int] = set()  # the GPUs that a wait or a check has found well
        resets.forget.append(self._forget)

    def _forget(self, index: int) -> None:
        for stream in list(self._created.values()):
            if stream.device.index == index:
                del self._created[stream.handle]
                self._used.discard(stream)

    def _in_place_of(self, stream: Stream) -> Stream:
        """Returns the stream that has this one's work, which is another after a reset."""
        if not is_destroyed(stream):
            return stream
        renewed = successor(stream) if _has_context(stream.device) else None
        return renewed or self.default_stream(stream.device)

    def require(self, index: int | None) -> Device:
        # Counted first, so that a wrong index starts no CUDA.
        if (index or 0) >= inventory.count():
            raise _missing(index)
        if not detect.cuda_started():
            driver.call("cuInit", 0)
            if (index or 0) >= inventory.count():
                raise _missing(index)
        driver.api()
        device = self.get_device() if index is None else _device(index)
        contexts.notice_reset(device.ordinal)
        return device

    def get_device(self) -> Device:
        return _device(self._switcher.get_device() if detect.cuda_started() else 0)

    def save_device(self) -> Undo:
        return self._switcher.save_device()

    def notice_reset(self, device: Device) -> bool:
        return contexts.notice_reset(device.ordinal)

    def reset(self) -> None:
        self._switcher.reset(range(inventory.count()))

    def set_device(self, device: Device) -> None:
        try:
            self._switcher.set_device(device.ordinal)
        except LaunchError as error:
            error.device = device
            raise

    def get_stream(self, device: Device) -> Stream:
        found = self._switcher.get_stream(device.ordinal) if detect.cuda_started() else None
        if isinstance(found, tuple):
            handle, owner = found
            return self.adopt(handle, None, owner, device)
        return found or self.default_stream(device)

    def save_streams(self, devices: Sequence[Device] | None) -> Undo:
        indices = range(inventory.count()) if devices is None else [d.ordinal for d in devices]
        return self._switcher.save_streams(indices)

    def set_stream(self, stream: Stream) -> None:
        stream = alive(stream)
        if stream.handle in self._created:
            self._used.add(stream)
        self._switcher.set_stream(stream)

    def default_stream(self, device: Device) -> Stream:
        return Stream("default", device, LEGACY)

    def create_stream(self, device: Device, name: str, high_priority: bool) -> Stream:
        with contexts.bound(device.ordinal):
            wanted = _MOST_URGENT if high_priority else 0
            handle = int(driver.call("cuStreamCreateWithPriority", 0, wanted))
            priority = int(driver.call("cuStreamGetPriority", handle))
        stream = self._created[handle] = Stream(name, device, handle, priority)
        return stream

    def adopt(self, handle: int, name: str | None, owner: object, home: Device | None) -> Stream:
        if handle in self._created:
            return self._created[handle]
        if handle in (LEGACY, _EXPLICIT_LEGACY):
            return self.default_stream(home or self.require(None))
        if handle == PER_THREAD:
            return Stream("per-thread", home or self.require(None), handle, owner=owner)
        name = name or f"{handle:#x}"
        try:
            with driver.relaxed():
                index = contexts.ordinal_of(int(driver.call("cuStreamGetCtx", handle)))
                with contexts.bound(index):
                    if driver.capturing(handle):  # it may not be asked more
                        return Stream(name, _device(index), handle, blocking=False, owner=owner)
                    priority = int(driver.call("cuStreamGetPriority", handle))
                    blocking = not int(driver.call("cuStreamGetFlags", handle)) & _NON_BLOCKING
        except LaunchError as error:
            if not error.sticky:
                raise
            # The next wait or check reports the fault.
            return Stream(name, home or self.get_device(), handle, owner=owner)
        return Stream(name, _device(index), handle, priority, blocking, owner)

    def submit(self, stream: Stream, call: Callable[[], object]) -> None:
        call()

    def record(self, stream: Stream, timed: bool = False) -> Event:
        index = stream.device.ordinal
        contexts.notice_reset(index)
        if contexts.is_closed(index):
            return NoWork()
        with contexts.bound(index):
            stream = self._in_place_of(stream)
            event = CudaEvent(index, timed)
            driver.call(
                "cuEventRecord", event.handle, stream.handle or contexts.proxy_stream(index)
            )
        return event

    def wait_event(self, stream: Stream, event: Event) -> None:
        if not isinstance(event, CudaEvent) or event.is_destroyed():
            return
        index = stream.device.ordinal
        contexts.notice_reset(index)
        with contexts.bound(index):
            # The legacy stream waits for every blocking stream, and so for its proxy stream.
            waiter = self._in_place_of(stream).handle or contexts.proxy_stream(index)
            driver.call("cuStreamWaitEvent", waiter, event.handle, 0)

    def order(self, stream: Stream, other: Stream) -> None:
        legacy_orders_them = (
            stream.device == other.device
            and LEGACY in (stream.handle, other.handle)
            and stream.blocking
            and other.blocking
        )
        if stream == other or legacy_orders_them or not _has_context(other.device):
            return
        # Work in a capture does not run now, and a wait across its edge would break it.
        if not (self.is_capturing(stream) or self.is_capturing(other)):
            self.wait_event(stream, self.record(other))

    def query(self, stream: Stream) -> bool:
        if not _has_context(stream.device):
            return True
        stream = self._in_place_of(stream)
        with contexts.bound(stream.device.ordinal), driver.relaxed():
            return not driver.capturing(stream.handle) and driver.finished(
                "cuStreamQuery", stream.handle
            )

    def finish(self, device: Device, streams: Collection[Stream], everything: bool) -> bool:
        if not _has_context(device):
            return True
        handles = [self._in_place_of(stream).handle for stream in streams]
        used = [stream for stream in list(self._used) if everything and stream.device == device]
        if everything:
            handles += [*(stream.handle for stream in used), LEGACY]
        handles = list(dict.fromkeys(handles))
        with contexts.bound(device.ordinal):
            free = [handle for handle in handles if not driver.capturing(handle)]
            complete = len(free) == len(handles)
            # A global capture forbids waiting on other streams, and on other GPUs too.
            at_risk = contexts.several() or not complete
            with driver.relaxed() if at_risk else contextlib.nullcontext():
                for handle in free:
                    poll(functools.partial(driver.finished, "cuStreamQuery", handle))
                if everything and complete:
                    driver.call("cuCtxSynchronize")
                    self._used.difference_update(used)
                    self._answered.add(device.ordinal)
        return complete

    def check(self, device: Device) -> None:
        if _has_context(device):
            with contexts.bound(device.ordinal), driver.relaxed():
                # The query lets the driver see a fault, and the proxy stream is never captured.
                driver.finished("cuStreamQuery", contexts.proxy_stream(device.ordinal))
            self._answered.add(device.ordinal)

    def in_use(self) -> list[Device]:
        indices = range(inventory.count()) if driver.ready() else ()
        return [_device(index) for index in indices if contexts.is_active(index)]

    def streams_in_use(self) -> list[Stream]:
        return list(self._used)

    def dead(self, device: Device) -> LaunchError | None:
        try:
            self.check(device)
        except LaunchError as error:
            if error.code not in (codes.OUT_OF_MEMORY, codes.DEVICE_UNAVAILABLE):
                return error
        return None

    def has_answered(self, device: Device) -> bool:
        return device.ordinal in self._answered

    def is_capturing(self, stream: Stream) -> bool:
        # The legacy stream's events and waits go to its proxy stream, which is never captured.
        if stream.handle:
            self.notice_reset(stream.device)
        stream = self._in_place_of(stream)
        if not stream.handle or contexts.is_closed(stream.device.ordinal):
            return False
        with contexts.bound(stream.device.ordinal):
            return driver.capturing(stream.handle)

    def open_counter(self, stream: Stream) -> CudaCounter:
        return CudaCounter(stream.device.ordinal, stream.handle)

    def writes_counters(self, stream: Stream) -> bool:
        return not slots_of(stream.device.ordinal).refused


backend = CudaBackend()
