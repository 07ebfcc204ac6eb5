"""CUDA events."""

import collections

from ...core.errors import LaunchError
from ...core.polling import poll
from . import contexts, driver

_DISABLE_TIMING = 2


class CudaEvent:
    """An event. Its handle goes back to a pool, since a destructor is no place for a CUDA call."""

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
