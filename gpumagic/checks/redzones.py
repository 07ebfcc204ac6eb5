"""The check of the redzones around a kernel's arrays, which show a write just past an end."""

from ..backends.cuda import contexts, driver
from ..core.errors import BoundsError
from ..libraries.arrays import REDZONE
from ..libraries.hook_points import Kind, Launch
from .check import ArrayArgument, Check, Trigger

_FILL = 0xA5
_UNTOUCHED = bytes([_FILL]) * REDZONE


def _starts(array: ArrayArgument) -> tuple[int, int]:
    assert array.extent.between_redzones is not None
    return array.extent.between_redzones.start - REDZONE, array.extent.between_redzones.stop


class Redzones(Check[Launch]):
    """Fills the redzones before a launch, and raises BoundsError if the kernel wrote into one."""

    kind, triggers = Kind.KERNEL, (Trigger.CHECK,)

    def prepare(self) -> bool:
        return not self.call.details.can_be_substituted() and self.fill()  # a copy sees more

    def fill(self) -> bool:
        """Queues the filling of the redzones, and returns whether there are any."""
        call = self.call
        between_redzones = [
            a
            for a in call.arrays
            if a.extent.between_redzones and a.extent.gpu == call.device.index
        ]
        # The first argument in each allocation stands for it.
        self._arrays = sorted(
            {each.extent.between_redzones: each for each in reversed(between_redzones)}.values()
        )
        if not self._arrays or call.is_captured:
            return False
        with contexts.bound(call.device.ordinal):  # a new thread has no context until it launches
            for start in (start for array in self._arrays for start in _starts(array)):
                driver.call("cuMemsetD8Async", start, _FILL, REDZONE, call.stream.handle)
        return True

    def verify(self) -> None:
        stream = self.call.stream
        copies = {start: bytearray(REDZONE) for array in self._arrays for start in _starts(array)}
        with contexts.bound(stream.device.ordinal):
            try:
                for start, redzone in copies.items():
                    driver.call("cuMemcpyDtoHAsync", redzone, start, REDZONE, stream.handle)
            finally:
                # Even to pageable memory a copy may still be running, and must not outlive it.
                driver.call("cuStreamSynchronize", stream.handle)
        for array in self._arrays:
            before, after = (copies[start] for start in _starts(array))
            for side, redzone in (("past the end", after), ("before the start", before[::-1])):
                if redzone != _UNTOUCHED:
                    raise self._error(array, side, redzone)

    def _error(self, array: ArrayArgument, side: str, redzone: bytearray) -> BoundsError:
        """Returns the error for a corrupted redzone, whose bytes run away from the array."""
        extent, size = array.extent, array.extent.itemsize
        items = {at // size for at, byte in enumerate(redzone) if byte != _FILL}
        name = f" (`{array.name}`)" if array.name else ""
        more = " or more" if max(items) >= (REDZONE - 1) // size else ""
        whose = (
            "" if extent.size * size == len(extent.between_redzones or ()) else "the array behind "
        )
        error = BoundsError(
            f"{self.call.details.name} wrote {len(items) * size} bytes{more} {side} of "
            f"{whose}argument {array.position + 1}{name}"
        )
        error.append_message(
            f"which has {len(extent.between_redzones or ()) // size:,} elements of {extent.dtype}; "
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
