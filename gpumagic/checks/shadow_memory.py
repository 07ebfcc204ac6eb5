"""Shadow memory for --races: how a launch's share is divided, and where it comes from."""

import contextlib
import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

from ..backends.cuda import contexts, driver
from ..core import codes, resets
from ..core.errors import LaunchError
from ..core.stream import Stream
from ..libraries.substitution import CompiledKernel, KernelArray
from ..ptx import Pointer
from ..ptx.shadow import BLOCK, GLOBAL_CELL, WINDOW_ALIGNMENT, Shadowing, Window
from ..session import session

_MOST_SLOTS = 256  # watching a block's shared memory is slow, and most blocks are alike


class TooLittleMemoryError(Exception):
    """The GPU has no room for the shadow memory."""


class Buffer(NamedTuple):
    """An allocation of the driver's own, which no library's pool knows."""

    gpu: int
    address: int
    size: int


class Shadow(NamedTuple):
    """One launch's cleared shadow memory, and what it leaves unwatched."""

    buffer: Buffer
    table: bytes
    gaps: list[str]


_idle: list[Buffer] = []
_lock = threading.Lock()


def _span(array: KernelArray) -> range:
    """Returns the addresses that are an array's own."""
    if array.is_address and array.guess is None:
        return range(array.address, array.bounds.stop)
    return array.view or array.guess or array.bounds


def overlapping(kernel: CompiledKernel) -> tuple[Pointer, ...]:
    """Returns the arguments that share memory with another."""
    spans = {each.pointer: _span(each) for each in kernel.arrays}
    return tuple(
        pointer
        for pointer, own in spans.items()
        if any(p != pointer and s.start < own.stop and own.start < s.stop for p, s in spans.items())
    )


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda each: each.start):
        start = span.start - span.start % WINDOW_ALIGNMENT
        stop = span.stop + -span.stop % WINDOW_ALIGNMENT
        if merged and start < merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return merged


def take(kernel: CompiledKernel, shadowing: Shadowing, stream: Stream) -> Shadow:
    """Returns shadow memory whose clearing is queued. Raises TooLittleMemoryError."""
    left, gaps = session.race_memory, []
    blocks = math.prod(kernel.grid) if kernel.grid else BLOCK.most
    if kernel.grid and blocks > BLOCK.most:
        gaps.append(f"races are looked for in its first {BLOCK.most:,} blocks")
    blocks = min(blocks, BLOCK.most)

    # The last blocks get slots too, since the ragged edge is there.
    slot_size, slots = shadowing.slot_size(kernel.shared), 0
    if shadowing.shared or shadowing.checks_barriers:
        slots = min(blocks, _MOST_SLOTS, left // 2 // slot_size)
        if slots < blocks:
            gaps.append(f"shared memory and barriers are watched in {slots} of its blocks")
    first = slots - slots // 2
    size = slots * slot_size

    spans = [_span(each) for each in kernel.arrays if each.pointer in shadowing.written]
    wanted = sorted(_merged([*spans, *shadowing.written_variables]), key=len)
    growth, windows = GLOBAL_CELL // shadowing.global_item, []
    for number, span in enumerate(wanted):  # each gets an equal share of what the smaller have left
        share = (left - size) // (len(wanted) - number) // growth
        length = min(len(span), share - share % WINDOW_ALIGNMENT)
        windows.append(Window(span.start, length, size))
        size += length * growth
    if (watched := sum(each.size for each in windows)) < (whole := sum(map(len, wanted))):
        gaps.append(f"races are looked for in the first {watched / whole:.0%} of its outputs")

    buffer = _buffer(stream.device.ordinal, max(size, WINDOW_ALIGNMENT))
    try:
        driver.call("cuMemsetD8Async", buffer.address, 0, size, stream.handle)
    except LaunchError:
        give_back(buffer)
        raise
    windows = [each._replace(cells=buffer.address + each.cells) for each in windows]
    table = shadowing.table(buffer.address, kernel.shared, first, blocks - slots // 2, windows)
    return Shadow(buffer, table, gaps)


def _buffer(gpu: int, size: int) -> Buffer:
    session.once(_release_in_time)
    with _lock:
        if found := next((b for b in _idle if b.gpu == gpu and b.size >= size), None):
            _idle.remove(found)
            return found
    release()
    with driver.relaxed():  # another stream may be in a graph capture
        code, address = driver.attempt("cuMemAlloc", size)
    if code == codes.OUT_OF_MEMORY:
        raise TooLittleMemoryError(size)
    if code:
        raise driver.failure(code)
    return Buffer(gpu, int(address), size)


def give_back(buffer: Buffer) -> None:
    """Keeps a buffer for the cell's next launch, since freeing it would wait for the whole GPU."""
    _idle.append(buffer)


def release() -> None:
    """Frees the buffers that no launch is using."""
    for gpu in {each.gpu for each in _idle[:]}:
        contexts.notice_reset(gpu)
    with _lock:
        buffers, _idle[:] = _idle[:], []
    for buffer in buffers:
        with contextlib.suppress(LaunchError), contexts.bound(buffer.gpu), driver.relaxed():
            driver.call("cuMemFree", buffer.address)


def _release_if_off() -> None:
    if not session.races:
        release()


def _release_in_time() -> None:
    session.after_cell.append(release)
    session.on_watching.append(_release_if_off)
    session.undo.callback(release)


def _forget(gpu: int) -> None:
    _idle[:] = [each for each in _idle if each.gpu != gpu]


resets.forget.append(_forget)
