"""The check of the guard bands around a kernel's arrays, which show a write just past an end."""

from ..backends.cuda import contexts, driver
from ..core.errors import BoundsError
from ..libraries.arrays import BAND
from ..libraries.seams import Kind, Launch
from .check import ArrayArgument, Check, Occasion

_FILL = 0xA5
_UNTOUCHED = bytes([_FILL]) * BAND


def _starts(array: ArrayArgument) -> tuple[int, int]:
    assert array.extent.banded is not None
    return array.extent.banded.start - BAND, array.extent.banded.stop


class Bands(Check[Launch]):
    """Fills the bands before a launch, and raises BoundsError if the kernel wrote into one."""

    kind, occasions = Kind.KERNEL, (Occasion.CHECK,)

    def prepare(self) -> bool:
        return not self.call.details.can_be_diverted() and self.fill()  # a copy sees more

    def fill(self) -> bool:
        """Queues the filling of the bands, and returns whether there are any."""
        call = self.call
        banded = [a for a in call.arrays if a.extent.banded and a.extent.gpu == call.device.index]
        # The first argument in each allocation stands for it.
        self._arrays = sorted({each.extent.banded: each for each in reversed(banded)}.values())
        if not self._arrays or call.is_captured:
            return False
        with contexts.bound(call.device.ordinal):  # a new thread has no context until it launches
            for start in (start for array in self._arrays for start in _starts(array)):
                driver.call("cuMemsetD8Async", start, _FILL, BAND, call.stream.handle)
        return True

    def verify(self) -> None:
        stream = self.call.stream
        copies = {start: bytearray(BAND) for array in self._arrays for start in _starts(array)}
        with contexts.bound(stream.device.ordinal):
            try:
                for start, band in copies.items():
                    driver.call("cuMemcpyDtoHAsync", band, start, BAND, stream.handle)
            finally:
                # Even to pageable memory a copy may still be running, and must not outlive it.
                driver.call("cuStreamSynchronize", stream.handle)
        for array in self._arrays:
            before, after = (copies[start] for start in _starts(array))
            for side, band in (("past the end", after), ("before the start", before[::-1])):
                if band != _UNTOUCHED:
                    raise self._error(array, side, band)

    def _error(self, array: ArrayArgument, side: str, band: bytearray) -> BoundsError:
        """Returns the error for a spoilt band, whose bytes run away from the array."""
        extent, size = array.extent, array.extent.itemsize
        items = {at // size for at, byte in enumerate(band) if byte != _FILL}
        name = f" (`{array.name}`)" if array.name else ""
        more = " or more" if max(items) >= (BAND - 1) // size else ""
        whose = "" if extent.size * size == len(extent.banded or ()) else "the array behind "
        error = BoundsError(
            f"{self.call.details.name} wrote {len(items) * size} bytes{more} {side} of "
            f"{whose}argument {array.position + 1}{name}"
        )
        error.append_message(
            f"which has {len(extent.banded or ()) // size:,} elements of {extent.dtype}; "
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
