"""Guard bands around CuPy's arrays, which show a write just past either end.

Such a write stays inside CuPy's pool, where it raises no fault and spoils a neighbour.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..backends.cuda import contexts, driver
from ..core.errors import BoundsError
from ..core.notices import say_once
from ..core.stream import Stream
from ..libraries.seams import Launch
from . import launches

SIZE = 512  # bytes, which keeps CuPy's alignment
_FILL = 0xA5
_UNTOUCHED = bytes([_FILL]) * SIZE


@functools.cache
def _banded() -> type:
    class Banded(sys.modules["cupy"].cuda.UnownedMemory):  # type: ignore[misc]
        """The middle of `block`."""

    return Banded


class _Allocator:
    """Another allocator, with bands. It passes for a method of that one's pool."""

    def __init__(self, inner: Callable[[int], Any]) -> None:
        self.inner = inner
        self.__self__ = getattr(inner, "__self__", None)

    def __call__(self, size: int) -> Any:
        if not size:
            return self.inner(size)
        block = self.inner(size + 2 * SIZE)
        memory = _banded()(block.ptr + SIZE, size, block, block.device_id)
        memory.block = block
        return sys.modules["cupy"].cuda.MemoryPointer(memory, 0)


def turn(cupy: Any, on: bool) -> None:
    """For the arrays that are made from now on."""
    current = cupy.cuda.get_allocator()
    if isinstance(current, _Allocator) != on:
        try:
            cupy.cuda.set_allocator(_Allocator(current) if on else current.inner)
        except ValueError:
            say_once("no bands", "arrays get no guard bands inside cupy.cuda.using_allocator().")


class Bands:
    """Those of one launch's arguments. They are filled as this is made, on the launch's stream."""

    def __init__(self, launch: Launch, stream: Stream) -> None:
        self._launch, self._stream = launch, stream
        self._arrays: dict[int, tuple[int, Any]] = {}  # the first argument in each allocation
        if (cupy := sys.modules.get("cupy")) and isinstance(launch.values, tuple | list):
            for position, value in enumerate(launch.values):
                is_banded = isinstance(value, cupy.ndarray) and type(value.data.mem) is _banded()
                if is_banded and value.data.device_id == stream.device.index:
                    self._arrays.setdefault(value.data.mem.ptr, (position, value))
        if self._arrays:
            # On a new thread, CuPy binds a context only as it launches.
            with contexts.bound(stream.device.ordinal):
                for _, array in self._arrays.values():
                    for start in _starts(array):
                        driver.call("cuMemsetD8Async", start, _FILL, SIZE, stream.handle)

    def read(self) -> None:
        """Waits for the launch, and raises BoundsError if it wrote into one."""
        if not self._arrays:
            return
        with driver.relaxed():  # another stream may be in a graph capture
            self._stream.synchronize()
            copies = self._download()
        for position, array in self._arrays.values():
            before, after = (copies[start] for start in _starts(array))
            for side, band in (("past the end", after), ("before the start", before[::-1])):
                if band != _UNTOUCHED:
                    raise self._error(position, array, side, band)

    def _download(self) -> dict[int, bytearray]:
        """Returns each band's bytes, by its address. The stream must be idle."""
        copies = {
            at: bytearray(SIZE) for _, array in self._arrays.values() for at in _starts(array)
        }
        with contexts.bound(self._stream.device.ordinal):
            try:
                for start, band in copies.items():
                    driver.call("cuMemcpyDtoHAsync", band, start, SIZE, self._stream.handle)
            finally:
                # Even to pageable memory a copy may still be running, and must not outlive it.
                driver.call("cuStreamSynchronize", self._stream.handle)
        return copies

    def _error(self, position: int, array: Any, side: str, band: bytearray) -> BoundsError:
        """`band` runs away from the array."""
        size = array.itemsize
        items = {at // size for at, byte in enumerate(band) if byte != _FILL}
        names = launches.parameter_names(self._launch)
        name = f" (`{names[position]}`)" if position < len(names) else ""
        more = " or more" if max(items) >= (SIZE - 1) // size else ""
        whose = "" if array.nbytes == array.data.mem.size else "the array behind "
        error = BoundsError(
            f"{self._launch.name} wrote {len(items) * size} bytes{more} {side} of "
            f"{whose}argument {position + 1}{name}"
        )
        error.append_message(
            f"which has {array.data.mem.size // size:,} elements of {array.dtype}; "
            f"the farthest write was {max(items) + 1}{more} {side}"
        )
        error.notes += [
            "note: CUDA is still usable, and those bytes were no other array's.",
            "help: the grid may have more threads than there are elements. "
            "Test the index first, as in `if (i < n)`"
            if "end" in side
            else "help: an index went below 0, as x[i - 1] does for the first thread",
        ]
        return error


def _starts(array: Any) -> tuple[int, int]:
    memory = array.data.mem
    return memory.ptr - SIZE, memory.ptr + memory.size
