"""CUDA events."""

import collections
import math

from ...core import resets
from ...core.errors import LaunchError
from ...core.polling import poll
from . import contexts, driver

_DISABLE_TIMING = 2


class CudaEvent:
    """An event. Its handle goes back to a pool, since a destructor is no place for a CUDA call."""

    _pools: collections.defaultdict[tuple[int, bool], list[int]] = collections.defaultdict(list)  # noqa: RUF012

    def __init__(self, index: int, timed: bool) -> None:
        """Takes an event from the pool, or creates one. The GPU's context must be current."""
        self.handle = 0
        self._index = index
        self._made = resets.now()
        self._pool = self._pools[index, timed]
        try:
            self.handle = self._pool.pop()
        except IndexError:
            self.handle = int(driver.call("cuEventCreate", 0 if timed else _DISABLE_TIMING))

    def is_destroyed(self) -> bool:
        """Whether its GPU has been reset, which has also ended the work before it."""
        contexts.notice_reset(self._index)
        return resets.since(self._index, self._made)

    def done(self) -> bool:
        try:
            with resets.lock:
                if self.is_destroyed():
                    return True
                with contexts.bound(self._index), driver.relaxed():
                    return driver.finished("cuEventQuery", self.handle)
        except LaunchError:
            return True

    def wait(self) -> None:
        poll(self.done)

    def seconds_since(self, start: object) -> float:
        with resets.lock:
            if not isinstance(start, CudaEvent) or start.is_destroyed():
                return math.nan
            with contexts.bound(self._index), driver.relaxed():
                return float(driver.call("cuEventElapsedTime", start.handle, self.handle)) / 1000

    def __del__(self) -> None:
        if self.handle:
            self._pool.append(self.handle)


class NoWork:
    """The event of a GPU that has no context, and so no work to wait for."""

    def done(self) -> bool:
        return True

    def wait(self) -> None:
        return None

    def seconds_since(self, start: object) -> float:
        return math.nan


def _forget(index: int) -> None:
    # Events that are still held give their handles back to the old pools, which nobody reads.
    for timed in (False, True):
        CudaEvent._pools.pop((index, timed), None)


resets.forget.append(_forget)
