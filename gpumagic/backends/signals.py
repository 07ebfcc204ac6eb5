"""How a CUDA stream tells the host how far it has got: events, and counters in host memory."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import threading

from ..core import codes
from ..core.errors import LaunchError
from ..core.polling import poll
from . import contexts, driver

_DISABLE_TIMING = 2
_PORTABLE_AND_MAPPED = 3


class CudaEvent:
    """Its handle goes back to a pool, since a destructor is no place for a CUDA call."""

    _pools: collections.defaultdict[tuple[int, bool], list[int]] = collections.defaultdict(list)  # noqa: RUF012

    def __init__(self, index: int, timed: bool) -> None:
        """The GPU's context must be current."""
        self.handle = 0
        self._index = index
        self._pool = self._pools[index, timed]
        try:
            self.handle = self._pool.pop()
        except IndexError:
            self.handle = int(driver.call("cuEventCreate", 0 if timed else _DISABLE_TIMING))

    def done(self) -> bool:
        try:
            with contexts.bound(self._index), driver.relaxed():
                return driver.finished("cuEventQuery", self.handle)
        except LaunchError:
            return True

    def wait(self) -> None:
        poll(self.done)

    def seconds_since(self, start: object) -> float:
        assert isinstance(start, CudaEvent)
        with contexts.bound(self._index), driver.relaxed():
            return float(driver.call("cuEventElapsedTime", start.handle, self.handle)) / 1000

    def __del__(self) -> None:
        if self.handle:
            self._pool.append(self.handle)


class _Slots:
    """Host memory that one GPU can write. It is ours, so it stays mapped when CUDA dies."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._free: list[tuple[ctypes.c_uint32, int]] = []
        self._pages: list[mmap.mmap] = []
        self.refused = False

    def take(self) -> tuple[ctypes.c_uint32, int]:
        """A number, and its address on the GPU."""
        with self._lock:
            if not self._free:
                self._add_page()
            slot = self._free.pop()
        slot[0].value = 0
        return slot

    def give_back(self, slot: tuple[ctypes.c_uint32, int]) -> None:
        self._free.append(slot)

    def _add_page(self) -> None:
        page = mmap.mmap(-1, mmap.PAGESIZE)
        host = ctypes.addressof(ctypes.c_char.from_buffer(page))
        with contexts.bound(self._index), driver.relaxed():
            driver.call("cuMemHostRegister", host, len(page), _PORTABLE_AND_MAPPED)
            self._pages.append(page)
            address = int(driver.call("cuMemHostGetDevicePointer", host, 0))
        offsets = range(0, len(page), ctypes.sizeof(ctypes.c_uint32))
        self._free += [(ctypes.c_uint32.from_address(host + at), address + at) for at in offsets]


_slots: dict[int, _Slots] = {}


def slots_of(index: int) -> _Slots:
    return _slots.get(index) or _slots.setdefault(index, _Slots(index))


class CudaCounter:
    def __init__(self, index: int, stream: int) -> None:
        self._index = index
        self._stream = stream
        self._slots = slots_of(index)
        self._slot: tuple[ctypes.c_uint32, int] | None = None

    def read(self) -> int:
        return 0 if self._slot is None else self._slot[0].value

    def write(self, value: int) -> bool:
        if self._slots.refused:
            return False
        try:
            with contextlib.suppress(LaunchError):
                return self._queue(value)
            # A driver may want the stream's context current. Asking first would cost every mark.
            with contexts.bound(self._index):
                return self._queue(value)
        except LaunchError as error:
            if error.sticky:
                raise
            unsupported = error.code in (codes.NOT_SUPPORTED, codes.NOT_PERMITTED)
            no_memory = self._slot is None and error.code != codes.INVALID_HANDLE
            self._slots.refused = unsupported or no_memory
            return False

    def _queue(self, value: int) -> bool:
        # The follower is never captured, so it needs no asking.
        if self._stream != contexts.LEGACY and driver.capturing(self._stream):
            return False
        self._slot = self._slot or self._slots.take()
        stream = self._stream or contexts.follower(self._index)
        driver.call("cuStreamWriteValue32", stream, self._slot[1], value, 0)
        return True

    def close(self) -> None:
        if self._slot is not None:
            self._slots.give_back(self._slot)
            self._slot = None
