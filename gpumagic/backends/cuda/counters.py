"""Counters in host memory, which a CUDA stream sets when its work gets that far."""

import ctypes
import mmap
import threading

from ...core import codes, resets
from ...core.errors import LaunchError
from ...core.stream import PER_THREAD
from . import contexts, driver

_PORTABLE_AND_MAPPED = 3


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

    def forget(self) -> None:
        """Drops the slots that a reset has unpinned. Their pages stay, for whoever still reads."""
        self._free, self.refused = [], False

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


resets.forget.append(lambda index: slots_of(index).forget())


class CudaCounter:
    """One stream's counter. It must be dropped, not closed, when its GPU is reset."""

    def __init__(self, index: int, stream: int) -> None:
        self._index = index
        self._stream = stream
        self._slots = slots_of(index)
        self._slot: tuple[ctypes.c_uint32, int] | None = None
        self._thread = threading.get_ident()

    def read(self) -> int:
        return 0 if self._slot is None else self._slot[0].value

    def write(self, value: int, may_be_capturing: bool = True) -> bool:
        if self._slots.refused:
            return False
        try:
            if self._slot is None and contexts.is_closed(self._index):
                return False
            if self._stream != PER_THREAD:
                try:
                    return self._queue(value, may_be_capturing)
                except LaunchError:
                    # A driver may want the stream's context current. Asking would cost every mark.
                    if contexts.notice_reset(self._index):
                        return False
            elif threading.get_ident() != self._thread:
                return False  # the handle means another stream here, as in another context
            with contexts.bound(self._index):
                return self._queue(value, may_be_capturing)
        except LaunchError as error:
            if error.sticky:
                raise
            unsupported = error.code in (codes.NOT_SUPPORTED, codes.NOT_PERMITTED)
            no_memory = self._slot is None and error.code != codes.INVALID_HANDLE
            self._slots.refused = unsupported or no_memory
            return False

    def _queue(self, value: int, may_be_capturing: bool) -> bool:
        # The proxy stream is never captured, so it needs no asking.
        if may_be_capturing and self._stream != contexts.LEGACY and driver.capturing(self._stream):
            return False
        self._slot = self._slot or self._slots.take()
        stream = self._stream or contexts.proxy_stream(self._index)
        if code := driver.api().cuStreamWriteValue32(stream, self._slot[1], value, 0)[0]:
            raise driver.failure(int(code))
        return True

    def close(self) -> None:
        if self._slot is not None:
            self._slots.give_back(self._slot)
            self._slot = None
