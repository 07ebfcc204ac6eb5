"""The check of the redzones around a kernel's arrays, which show a write just past an end."""

from ..backends.cuda import contexts, driver
from ..faults import caught
from ..faults.findings import RedzoneWrite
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
        # An instrumented kernel sees more.
        return not self.call.details.can_be_substituted() and self.fill()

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
            # Each redzone's bytes run away from the array.
            for is_past_the_end, redzone in ((True, after), (False, before[::-1])):
                size = array.extent.itemsize
                if redzone != _UNTOUCHED:
                    written = {at // size for at, byte in enumerate(redzone) if byte != _FILL}
                    write = RedzoneWrite(self.call.details.name, *array, is_past_the_end, written)
                    raise caught.error_of(write, stream.device)
