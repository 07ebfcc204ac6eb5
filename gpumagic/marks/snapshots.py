"""Copies of marked operations' indices, in a ring of pinned memory that outlives a fault.

Nothing waits for a copy. It is known to have arrived once a later mark on its stream has.
"""

import collections
import ctypes
import mmap
import threading
from dataclasses import dataclass

from ..backends.cuda import contexts, driver
from ..core import resets
from ..core.errors import LaunchError
from ..core.health import health
from ..libraries.hook_points import Note
from .sites import Site
from .stream_marks import StreamMarks

RING_BYTES = 1 << 20
_ALIGNMENT = 256
_PORTABLE = 1


@dataclass(slots=True, eq=False)
class IndexSnapshot:
    """One call's indices, which are in the ring for as long as this is in `copies`."""

    site: Site | None  # None once the call has raised
    marks: StreamMarks
    note: Note
    start: int
    stop: int
    mark: int | None = None  # the number of the mark between it and its call

    def has_arrived(self) -> bool:
        return self.mark is not None and self.marks.has_passed(self.mark)

    def call_has_ended(self) -> bool:
        return self.mark is not None and self.marks.has_passed(self.mark + 1)


class _Ring:
    def __init__(self, gpu: int) -> None:
        self.gpu = gpu  # whose reset unpins it
        self.memory = mmap.mmap(-1, RING_BYTES)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.copies: collections.deque[IndexSnapshot] = collections.deque()  # oldest first
        with contexts.bound(gpu), driver.relaxed():
            driver.call("cuMemHostRegister", self.address, RING_BYTES, _PORTABLE)

    def room(self, size: int) -> int | None:
        """Returns where that many bytes can go, after dropping the finished copies in the way."""
        copies = self.copies
        start = copies[-1].stop if copies else 0
        wraps = start + size > RING_BYTES
        while copies and (
            (copies[0].start >= start or copies[0].start < size)
            if wraps
            else start <= copies[0].start < start + size
        ):
            oldest = copies[0]
            is_over = oldest.call_has_ended() if oldest.site else oldest.has_arrived()
            if not (is_over or oldest.marks.device in health.dead):
                return None
            copies.popleft()
        return 0 if wraps else start


_ring: _Ring | str | None = None  # or why there is none
_lock = threading.Lock()


def queue(note: Note, site: Site, marks: StreamMarks) -> IndexSnapshot | str:
    """Queues the copy on the call's stream, which is not being captured, or says why not."""
    global _ring
    gpu, size = marks.device.ordinal, 0
    for span in note.spans:
        if span.gpu not in (-1, gpu):
            return "they are on another GPU"
        size += span.size
    if size > RING_BYTES:
        return f"they take {size / 2**20:,.1f} MiB, and at most 1 MiB is kept"
    with _lock:
        if _ring is None:
            try:
                _ring = _Ring(gpu)
            except LaunchError as error:
                if error.sticky:
                    raise
                _ring = "the driver would not pin memory for them"
        if isinstance(ring := _ring, str):
            return ring
        size += -size % _ALIGNMENT
        if (start := ring.room(size)) is None:
            return "those of earlier calls, which had not yet run, filled the 1 MiB that is kept"
        ring.copies.append(copy := IndexSnapshot(None, marks, note, start, start + size))
    try:
        if contexts.current() == contexts.primary(gpu):
            _download(note, ring.address + start, marks.handle)
        else:
            with contexts.bound(gpu):
                _download(note, ring.address + start, marks.handle)
        copy.site = site
    except LaunchError as error:
        if error.sticky:
            raise
        return "the driver refused to copy them"
    finally:
        copy.mark = marks.next_number()
    return copy


def _download(note: Note, target: int, stream: int) -> None:
    for address, size, gpu in note.spans:
        if gpu < 0:
            ctypes.memmove(target, address, size)
        elif code := driver.api().cuMemcpyDtoHAsync(target, address, size, stream)[0]:
            raise driver.failure(int(code))
        target += size


def arrived() -> list[tuple[IndexSnapshot, list[bytes]]]:
    """Returns the copies that can be believed, oldest first, each with the bytes of its spans."""
    found = []
    with _lock:
        for copy in _ring.copies if isinstance(_ring, _Ring) else ():
            if copy.site is not None and copy.has_arrived() and isinstance(_ring, _Ring):
                _ring.memory.seek(copy.start)
                found.append((copy, [_ring.memory.read(each.size) for each in copy.note.spans]))
    return found


def forget_calls() -> None:
    for copy in list(_ring.copies) if isinstance(_ring, _Ring) else ():
        copy.site = None


def _forget(gpu: int) -> None:
    global _ring
    if isinstance(_ring, _Ring):
        _ring.copies = collections.deque(c for c in _ring.copies if c.marks.device.index != gpu)
        if _ring.gpu == gpu:
            _unpinned.append(_ring)  # another GPU's copy may still be on its way there
            _ring = None


_unpinned: list[_Ring] = []
resets.forget.append(_forget)
